#pragma once

#include <cstddef>

#include "shardopt/detail/state/buffer_pool.hpp"
#include "shardopt/detail/state/grad_reducer.hpp"
#include "shardopt/detail/state/stage_parts.hpp"

namespace shardopt::detail {

/// ZeRO-2: no rank holds a whole gradient. A rank updates only its shard, so it can drop the rest
/// as soon as the other ranks have it.
///
/// Each contribution is written into a pooled buffer, and reduce-scattered into the ranks' fp32
/// shards as its lease closes. That overlaps the rest of the backward pass, which waits only when
/// it needs the buffer again.
class ShardedGrads final : public Grads {
 public:
  explicit ShardedGrads(RankContext& context)
      : context_(context),
        // On a CPU, one buffer is written while one is reduced.
        pool_(
            context, Arena::shared,
            [](const SegmentLayout& segment) { return segment.trainable_shard; }, 0,
            context.separate_memories() ? SIZE_MAX : 2) {
    std::int64_t saving = 0;
    for (const SegmentLayout& segment : context.layout.segments)
      saving += segment.bytes(context.shards * segment.trainable_shard);
    pool_.note_if_costly("gradients", saving);
  }

  [[nodiscard]] bool collective() const override { return true; }
  [[nodiscard]] DType type(const SegmentLayout& segment) const override { return segment.type; }

  void require_room(std::size_t segment) const override { pool_.require_room(segment); }

  std::byte* open(std::size_t segment) override {
    if (!pool_.serves(segment)) return nullptr;
    pool_.claim(segment, Stream::trainer);
    return pool_.open(segment).data();
  }

  void close(std::size_t segment, bool last, GradReducer& reducer) override {
    if (!pool_.serves(segment)) return;
    BufferPool::Buffer& buffer = *pool_.find(segment);
    buffer.work = reducer.start(segment, buffer.data(), context_.type(segment), last);
    pool_.close(segment);
  }

 private:
  const RankContext& context_;
  BufferPool pool_;
};

}  // namespace shardopt::detail
