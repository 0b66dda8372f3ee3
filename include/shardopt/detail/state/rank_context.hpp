#pragma once

#include <cstddef>
#include <cstdint>
#include <deque>
#include <exception>
#include <memory>
#include <string_view>
#include <thread>
#include <utility>
#include <vector>

#include "shardopt/detail/comm/process_group.hpp"
#include "shardopt/detail/comm/together.hpp"
#include "shardopt/detail/device/cpu/cpu_context.hpp"
#include "shardopt/detail/device/device_context.hpp"
#include "shardopt/detail/device/disk_arena.hpp"
#include "shardopt/detail/layout/engine_config.hpp"
#include "shardopt/detail/layout/memory_planner.hpp"
#include "shardopt/detail/state/preflight.hpp"
#include "shardopt/group.hpp"

namespace shardopt::detail {

/// What the parts of one rank's engine share: its config, its memory, its device and its group.
///
/// It starts as a plan. The parts are constructed on it, and reserve their buffers and events.
/// `plan()` stops there; an optimizer goes on to `allocate`, after which the rest may be used.
class RankContext : public EngineConfig {
 public:
  using EngineConfig::EngineConfig;

  /// Not collective. Work on the device must end before what it uses is freed. False if it has not
  /// by the timeout.
  [[nodiscard]] bool close() const noexcept {
    if (!collectives_) return true;
    const auto noting_failure = [&](const auto& work) {
      try {
        work();
      } catch (const std::exception& error) {
        group_->fail(error.what());
      }
    };
    noting_failure([&] { collectives_->close(); });
    bool is_stuck = false;
    noting_failure([&] {
      const auto deadline = Clock::now() + group_->timeout();
      for (device_->mark_end(); !is_stuck && !device_->is_idle();) {
        is_stuck = Clock::now() > deadline;
        std::this_thread::sleep_for(poll_interval);
      }
    });
    if (is_stuck) group_->fail("timeout: an optimizer ended, and its device never finished");
    return !is_stuck;
  }

  const ForkGuard fork_guard;
  MemoryPlanner planner;
  /// Its staging is set with the plan, and the rest by `allocate`.
  CollectivesSpec transfers;

  /// It stays where it is, and `allocate` makes it.
  const Event& reserve_event() { return events_.emplace_back(); }

  /// Collective.
  void allocate(const Group& group) {
    group_ = group.process_group();
    connector_ = group.connector();
    if (options.model_parallel) group_->join(*options.model_parallel->process_group());
    const Call set_up("Optimizer");
    require_same_on_all_ranks(*group_, set_up, describe(*this),
                              "the ranks build different optimizers");
    groups.require_none_empty();
    if (policies.uses_disk) {
      together<UsageError>(*group_, set_up, [&] {
        if (options.offload_path.empty())
          fail("offload to a disk needs offload_path, a folder for the state");
      });
    }
    number_ = group_->number_next_optimizer();
    // Between two barriers, since loading a kernel or allocating may wait for another rank's GPU.
    together<DeviceError>(*group_, set_up, [&] {
      device_ = options.device.opener() != nullptr ? options.device.opener()(options.device)
                                                   : std::make_unique<CpuContext>(threads());
      device_->allocator = options.allocator;
      for (const RuleInfo& rule : groups.rules()) device_->load_kernels(rule);
      if (world_size > 1) device_->limit_reductions(options.communication_sms);
    });
    // Limits may differ between the ranks, and all must know to try something smaller.
    allocate_together(*group_, set_up, [&] { require_within_limits(planner.plan(), options); });
    allocate_together(*group_, set_up, [&] {
      device_memory_ = device_->allocate(Space::device, planner.bytes(Arena::device));
      host_memory_ = device_->allocate(Space::host, planner.bytes(Arena::host));
      hold_sums(true);
      if (planner.bytes(Arena::pageable) > 0)
        pageable_memory_ = device_->allocate(Space::pageable, planner.bytes(Arena::pageable));
    });
    if (policies.uses_disk) make_disk_arena(set_up);
    transfers.shared_bytes = planner.bytes(Arena::shared);
    transfers.common_bytes = world_size * planner.bytes(Arena::common);
    // A segment has at most three gathers (trainable, frozen, EMA) and one reduction under way, and
    // as many among replicas.
    transfers.max_transfers = ((is_hybrid() ? 8 : 4) * layout.segments.size()) + 1;
    transfers.device = options.device;
    transfers.kind = topology.transport;
    transfers.reduction = options.reduction;
    transfers.shard_size = shard_size;
    collectives_ = connector_->connect(set_up, *device_, transfers);
    device_memory_ = adopt(std::move(device_memory_));
    host_memory_ = adopt(std::move(host_memory_));
    planner.place(Arena::device, device_memory_.get());
    planner.place(Arena::pageable, pageable_memory_.get());
    planner.place(Arena::host, host_memory_.get());
    planner.place(Arena::shared, collectives_->memory());
    planner.place(Arena::common, collectives_->common_arena().get());
    for (Event& event : events_) event = device_->make_event();
  }

  /// Allocates Arena::sums unless it is there, or frees it. Nothing reads a sum before it writes
  /// it.
  void hold_sums(bool holds) {
    if (holds == (sums_memory_ != nullptr) || planner.bytes(Arena::sums) == 0) return;
    sums_memory_ = holds ? allocate_untouched(planner.bytes(Arena::sums)) : nullptr;
    planner.place(Arena::sums, sums_memory_.get());
  }

  [[nodiscard]] Allocation sums_memory() const { return sums_memory_; }

  /// For memory that one rank may free while the others go on.
  [[nodiscard]] Allocation adopt(Allocation memory) const {
    return connector_->adopt(std::move(memory));
  }

  [[nodiscard]] std::vector<Allocation> arenas() const {
    return {device_memory_, host_memory_, pageable_memory_, collectives_->arena(),
            collectives_->common_arena()};
  }

  /// Among its group's optimizers.
  [[nodiscard]] std::int64_t number() const { return number_; }
  [[nodiscard]] ProcessGroup& group() const { return *group_; }
  [[nodiscard]] DeviceContext& device() const { return *device_; }
  [[nodiscard]] Collectives& collectives() const { return *collectives_; }
  [[nodiscard]] DiskArena& disk() const { return *device_->disk; }

  /// An update cannot throw on the thread that runs it, so its error comes from here.
  void require_intact_state() const {
    if (device_->disk) group_->failing_together([&] { disk().require_intact(); });
  }
  [[nodiscard]] int threads() const {
    return options.threads > 0 ? options.threads : group_->cores();
  }

  /// A user's call on this optimizer.
  [[nodiscard]] Call call(std::string_view function, std::string_view subject = {},
                          std::size_t key = 0) const {
    return Call(function, subject, static_cast<std::int64_t>(key), number_);
  }

  /// Collective, and in place. This rank's shard of `whole` is there once `producer` gets to this
  /// point. With replicas, the shards first cross between the shard groups, and so do that once.
  Work gather_shards(std::byte* whole, std::int64_t shard_bytes, Stream producer) const {
    const std::int64_t joined = replicas * shard_bytes;
    std::byte* own = whole + (shard / replicas * joined);
    if (is_hybrid()) {
      const AllGather across{whole + (shard * shard_bytes), own, shard_bytes, Scope::replicas};
      collectives_->await_result(collectives_->start(across, producer), Stream::fetch);
      producer = Stream::fetch;
    }
    return collectives_->start(AllGather{own, whole, joined}, producer);
  }

  /// Collective. Returns when no rank has work under way for this optimizer.
  void synchronize(const Call& user_call) const {
    group_->announce(user_call);
    collectives_->synchronize();
    require_intact_state();
    group_->barrier(user_call);
  }

 private:
  void make_disk_arena(const Call& set_up) {
    if (planner.bytes(Arena::disk) == 0) return;
    together<FileError>(*group_, set_up, [&] {
      device_->disk = std::make_shared<DiskArena>(options.offload_path, planner.bytes(Arena::disk));
    });
    planner.place(Arena::disk, disk().start());
  }

  std::shared_ptr<ProcessGroup> group_;
  std::shared_ptr<Connector> connector_;
  std::int64_t number_ = 0;
  std::unique_ptr<DeviceContext> device_;
  std::deque<Event> events_;
  Allocation device_memory_;
  Allocation host_memory_;
  Allocation pageable_memory_;
  Allocation sums_memory_;
  std::shared_ptr<Collectives> collectives_;
};

}  // namespace shardopt::detail
