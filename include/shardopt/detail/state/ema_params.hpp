#pragma once

#include <algorithm>
#include <cmath>
#include <cstddef>
#include <cstdint>

#include "shardopt/detail/ops/exact_float.hpp"
#include "shardopt/detail/state/buffer_pool.hpp"
#include "shardopt/detail/state/updater.hpp"

namespace shardopt::detail {

/// A second source of parameters for a lease: the EMA of a segment's trainable range. At any stage,
/// each rank casts its shard into a pooled buffer, and the shards are gathered. With no EMA it
/// holds nothing.
class EmaParams {
 public:
  EmaParams(RankContext& context, Updater& updater)
      : context_(context),
        updater_(updater),
        pool_(context, Arena::shared, [&](const SegmentLayout& segment) {
          return context.has_ema() ? segment.trainable_shard : 0;
        }) {}

  void require_room(std::size_t segment) const {
    context_.require_ema("forward");
    pool_.require_room(segment);
  }

  const std::byte* unshard(std::size_t segment) {
    if (!pool_.serves(segment)) return nullptr;
    if (pool_.find(segment) == nullptr) gather(segment, *pool_.claim(segment, Stream::update));
    const BufferPool::Buffer& buffer = pool_.open(segment);
    context_.collectives().await_result(buffer.work, Stream::trainer);
    return buffer.data();
  }

  void reshard(std::size_t segment) { pool_.close(segment); }
  /// An open lease keeps what it shows.
  void invalidate(std::size_t segment) {
    if (!pool_.is_leased(segment)) pool_.forget(segment);
  }

  /// One minus the EMA's decay, once it has seen so many steps.
  [[nodiscard]] float rate(std::int64_t seen) const {
    const EmaOptions& ema = context_.options.ema;
    const auto steps = static_cast<double>(seen - ema.update_after_step - 1);
    if (steps <= 0) return 1;
    const double rising = ema.warmup ? 1 - std::pow(1 + opaque(steps / ema.inv_gamma), -ema.power)
                                     : (1 + steps) / (10 + steps);
    return static_cast<float>(1 - std::max(std::min(opaque(rising), ema.decay), ema.min_decay));
  }

 private:
  void gather(std::size_t segment, BufferPool::Buffer& buffer) {
    const Range own = context_.own_shard(segment);
    updater_.cast_ema(segment, buffer.data() + context_.bytes(segment, own.begin));
    buffer.work =
        context_.gather_shards(buffer.data(), context_.bytes(segment, own.size()), Stream::update);
  }

  const RankContext& context_;
  Updater& updater_;
  BufferPool pool_;
};

}  // namespace shardopt::detail
