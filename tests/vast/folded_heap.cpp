// Replaces the operator new of the library's arenas, so that tens of GiB fit in less than one.
//
// Only the memory near each multiple of 2 GiB from an arena's start is its own. All the rest is the
// same few pages, mapped again and again, and must hold nothing but zeros.

#include <sys/mman.h>
#include <unistd.h>

#include <cstddef>
#include <new>

namespace {

constexpr std::size_t piece = std::size_t{8} << 20U;
constexpr std::size_t period = std::size_t{2} << 30U;
/// Holds the size, and keeps the arena aligned.
constexpr std::size_t prefix = 4096;

bool is_own(std::size_t offset) { return (offset + piece) % period < 4 * piece; }

}  // namespace

// NOLINTBEGIN(misc-new-delete-overloads,readability-inconsistent-declaration-parameter-name)
void* operator new(std::size_t bytes, std::align_val_t /*at_most_a_hint*/,
                   const std::nothrow_t& /*tag*/) noexcept {
  constexpr int access = PROT_READ | PROT_WRITE;
  static const int common = memfd_create("folded", 0);
  void* start =
      mmap(nullptr, prefix + bytes, access, MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE, -1, 0);
  if (start == MAP_FAILED || ftruncate(common, piece) != 0) return nullptr;
  *static_cast<std::size_t*>(start) = prefix + bytes;
  std::byte* arena = static_cast<std::byte*>(start) + prefix;
  for (std::size_t offset = 0; offset + piece <= bytes; offset += piece) {
    if (is_own(offset)) continue;
    if (mmap(arena + offset, piece, access, MAP_SHARED | MAP_FIXED | MAP_POPULATE, common, 0) ==
        MAP_FAILED) {
      return nullptr;
    }
  }
  return arena;
}

void operator delete(void* arena, std::align_val_t /*alignment*/) noexcept {
  void* start = static_cast<std::byte*>(arena) - prefix;
  munmap(start, *static_cast<std::size_t*>(start));
}
// NOLINTEND(misc-new-delete-overloads,readability-inconsistent-declaration-parameter-name)
