#pragma once

#include <cstddef>
#include <cstdint>

#include "shardopt/detail/blueprint.hpp"
#include "shardopt/detail/buffer_pool.hpp"
#include "shardopt/detail/offload/resident_state.hpp"
#include "shardopt/detail/require.hpp"
#include "shardopt/detail/runtime.hpp"

namespace shardopt::detail {

/// Shows the EMA of a unit's trainable range to a lease, at any stage: each rank rounds its shard
/// into a pooled buffer, and the shards are gathered. With no EMA it holds nothing.
class AveragedWeights {
 public:
  struct Plan {
    explicit Plan(Blueprint& blueprint)
        : pool(blueprint, Arena::shared, [&](const UnitLayout& unit) {
            return blueprint.has_ema() ? unit.trainable_shard : 0;
          }) {}

    BufferPool::Plan pool;
  };

  AveragedWeights(const Plan& plan, Runtime& runtime, ResidentState& state)
      : runtime_(runtime), state_(state), pool_(plan.pool, runtime) {}

  void require_room(std::size_t unit) const {
    runtime_.blueprint().require_ema("forward");
    if (pool_.serves(unit)) pool_.require_room(unit);
  }

  const std::byte* open(std::size_t unit) {
    if (!pool_.serves(unit)) return nullptr;
    if (pool_.find(unit) == nullptr) gather(unit, *pool_.claim(unit, Stream::update));
    BufferPool::Buffer& buffer = *pool_.find(unit);
    pool_.open(buffer);
    runtime_.transport().await_result(buffer.ticket, Stream::trainer);
    return buffer.data;
  }

  void close(std::size_t unit) {
    if (pool_.serves(unit)) pool_.close(unit);
  }

  void invalidate(std::size_t unit) { pool_.forget(unit); }

 private:
  void gather(std::size_t unit, BufferPool::Buffer& buffer) {
    const std::int64_t bytes = runtime_.bytes(runtime_.layout().units[unit].trainable_shard);
    std::byte* mine = buffer.data + (runtime_.rank() * bytes);
    state_.round_ema(unit, mine);
    buffer.ticket = runtime_.transport().start(AllGather{mine, buffer.data, bytes}, Stream::update);
  }

  Runtime& runtime_;
  ResidentState& state_;
  BufferPool pool_;
};

}  // namespace shardopt::detail
