#pragma once

#include <algorithm>
#include <cstddef>
#include <cstdint>
#include <vector>

#include "shardopt/detail/ops/jobs.hpp"
#include "shardopt/detail/state/mirrored.hpp"
#include "shardopt/detail/state/stage_parts.hpp"

namespace shardopt::detail {

/// Cuts what this rank updates into tiles, so that one launch serves many tensors. A shard is cut
/// every `tile_elements` from its start and at the edges of tensors; padding is in no tile. The
/// cuts are the same at every stage, and with them the bits of the norm.
/// Offsets count from the start of the segment's trainable range.
class TileTable {
 public:
  TileTable(RankContext& context, const StatePartition& state)
      : layout_(context.layout), state_(state), tiles_(context, capacity()) {}

  /// A bound that holds on every rank, so that all have the same plan.
  [[nodiscard]] std::int64_t capacity() const {
    std::int64_t count = 0;
    for (const SegmentLayout& segment : layout_.segments) {
      count += (state_.shards() * divide_up(segment.trainable_shard, tile_elements)) +
               std::min(std::ssize(segment.trainable_params),
                        state_.shards() * segment.trainable_shard / block_elements);
    }
    return count;
  }

  /// Once, when the memory has been allocated.
  void fill() {
    std::int64_t count = 0;
    for (std::size_t segment = 0; segment < layout_.segments.size(); ++segment) {
      starts_.push_back(count);
      const std::int64_t shard = layout_.segments[segment].trainable_shard;
      for (const std::size_t param : layout_.segments[segment].trainable_params) {
        const Range part = layout_.params[param].range.within(state_.range(segment));
        for (std::int64_t at = part.begin; at < part.end;) {
          const std::int64_t in_shard = at % shard;
          const std::int64_t size = std::min(
              {part.end - at, shard - in_shard, tile_elements - (in_shard % tile_elements)});
          tiles_.in(Space::host)[count++] = {at, static_cast<std::int32_t>(size),
                                             static_cast<std::int32_t>(param)};
          at += size;
        }
      }
    }
    starts_.push_back(count);
    tiles_.upload(Stream::transfer);
  }

  /// The indices of the tiles that start in `part` of a segment's range.
  [[nodiscard]] Range find(std::size_t segment, Range part) const {
    const Tile* all = tiles_.in(Space::host);
    const auto first_from = [&](std::int64_t offset) {
      return std::ranges::lower_bound(all + starts_[segment], all + starts_[segment + 1], offset,
                                      {}, &Tile::offset) -
             all;
    };
    return {first_from(part.begin), first_from(part.end)};
  }

  [[nodiscard]] TileList list(Range indices, std::int64_t origin, Space reader) const {
    return {tiles_.in(reader) + indices.begin, indices.size(), origin};
  }

  const Tile& operator[](std::int64_t index) const { return tiles_.in(Space::host)[index]; }

 private:
  const Layout& layout_;
  const StatePartition& state_;
  Mirrored<Tile> tiles_;
  std::vector<std::int64_t> starts_;
};

}  // namespace shardopt::detail
