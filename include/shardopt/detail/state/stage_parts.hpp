#pragma once

// A stage of ZeRO is three choices: whether the optimizer state, the gradients and the parameters
// are replicated on every rank or sharded among them. This is what the engine asks of each.
// Each works on bytes and on segment indices, and reserves its memory in its constructor.

#include <cstddef>
#include <cstdint>

#include "shardopt/detail/device/host_copier.hpp"
#include "shardopt/detail/layout/segment_array.hpp"
#include "shardopt/detail/state/rank_context.hpp"

namespace shardopt::detail {

class GradReducer;
class GradShard;

/// Which elements this rank keeps optimizer state for, and so updates.
class StatePartition {
 public:
  virtual ~StatePartition() = default;

  /// The part of a segment's trainable range that this rank updates.
  [[nodiscard]] Range range(std::size_t segment) const {
    const std::int64_t size = context_.layout.segments[segment].trainable_shard;
    return {shards_.begin * size, shards_.end * size};
  }

  /// How many shards of each segment that is.
  [[nodiscard]] std::int64_t shards() const { return shards_.size(); }

  /// Room for those parts, at `bytes_of(segment_layout)` for each element: of the segments that are
  /// `offloaded`, or of the others.
  template <class BytesOf>
  [[nodiscard]] SegmentArray array(bool offloaded, const BytesOf& bytes_of) const {
    return {context_.layout, [&](const SegmentLayout& segment) {
              const bool is_here = context_.is_offloaded(segment.index) == offloaded;
              return is_here ? shards() * segment.trainable_shard * bytes_of(segment) : 0;
            }};
  }

  /// Whether `after_reduction` shows the sums to other ranks.
  [[nodiscard]] virtual bool gathers_gradients() const = 0;
  /// Collective. Each rank has the sum of its own shard, and needs that of its `range`.
  virtual void after_reduction(std::size_t segment, GradShard& sums) const = 0;
  /// Collective. Each rank has updated its `range` of `weights`, and needs all of them.
  virtual Work after_update(std::size_t segment, std::byte* weights) const = 0;

 protected:
  StatePartition(const RankContext& context, Range shards) : context_(context), shards_(shards) {}

  const RankContext& context_;

 private:
  Range shards_;
};

/// Where a backward pass writes its gradients, and when they are reduced.
class Grads {
 public:
  virtual ~Grads() = default;

  /// Whether `close` involves the other ranks.
  [[nodiscard]] virtual bool collective() const = 0;
  /// The type in which a segment's gradients travel.
  [[nodiscard]] virtual DType type(const SegmentLayout& segment) const = 0;
  /// Whether what `flush` reduces stays in place until the next backward pass.
  [[nodiscard]] virtual bool outlive_reduction() const { return false; }

  /// Throws UsageError if `open` must not be called.
  virtual void require_room(std::size_t segment) const = 0;
  /// A buffer for one contribution to the trainable range. The caller fills all its tensors.
  virtual std::byte* open(std::size_t segment) = 0;
  virtual void close(std::size_t segment, bool last, GradReducer& reducer) = 0;
  /// Starts every reduction that is still owed.
  virtual void flush(GradReducer& /*reducer*/) {}
  /// Drops what is held. No transfer may be under way.
  virtual void clear() {}
};

/// Where an update puts a segment's new weights: their copy of `StatePartition::range`.
struct WeightTarget {
  std::byte* data = nullptr;
  Space space = Space::device;
};

/// The weights, which leases show whole.
class Params {
 public:
  virtual ~Params() = default;

  /// Whether `unshard` involves the other ranks, since `local` is only a shard.
  [[nodiscard]] virtual bool collective() const = 0;

  /// Throws UsageError if `unshard` must not be called.
  virtual void require_room(std::size_t /*segment*/) const {}
  /// The whole segment, readable on the trainer's stream until `reshard`.
  virtual const std::byte* unshard(std::size_t segment) = 0;
  virtual void reshard(std::size_t /*segment*/) {}

  [[nodiscard]] virtual WeightTarget target(std::size_t segment) const = 0;
  /// Collective. Shows later leases what Stream::update has written to `target`.
  virtual void publish(std::size_t segment) = 0;
  /// The step has waited for all transfers.
  virtual void next_step() = 0;

  /// This rank's own copy. Whoever writes to it synchronizes first, and calls `invalidate`.
  [[nodiscard]] virtual LocalTensor local(std::size_t param) const = 0;
  /// Collective if a lease is open, which then shows the new values.
  virtual void invalidate(std::size_t /*segment*/) {}
};

}  // namespace shardopt::detail
