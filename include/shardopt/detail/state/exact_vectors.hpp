#pragma once

#include <algorithm>
#include <cstddef>
#include <cstdint>
#include <vector>

#include "shardopt/detail/layout/engine_config.hpp"

namespace shardopt::detail {

/// Beside its 8-bit blocks, each member of a shard group sends its pieces of a segment's small
/// vectors as they are. A norm's gains have outliers, and in distilgpt2 rounding the vectors did
/// nine times the harm of rounding all matrices.
struct ExactVectors {
  static constexpr std::int64_t most_elements = 100'000;

  struct Piece {
    std::size_t param = 0;
    int member = 0;
    /// Counted from the parameter's start.
    Range elements;
    /// Where it starts in what its member sends.
    std::int64_t offset = 0;
  };

  /// By segment.
  static std::vector<ExactVectors> of(const EngineConfig& config) {
    const Layout& layout = config.layout;
    std::vector<ExactVectors> all(layout.segments.size());
    for (const SegmentLayout& segment : layout.segments) {
      if (!config.is_quantized(segment)) continue;
      std::vector<std::int64_t> sent(static_cast<std::size_t>(config.shard_size));
      for (const ParamId param : config.model.params(config.model.units()[segment.unit])) {
        const Shape& shape = config.model.shape(param);
        const bool is_small_vector = shape.size() < 2 && shape.elements() <= most_elements;
        if (is_small_vector && layout.params[param.index()].segment == segment.index)
          all[segment.index].add(config, param.index(), sent);
      }
      all[segment.index].elements = round_up(std::ranges::max(sent), block_elements);
    }
    return all;
  }

  std::vector<Piece> pieces;
  /// What each member sends, with padding.
  std::int64_t elements = 0;

 private:
  void add(const EngineConfig& config, std::size_t param, std::vector<std::int64_t>& sent) {
    const Range range = config.layout.params[param].range;
    if (range.empty()) return;
    const std::int64_t held = config.replicas * config.layout.shard_around(param, 0).size();
    for (std::int64_t member = range.begin / held; member * held < range.end; ++member) {
      const Range own = config.layout.piece(param, Range{member * held, (member + 1) * held});
      std::int64_t& end = sent[static_cast<std::size_t>(member)];
      pieces.push_back({param, static_cast<int>(member), own, end});
      end += own.size();
    }
  }
};

}  // namespace shardopt::detail
