#pragma once

// counted_heap.cpp replaces operator new for the program that links it.

#include <atomic>
#include <cstddef>
#include <cstdint>

namespace test {

/// All that this thread has asked for.
inline thread_local std::int64_t allocated_bytes = 0;
/// Of all threads.
inline std::atomic<std::int64_t> live_allocations = 0;

/// Which of a thread's allocations fail.
struct Shortage {
  /// This many succeed first.
  std::int64_t after = 0;
  /// All later ones fail too.
  bool lasting = false;
  /// Smaller ones do not count, and succeed.
  std::size_t least_bytes = 0;
  bool has_struck = false;
};

inline thread_local Shortage* current_shortage = nullptr;

/// Puts this thread under a shortage, or under none, for its lifetime.
class UnderShortage {
 public:
  explicit UnderShortage(Shortage* shortage) : before_(current_shortage) {
    current_shortage = shortage;
  }
  UnderShortage(const UnderShortage&) = delete;
  UnderShortage& operator=(const UnderShortage&) = delete;
  ~UnderShortage() { current_shortage = before_; }

 private:
  Shortage* before_;
};

/// A figure in kB from /proc/self/status, such as "VmRSS:", in bytes.
std::int64_t process_bytes(const char* field);

}  // namespace test
