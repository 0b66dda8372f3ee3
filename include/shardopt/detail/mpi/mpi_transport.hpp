#pragma once

#include <mpi.h>

#include <algorithm>
#include <atomic>
#include <cstddef>
#include <cstdint>
#include <string>
#include <utility>
#include <variant>
#include <vector>

#include "shardopt/detail/mpi/mpi_calls.hpp"
#include "shardopt/detail/mpi/shared_window.hpp"
#include "shardopt/detail/transport/channel.hpp"
#include "shardopt/detail/transport/exchange.hpp"
#include "shardopt/detail/transport/peer_memory.hpp"
#include "shardopt/detail/transport/transport.hpp"

namespace shardopt::detail::mpi {

/// Moves tensors in host memory between processes. A rank reads its neighbours' buffers in place,
/// and exchanges messages with all other ranks.
///
/// Transfers finish in order, during calls into the library. Their messages go out as early as they
/// can, to overlap the trainer's work, but nothing that arrives is used before its call is agreed.
class MpiTransport final : public Transport {
 public:
  /// `near` has this rank's segment, and those that it can read. `comm` is for this transport
  /// alone.
  MpiTransport(Channel& channel, Backend& backend, MPI_Comm comm, std::vector<Segment> near,
               const TransportNeeds& needs)
      : channel_(channel),
        backend_(&backend),
        comm_(comm),
        near_(std::move(near)),
        self_(*std::ranges::find(near_, channel.rank(), &Segment::rank)),
        peers_(channel.rank(), memories_by_rank(near_, channel.size())),
        exchange_(channel.rank(), channel.size(), needs.staging, self_.memory(), peers_.by_rank()),
        queue_(needs.max_transfers) {}

  std::byte* memory() override { return self_.memory(); }

  Ticket start(const ReduceScatter& transfer, Stream /*producer*/) override {
    next_in_queue().transfer = transfer;
    return publish_start();
  }

  /// Sends at once. At stages 1 and 2, another rank may then use the weights while this one waits
  /// in an MPI call of the trainer's own.
  Ticket start(const AllGather& transfer, Stream /*producer*/) override {
    Queued& queued = next_in_queue();
    queued.transfer = transfer;
    for (int turn = 1; turn < channel_.size(); ++turn) {
      const int peer = (channel_.rank() + turn) % channel_.size();
      if (peers_.reaches(peer)) continue;
      // NOLINTNEXTLINE(*-const-cast): only sent
      auto* shard = const_cast<std::byte*>(transfer.shard);
      const std::int64_t bytes = transfer.shard_bytes;
      post({Message::Direction::receive, transfer.whole + (peer * bytes), bytes, peer},
           Phase::gather, queued);
      post({Message::Direction::send, shard, bytes, peer}, Phase::gather, queued);
    }
    return publish_start();
  }

  void await_result(Ticket ticket, Stream /*consumer*/) override {
    progress();
    channel_.wait_until([&] { return finished_ >= ticket.number; });
  }

  void await_release(Ticket ticket, Stream /*writer*/) override {
    progress();
    channel_.wait_until([&] { return slowest(&Counters::finished) >= ticket.number; });
  }

  void drain() override { await_result({started_}, Stream::transfer); }
  void synchronize() override { drain(); }

  void progress() override {
    while (finished_ < started_) {
      Queued& queued = queue_[(finished_ + 1) % queue_.size()];
      if (!std::visit([&](const auto& transfer) { return advance(transfer, queued); },
                      queued.transfer))
        return;
      self_.counters->finished = ++finished_;
      channel_.wake();
    }
  }

  /// From here on transfers compute nothing. They only run to their end, so that all messages
  /// match.
  void close() override { backend_ = nullptr; }
  [[nodiscard]] bool closed() const { return backend_ == nullptr; }

  [[nodiscard]] std::string describe_source(int source) const override {
    return peers_.reaches_all() ? formatted("on rank {}", source)
                                : exchange_.describe_source(source);
  }

 private:
  /// Which messages are under way. Each kind has its own tags, and matches in order.
  enum class Phase : std::uint8_t { none, slices, partial_sums, gather };

  struct Queued {
    std::variant<ReduceScatter, AllGather> transfer;
    /// The transfer is only the same on all ranks if this many calls are.
    std::uint64_t call = 0;
    std::vector<MPI_Request> requests;
  };

  /// Far below what an `int` can count.
  static constexpr std::int64_t message_bytes = std::int64_t{32} << 20U;

  static std::vector<const std::byte*> memories_by_rank(const std::vector<Segment>& near,
                                                        int ranks) {
    std::vector<const std::byte*> memories(static_cast<std::size_t>(ranks));
    for (const Segment& segment : near)
      memories[static_cast<std::size_t>(segment.rank)] = segment.memory();
    return memories;
  }

  [[nodiscard]] std::uint64_t slowest(std::atomic<std::uint64_t> Counters::* counter) const {
    std::uint64_t least = started_;
    for (const Segment& segment : near_)
      least = std::min(least, (segment.counters->*counter).load());
    return least;
  }

  Queued& next_in_queue() {
    channel_.wait_until([&] { return started_ < finished_ + queue_.size(); });
    Queued& queued = queue_[(started_ + 1) % queue_.size()];
    queued.call = channel_.announced();
    return queued;
  }

  Ticket publish_start() {
    self_.counters->started = ++started_;
    channel_.wake();
    progress();
    return {started_};
  }

  void post(const Message& message, Phase phase, Queued& queued) {
    Extent{0, message.bytes}.in_chunks(message_bytes, [&](Extent part) {
      std::byte* data = message.data + part.begin;
      const auto bytes = static_cast<int>(part.size());
      // With the size in the tag, ranks that disagree stall until the call log names their calls,
      // instead of failing on a message that is too long. MPI has tags up to 32767 at least.
      const int tag = (4 * (bytes % 8191)) + static_cast<int>(phase);
      MPI_Request& request = queued.requests.emplace_back(MPI_REQUEST_NULL);
      message.direction == Message::Direction::send
          ? check(MPI_Isend(data, bytes, MPI_BYTE, message.peer, tag, comm_, &request), "MPI_Isend")
          : check(MPI_Irecv(data, bytes, MPI_BYTE, message.peer, tag, comm_, &request),
                  "MPI_Irecv");
    });
  }

  void enter(Phase phase, const std::vector<Message>& messages, Queued& queued) {
    for (const Message& message : messages) post(message, phase, queued);
    phase_ = phase;
    channel_.wake();
  }

  /// Whether all that the first transfer needs next is there, from near and far.
  bool inputs_ready(Queued& queued) {
    return all_complete(queued.requests) && slowest(&Counters::started) > finished_ &&
           channel_.agreed() >= queued.call;
  }

  // These do what they can of the first transfer, and return whether it is finished.

  bool advance(const AllGather& transfer, Queued& queued) {
    if (!inputs_ready(queued)) return false;
    if (!closed()) peers_.gather(transfer, *backend_);
    return true;
  }

  bool advance(const ReduceScatter& transfer, Queued& queued) {
    if (peers_.reaches_all()) return reduce_in_place(transfer, queued);
    while (reduced_ < transfer.shard_elements) {
      const Extent part{reduced_, std::min(reduced_ + exchange_.chunk(), transfer.shard_elements)};
      if (phase_ == Phase::none) enter(Phase::slices, exchange_.slices(transfer, part), queued);
      if (!inputs_ready(queued)) return false;
      if (phase_ == Phase::slices) {
        if (!closed()) exchange_.sum_slices(transfer, part, *backend_);
        enter(Phase::partial_sums, exchange_.partial_sums(part), queued);
      } else {
        if (!closed()) exchange_.deliver(transfer, part);
        phase_ = Phase::none;
        reduced_ = part.end;
      }
    }
    reduced_ = 0;
    return true;
  }

  bool reduce_in_place(const ReduceScatter& transfer, Queued& queued) {
    if (!inputs_ready(queued)) return false;
    if (!closed()) peers_.reduce(transfer);
    return true;
  }

  Channel& channel_;
  Backend* backend_;
  MPI_Comm comm_;
  std::vector<Segment> near_;
  Segment self_;
  PeerMemory peers_;
  Exchange exchange_;
  /// A ring, indexed by transfer.
  std::vector<Queued> queue_;
  std::uint64_t started_ = 0;
  std::uint64_t finished_ = 0;
  // How far the first transfer has got, if it is an exchange.
  std::int64_t reduced_ = 0;
  Phase phase_ = Phase::none;
};

}  // namespace shardopt::detail::mpi
