#pragma once

#include <algorithm>
#include <cstddef>
#include <cstdint>
#include <vector>

#include "shardopt/detail/blueprint.hpp"
#include "shardopt/detail/kernels/jobs.hpp"
#include "shardopt/detail/mirrored.hpp"
#include "shardopt/detail/runtime.hpp"

namespace shardopt::detail {

/// Cuts what this rank updates into tiles, so that one launch serves many tensors. A shard is cut
/// every `tile_elements` from its start and at the edges of tensors; padding is in no tile. The
/// cuts are the same at every stage, and with them the bits of the norm.
/// Offsets count from the start of the unit's trainable range.
class TileTable {
 public:
  struct Plan {
    explicit Plan(Blueprint& blueprint)
        : capacity(most_tiles(blueprint)), tiles(blueprint, capacity) {}

    /// A bound that holds on every rank, so that all have the same plan.
    static std::int64_t most_tiles(const Blueprint& blueprint) {
      const int shards = blueprint.policies.shards_state ? 1 : blueprint.layout.ranks;
      std::int64_t count = 0;
      for (const UnitLayout& unit : blueprint.layout.units) {
        count += (shards * divide_up(unit.trainable_shard, tile_elements)) +
                 std::min(std::ssize(unit.trainable_params),
                          shards * unit.trainable_shard / block_elements);
      }
      return count;
    }

    std::int64_t capacity;
    Mirrored<Tile>::Plan tiles;
  };

  TileTable(const Plan& plan, const Runtime& runtime) : tiles_(plan.tiles, runtime) {
    const Layout& layout = runtime.layout();
    std::int64_t count = 0;
    for (std::size_t unit = 0; unit < layout.units.size(); ++unit) {
      starts_.push_back(count);
      const std::int64_t shard = layout.units[unit].trainable_shard;
      for (const std::size_t param : layout.units[unit].trainable_params) {
        const Extent part = layout.params[param].extent.within(runtime.updated_part(unit));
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

  /// The indices of the tiles that start in `part` of a unit's range.
  [[nodiscard]] Extent find(std::size_t unit, Extent part) const {
    const Tile* all = tiles_.in(Space::host);
    const auto first_from = [&](std::int64_t offset) {
      return std::ranges::lower_bound(all + starts_[unit], all + starts_[unit + 1], offset, {},
                                      &Tile::offset) -
             all;
    };
    return {first_from(part.begin), first_from(part.end)};
  }

  [[nodiscard]] TileList list(Extent indices, std::int64_t origin, Space reader) const {
    return {tiles_.in(reader) + indices.begin, indices.size(), origin};
  }

  const Tile& operator[](std::int64_t index) const { return tiles_.in(Space::host)[index]; }

 private:
  Mirrored<Tile> tiles_;
  std::vector<std::int64_t> starts_;
};

}  // namespace shardopt::detail
