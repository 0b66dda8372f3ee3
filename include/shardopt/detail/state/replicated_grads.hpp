#pragma once

#include <algorithm>
#include <cstddef>
#include <cstdint>
#include <vector>

#include "shardopt/detail/base/require.hpp"
#include "shardopt/detail/state/buffer_pool.hpp"
#include "shardopt/detail/state/grad_reducer.hpp"
#include "shardopt/detail/state/stage_parts.hpp"

namespace shardopt::detail {

/// A rank adds up its own contributions in a whole gradient, and each segment is reduced once per
/// step. Until then the ranks do not communicate, so they may take different paths.
///
/// The whole gradient is fp32 when accumulating, and otherwise of the weights' type. In that
/// type a segment's first contribution is written straight into it. Any other goes through a pooled
/// buffer, and is added when its lease closes.
class ReplicatedGrads final : public Grads {
 public:
  explicit ReplicatedGrads(RankContext& context)
      : context_(context),
        whole_(reserve_whole(context)),
        pool_(context, Arena::device,
              [](const SegmentLayout& segment) { return segment.trainable_shard; }),
        phases_(context.layout.segments.size(), Phase::empty) {}

  [[nodiscard]] bool collective() const override { return false; }
  [[nodiscard]] DType type(const SegmentLayout& segment) const override {
    return type_of(context_, segment);
  }
  [[nodiscard]] bool outlive_reduction() const override { return true; }

  void require_room(std::size_t segment) const override {
    if (phases_[segment] == Phase::sent) {
      fail("backward({}): an earlier lease in this step was marked last",
           context_.segment_name(segment));
    }
    if (needs_buffer(segment)) pool_.require_room(segment);
  }

  std::byte* open(std::size_t segment) override {
    if (!needs_buffer(segment)) return whole_[segment];
    pool_.claim(segment, Stream::trainer);
    return pool_.open(segment).data();
  }

  void close(std::size_t segment, bool last, GradReducer& reducer) override {
    if (needs_buffer(segment)) {
      context_.device().add(
          {whole_[segment], type(segment), pool_.find(segment)->data(), context_.type(segment),
           context_.shards * shard(segment), phases_[segment] == Phase::summing},
          Stream::trainer);
      pool_.close(segment);
    }
    phases_[segment] = Phase::summing;
    if (last) reduce(segment, reducer, true);
  }

  void flush(GradReducer& reducer) override {
    const GradShard& sums = reducer.sums();
    // The last update reads these gradients: this rank's until it ends, and another rank's until
    // its new weights have arrived.
    if (!sums.is_stored()) {
      sums.await_release(Stream::trainer);
      context_.collectives().drain();
    }
    for (std::size_t segment = 0; segment < phases_.size(); ++segment) {
      if (phases_[segment] == Phase::empty) {
        context_.device().fill(whole_[segment], std::byte{0},
                               bytes(context_, context_.layout.segments[segment]), Stream::trainer);
      }
      if (phases_[segment] != Phase::sent) reduce(segment, reducer, false);
    }
    // A step that is refused and tried again must count each contribution once.
    std::ranges::fill(phases_, sums.is_stored() ? Phase::empty : Phase::summing);
  }

  void clear() override { std::ranges::fill(phases_, Phase::empty); }

 private:
  enum class Phase : std::uint8_t { empty, summing, sent };

  [[nodiscard]] bool needs_buffer(std::size_t segment) const {
    return pool_.serves(segment) &&
           (phases_[segment] != Phase::empty || type(segment) != context_.type(segment));
  }

  [[nodiscard]] std::int64_t shard(std::size_t segment) const {
    return context_.own_shard(segment).size();
  }

  static DType type_of(const EngineConfig& config, const SegmentLayout& segment) {
    return config.options.accumulation_steps > 1 ? DType::fp32 : segment.type;
  }
  [[nodiscard]] DType type(std::size_t segment) const {
    return type_of(context_, context_.layout.segments[segment]);
  }

  static std::int64_t bytes(const EngineConfig& config, const SegmentLayout& segment) {
    return config.shards * segment.trainable_shard * size_of(type_of(config, segment));
  }

  static SegmentArray reserve_whole(RankContext& context) {
    SegmentArray whole(context.layout,
                       [&](const SegmentLayout& each) { return bytes(context, each); });
    whole.region = context.planner.reserve(Arena::shared, &MemoryUse::gradients, whole.bytes());
    return whole;
  }

  /// Keeps no Work: the step waits for all ranks' transfers before the next contribution.
  void reduce(std::size_t segment, GradReducer& reducer, bool last) {
    if (shard(segment) > 0) reducer.start(segment, whole_[segment], type(segment), last);
    phases_[segment] = Phase::sent;
  }

  const RankContext& context_;
  SegmentArray whole_;
  BufferPool pool_;
  std::vector<Phase> phases_;
};

}  // namespace shardopt::detail
