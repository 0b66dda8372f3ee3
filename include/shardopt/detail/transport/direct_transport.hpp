#pragma once

#include <algorithm>
#include <atomic>
#include <cstddef>
#include <cstdint>
#include <limits>
#include <memory>
#include <string>
#include <utility>
#include <variant>
#include <vector>

#include "shardopt/detail/backend.hpp"
#include "shardopt/detail/transport/channel.hpp"
#include "shardopt/detail/transport/peer_memory.hpp"
#include "shardopt/detail/transport/transport.hpp"

namespace shardopt::detail {

/// What one rank shows to the ranks that can read its memory.
struct Port {
  Port(Backend& backend, const TransportNeeds& needs)
      : device(needs.device), memory(backend.allocate(Space::device, needs.shared_bytes)) {
    for (std::size_t i = 0; i < needs.max_transfers; ++i) {
      ready.push_back(backend.make_event());
      done.push_back(backend.make_event());
    }
  }

  Device device;
  Allocation memory;
  /// The transfers whose `ready` event, and whose `done` event, has been recorded.
  std::atomic<std::uint64_t> started{0};
  std::atomic<std::uint64_t> issued{0};
  /// Rings, indexed by transfer.
  std::vector<Event> ready;
  std::vector<Event> done;
};

/// For threads that can read each other's memory. Nothing is staged.
///
/// Starting a transfer only queues it. It is issued to the device, at this or a later call into
/// the library, once every rank has started it. Its input may be overwritten once every rank has
/// issued it. The counters order the host threads, and the events order the devices.
class DirectTransport final : public Transport {
 public:
  DirectTransport(Channel& channel, Backend& backend, std::vector<std::shared_ptr<Port>> ports)
      : channel_(channel),
        backend_(backend),
        ports_(std::move(ports)),
        self_(*ports_[static_cast<std::size_t>(channel.rank())]),
        queue_(self_.ready.size()),
        peers_(channel.rank(), memories_of(ports_)) {
    channel_.attach(*this);
  }
  ~DirectTransport() override { channel_.detach(*this); }

  std::byte* memory() override { return self_.memory.get(); }

  Ticket start(const ReduceScatter& transfer, Stream producer) override {
    return enqueue({transfer, channel_.announced()}, producer);
  }
  Ticket start(const AllGather& transfer, Stream producer) override {
    return enqueue({transfer, channel_.announced()}, producer);
  }

  void await_result(Ticket ticket, Stream consumer) override {
    if (ticket.number == 0) return;
    channel_.wait_until([&] { return self_.issued >= ticket.number; });
    backend_.wait(consumer, self_.done[position(ticket.number)]);
  }

  void await_release(Ticket ticket, Stream writer) override {
    if (ticket.number == 0) return;
    channel_.wait_until([&] { return slowest(&Port::issued) >= ticket.number; });
    // A later transfer may have taken the event over, but that one ends later on the same stream.
    for (const auto& port : ports_) backend_.wait(writer, port->done[position(ticket.number)]);
  }

  void drain() override {
    channel_.wait_until([&] { return self_.issued == self_.started; });
  }

  void synchronize() override {
    drain();
    backend_.synchronize();
  }

  void progress() override {
    for (std::uint64_t next = self_.issued + 1; next <= slowest(&Port::started); ++next) {
      const std::size_t at = position(next);
      if (channel_.agreed() < queue_[at].call) return;
      for (const auto& port : ports_) backend_.wait(Stream::transfer, port->ready[at]);
      std::visit([&](const auto& transfer) { issue(transfer); }, queue_[at].transfer);
      backend_.record(self_.done[at], Stream::transfer);
      publish(&Port::issued, next);
    }
  }

  void close() override { backend_.synchronize(); }

  [[nodiscard]] std::string describe_source(int source) const override {
    return "on rank " + std::to_string(source);
  }

 private:
  using Counter = std::atomic<std::uint64_t> Port::*;

  struct Queued {
    std::variant<ReduceScatter, AllGather> transfer;
    /// The transfer is only the same on all ranks if this many calls are.
    std::uint64_t call = 0;
  };

  static std::vector<const std::byte*> memories_of(
      const std::vector<std::shared_ptr<Port>>& ports) {
    std::vector<const std::byte*> memories;
    memories.reserve(ports.size());
    for (const auto& port : ports) memories.push_back(port->memory.get());
    return memories;
  }

  [[nodiscard]] std::size_t position(std::uint64_t number) const { return number % queue_.size(); }

  [[nodiscard]] std::uint64_t slowest(Counter counter) const {
    std::uint64_t least = std::numeric_limits<std::uint64_t>::max();
    for (const auto& port : ports_) least = std::min(least, ((*port).*counter).load());
    return least;
  }

  void publish(Counter counter, std::uint64_t value) {
    self_.*counter = value;
    if (slowest(counter) == value) channel_.wake();  // Only the last rank to get here ends a wait.
  }

  Ticket enqueue(const Queued& queued, Stream producer) {
    const std::uint64_t number = self_.started + 1;
    channel_.wait_until([&] { return slowest(&Port::issued) + queue_.size() >= number; });
    queue_[position(number)] = queued;
    backend_.record(self_.ready[position(number)], producer);
    publish(&Port::started, number);
    progress();
    return {number};
  }

  void issue(const ReduceScatter& transfer) { peers_.reduce(transfer); }
  void issue(const AllGather& transfer) { peers_.gather(transfer, backend_); }

  Channel& channel_;
  Backend& backend_;
  std::vector<std::shared_ptr<Port>> ports_;
  Port& self_;
  std::vector<Queued> queue_;
  PeerMemory peers_;
};

}  // namespace shardopt::detail
