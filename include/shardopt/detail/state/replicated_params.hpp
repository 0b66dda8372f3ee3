#pragma once

#include <cstddef>
#include <utility>
#include <vector>

#include "shardopt/detail/layout/segment_array.hpp"
#include "shardopt/detail/state/stage_parts.hpp"

namespace shardopt::detail {

/// Every rank holds all weights, and updates its part of them in place. A lease waits for its own
/// segment alone, so the forward pass overlaps the updates and gathers of later segments.
class ReplicatedParams final : public Params {
 public:
  ReplicatedParams(RankContext& context, const StatePartition& state)
      : context_(context),
        state_(state),
        weights_(context.layout,
                 [&](const SegmentLayout& segment) {
                   return segment.bytes(context.shards * segment.shard());
                 }),
        segments_(context.layout.segments.size()) {
    if (context.options.gather != Gather::exact) {
      fail("gather is {}, which needs stage 3. Below that, no lease gathers",
           to_string(context.options.gather));
    }
    weights_.region = context.planner.reserve(Arena::shared, &MemoryUse::weights, weights_.bytes());
    for (Segment& segment : segments_) segment.updated = &context.reserve_event();
  }

  [[nodiscard]] bool collective() const override { return false; }

  const std::byte* unshard(std::size_t segment) override {
    context_.device().wait(Stream::trainer, *segments_[segment].updated);
    context_.collectives().await_result(std::exchange(segments_[segment].gather, {}),
                                        Stream::trainer);
    return weights_[segment];
  }

  [[nodiscard]] WeightTarget target(std::size_t segment) const override {
    return {weights_[segment] + context_.bytes(segment, state_.range(segment).begin),
            Space::device};
  }

  void publish(std::size_t segment) override {
    context_.device().record(*segments_[segment].updated, Stream::update);
    segments_[segment].gather = state_.after_update(segment, weights_[segment]);
  }

  void next_step() override {
    for (Segment& segment : segments_) segment.gather = {};
  }

  [[nodiscard]] LocalTensor local(std::size_t param) const override {
    const Layout& layout = context_.layout;
    return {weights_[layout.params[param].segment] + layout.offset_in_segment(param),
            {0, layout.params[param].range.size()},
            layout.segment_of(param).type};
  }

 private:
  /// What a lease waits for: this rank's update, and the other ranks' parts.
  struct Segment {
    const Event* updated = nullptr;
    Work gather;
  };

  const RankContext& context_;
  const StatePartition& state_;
  SegmentArray weights_;
  std::vector<Segment> segments_;
};

}  // namespace shardopt::detail
