#pragma once

// Ranks as processes that the trainer connects itself.

#include <chrono>
#include <cstddef>
#include <functional>
#include <memory>
#include <span>

#include "shardopt/detail/base/portability.hpp"
#include "shardopt/group.hpp"

namespace shardopt {

/// Carries bytes from one rank to another, by whatever the trainer has. The library builds its
/// collectives, its timeout and its errors on these two calls.
///
/// They may block for as long as they like, and must not time out while the other rank lives. They
/// are called on the library's threads, several at once, but only one for each peer and direction.
/// Each throws a std::exception if it cannot go on, as when the other rank has died.
class Transport {
 public:
  Transport() = default;
  Transport(const Transport&) = delete;
  Transport& operator=(const Transport&) = delete;
  virtual ~Transport() = default;

  [[nodiscard]] virtual int rank() const = 0;
  [[nodiscard]] virtual int size() const = 0;

  /// Messages from one rank to another arrive in order. None is empty, or larger than 32 MiB.
  virtual void send(int to, std::span<const std::byte> bytes) = 0;
  /// `bytes` has the size of the next message.
  virtual void receive(int from, std::span<std::byte> bytes) = 0;

  /// When the group ends, and a rank does not answer: makes the calls that are still blocked throw.
  /// False if it cannot. Their threads and buffers then stay until the process ends.
  virtual bool cancel() noexcept { return false; }
};

struct TransportOptions {
  /// Ranks on one machine read each other's memory, and use the transport only to find each other.
  /// A rank that turns it off counts as a machine of its own.
  bool shared_memory = true;
  /// As `Group::set_timeout`, and it also bounds `make_group`.
  std::chrono::duration<double> timeout = std::chrono::minutes(10);
  /// Called on the trainer's thread about every 50 ms of a long wait. If it throws, the group
  /// fails.
  std::function<void()> while_waiting{};
};

/// Collective. A group of the ranks that `transport` connects, which nothing else may use. For
/// GPUs, make a `cuda::Group` over it. The end of the group and its last optimizer is collective,
/// but if an exception ends it, the other ranks get a GroupError. Throws GroupError.
SHARDOPT_STD_LAYOUT Group make_group(std::shared_ptr<Transport> transport,
                                     const TransportOptions& options = {});

}  // namespace shardopt

#ifndef SHARDOPT_COMPILED
#include "shardopt/detail/comm/processes/transport_impl.hpp"
#endif
