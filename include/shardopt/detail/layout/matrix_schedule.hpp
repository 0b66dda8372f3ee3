#pragma once

// Which rank orthogonalizes which matrix, and when.
//
// The matrices are taken in rounds, the costliest first. In a round each rank owns one matrix, or
// several small ones that cost as much. So the ranks finish a round together, and a rank needs room
// for little more than the largest matrix.

#include <algorithm>
#include <climits>
#include <cstddef>
#include <cstdint>
#include <functional>
#include <map>
#include <queue>
#include <tuple>
#include <vector>

#include "shardopt/detail/layout/engine_config.hpp"
#include "shardopt/detail/layout/row_blocks.hpp"

namespace shardopt::detail {

/// Row-major, as the parameter is.
struct Matrix {
  std::size_t param = 0;
  /// In its segment's range.
  Range range;
  std::int64_t rows = 0;
  std::int64_t columns = 0;
  int owner = 0;
  /// Where the owner has it, among its matrices of the round.
  std::int64_t start = 0;

  [[nodiscard]] std::int64_t shorter_side() const { return std::min(rows, columns); }

  /// The multiplications of one Newton-Schulz step.
  [[nodiscard]] double cost() const {
    const auto side = static_cast<double>(shorter_side());
    return side * ((2 * static_cast<double>(range.size())) + (side * side));
  }
};

inline std::vector<Matrix> list_matrices(const EngineConfig& config) {
  std::vector<Matrix> matrices;
  for (const ParamId id : config.model.params()) {
    const ParamOptions& own = config.model.options(id);
    if (own.frozen || !config.groups.of(id.index()).rule.info().needs_matrices()) continue;
    const std::string& name = config.model.name(id);
    const RowBlocks cut =
        row_blocks_of(name, config.model.shape(id), own.row_blocks, own.row_splits);
    std::int64_t at = config.layout.params[id.index()].range.begin;
    for (const std::int64_t rows : cut.rows) {
      if (std::max(rows, cut.columns) > INT_MAX)
        fail("'{}' has 2^31 rows or columns, or more: too many for a matrix product", name);
      matrices.push_back({id.index(), {at, at + (rows * cut.columns)}, rows, cut.columns});
      at = matrices.back().range.end;
    }
  }
  return matrices;
}

/// The same on every rank.
inline std::vector<std::vector<Matrix>> schedule_matrices(const EngineConfig& config) {
  std::vector<Matrix> matrices = list_matrices(config);
  std::ranges::sort(matrices, {}, [](const Matrix& each) {
    return std::tuple(-each.cost(), each.param, each.range.begin);
  });
  // A round should be worth its two exchanges.
  constexpr double least_cost = 0x1p27;
  std::int64_t room = 1 << 20;
  for (const Matrix& matrix : matrices) room = std::max(room, matrix.range.size());

  std::vector<std::vector<Matrix>> rounds;
  // The cost, the rank and the elements of each owner so far, with the least cost on top.
  using Load = std::tuple<double, int, std::int64_t>;
  for (auto next = matrices.begin(); next != matrices.end();) {
    std::vector<Matrix>& round = rounds.emplace_back();
    std::priority_queue<Load, std::vector<Load>, std::greater<>> loads;
    const double most = std::max(least_cost, next->cost());
    for (; next != matrices.end(); ++next) {
      // Spread out, so that with many ranks the owners are on different machines.
      const std::int64_t owners = std::min<std::int64_t>(config.shards, std::ssize(matrices));
      if (std::ssize(round) < owners)
        loads.emplace(0, static_cast<int>(std::ssize(round) * config.shards / owners), 0);
      const auto [cost, owner, elements] = loads.top();
      if (cost + next->cost() > most || elements + next->range.size() > room) break;
      next->owner = owner;
      next->start = elements;
      round.push_back(*next);
      loads.pop();
      loads.emplace(cost + next->cost(), owner,
                    elements + round_up(next->range.size(), block_elements));
    }
  }
  return rounds;
}

}  // namespace shardopt::detail
