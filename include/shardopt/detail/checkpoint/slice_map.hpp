#pragma once

// Tensor parallelism cuts a tensor along one dimension. In the whole tensor's flat order, a slice
// is then a run of elements that repeats:
//
//     whole   | . . a b . . | . . c d . . |      start 2, run 2, pitch 6
//     slice   | a b c d |

#include <algorithm>
#include <cstddef>
#include <cstdint>
#include <vector>

#include "shardopt/detail/base/range.hpp"
#include "shardopt/model.hpp"

namespace shardopt::detail::checkpoint {

inline Shape whole_shape(const Shape& own, const Slice& slice) {
  std::vector<std::int64_t> dimensions(own.begin(), own.end());
  dimensions[slice.dimension] = slice.whole;
  return dimensions;
}

/// Between the flat indices of a slice and those of its whole tensor. The default is all of it.
struct SliceMap {
  std::int64_t start = 0;
  std::int64_t run = Shape::max_elements;
  std::int64_t pitch = Shape::max_elements;

  static SliceMap of(const Shape& own, const Slice& slice) {
    if (own.elements() == 0 || own[slice.dimension] == slice.whole) return {};
    std::int64_t inner = 1;
    for (std::size_t axis = slice.dimension + 1; axis < own.size(); ++axis) inner *= own[axis];
    return {slice.first * inner, own[slice.dimension] * inner, slice.whole * inner};
  }

  [[nodiscard]] std::int64_t in_whole(std::int64_t index) const {
    return (index / run * pitch) + start + (index % run);
  }

  /// How many of its elements lie before that one of the whole.
  [[nodiscard]] std::int64_t before(std::int64_t index) const {
    return (index / pitch * run) + std::clamp<std::int64_t>((index % pitch) - start, 0, run);
  }

  /// True only if they share no element.
  [[nodiscard]] bool is_beside(const SliceMap& other) const {
    return pitch == other.pitch &&
           Range{start, start + run}.within({other.start, other.start + other.run}).empty();
  }

  /// Calls `visit(own, theirs)` for each run of `elements` that `other` has too, with the index
  /// there of its first.
  template <class Visitor>
  void for_each_shared_run(Range elements, const SliceMap& other, const Visitor& visit) const {
    for (std::int64_t at = elements.begin; at < elements.end;) {
      const std::int64_t theirs = other.before(in_whole(at));
      const std::int64_t gap = other.in_whole(theirs) - in_whole(at);
      const std::int64_t count = std::min(
          {elements.end - at, run - (at % run), gap > 0 ? gap : other.run - (theirs % other.run)});
      if (gap == 0) visit(Range{at, at + count}, theirs);
      at += count;
    }
  }

  bool operator==(const SliceMap&) const = default;
};

}  // namespace shardopt::detail::checkpoint
