#pragma once

#include <algorithm>
#include <array>
#include <cstddef>
#include <cstdint>
#include <vector>

#include "shardopt/detail/ops/exact_float.hpp"
#include "shardopt/detail/state/mirrored.hpp"
#include "shardopt/detail/state/stage_parts.hpp"
#include "shardopt/detail/state/tile_table.hpp"

namespace shardopt::detail {

/// What one rank knows of the gradient's norm.
struct ShardNorm {
  static constexpr std::int32_t none = -1;

  double sum_of_squares = 0;
  /// The first parameter with a non-finite sum, and the source that brought the value, if one did.
  std::int32_t bad_param = none;
  std::int32_t bad_source = TileReport::no_source;

  /// First means in the model's order, which need not be that of the segments or of the shards.
  void note_bad(std::int32_t param, std::int32_t source) {
    if (param == none || (bad_param != none && bad_param <= param)) return;
    bad_param = param;
    bad_source = source;
  }
};

/// Where the reduce-scatters end: the sum of all ranks' gradients, for the elements that this
/// rank updates. The kernel that makes a sum also takes its squares, for the norm.
class GradShard : public GradientSink {
 public:
  virtual ~GradShard() = default;

  /// False if it keeps no sum, and the update reads the ranks' gradients again.
  [[nodiscard]] virtual bool is_stored() const { return true; }

  /// Collective. Gives every rank the whole of a sum of which each has reduced a shard.
  virtual void all_gather(std::size_t segment) {
    context_.gather_shards(sum_at(segment, 0), bytes(segment, context_.own_shard(segment).size()),
                           Stream::transfer);
  }

  /// If they are stored: the sums from `offset` of the segment's range on.
  [[nodiscard]] std::byte* sum_at(std::size_t segment, std::int64_t offset) const {
    return sums_[context_.is_offloaded(segment) ? 1 : 0][segment] +
           bytes(segment, offset - state_.range(segment).begin);
  }

  /// Makes a job read the gradient from `offset` of the segment's range on. The job then points
  /// into `room`.
  virtual void bind(UpdateJob& job, std::size_t segment, std::int64_t offset,
                    const void*& room) const {
    room = sum_at(segment, offset);
    if (type(segment) == DType::fp32) {
      job.gradient = static_cast<const float*>(room);
    } else {
      job.sources = {&room, 1, type(segment)};
    }
  }

  /// After the step's last update has been enqueued.
  void release() const { context_.device().record(released_, Stream::update); }

  void await_release(Stream writer) const { context_.device().wait(writer, released_); }

  [[nodiscard]] bool has_sum(std::size_t segment) const { return has_sum_[segment]; }
  void clear() {
    has_sum_.assign(has_sum_.size(), false);
    is_lent_ = false;
  }

  /// With no work under way. Gives each segment a sum, which the trainer may now change.
  void zero_the_rest() {
    for (std::size_t segment = 0; segment < has_sum_.size(); ++segment) {
      const Range range = state_.range(segment);
      if (has_sum_[segment] || range.empty()) continue;
      zero(segment, sum_at(segment, range.begin), bytes(segment, range.size()));
      has_sum_[segment] = true;
    }
    is_lent_ = true;
  }

  /// Some of a segment's sums, in the order of the trainer's stream.
  void zero(std::size_t segment, std::byte* sums, std::int64_t bytes) const {
    if (context_.is_updated_on_host(segment)) return void(std::fill_n(sums, bytes, std::byte{0}));
    if (bytes > 0) context_.device().fill(sums, std::byte{0}, bytes, Stream::trainer);
  }

  /// Call it after the last reduction, and synchronize before `norm`.
  void request_norm() {
    if (is_lent_) context_.device().synchronize();
    for (std::size_t segment = 0; is_lent_ && segment < has_sum_.size(); ++segment) {
      if (has_sum_[segment]) measure(segment);
    }
    reports_.download(Stream::transfer);
  }

  /// Of a tile of this rank's shard, in a segment that has a sum.
  [[nodiscard]] double squares(std::int64_t tile) const {
    return reports_.in(Space::host)[tile].sum_of_squares;
  }

  /// A parameter that another part of the model counts adds nothing, unless it is not finite.
  [[nodiscard]] ShardNorm norm(const std::vector<bool>& is_counted) const {
    ShardNorm norm;
    for (std::size_t segment = 0; segment < has_sum_.size(); ++segment) {
      if (!has_sum_[segment]) continue;
      const Range indices = tiles_.find(segment, context_.own_shard(segment));
      for (std::int64_t index = indices.begin; index < indices.end; ++index) {
        const TileReport& report = reports_.in(Space::host)[index];
        const bool is_bad = !is_finite(report.sum_of_squares);
        if (is_bad) norm.note_bad(tiles_[index].param, report.bad_source);
        if (is_bad || is_counted[static_cast<std::size_t>(tiles_[index].param)])
          norm.sum_of_squares = opaque(norm.sum_of_squares + report.sum_of_squares);
      }
    }
    return norm;
  }

 protected:
  GradShard(RankContext& context, const StatePartition& state, const TileTable& tiles)
      : GradShard(context, state, tiles, [&](const SegmentLayout& segment) {
          return size_of(context.sum_type(segment));
        }) {}

  /// It reserves `bytes_of(segment_layout)` for each sum.
  template <class BytesOf>
  GradShard(RankContext& context, const StatePartition& state, const TileTable& tiles,
            const BytesOf& bytes_of)
      : context_(context),
        state_(state),
        tiles_(tiles),
        reports_(context, tiles.capacity()),
        sums_{state.array(false, bytes_of), state.array(true, bytes_of)},
        released_(context.reserve_event()),
        has_sum_(context.layout.segments.size()) {
    const auto arena = [&](Arena usual) {
      if (state.gathers_gradients()) return Arena::shared;
      return context.separate_memories() || context.options.allocator ? usual : Arena::sums;
    };
    auto& [kept, offloaded] = sums_;
    kept.region =
        context.planner.reserve(arena(Arena::device), &MemoryUse::gradients, kept.bytes());
    offloaded.region =
        context.planner.reserve(context.separate_memories() ? Arena::host : arena(Arena::pageable),
                                Space::host, &MemoryUse::gradients, offloaded.bytes());
  }

  /// Takes the squares of this rank's shard again.
  virtual void measure(std::size_t segment) {
    const Range own = context_.own_shard(segment);
    measure_at(segment, {0, own.size()}, sum_at(segment, own.begin));
  }

  /// `sums` are `part` of that shard, where the device's kernels can read them.
  void measure_at(std::size_t segment, Range part, const void* sums) {
    ReduceJob job = next_reduction(segment, part, {&sums, 1, type(segment)});
    job.accumulate = false;
    context_.device().reduce(job, Stream::transfer);
  }

  /// The job for `part` of this rank's shard, but for its `sum`. The first contribution of a step
  /// overwrites the sum, so nothing is ever zeroed.
  ReduceJob next_reduction(std::size_t segment, Range part, const Sources& sources) {
    await_release(Stream::transfer);
    const Range own = context_.own_shard(segment);
    const Range indices = tiles_.find(segment, part.shifted(own.begin));
    const ReduceJob job{.tiles = tiles_.list(indices, own.begin + part.begin, Space::device),
                        .sources = sources,
                        .accumulate = is_stored() && has_sum_[segment],
                        .reports = reports_.in(Space::device) + indices.begin,
                        .sum_type = type(segment)};
    if (part.end == own.size()) has_sum_[segment] = true;
    return job;
  }

  [[nodiscard]] DType type(std::size_t segment) const {
    return context_.sum_type(context_.layout.segments[segment]);
  }
  [[nodiscard]] std::int64_t bytes(std::size_t segment, std::int64_t sums) const {
    return sums * size_of(type(segment));
  }

  const RankContext& context_;

 private:
  const StatePartition& state_;
  const TileTable& tiles_;
  Mirrored<TileReport> reports_;
  /// Of the segments that stay on the device, and of the offloaded ones.
  std::array<SegmentArray, 2> sums_;
  const Event& released_;
  std::vector<bool> has_sum_;
  bool is_lent_ = false;
};

/// Sums that the device's kernels can reach, and add to in place.
class DeviceGradShard : public GradShard {
 public:
  DeviceGradShard(RankContext& context, const StatePartition& state, const TileTable& tiles)
      : GradShard(context, state, tiles) {}

  void receive(std::size_t segment, Range part, const Sources& sources) override {
    ReduceJob job = next_reduction(segment, part, sources);
    job.sum = sum_at(segment, context_.own_shard(segment).begin + part.begin);
    context_.device().reduce(job, Stream::transfer);
  }
};

}  // namespace shardopt::detail
