#pragma once

#include <algorithm>
#include <atomic>
#include <cstddef>
#include <cstdint>
#include <limits>
#include <memory>
#include <optional>
#include <span>
#include <string>
#include <utility>
#include <variant>
#include <vector>

#include "shardopt/detail/base/leak.hpp"
#include "shardopt/detail/comm/collectives.hpp"
#include "shardopt/detail/comm/gather_route.hpp"
#include "shardopt/detail/comm/process_group.hpp"
#include "shardopt/detail/comm/two_level_reduce_scatter.hpp"
#include "shardopt/detail/device/device_context.hpp"

namespace shardopt::detail {

/// How many transfers a rank has started, and how many it has issued to its device.
struct TransferCounters {
  static_assert(std::atomic<std::uint64_t>::is_always_lock_free, "locks do not cross processes");

  std::atomic<std::uint64_t> started{0};
  std::atomic<std::uint64_t> issued{0};
  /// The last all-gather whose shards from other machines are in its arena.
  std::atomic<std::uint64_t> received{0};
};

/// A rank whose shared arena this one can read. A buffer has the same offset on all ranks.
struct Peer {
  int rank = 0;
  /// It also owns the rest.
  Allocation memory;
  TransferCounters* counters = nullptr;
  /// An event for each queued transfer: `ready` once the peer's input is written, and `done` once
  /// it has its result. Empty between processes, which have no streams.
  std::span<const Event> ready{};
  std::span<const Event> done{};
  /// The first peer has it.
  Allocation common_arena{};
};

/// How an optimizer's messages reach the ranks that are no peers.
struct Channel {
  /// One for each phase of a transfer.
  static constexpr int tags = 3;

  Network* network = nullptr;
  int first_tag = 0;
  // By rank: its number in the network, and one for its machine.
  std::vector<int> addresses{};
  std::vector<int> machines{};
};

/// The collectives of threads and of processes. A rank reads its peers' buffers in place, and
/// exchanges messages with all other ranks.
///
/// Starting a transfer only queues it. It is issued to the device, at this or a later call into
/// the library, once every peer has started it and its call is agreed. Its input may be overwritten
/// once every peer has issued it. The counters order the host threads, and the events the devices.
/// Messages go out as early as they can, to overlap the trainer's work.
class QueuedCollectives final : public Collectives {
 public:
  /// `peers` include this rank. If they are all ranks, `channel` is not needed.
  QueuedCollectives(ProcessGroup& group, DeviceContext& device, std::vector<Peer> peers,
                    const CollectivesSpec& spec, Channel channel = {})
      : Collectives(std::ranges::find(peers, group.rank(), &Peer::rank)->memory),
        group_(group),
        device_(&device),
        channel_(std::move(channel)),
        peers_(std::move(peers)),
        self_(*std::ranges::find(peers_, group.rank(), &Peer::rank)),
        memories_(static_cast<std::size_t>(group.size())),
        sources_(memories_.size()),
        queue_(spec.max_transfers) {
    common_arena_ = peers_.front().common_arena;
    for (const Peer& peer : peers_)
      memories_[static_cast<std::size_t>(peer.rank)] = peer.memory.get();
    channel_.machines.resize(memories_.size());
    for (const Scope scope : {Scope::shard_group, Scope::replicas}) {
      add_route(Coordinates(group.rank(), group.size(), spec.shard_size).team(scope),
                spec.staging_of(scope));
    }
    group_.attach(*this);
  }

  ~QueuedCollectives() override {
    group_.detach(*this);
    const auto is_unfinished = [](const Queued& each) { return !each.requests.empty(); };
    if (std::ranges::any_of(queue_, is_unfinished)) leak(arena_);  // The network may still use it.
  }

  void (*adviser)(const std::byte* start, std::int64_t bytes, bool is_needed) = nullptr;
  void advise(const std::byte* start, std::int64_t bytes, bool is_needed) const override {
    if (adviser != nullptr) adviser(start, bytes, is_needed);
  }

  Work start(const ReduceScatter& transfer, Stream producer) override {
    next_in_queue().transfer = transfer;
    return publish_start(producer);
  }

  /// Sends at once. At stages 1 and 2, another rank may then use the weights while this one waits
  /// in an MPI call of the trainer's own.
  Work start(const AllGather& transfer, Stream producer) override {
    Queued& queued = next_in_queue();
    queued.transfer = transfer;
    // NOLINTNEXTLINE(*-const-cast): only sent
    auto* shard = const_cast<std::byte*>(transfer.shard);
    const std::int64_t bytes = transfer.shard_bytes;
    const auto& [team, gather, two_level] = route_of(transfer.scope);
    for (int member = 0; two_level && member < team.size; ++member) {
      if (member == team.member || gather.holders[static_cast<std::size_t>(member)] != team.member)
        continue;
      post({Message::Direction::receive, transfer.whole + (member * bytes), bytes,
            team.rank_of(member)},
           Phase::whole, queued);
    }
    for (const int member : gather.targets)
      post({Message::Direction::send, shard, bytes, team.rank_of(member)}, Phase::whole, queued);
    if (gather.has_relays) last_relay_ = self_.counters->started + 1;
    return publish_start(producer);
  }

  Work start(const AllToAll& transfer, Stream producer) override {
    Queued& queued = next_in_queue();
    queued.transfer = transfer;
    for (const auto& [sender, receiver, source, target, bytes] : transfer.parts) {
      if (memory_of(sender) == nullptr)
        post({Message::Direction::receive, memory() + target, bytes, sender}, Phase::whole, queued);
      if (memory_of(receiver) == nullptr)
        post({Message::Direction::send, memory() + source, bytes, receiver}, Phase::whole, queued);
    }
    return publish_start(producer);
  }

  void await_result(Work work, Stream consumer) override {
    wait_until([&] { return self_.counters->issued >= work.number; });
    wait_on_device(consumer, self_.done, work.number);
  }

  void await_release(Work work, Stream writer) override {
    wait_until([&] { return slowest(&TransferCounters::issued) >= work.number; });
    // A later transfer may have taken the event over, but that one ends later on the same stream.
    for (const Peer& peer : peers_) wait_on_device(writer, peer.done, work.number);
  }

  void drain() override {
    wait_until([&] { return !arena_ || self_.counters->issued == self_.counters->started; });
  }

  void synchronize() override {
    drain();
    device_->mark_end();
    group_.wait_until([&] { return device_->is_idle(); }, poll_interval);
  }

  void finish_relays() override {
    if (last_relay_ > 0) wait_until([&] { return self_.counters->received >= last_relay_; });
  }

  void progress() override {
    if (!arena_) return;
    for (std::uint64_t next = self_.counters->issued + 1; next <= self_.counters->started; ++next) {
      Queued& queued = queue_[next % queue_.size()];
      const auto go_on = [&](const auto& transfer) { return advance(transfer, queued); };
      if (!std::visit(go_on, queued.transfer)) return;
      if (!self_.done.empty()) device_->record(self_.done[next % queue_.size()], Stream::transfer);
      publish(&TransferCounters::issued, next);
    }
    if (!closed()) return;
    peers_.clear();
    arena_.reset();
    common_arena_.reset();
  }

  /// From here on transfers compute nothing. They only run to their end, so that all messages
  /// match, and then the memory goes.
  void close() override {
    device_ = nullptr;
    if (channel_.network == nullptr) return group_.detach(*this);
    if (!group_.failed()) progress();
  }
  [[nodiscard]] bool closed() const { return device_ == nullptr; }

  [[nodiscard]] Range members_in(int source, Scope scope) const override {
    const auto& two_level = routes_[static_cast<std::size_t>(scope)].two_level;
    return two_level ? two_level->ranks_in(source) : Range{source, source + 1};
  }

 private:
  using Counter = std::atomic<std::uint64_t> TransferCounters::*;

  /// Which messages are under way. It also gives their tag. Only a reduce-scatter has two.
  enum class Phase : std::uint8_t { slices, partial_sums, whole, none };

  struct Queued {
    std::variant<ReduceScatter, AllGather, AllToAll> transfer;
    /// The transfer is only the same on all ranks if this many calls are.
    std::uint64_t call = 0;
    std::vector<Network::Request> requests;
  };

  /// How the transfers of one scope travel.
  struct Route {
    Team team;
    GatherRoute gather;
    /// If some members are no peers.
    std::optional<TwoLevelReduceScatter> two_level{};
  };

  void add_route(const Team& team, const Staging& staging) {
    std::vector<int> theirs;
    std::vector<const std::byte*> memories;
    for (int member = 0; member < team.size; ++member) {
      theirs.push_back(channel_.machines[static_cast<std::size_t>(team.rank_of(member))]);
      memories.push_back(memory_of(team.rank_of(member)));
    }
    Route& route = routes_.emplace_back(Route{team, {theirs, team.member}});
    if (!route.gather.targets.empty())
      route.two_level.emplace(team.member, team.size, staging, memory(), std::move(memories));
  }

  Route& route_of(Scope scope) { return routes_[static_cast<std::size_t>(scope)]; }

  /// Null for a rank that is no peer.
  [[nodiscard]] const std::byte* memory_of(int rank) const {
    return memories_[static_cast<std::size_t>(rank)];
  }

  /// The address in a peer's arena that matches `mine` in this rank's.
  [[nodiscard]] const std::byte* on(int rank, const std::byte* mine) const {
    return memory_of(rank) + (mine - memory());
  }

  [[nodiscard]] std::uint64_t slowest(Counter counter) const {
    std::uint64_t least = std::numeric_limits<std::uint64_t>::max();
    for (const Peer& peer : peers_) least = std::min(least, (peer.counters->*counter).load());
    return least;
  }

  void publish(Counter counter, std::uint64_t value) {
    self_.counters->*counter = value;
    // Among threads, only the last rank to get here ends a wait.
    if (channel_.network != nullptr || slowest(counter) == value) group_.transport().wake();
  }

  /// Messages move only while they are polled, so they get a turn even if there is no wait.
  template <class Ready>
  void wait_until(const Ready& ready) {
    if (channel_.network != nullptr) progress();
    group_.wait_until(ready);
  }

  void wait_on_device(Stream stream, std::span<const Event> ring, std::uint64_t number) {
    if (number != 0 && !ring.empty()) device_->wait(stream, ring[number % ring.size()]);
  }

  Queued& next_in_queue() {
    const std::uint64_t number = self_.counters->started + 1;
    group_.wait_until([&] { return slowest(&TransferCounters::issued) + queue_.size() >= number; });
    Queued& queued = queue_[number % queue_.size()];
    queued.call = group_.announced();
    return queued;
  }

  Work publish_start(Stream producer) {
    const std::uint64_t number = self_.counters->started + 1;
    if (!self_.ready.empty()) device_->record(self_.ready[number % queue_.size()], producer);
    publish(&TransferCounters::started, number);
    progress();
    return {number};
  }

  void post(const Message& message, Phase phase, Queued& queued) {
    Range{0, message.bytes}.in_chunks(Network::max_message_bytes, [&](Range part) {
      queued.requests.push_back(
          channel_.network->start({message.direction, message.data + part.begin, part.size(),
                                   channel_.addresses[static_cast<std::size_t>(message.peer)]},
                                  channel_.first_tag + static_cast<int>(phase)));
    });
  }

  void enter(Phase phase, const std::vector<Message>& messages, const Team& team, Queued& queued) {
    for (const auto& [direction, data, bytes, member] : messages)
      post({direction, data, bytes, team.rank_of(member)}, phase, queued);
    phase_ = phase;
    group_.transport().wake();
  }

  /// Whether all that the oldest transfer needs next is there. Stream::transfer can then read it.
  bool inputs_ready(Queued& queued) {
    const std::uint64_t number = self_.counters->issued + 1;
    if (!queued.requests.empty() && !channel_.network->finished(queued.requests)) return false;
    if (slowest(&TransferCounters::started) < number || group_.agreed() < queued.call) return false;
    for (const Peer& peer : peers_) wait_on_device(Stream::transfer, peer.ready, number);
    return true;
  }

  // These do what they can of the oldest transfer, and return whether it has been issued.

  bool advance(const AllGather& transfer, Queued& queued) {
    const auto& [team, gather, two_level] = route_of(transfer.scope);
    if (gather.has_relays && !have_all_received(team, queued)) return false;
    if (!inputs_ready(queued)) return false;
    const std::int64_t bytes = transfer.shard_bytes;
    const bool in_place = transfer.shard == transfer.whole + (team.member * bytes);
    for (int turn = in_place ? 1 : 0; !closed() && turn < team.size; ++turn) {
      const int member = (team.member + turn) % team.size;  // Spreads the readers out.
      const int holder = gather.holders[static_cast<std::size_t>(member)];
      if (holder == team.member && turn > 0) continue;
      std::byte* part = transfer.whole + (member * bytes);
      const std::byte* source =
          on(team.rank_of(holder), in_place || holder != member ? part : transfer.shard);
      device_->copy(part, source, bytes, Stream::transfer);
      if (turn > 0) advise(source, bytes, false);
    }
    return true;
  }

  /// Tells the peers once this rank has its shards from other machines. True once all have theirs.
  bool have_all_received(const Team& team, Queued& queued) {
    const std::uint64_t number = self_.counters->issued + 1;
    if (!channel_.network->finished(queued.requests)) return false;
    if (self_.counters->received < number) publish(&TransferCounters::received, number);
    return std::ranges::all_of(peers_, [&](const Peer& peer) {
      return !team.has(peer.rank) || peer.counters->received >= number;
    });
  }

  bool advance(const AllToAll& transfer, Queued& queued) {
    if (!inputs_ready(queued)) return false;
    if (closed()) return true;
    for (const auto& [sender, receiver, source, target, bytes] : transfer.parts) {
      if (receiver == group_.rank() && memory_of(sender) != nullptr)
        device_->copy(memory() + target, memory_of(sender) + source, bytes, Stream::transfer);
    }
    return true;
  }

  bool advance(const ReduceScatter& transfer, Queued& queued) {
    auto& [team, gather, two_level] = route_of(transfer.scope);
    if (two_level) return advance_by_messages(transfer, team, *two_level, queued);
    if (!inputs_ready(queued)) return false;
    if (closed()) return true;
    const std::byte* own_slice =
        transfer.whole + (team.member * transfer.shard_elements * size_of(transfer.type));
    for (int member = 0; member < team.size; ++member)
      sources_[static_cast<std::size_t>(member)] = on(team.rank_of(member), own_slice);
    transfer.sink->receive(transfer.segment, {0, transfer.shard_elements},
                           {sources_.data(), team.size, transfer.type});
    // Smaller slices lie in buffers that the next units use again.
    const std::int64_t bytes = transfer.shard_elements * size_of(transfer.type);
    for (int member = 0; bytes >= (32 << 20) && member < team.size; ++member) {
      if (member != team.member) advise(on(team.rank_of(member), own_slice), bytes, false);
    }
    return true;
  }

  bool advance_by_messages(const ReduceScatter& transfer, const Team& team,
                           TwoLevelReduceScatter& sum, Queued& queued) {
    while (reduced_ < transfer.shard_elements) {
      const Range part{reduced_, std::min(reduced_ + sum.chunk(), transfer.shard_elements)};
      if (phase_ == Phase::none) enter(Phase::slices, sum.slices(transfer, part), team, queued);
      if (!inputs_ready(queued)) return false;
      if (phase_ == Phase::slices) {
        if (!closed()) sum.sum_slices(transfer, part, *device_);
        enter(Phase::partial_sums, sum.partial_sums(part), team, queued);
      } else {
        if (!closed()) sum.deliver(transfer, part);
        phase_ = Phase::none;
        reduced_ = part.end;
      }
    }
    reduced_ = 0;
    return true;
  }

  ProcessGroup& group_;
  DeviceContext* device_;
  Channel channel_;
  std::vector<Peer> peers_;
  const Peer& self_;
  // By rank.
  std::vector<const std::byte*> memories_;
  std::vector<const void*> sources_;
  /// A ring, indexed by transfer.
  std::vector<Queued> queue_;

  /// By scope.
  std::vector<Route> routes_;
  std::uint64_t last_relay_ = 0;
  /// How far the oldest transfer has got, if it is a reduce-scatter by messages.
  std::int64_t reduced_ = 0;
  Phase phase_ = Phase::none;
};

}  // namespace shardopt::detail
