#pragma once

#include <cstddef>

#include "shardopt/detail/state/stage_parts.hpp"

namespace shardopt::detail {

/// ZeRO-1, which stages 2 and 3 build on: a rank keeps the master weights and moments of one shard.
///
/// Data parallelism all-reduces the gradients, and every rank then makes the same update. But an
/// all-reduce is a reduce-scatter followed by an all-gather, and between the two each rank has the
/// sum for one shard. It updates that shard alone, and the all-gather carries new weights instead:
///
///     ReplicatedState   reduce-scatter, all-gather the gradients, update everything
///     ShardedState      reduce-scatter, update one shard, all-gather the weights
///
/// That sends no more bytes, and leaves each of N ranks 1/N of the state and of the update.
class ShardedState final : public StatePartition {
 public:
  explicit ShardedState(const RankContext& context)
      : StatePartition(context, {context.shard, context.shard + 1}) {}

  [[nodiscard]] bool gathers_gradients() const override { return false; }

  void after_reduction(std::size_t /*segment*/, GradShard& /*sums*/) const override {}

  Work after_update(std::size_t segment, std::byte* weights) const override {
    return context_.gather_shards(weights, context_.bytes(segment, range(segment).size()),
                                  Stream::update);
  }
};

}  // namespace shardopt::detail
