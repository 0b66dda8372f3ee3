#pragma once

#include <algorithm>
#include <cstddef>
#include <cstdint>
#include <vector>

#include "shardopt/detail/comm/staging.hpp"
#include "shardopt/detail/state/grad_shard.hpp"

namespace shardopt::detail {

/// Stores no sum. The reduction only takes the norm, and the update adds the ranks' gradients
/// again. With one rank, or a few CPU ranks in one memory, that moves no more bytes than writing
/// and reading a sum.
class RecomputedGradShard final : public GradShard {
 public:
  static bool pays_off(const EngineConfig& config, const StatePartition& state,
                       const Grads& grads) {
    if (config.groups.needs_matrices()) return false;  // They are worked on where the sums are.
    if (config.is_hybrid() || config.options.keeps_gradient_sums) return false;
    if (!grads.outlive_reduction() || config.shards == 1) return grads.outlive_reduction();
    return !state.gathers_gradients() && !config.separate_memories() &&
           all_in_reach(config.topology, config.shards) &&
           std::ranges::all_of(config.layout.segments, [&](const SegmentLayout& segment) {
             return config.shards * size_of(grads.type(segment)) <=
                    2 * size_of(config.sum_type(segment));
           });
  }

  /// A single rank still reserves what a sum would take beyond its whole gradient, since stage 2
  /// would otherwise plan more state than stage 1.
  RecomputedGradShard(RankContext& context, const StatePartition& state, const TileTable& tiles,
                      const Grads& grads)
      : GradShard(context, state, tiles,
                  [&](const SegmentLayout& segment) {
                    return context.shards == 1
                               ? size_of(context.sum_type(segment)) - size_of(grads.type(segment))
                               : 0;
                  }),
        grads_(grads),
        terms_(first_term(context.layout.segments.size())) {}

  [[nodiscard]] bool is_stored() const override { return false; }

  /// Only one rank gets here, and has all.
  void all_gather(std::size_t /*segment*/) override {}

  void receive(std::size_t segment, Range part, const Sources& sources) override {
    std::copy_n(sources.arrays, sources.count, &terms_[first_term(segment)]);
    context_.device().reduce(next_reduction(segment, part, sources), Stream::transfer);
  }

  void bind(UpdateJob& job, std::size_t segment, std::int64_t offset,
            const void*& /*room*/) const override {
    job.sources = {&terms_[first_term(segment)], context_.shards,
                   grads_.type(context_.layout.segments[segment])};
    job.rounds_sum = type(segment) == DType::bf16 && context_.shards > 1;
    job.sources.skip = offset - context_.own_shard(segment).begin;
  }

 private:
  [[nodiscard]] std::size_t first_term(std::size_t segment) const {
    return segment * static_cast<std::size_t>(context_.shards);
  }

  const Grads& grads_;
  /// For each segment, where each rank has its gradient for this shard.
  std::vector<const void*> terms_;
};

}  // namespace shardopt::detail
