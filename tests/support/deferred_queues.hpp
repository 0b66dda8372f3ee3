#pragma once

#include <cstdint>
#include <deque>
#include <functional>
#include <list>
#include <mutex>
#include <utility>

namespace test {

enum class WorkOrder : std::uint8_t {
  /// Runs only what the host's wait needs. Shows a result that is read too early.
  lazy,
  /// Runs the newest work that may run. Shows a buffer that is overwritten too early.
  newest_first,
};

/// Streams whose work runs only while a host thread waits, and then in a hostile order.
class DeferredQueues {
 public:
  struct Queue;

  /// Reached once `queue` has done this much work.
  struct Mark {
    Queue* queue = nullptr;
    std::uint64_t count = 0;

    [[nodiscard]] bool reached() const { return queue == nullptr || queue->done >= count; }
  };

  struct Work {
    std::uint64_t age = 0;
    /// Empty for a wait.
    std::function<void()> run;
    Mark after;
  };

  struct Queue {
    std::deque<Work> pending;
    std::uint64_t done = 0;
  };

  explicit DeferredQueues(WorkOrder order) : order_(order) {}

  Queue& add_queue() {
    const std::lock_guard lock(mutex_);
    return queues_.emplace_back();
  }

  void push(Queue& queue, std::function<void()> run) {
    const std::lock_guard lock(mutex_);
    queue.pending.push_back({++clock_, std::move(run), {}});
  }

  void record(Mark& event, Queue& queue) {
    const std::lock_guard lock(mutex_);
    event = {&queue, queue.done + queue.pending.size()};
  }

  void wait(Queue& queue, const Mark& event) {
    const std::lock_guard lock(mutex_);
    if (!event.reached()) queue.pending.push_back({++clock_, {}, event});
  }

  void run_until(const Mark& event) {
    const std::lock_guard lock(mutex_);
    while (!event.reached()) {
      pop(order_ == WorkOrder::lazy ? needed_by(*event.queue) : newest());
    }
  }

  void drain(Queue& queue) {
    Mark end;
    record(end, queue);
    run_until(end);
  }

 private:
  static void pop(Queue& queue) {
    if (queue.pending.front().run) queue.pending.front().run();
    queue.pending.pop_front();
    ++queue.done;
  }

  static Queue& needed_by(Queue& wanted) {
    Queue* queue = &wanted;
    while (!queue->pending.front().after.reached()) queue = queue->pending.front().after.queue;
    return *queue;
  }

  Queue& newest() {
    Queue* best = nullptr;
    for (Queue& queue : queues_) {
      if (queue.pending.empty() || !queue.pending.front().after.reached()) continue;
      if (!queue.pending.front().run) return queue;  // Passing a wait is free.
      if (best == nullptr || queue.pending.front().age > best->pending.front().age) best = &queue;
    }
    return *best;  // NOLINT(clang-analyzer-core.*): waits only look back, so some queue can run
  }

  WorkOrder order_;
  std::mutex mutex_;
  std::list<Queue> queues_;
  std::uint64_t clock_ = 0;
};

}  // namespace test
