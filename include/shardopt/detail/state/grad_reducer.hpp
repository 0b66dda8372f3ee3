#pragma once

#include <algorithm>
#include <cstddef>
#include <cstdint>
#include <optional>
#include <utility>
#include <vector>

#include "shardopt/detail/state/grad_shard.hpp"

namespace shardopt::detail {

/// Takes whole gradients to the ranks' GradShards. That is one reduce-scatter or, with hybrid
/// sharding, two:
///
///     each contribution   within the shard group, into partial sums in fp32
///     once per step       those sums, among the replicas
///
/// So however many micro-batches a step has, a gradient leaves its shard group once. A unit whose
/// last contribution is known leaves when the next unit's comes, and so during the backward pass.
class GradReducer final : public GradientSink {
 public:
  GradReducer(RankContext& context, GradShard& sums)
      : context_(context), sums_(sums), segments_(context.layout.segments.size()) {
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
  Work start(std::size_t segment, std::byte* whole, DType type, bool last) {
    Collectives& collectives = context_.collectives();
    ReduceScatter transfer{whole, type, context_.replicated_shards(segment).size(), segment,
                           &sums_};
    if (!context_.is_hybrid()) return collectives.start(transfer, Stream::trainer);

    const std::size_t unit = context_.layout.segments[segment].unit;
    if (finished_unit_ && finished_unit_ != unit) {
      collectives.drain();
      for (const std::size_t each : context_.layout.units[*finished_unit_]) sum_replicas(each);
    }
    finished_unit_ = last ? std::optional(unit) : std::nullopt;
    // If one was not the last after all, the replicas may still be reading its partial sums.
    collectives.await_release(std::exchange(segments_[segment].across, {}), Stream::transfer);
    transfer.sink = this;
    return collectives.start(transfer, Stream::trainer);
  }

  /// Collective. Afterwards all that was started has been handed to the GradShard.
  void finish() {
    Collectives& collectives = context_.collectives();
    collectives.drain();
    if (!context_.is_hybrid()) return;
    for (std::size_t segment = 0; segment < segments_.size(); ++segment) sum_replicas(segment);
    collectives.drain();
    clear();
  }

  void clear() {
    std::ranges::fill(segments_, Segment{});
    finished_unit_.reset();
  }

  void receive(std::size_t segment, Range part, const Sources& sources) override {
    context_.device().reduce({TileList::over(part.size()), sources, partial(segment) + part.begin,
                              segments_[segment].has_partial, reports_.data<TileReport>()},
                             Stream::transfer);
    if (part.end == context_.replicated_shards(segment).size())
      segments_[segment].has_partial = true;
  }

 private:
  struct Segment {
    bool has_partial = false;
    Work across{};
  };

  void sum_replicas(std::size_t segment) {
    if (!std::exchange(segments_[segment].has_partial, false)) return;
    segments_[segment].across = context_.collectives().start(
        ReduceScatter{reinterpret_cast<std::byte*>(partial(segment)), DType::fp32,
                      context_.own_shard(segment).size(), segment, &sums_, Scope::replicas},
        Stream::transfer);
  }

  [[nodiscard]] float* partial(std::size_t segment) const {
    return partials_.data<float>() +
           (context_.replicas * context_.layout.segments[segment].trainable_before);
  }

  const RankContext& context_;
  GradShard& sums_;
  Region partials_;
  /// The kernel writes them, and nothing reads them.
  Region reports_;
  std::vector<Segment> segments_;
  std::optional<std::size_t> finished_unit_;
};

}  // namespace shardopt::detail
