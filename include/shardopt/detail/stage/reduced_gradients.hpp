#pragma once

#include <cstddef>
#include <cstdint>

#include "shardopt/detail/blueprint.hpp"
#include "shardopt/detail/buffer_pool.hpp"
#include "shardopt/detail/runtime.hpp"
#include "shardopt/detail/stage/parts.hpp"

namespace shardopt::detail {

/// Stages 2 and 3: no rank holds a whole gradient. Each contribution is written into a pooled
/// buffer, and reduce-scattered into the ranks' fp32 shards as its lease closes. That overlaps the
/// rest of the backward pass, which waits only when it needs the buffer again.
class ReducedGradients {
 public:
  static constexpr bool collective = true;

  struct Plan {
    explicit Plan(Blueprint& blueprint)
        : type(blueprint.policies.compute),
          pool(blueprint, Arena::shared, [](const UnitLayout& u) { return u.trainable_shard; }) {
      const Layout& layout = blueprint.layout;
      pool.weigh_against(blueprint, "gradients",
                         blueprint.compute_bytes(layout.ranks * layout.trainable_shards));
    }

    DType type;
    BufferPool::Plan pool;
  };

  ReducedGradients(const Plan& plan, Runtime& runtime, GradientSink& sink)
      : runtime_(runtime), sink_(sink), pool_(plan.pool, runtime) {}

  void require_room(std::size_t unit) const {
    if (pool_.serves(unit)) pool_.require_room(unit);
  }

  std::byte* open(std::size_t unit) {
    if (!pool_.serves(unit)) return nullptr;
    BufferPool::Buffer& buffer = *pool_.claim(unit, Stream::trainer);
    pool_.open(buffer);
    return buffer.data;
  }

  void close(std::size_t unit, bool /*last*/) {
    if (!pool_.serves(unit)) return;
    BufferPool::Buffer& buffer = *pool_.find(unit);
    const std::int64_t shard = runtime_.layout().units[unit].trainable_shard;
    buffer.ticket = runtime_.transport().start(
        ReduceScatter{buffer.data, runtime_.compute(), shard, unit, &sink_}, Stream::trainer);
    pool_.close(unit);
  }

  void flush() {}
  void clear() {}

 private:
  Runtime& runtime_;
  GradientSink& sink_;
  BufferPool pool_;
};

static_assert(GradientHolder<ReducedGradients>);

}  // namespace shardopt::detail
