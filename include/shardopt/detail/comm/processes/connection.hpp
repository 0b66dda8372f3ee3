#pragma once

#include <algorithm>
#include <array>
#include <atomic>
#include <chrono>
#include <condition_variable>
#include <cstddef>
#include <cstdint>
#include <deque>
#include <functional>
#include <map>
#include <memory>
#include <mutex>
#include <span>
#include <string>
#include <thread>
#include <utility>
#include <vector>

#include "shardopt/detail/base/require.hpp"
#include "shardopt/transport.hpp"

namespace shardopt::detail::processes {

/// A message that is to be sent or received.
struct Operation {
  std::span<std::byte> bytes;
  std::atomic<bool> done{false};
};

/// Makes the blocking calls of a trainer's Transport to one rank pollable, with a thread for each
/// direction. Messages have tags, and need no copy unless they come before their receive.
class Connection : public std::enable_shared_from_this<Connection> {
 public:
  /// `on_end` gets the cause, which is empty after a goodbye.
  Connection(std::shared_ptr<Transport> transport, int peer,
             std::function<void(std::string)> on_end)
      : transport_(std::move(transport)), peer_(peer), on_end_(std::move(on_end)) {}

  /// The threads own the connection too, since one may never return from the transport.
  void start() {
    if (peer_ == transport_->rank()) return;
    for (const auto loop : {&Connection::send_all, &Connection::receive_all}) {
      const std::lock_guard lock(mutex_);
      std::thread([self = shared_from_this(), loop] { self->run(loop); }).detach();
      ++running_;
    }
  }

  void send(int tag, std::shared_ptr<Operation> message) {
    const std::lock_guard lock(mutex_);
    if (peer_ == transport_->rank()) {
      arrived_[tag].emplace_back(message->bytes.begin(), message->bytes.end());
      message->done = true;
      return match(tag);
    }
    queue_.emplace_back(tag, std::move(message));
    changed_.notify_all();
  }

  void receive(int tag, std::shared_ptr<Operation> message) {
    const std::lock_guard lock(mutex_);
    posted_[tag].push_back(std::move(message));
    match(tag);
  }

  /// False if its message is coming in.
  bool cancel(int tag, const std::shared_ptr<Operation>& message) {
    const std::lock_guard lock(mutex_);
    return std::erase(posted_[tag], message) > 0 || message->done;
  }

  /// The other rank's threads answer the goodbye, whatever its trainer is doing.
  void say_goodbye() {
    const std::lock_guard lock(mutex_);
    is_closing_ = true;
    changed_.notify_all();
  }
  bool await_end(std::chrono::steady_clock::time_point deadline) {
    std::unique_lock lock(mutex_);
    return changed_.wait_until(lock, deadline, [&] { return running_ == 0; });
  }

 private:
  static constexpr int goodbye = -1;

  /// Comes before each message, and holds a small one.
  struct Header {
    std::int32_t tag = goodbye;
    std::uint32_t size = 0;
    std::array<std::byte, 376> bytes{};
  };

  /// Sizes differ only if the ranks disagree. They then stall, until the call log says so.
  void match(int tag) {
    auto& posted = posted_[tag];
    auto& arrived = arrived_[tag];
    for (; !posted.empty() && !arrived.empty() &&
           posted.front()->bytes.size() == arrived.front().size();
         posted.pop_front(), arrived.pop_front()) {
      std::ranges::copy(arrived.front(), posted.front()->bytes.begin());
      posted.front()->done = true;
    }
  }

  void run(void (Connection::*loop)()) {
    bool is_orderly = true;
    try {
      (this->*loop)();
    } catch (...) {
      is_orderly = false;  // The other direction may still tell the peer.
      on_end_(current_exception_text());
    }
    const std::lock_guard lock(mutex_);
    is_closing_ = is_closing_ || is_orderly;
    --running_;
    changed_.notify_all();
  }

  void send_all() {
    for (;;) {
      std::unique_lock lock(mutex_);
      changed_.wait(lock, [&] { return is_closing_ || !queue_.empty(); });
      if (queue_.empty()) break;
      const auto [tag, message] = std::move(queue_.front());
      queue_.pop_front();
      lock.unlock();
      Header header{tag, static_cast<std::uint32_t>(message->bytes.size())};
      const bool fits = header.size <= header.bytes.size();
      if (fits) std::ranges::copy(message->bytes, header.bytes.begin());
      transport_->send(peer_, std::as_bytes(std::span(&header, 1)));
      if (!fits) transport_->send(peer_, message->bytes);
      message->done = true;
    }
    const Header last;
    transport_->send(peer_, std::as_bytes(std::span(&last, 1)));
  }

  void receive_all() {
    for (Header header;;) {
      transport_->receive(peer_, std::as_writable_bytes(std::span(&header, 1)));
      if (header.tag == goodbye) return on_end_("");
      const std::shared_ptr<Operation> posted = claim(header);
      std::vector<std::byte> early(posted ? 0 : header.size);
      const std::span<std::byte> target = posted ? posted->bytes : early;
      if (header.size <= header.bytes.size()) {
        std::copy_n(header.bytes.begin(), header.size, target.begin());
      } else {
        transport_->receive(peer_, target);
      }
      const std::lock_guard lock(mutex_);
      posted ? void(posted->done = true) : arrived_[header.tag].push_back(std::move(early));
      match(header.tag);
    }
  }

  /// The receive that a message can go straight into, if there is one.
  std::shared_ptr<Operation> claim(const Header& header) {
    const std::lock_guard lock(mutex_);
    auto& posted = posted_[header.tag];
    if (posted.empty() || !arrived_[header.tag].empty() ||
        posted.front()->bytes.size() != header.size)
      return nullptr;
    std::shared_ptr<Operation> receive = std::move(posted.front());
    posted.pop_front();
    return receive;
  }

  std::shared_ptr<Transport> transport_;
  int peer_;
  std::function<void(std::string)> on_end_;
  std::mutex mutex_;
  std::condition_variable changed_;
  std::deque<std::pair<int, std::shared_ptr<Operation>>> queue_;
  // By tag.
  std::map<int, std::deque<std::shared_ptr<Operation>>> posted_;
  std::map<int, std::deque<std::vector<std::byte>>> arrived_;
  bool is_closing_ = false;
  int running_ = 0;
};

}  // namespace shardopt::detail::processes
