#pragma once

// The definitions for <shardopt/transport.hpp>.

#include <algorithm>
#include <chrono>
#include <cstddef>
#include <map>
#include <memory>
#include <mutex>
#include <optional>
#include <string>
#include <utility>

#include "shardopt/detail/comm/host_connector.hpp"
#include "shardopt/detail/comm/processes/connection.hpp"
#include "shardopt/detail/comm/processes/process_transport.hpp"
#include "shardopt/transport.hpp"

namespace shardopt {
namespace detail::processes {

/// The Network over a trainer's Transport. A connection starts when it is first used.
// NOLINTNEXTLINE(misc-multiple-inheritance)
class OwnNetwork final : public Network, public std::enable_shared_from_this<OwnNetwork> {
 public:
  explicit OwnNetwork(std::shared_ptr<Transport> transport) : transport_(std::move(transport)) {}

  Request start(const Message& message, int tag) override {
    const auto operation = std::make_shared<Operation>();
    operation->bytes = {message.data, static_cast<std::size_t>(message.bytes)};
    const std::lock_guard lock(mutex_);
    Connection& connection = connection_to(message.peer);
    started_[++last_request_] = {operation, &connection, tag};
    message.direction == Message::Direction::send ? connection.send(tag, operation)
                                                  : connection.receive(tag, operation);
    return last_request_;
  }

  bool test(Request request) override {
    const std::lock_guard lock(mutex_);
    return started_.at(request).operation->done && started_.erase(request) > 0;
  }

  bool cancel(Request request) override {
    const std::lock_guard lock(mutex_);
    const auto [operation, connection, tag] = started_.extract(request).mapped();
    return connection->cancel(tag, operation);
  }

  /// A rank's last words may take a longer way than the end of its connection, so they get a
  /// moment.
  std::optional<Ending> ending() override {
    const std::lock_guard lock(mutex_);
    if (!ending_ || Clock::now() < ended_at_ + std::chrono::milliseconds(200)) return std::nullopt;
    return ending_;
  }

  [[nodiscard]] bool is_thread_safe() const override { return true; }

  void close(bool /*is_orderly*/) noexcept override {
    const auto have_ended = [&] {
      const Clock::time_point deadline = Clock::now() + std::chrono::seconds(2);
      return std::ranges::all_of(
          connections_, [&](const auto& each) { return each.second->await_end(deadline); });
    };
    for (const auto& [rank, connection] : connections_) connection->say_goodbye();
    if (!have_ended() && transport_->cancel()) have_ended();
  }

 private:
  struct Started {
    std::shared_ptr<Operation> operation;
    Connection* connection = nullptr;
    int tag = 0;
  };

  Connection& connection_to(int rank) {
    if (const auto found = connections_.find(rank); found != connections_.end())
      return *found->second;
    const auto on_end = [rank, weak = weak_from_this()](std::string cause) {
      const std::shared_ptr<OwnNetwork> self = weak.lock();
      if (!self) return;
      const std::lock_guard lock(self->mutex_);
      if (self->ending_) return;
      self->ending_ = {rank, std::move(cause)};
      self->ended_at_ = Clock::now();
    };
    const auto made = std::make_shared<Connection>(transport_, rank, on_end);
    (connections_[rank] = made)->start();
    return *made;
  }

  std::shared_ptr<Transport> transport_;
  std::mutex mutex_;
  std::map<int, std::shared_ptr<Connection>> connections_;
  std::map<Request, Started> started_;
  Request last_request_ = 0;
  std::optional<Ending> ending_;
  Clock::time_point ended_at_;
};

}  // namespace detail::processes

SHARDOPT_FUNC Group make_group(std::shared_ptr<Transport> transport,
                               const TransportOptions& options) {
  using namespace detail::processes;
  if (!transport) detail::fail("make_group: the transport is null");
  const int rank = transport->rank();
  const int size = transport->size();
  if (rank < 0 || rank >= size)
    detail::fail("make_group: the transport has rank {} of {}", rank, size);
  detail::require_positive("the timeout in seconds", options.timeout.count());
  return detail::HostConnector::make_group(ProcessTransport::make_group(
      std::make_shared<OwnNetwork>(std::move(transport)), rank, size,
      {.has_neighbours = options.shared_memory, .trims_resident_size = true},
      detail::Call("make_group"), options.timeout, options.while_waiting));
}

}  // namespace shardopt
