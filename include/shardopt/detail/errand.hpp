#pragma once

#include <exception>
#include <functional>
#include <thread>
#include <utility>

#include "shardopt/detail/formatted.hpp"
#include "shardopt/detail/require.hpp"
#include "shardopt/detail/transport/channel.hpp"

namespace shardopt::detail {

/// The background save of one optimizer. The work must touch neither the group nor the device.
class Errand {
 public:
  explicit Errand(Channel& channel) : channel_(channel) {}
  Errand(const Errand&) = delete;
  Errand& operator=(const Errand&) = delete;

  /// A failure that nobody asked about fails the group, so that it cannot pass unseen.
  ~Errand() {
    try {
      finish();
    } catch (...) {
      channel_.fail_with([&] {
        return formatted("the background save of rank {} failed: {}", channel_.rank(),
                         current_exception_text());
      });
    }
  }

  /// The work before must have been finished.
  void start(std::function<void()> work) {
    thread_ = std::thread([this, work = std::move(work)] {
      try {
        work();
      } catch (...) {
        failure_ = std::current_exception();
      }
    });
  }

  /// Waits for the work, if there is any, and throws what it threw.
  void finish() {
    if (thread_.joinable()) thread_.join();
    if (failure_) std::rethrow_exception(std::exchange(failure_, nullptr));
  }

 private:
  Channel& channel_;
  std::thread thread_;
  std::exception_ptr failure_;
};

}  // namespace shardopt::detail
