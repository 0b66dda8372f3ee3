#pragma once

#include <algorithm>
#include <array>
#include <atomic>
#include <chrono>
#include <condition_variable>
#include <cstddef>
#include <cstdint>
#include <cstring>
#include <memory>
#include <mutex>
#include <span>
#include <thread>
#include <utility>
#include <vector>

#include "shardopt/detail/comm/queued_collectives.hpp"
#include "shardopt/detail/comm/together.hpp"
#include "shardopt/detail/device/host_memory.hpp"

namespace shardopt::detail {

/// The wake-ups that the ranks of one process share, in all their groups.
struct ThreadSignals {
  std::mutex mutex;
  std::condition_variable woken;
  std::atomic<std::uint64_t> wakeups{0};
  std::atomic<int> sleepers{0};
};

/// All that the ranks of a group share. They pass copies, never pointers to their own stacks, so
/// any of them may leave at any time.
struct ThreadWorld {
  /// One merge or gather.
  struct Round {
    AsyncTransport::Request number = 0;
    int arrived = 0;
    bool is_merge = false;
    CallRange calls;
    /// Its number, once it has a result.
    std::atomic<AsyncTransport::Request> finished{0};
  };

  ThreadWorld(int size, std::shared_ptr<ThreadSignals> the_signals)
      : signals(std::move(the_signals)), objects(static_cast<std::size_t>(size)) {
    for (int rank = 0; rank < size; ++rank)
      responders.push_back(std::make_shared<Responder>(rank, size));
  }

  std::shared_ptr<ThreadSignals> signals;
  std::vector<std::shared_ptr<Responder>> responders;
  std::mutex mutex;
  /// One rank may be that many merges ahead of another, which has as many results to read.
  std::vector<Round> rounds = std::vector<Round>(2 * AsyncTransport::max_merges);
  /// Gathers alternate between two halves: round r + 1 ends only once all have read round r.
  Allocation gathered = allocate_untouched(2 * AsyncTransport::max_gather_bytes);
  std::vector<std::weak_ptr<void>> objects;
};

/// Ranks that are threads. A notice is heard at once, on its sender's thread.
class ThreadTransport final : public AsyncTransport {
 public:
  ThreadTransport(std::shared_ptr<ThreadWorld> world, int rank, int cores)
      : AsyncTransport({.rank = rank,
                        .size = static_cast<int>(world->responders.size()),
                        .peers = static_cast<int>(world->responders.size()),
                        .cores = cores},
                       world->responders[static_cast<std::size_t>(rank)]),
        world_(std::move(world)),
        signals_(*world_->signals) {}

  Request start_merge(const CallRange& calls) override { return arrive(&calls); }

  Request start_gather(std::span<const std::byte> mine, std::int64_t offset,
                       std::int64_t /*size*/) override {
    std::ranges::copy(mine, half_of(started_ + 1) + offset);
    return arrive(nullptr);
  }

  bool test(Request request, std::span<std::byte> result) override {
    const ThreadWorld::Round& round = round_of(request);
    if (round.finished != request) return false;
    std::memcpy(result.data(), round.is_merge ? &round.calls : static_cast<void*>(half_of(request)),
                result.size());
    return true;
  }

  // NOLINTBEGIN(misc-no-recursion): a reply gets no reply
  void tell(const Notice& notice, std::span<const std::byte> payload) override {
    const auto reply = [&](const Notice& its, std::span<const std::byte> bytes) {
      tell(its, bytes);
    };
    if (notice.to != Notice::everyone)
      return world_->responders[static_cast<std::size_t>(notice.to)]->hear(notice, payload, reply);
    for (const auto& each : world_->responders) each->hear(notice, payload, reply);
    wake();
  }
  // NOLINTEND(misc-no-recursion)

  std::shared_ptr<Collectives> connect(ProcessGroup& group, const Call& call, DeviceContext& device,
                                       const CollectivesSpec& spec) override {
    std::shared_ptr<Shown> mine;
    allocate_together(group, call, [&] {
      mine = std::make_shared<Shown>(device, spec);
      if (group.rank() == 0 && spec.common_bytes > 0)
        mine->common = device.allocate(Space::device, spec.common_bytes);
    });
    const std::vector<std::shared_ptr<Shown>> all = share(group, call, mine);
    std::vector<Peer> peers;
    group.failing_together([&] {
      for (int from = 0; const auto& peer : all) {
        device.reach(peer->device);
        peers.push_back({from++,
                         {peer, peer->memory.get()},
                         &peer->counters,
                         peer->ready,
                         peer->done,
                         peer->common});
      }
    });
    return std::make_shared<QueuedCollectives>(group, device, std::move(peers), spec);
  }

  std::shared_ptr<ProcessGroup> split(ProcessGroup& group, const Call& call,
                                      const std::vector<int>& members) override {
    const int place = group.place_in(members);
    const auto count = static_cast<int>(members.size());
    const auto made = place == 0 ? std::make_shared<ThreadWorld>(count, world_->signals) : nullptr;
    const auto world = share(group, call, made)[static_cast<std::size_t>(members.front())];
    auto child =
        group.make_child(std::make_unique<ThreadTransport>(world, place, placement.cores), members);
    group.join(*child);
    return child;
  }

  void wake() override {
    ++signals_.wakeups;
    if (signals_.sleepers == 0) return;
    std::unique_lock(signals_.mutex).unlock();  // A sleeper is now either waiting, or yet to check.
    signals_.woken.notify_all();
  }
  std::uint64_t wakeups() override { return signals_.wakeups; }

  void sleep(std::uint64_t seen, Clock::time_point deadline) override {
    // With a core for each rank, a short poll saves the cost of being woken.
    const Clock::time_point poll_until = Clock::now() + std::chrono::microseconds(50);
    while (placement.cores > 0 && Clock::now() < poll_until) {
      if (wakeups() != seen || Clock::now() >= deadline) return;
      std::this_thread::yield();
    }
    std::unique_lock lock(signals_.mutex);
    ++signals_.sleepers;
    signals_.woken.wait_until(lock, deadline, [&] { return wakeups() != seen; });
    --signals_.sleepers;
  }

 private:
  /// What one thread's optimizer shows to the others.
  struct Shown {
    Shown(DeviceContext& context, const CollectivesSpec& spec)
        : device(spec.device), memory(context.allocate(Space::device, spec.shared_bytes)) {
      for (std::size_t i = 0; i < spec.max_transfers; ++i) {
        ready.push_back(context.make_event());
        done.push_back(context.make_event());
      }
    }

    Device device;
    Allocation memory;
    Allocation common;
    TransferCounters counters;
    std::vector<Event> ready;
    std::vector<Event> done;
  };

  ThreadWorld::Round& round_of(Request number) {
    return world_->rounds[number % world_->rounds.size()];
  }
  std::byte* half_of(Request number) {
    return world_->gathered.get() + (number % 2 * max_gather_bytes);
  }

  /// A merge ends at the first difference, without the ranks that are yet to come.
  Request arrive(const CallRange* calls) {
    ThreadWorld::Round& round = round_of(++started_);
    {
      const std::lock_guard lock(world_->mutex);
      if (round.finished == started_) return started_;
      if (std::exchange(round.number, started_) != started_) round.arrived = 0;
      round.is_merge = calls != nullptr;
      if (calls != nullptr)
        round.arrived == 0 ? void(round.calls = *calls) : round.calls.merge(*calls);
      const bool differs = calls != nullptr && round.calls.differs();
      if (++round.arrived < placement.size && !differs) return started_;
      round.finished = started_;
    }
    wake();
    return started_;
  }

  /// Collective. Every rank's object, by rank.
  template <class T>
  std::vector<std::shared_ptr<T>> share(ProcessGroup& group, const Call& call,
                                        const std::shared_ptr<T>& mine) {
    group.throw_if_failed();  // After a failure, a slower rank may still be reading the last ones.
    world_->objects[static_cast<std::size_t>(placement.rank)] = mine;
    group.barrier(call);
    std::vector<std::shared_ptr<T>> all;
    for (const auto& each : world_->objects)
      all.push_back(std::static_pointer_cast<T>(each.lock()));
    group.barrier(call);  // No rank may drop its own before all have taken hold of it.
    return all;
  }

  std::shared_ptr<ThreadWorld> world_;
  ThreadSignals& signals_;
  Request started_ = 0;
};

}  // namespace shardopt::detail
