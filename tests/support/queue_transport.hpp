#pragma once

// A whole Transport, as a model for new ones. Its ranks are threads that pass copies through
// queues, as processes would through a network.

#include <condition_variable>
#include <deque>
#include <map>
#include <mutex>
#include <set>
#include <shardopt/transport.hpp>
#include <stdexcept>

#include "support/test_optimizer.hpp"

namespace test {

struct Queues {
  /// From now on, what that rank sends is lost.
  void silence(int rank) {
    const std::lock_guard lock(mutex);
    silenced.insert(rank);
  }
  /// From now on, a wait for that rank throws.
  void unplug(int rank) {
    const std::lock_guard lock(mutex);
    unplugged.insert(rank);
    changed.notify_all();
  }

  std::mutex mutex;
  std::condition_variable changed;
  /// By sender and receiver.
  std::map<std::pair<int, int>, std::deque<Bytes>> messages;
  std::set<int> silenced;
  std::set<int> unplugged;
  std::int64_t bytes = 0;
};

class QueueTransport : public so::Transport {
 public:
  QueueTransport(std::shared_ptr<Queues> queues, int rank, int size)
      : queues_(std::move(queues)), rank_(rank), size_(size) {}

  [[nodiscard]] int rank() const override { return rank_; }
  [[nodiscard]] int size() const override { return size_; }

  void send(int to, std::span<const std::byte> bytes) override {
    const std::lock_guard lock(queues_->mutex);
    if (queues_->silenced.contains(rank_)) return;
    queues_->messages[{rank_, to}].emplace_back(bytes.begin(), bytes.end());
    queues_->bytes += std::ssize(bytes);
    queues_->changed.notify_all();
  }

  void receive(int from, std::span<std::byte> bytes) override {
    std::unique_lock lock(queues_->mutex);
    auto& queue = queues_->messages[{from, rank_}];
    queues_->changed.wait(
        lock, [&] { return !queue.empty() || queues_->unplugged.contains(from) || is_cancelled_; });
    if (queue.empty()) throw std::runtime_error("the cable is out");
    std::ranges::copy(queue.front(), bytes.begin());
    queue.pop_front();
  }

  bool cancel() noexcept override {
    const std::lock_guard lock(queues_->mutex);
    is_cancelled_ = true;
    queues_->changed.notify_all();
    return true;
  }

 private:
  std::shared_ptr<Queues> queues_;
  int rank_;
  int size_;
  bool is_cancelled_ = false;
};

/// The threads' own group only starts them. The first `local` ranks share a machine, and each other
/// one has its own.
inline void run_over_queues(int size, int local, const std::function<void(so::Group&)>& body,
                            const std::shared_ptr<Queues>& network = std::make_shared<Queues>()) {
  run_ranks(size, [&](so::Group& threads) {
    const int rank = threads.rank();
    const so::TransportOptions options{.shared_memory = rank < local,
                                       .timeout = std::chrono::minutes(1)};
    so::Group group =
        so::make_group(std::make_shared<QueueTransport>(network, rank, size), options);
    body(group);
  });
}

}  // namespace test
