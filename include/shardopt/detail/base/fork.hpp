#pragma once

#include <pthread.h>

#include <atomic>

namespace shardopt::detail {

/// Tells the process that made an object from its forked children. Those have none of its threads,
/// files or state, so a destructor must do nothing there.
class ForkGuard {
 public:
  ForkGuard() {
    [[maybe_unused]] static const int watching = pthread_atfork(nullptr, nullptr, [] { ++forks; });
  }

  [[nodiscard]] bool is_forked() const { return forks_ != forks; }

 private:
  static inline std::atomic<int> forks{0};

  int forks_ = forks;
};

}  // namespace shardopt::detail
