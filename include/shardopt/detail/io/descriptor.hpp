#pragma once

#include <pthread.h>
#include <unistd.h>

#include <array>
#include <atomic>
#include <cstddef>
#include <utility>

#include "shardopt/detail/base/fork.hpp"

namespace shardopt::detail {

/// An open file or socket. A forked child closes it at once, since the child's copy would keep a
/// lock or a connection alive, and so hide the parent's death.
class Descriptor {
 public:
  explicit Descriptor(int number = -1) : number_(number) {
    [[maybe_unused]] static const int watching = pthread_atfork(nullptr, nullptr, close_all);
    mark(true);
  }
  Descriptor(Descriptor&& other) noexcept { *this = std::move(other); }
  Descriptor& operator=(Descriptor&& other) noexcept {
    std::swap(number_, other.number_);
    std::swap(guard_, other.guard_);
    return *this;
  }
  ~Descriptor() { close(); }

  /// Negative if there is none.
  [[nodiscard]] int get() const { return guard_.is_forked() ? -1 : number_; }

  /// As the system's.
  int close() {
    if (get() < 0) return 0;
    mark(false);
    return ::close(std::exchange(number_, -1));
  }

 private:
  static inline std::array<std::atomic<bool>, 1U << 16U> is_open;

  static void close_all() {
    for (int number = 0; std::atomic<bool> & each : is_open) {
      if (each && each.exchange(false)) ::close(number);
      ++number;
    }
  }

  void mark(bool open) const {
    const auto index = static_cast<std::size_t>(number_);
    if (index < is_open.size()) is_open[index] = open;
  }

  int number_ = -1;
  ForkGuard guard_;
};

}  // namespace shardopt::detail
