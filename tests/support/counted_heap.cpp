#include "support/counted_heap.hpp"

#include <cstdlib>
#include <fstream>
#include <new>
#include <stdexcept>
#include <string>

std::int64_t test::process_bytes(const char* field) {
  std::ifstream status("/proc/self/status");
  std::int64_t kibibytes = 0;
  for (std::string word; status >> word;) {
    if (word == field && status >> kibibytes) return kibibytes * 1024;
  }
  throw std::runtime_error(std::string("/proc/self/status has no ") + field);
}

namespace {

bool must_fail(std::size_t bytes) {
  test::Shortage* shortage = test::current_shortage;
  if (shortage == nullptr || bytes < shortage->least_bytes) return false;
  if (shortage->has_struck) return shortage->lasting;
  shortage->has_struck = shortage->after-- == 0;
  return shortage->has_struck;
}

void* counted(std::size_t bytes, std::size_t alignment) noexcept {
  test::allocated_bytes += static_cast<std::int64_t>(bytes);
  void* memory = nullptr;
  if (must_fail(bytes) || posix_memalign(&memory, alignment, bytes) != 0) return nullptr;
  ++test::live_allocations;
  return memory;
}

void release(void* memory) noexcept {
  if (memory != nullptr) --test::live_allocations;
  std::free(memory);
}

}  // namespace

// NOLINTBEGIN(misc-new-delete-overloads,readability-inconsistent-declaration-parameter-name)
[[gnu::noinline]] void* operator new(std::size_t bytes) {
  void* memory = counted(bytes, alignof(std::max_align_t));
  return memory != nullptr ? memory : throw std::bad_alloc();
}
void* operator new(std::size_t bytes, std::align_val_t alignment,
                   const std::nothrow_t& /*tag*/) noexcept {
  return counted(bytes, static_cast<std::size_t>(alignment));
}
[[gnu::noinline]] void operator delete(void* memory) noexcept { release(memory); }
[[gnu::noinline]] void operator delete(void* memory, std::size_t /*bytes*/) noexcept {
  release(memory);
}
void operator delete(void* memory, std::align_val_t /*alignment*/) noexcept { release(memory); }
// NOLINTEND(misc-new-delete-overloads,readability-inconsistent-declaration-parameter-name)
