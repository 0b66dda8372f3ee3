#pragma once

#include <cstddef>
#include <cstdint>
#include <vector>

#include "shardopt/detail/layout/layout.hpp"
#include "shardopt/detail/layout/memory_planner.hpp"

namespace shardopt::detail {

/// A region with a part for each segment, end to end.
class SegmentArray {
 public:
  SegmentArray() = default;

  /// `bytes_of(segment_layout)` is the size of a part. The owner then reserves `region`.
  template <class BytesOf>
  SegmentArray(const Layout& layout, const BytesOf& bytes_of) {
    for (const SegmentLayout& segment : layout.segments)
      starts_.push_back(starts_.back() + bytes_of(segment));
  }

  [[nodiscard]] std::int64_t bytes() const { return starts_.back(); }
  std::byte* operator[](std::size_t segment) const { return region.data() + starts_[segment]; }

  Region region;

 private:
  std::vector<std::int64_t> starts_{0};
};

}  // namespace shardopt::detail
