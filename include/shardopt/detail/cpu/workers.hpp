#pragma once

#include <algorithm>
#include <atomic>
#include <condition_variable>
#include <cstdint>
#include <mutex>
#include <system_error>
#include <thread>
#include <vector>

#include "shardopt/detail/cpu/float_mode.hpp"
#include "shardopt/detail/extent.hpp"
#include "shardopt/detail/require.hpp"

namespace shardopt::detail {

/// Shares a loop between the calling thread and `threads - 1` others, which sleep between loops.
class Workers {
 public:
  explicit Workers(int threads) {
    try {
      for (int i = 1; i < threads; ++i) helpers_.emplace_back([this] { serve(); });
    } catch (const std::system_error& error) {
      stop();
      fail<DeviceError>("cannot start {} threads ({}): lower Options::threads", threads,
                        error.what());
    } catch (...) {
      stop();
      throw;
    }
  }
  Workers(const Workers&) = delete;
  Workers& operator=(const Workers&) = delete;
  ~Workers() { stop(); }

  /// Calls `body`, which must not throw, with parts of [0, count). Parts start on multiples of
  /// `batch`. Returns when all are done.
  template <class Body>
  void run(std::int64_t count, std::int64_t batch, const Body& body) {
    if (helpers_.empty() || count < 2 * batch) {
      body(Extent{0, count});
    } else {
      share({count, batch, &body,
             [](const void* erased, Extent part) { (*static_cast<const Body*>(erased))(part); }});
    }
  }

 private:
  struct Loop {
    std::int64_t count = 0;
    std::int64_t batch = 1;
    const void* body = nullptr;
    void (*call)(const void* body, Extent part) = nullptr;
  };

  void share(const Loop& loop) {
    std::unique_lock lock(mutex_);
    loop_ = &loop;
    next_ = 0;
    lock.unlock();
    work_ready_.notify_all();
    take_batches(loop);
    lock.lock();
    loop_ = nullptr;
    helpers_idle_.wait(lock, [&] { return busy_ == 0; });
  }

  void take_batches(const Loop& loop) {
    for (;;) {
      const std::int64_t begin = next_.fetch_add(loop.batch);
      if (begin >= loop.count) return;
      loop.call(loop.body, {begin, std::min(begin + loop.batch, loop.count)});
    }
  }

  void serve() {
    const DefaultFloatMode ieee;
    std::unique_lock lock(mutex_);
    for (;;) {
      work_ready_.wait(lock,
                       [&] { return stopping_ || (loop_ != nullptr && next_ < loop_->count); });
      if (stopping_) return;
      const Loop& loop = *loop_;
      ++busy_;
      lock.unlock();
      take_batches(loop);
      lock.lock();
      if (--busy_ == 0) helpers_idle_.notify_one();
    }
  }

  void stop() {
    {
      const std::lock_guard lock(mutex_);
      stopping_ = true;
    }
    work_ready_.notify_all();
    for (std::thread& helper : helpers_) helper.join();
  }

  std::mutex mutex_;
  std::condition_variable work_ready_;
  std::condition_variable helpers_idle_;
  const Loop* loop_ = nullptr;
  std::atomic<std::int64_t> next_{0};
  int busy_ = 0;
  bool stopping_ = false;
  std::vector<std::thread> helpers_;
};

}  // namespace shardopt::detail
