#pragma once

#include <cstddef>
#include <cstdint>
#include <optional>
#include <vector>

#include "shardopt/detail/blueprint.hpp"
#include "shardopt/detail/buffer_pool.hpp"
#include "shardopt/detail/lease_order.hpp"
#include "shardopt/detail/runtime.hpp"
#include "shardopt/detail/stage/parts.hpp"

namespace shardopt::detail {

/// Stage 3: a rank holds only its shards, and a lease gathers its unit into a pooled buffer. It
/// also starts the gather of the unit expected next, which then overlaps the trainer's work. A unit
/// stays in its buffer until that is needed, so the last units of forward are there for backward.
class GatheredWeights {
 public:
  static constexpr bool collective = true;

  struct Plan {
    explicit Plan(Blueprint& blueprint)
        : space(blueprint.policies.offloads_weights ? Space::host : Space::device),
          pool(blueprint, Arena::shared, [](const UnitLayout& unit) { return unit.shard(); }) {
      const Layout& layout = blueprint.layout;
      const std::int64_t bytes =
          blueprint.compute_bytes(layout.trainable_shards + layout.frozen_shards);
      const bool out_of_reach = space == Space::host && blueprint.separate_memories();
      shards = blueprint.reserve(out_of_reach ? Arena::host : Arena::shared, space,
                                 &MemoryUse::weights, bytes);
      pool.weigh_against(blueprint, "weights",
                         bytes * (layout.ranks - (space == Space::host ? 0 : 1)));
    }

    Space space;
    BufferPool::Plan pool;
    Region shards;
  };

  GatheredWeights(const Plan& plan, Runtime& runtime)
      : runtime_(runtime),
        shards_(runtime.at(plan.shards)),
        on_host_(plan.shards.arena == Arena::host),
        pool_(plan.pool, runtime),
        order_(runtime.layout().units.size()),
        updated_(runtime.layout().units.size()) {
    for (Event& event : updated_) event = runtime.backend().make_event();
  }

  void require_room(std::size_t unit) const {
    if (pool_.serves(unit)) pool_.require_room(unit);
  }

  const std::byte* open(std::size_t unit) {
    if (!pool_.serves(unit)) return nullptr;
    fetch(unit);
    BufferPool::Buffer& buffer = *pool_.find(unit);
    pool_.open(buffer);
    runtime_.transport().await_result(buffer.ticket, Stream::trainer);
    if (buffer.leases == 1) {
      if (const auto next = order_.after(unit); next && pool_.serves(*next)) fetch(*next);
    }
    return buffer.data;
  }

  void close(std::size_t unit) {
    if (pool_.serves(unit)) pool_.close(unit);
  }

  [[nodiscard]] WeightTarget target(std::size_t unit) const {
    return {shards_of(unit), on_host_ ? Space::host : Space::device};
  }

  void publish(std::size_t unit) {
    runtime_.backend().record(updated_[unit], Stream::update);
    invalidate(unit);
  }

  void next_step() { order_.next_step(); }

  [[nodiscard]] Held held(std::size_t param) const {
    const Layout& layout = runtime_.layout();
    const ParamLayout& at = layout.params[param];
    const std::int64_t skipped = at.frozen ? layout.units[at.unit].trainable_shard : 0;
    return runtime_.held(param, shards_of(at.unit) + runtime_.bytes(skipped),
                         layout.shard_around(param, runtime_.rank()), runtime_.compute());
  }

  void invalidate(std::size_t unit) { pool_.forget(unit); }

 private:
  /// The trainable shard, followed by the frozen one.
  [[nodiscard]] std::byte* shards_of(std::size_t unit) const {
    return shards_ + runtime_.bytes(runtime_.layout().units[unit].before());
  }

  /// Starts gathering a unit, unless it is in a buffer already or no buffer is idle.
  void fetch(std::size_t unit) {
    if (pool_.find(unit) != nullptr) return;
    BufferPool::Buffer* buffer = pool_.claim(unit, Stream::fetch);
    if (buffer == nullptr) return;
    runtime_.backend().wait(Stream::fetch, updated_[unit]);
    const UnitLayout& layout = runtime_.layout().units[unit];
    const std::byte* shard = shards_of(unit);
    std::byte* whole = buffer->data;
    for (const std::int64_t elements : {layout.trainable_shard, layout.frozen_shard}) {
      const std::int64_t bytes = runtime_.bytes(elements);
      if (bytes > 0) buffer->ticket = gather({shard, whole, bytes});
      shard += bytes;
      whole += runtime_.ranks() * bytes;
    }
  }

  Ticket gather(AllGather transfer) {
    if (on_host_) {  // Each shard crosses the host link once, and goes on from device to device.
      std::byte* mine = transfer.whole + (runtime_.rank() * transfer.shard_bytes);
      runtime_.backend().copy(mine, transfer.shard, transfer.shard_bytes, Stream::fetch);
      transfer.shard = mine;
    }
    return runtime_.transport().start(transfer, Stream::fetch);
  }

  Runtime& runtime_;
  std::byte* shards_;
  bool on_host_;
  BufferPool pool_;
  LeaseOrder order_;
  std::vector<Event> updated_;
};

static_assert(WeightHolder<GatheredWeights>);

}  // namespace shardopt::detail
