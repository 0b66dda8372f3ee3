#pragma once

#include <algorithm>
#include <cstddef>
#include <cstdint>
#include <vector>

#include "shardopt/detail/base/range.hpp"
#include "shardopt/detail/ops/jobs.hpp"
#include "shardopt/model.hpp"

namespace shardopt::detail {

/// A segment is those parameters of a unit that have one type. It is what is gathered, reduced and
/// updated in one piece, and most units have only one.
///
/// Its trainable parameters lie end to end in one range, and its frozen ones in another.
/// Each range is padded and cut into one equal shard per rank:
///
///     | weight ........... | bias | weight ..... | padding |
///     |     rank 0      |     rank 1      |     rank 2     |
struct SegmentLayout {
  std::size_t index = 0;
  std::size_t unit = 0;
  DType type = DType::fp32;
  std::int64_t trainable_shard = 0;
  std::int64_t frozen_shard = 0;
  /// The sum of `trainable_shard` over all earlier segments.
  std::int64_t trainable_before = 0;
  std::vector<std::size_t> trainable_params{};

  [[nodiscard]] std::int64_t shard() const { return trainable_shard + frozen_shard; }
  [[nodiscard]] std::int64_t bytes(std::int64_t elements) const { return elements * size_of(type); }
};

struct ParamLayout {
  std::size_t segment = 0;
  bool frozen = false;
  /// Its place in its segment's range.
  Range range;
};

/// Where every element lies, in elements. It depends on the model and the number of shards alone.
struct Layout {
  /// `compute` is the type of the parameters that name none.
  Layout(const Model& model, int shard_count, DType compute = DType::fp32)
      : shards(shard_count), params(model.params().size()) {
    for (const UnitId unit : model.units()) {
      std::vector<DType> types;
      for (const ParamId param : model.params(unit)) {
        const DType type = model.options(param).type.value_or(compute);
        if (std::ranges::count(types, type) == 0) types.push_back(type);
      }
      if (types.empty()) types.push_back(compute);
      units.emplace_back();
      for (const DType type : types) add_segment(model, unit, type, compute);
    }
  }

  [[nodiscard]] const SegmentLayout& segment_of(std::size_t param) const {
    return segments[params[param].segment];
  }

  /// One shard of the range that holds `param`.
  [[nodiscard]] Range shard_around(std::size_t param, int shard) const {
    const SegmentLayout& segment = segment_of(param);
    const std::int64_t size = params[param].frozen ? segment.frozen_shard : segment.trainable_shard;
    return {shard * size, (shard + 1) * size};
  }

  /// The elements of `param`, counted from its start, that lie in `part` of its range.
  [[nodiscard]] Range piece(std::size_t param, Range part) const {
    const Range range = params[param].range;
    return part.within(range).shifted(-range.begin);
  }

  /// The elements of `param` that lie in one shard.
  [[nodiscard]] Range piece(std::size_t param, int shard) const {
    return piece(param, shard_around(param, shard));
  }

  /// In bytes, where `param` starts in a whole segment: the trainable range, then the frozen one.
  [[nodiscard]] std::int64_t offset_in_segment(std::size_t param) const {
    const SegmentLayout& segment = segment_of(param);
    return segment.bytes(params[param].range.begin +
                         (params[param].frozen ? shards * segment.trainable_shard : 0));
  }

  /// The widest of `type_of(segment)` among those that are trained, if any is.
  template <class TypeOf>
  [[nodiscard]] DType widest_trained(const TypeOf& type_of) const {
    DType widest = DType::bf16;
    for (const SegmentLayout& segment : segments) {
      if (segment.trainable_shard > 0 && size_of(type_of(segment)) >= size_of(widest))
        widest = type_of(segment);
    }
    return widest;
  }

  int shards;
  std::vector<SegmentLayout> segments;
  /// The segments of each unit.
  std::vector<std::vector<std::size_t>> units;
  std::vector<ParamLayout> params;
  // One shard's elements over all segments.
  std::int64_t trainable_shards = 0;
  std::int64_t frozen_shards = 0;

  std::int64_t largest_trainable_shard = 0;

 private:
  void add_segment(const Model& model, UnitId unit, DType type, DType compute) {
    const std::size_t index = units.back().emplace_back(segments.size());
    SegmentLayout& segment = segments.emplace_back(SegmentLayout{index, unit.index(), type});
    std::int64_t trainable_end = 0;
    std::int64_t frozen_end = 0;
    for (const ParamId param : model.params(unit)) {
      const ParamOptions& options = model.options(param);
      if (options.type.value_or(compute) != type) continue;
      const std::int64_t size = model.shape(param).elements();
      std::int64_t& end = options.frozen ? frozen_end : trainable_end;
      params[param.index()] = {index, options.frozen, {end, end + size}};
      end += round_up(size, block_elements);
      if (!options.frozen) segment.trainable_params.push_back(param.index());
    }
    segment.trainable_shard = round_up(divide_up(trainable_end, shards), block_elements);
    segment.frozen_shard = round_up(divide_up(frozen_end, shards), block_elements);
    segment.trainable_before = trainable_shards;
    trainable_shards += segment.trainable_shard;
    frozen_shards += segment.frozen_shard;
    largest_trainable_shard = std::max(largest_trainable_shard, segment.trainable_shard);
  }
};

}  // namespace shardopt::detail
