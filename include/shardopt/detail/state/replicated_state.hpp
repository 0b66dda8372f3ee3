#pragma once

#include <cstddef>

#include "shardopt/detail/state/grad_shard.hpp"
#include "shardopt/detail/state/stage_parts.hpp"

namespace shardopt::detail {

/// Plain data parallelism: every rank keeps all master weights and moments, and makes the whole
/// update. Its all-reduce is ShardedState's reduce-scatter followed by an all-gather of the fp32
/// sums, which gives both the same bits.
class ReplicatedState final : public StatePartition {
 public:
  explicit ReplicatedState(const RankContext& context)
      : StatePartition(context, {0, context.shards}) {
    if (context.is_hybrid())
      fail("shard_size is {}, but stage 0 shards nothing. Use stage 1, 2 or 3", context.shard_size);
  }

  [[nodiscard]] bool gathers_gradients() const override { return true; }

  void after_reduction(std::size_t segment, GradShard& sums) const override {
    if (sums.has_sum(segment)) sums.all_gather(segment);
  }

  Work after_update(std::size_t /*segment*/, std::byte* /*weights*/) const override { return {}; }
};

}  // namespace shardopt::detail
