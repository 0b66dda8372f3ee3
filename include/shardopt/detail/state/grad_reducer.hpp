#pragma once

#include <cstddef>
#include <cstdint>
#include <vector>

#include "shardopt/detail/state/grad_shard.hpp"

namespace shardopt::detail {

/// Takes whole gradients to the ranks' GradShards. That is one reduce-scatter or, with hybrid
/// sharding, two:
///
///     each contribution   within the shard group, into partial sums in fp32
///     once per step       those sums, among the replicas
///
/// So however many micro-batches a step has, a gradient leaves its shard group once.
class GradReducer final : public GradientSink {
 public:
  GradReducer(RankContext& context, GradShard& sums)
      : context_(context), sums_(sums), has_partial_(context.layout.segments.size()) {
    if (!context.is_hybrid()) return;
    const Layout& layout = context.layout;
    partials_ =
        context.planner.reserve(Arena::shared, &MemoryUse::gradients,
                                context.replicas * layout.trainable_shards * size_of(DType::fp32));
    reports_ = context.planner.reserve(
        Arena::device, &MemoryUse::buffers,
        TileList::over(context.replicas * layout.largest_trainable_shard).size *
            std::int64_t{sizeof(TileReport)});
  }

  [[nodiscard]] const GradShard& sums() const { return sums_; }

  /// Collective. `whole` is ready once the trainer's stream gets to this point.
  Work start(std::size_t segment, std::byte* whole, DType type) {
    GradientSink* sink = context_.is_hybrid() ? static_cast<GradientSink*>(this) : &sums_;
    return context_.collectives().start(
        ReduceScatter{whole, type, context_.replicated_shards(segment).size(), segment, sink},
        Stream::trainer);
  }

  /// Collective. Afterwards all that was started has been handed to the GradShard.
  void finish() {
    Collectives& collectives = context_.collectives();
    collectives.drain();
    if (!context_.is_hybrid()) return;
    for (std::size_t segment = 0; segment < has_partial_.size(); ++segment) {
      if (!has_partial_[segment]) continue;
      collectives.start(
          ReduceScatter{reinterpret_cast<std::byte*>(partial(segment)), DType::fp32,
                        context_.own_shard(segment).size(), segment, &sums_, Scope::replicas},
          Stream::transfer);
    }
    collectives.drain();
    clear();
  }

  void clear() { has_partial_.assign(has_partial_.size(), false); }

  void receive(std::size_t segment, Range part, const Sources& sources) override {
    context_.device().reduce({TileList::over(part.size()), sources, partial(segment) + part.begin,
                              has_partial_[segment], reports_.data<TileReport>()},
                             Stream::transfer);
    if (part.end == context_.replicated_shards(segment).size()) has_partial_[segment] = true;
  }

 private:
  [[nodiscard]] float* partial(std::size_t segment) const {
    return partials_.data<float>() +
           (context_.replicas * context_.layout.segments[segment].trainable_before);
  }

  const RankContext& context_;
  GradShard& sums_;
  Region partials_;
  /// The kernel writes them, and nothing reads them.
  Region reports_;
  std::vector<bool> has_partial_;
};

}  // namespace shardopt::detail
