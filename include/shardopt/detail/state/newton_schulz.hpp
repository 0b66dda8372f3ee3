#pragma once

#include <algorithm>
#include <cstdint>
#include <utility>

#include "shardopt/detail/layout/matrix_schedule.hpp"
#include "shardopt/detail/ops/matrix_jobs.hpp"
#include "shardopt/detail/state/rank_context.hpp"

namespace shardopt::detail {

/// Runs a NewtonSchulz iteration on one whole matrix at a time, and has the scratch for that.
class NewtonSchulzRunner {
 public:
  /// For each matrix, before `reserve`.
  void make_room_for(const Matrix& matrix) {
    elements_ = std::max(elements_, matrix.range.size());
    side_ = std::max(side_, matrix.shorter_side());
  }

  void reserve(RankContext& context) {
    const auto room = [&](std::int64_t bytes) {
      return context.planner.reserve(Arena::device, &MemoryUse::buffers, bytes);
    };
    other_ = room(4 * elements_);
    gram_ = room(4 * side_ * side_);
    polynomial_ = room(4 * side_ * side_);
    reports_ = room(divide_up(elements_, tile_elements) * std::int64_t{sizeof(TileReport)});
    workspace_ = room(elements_ > 0 && context.separate_memories() ? workspace_bytes : 0);
  }

  /// Throws DeviceError if the device has no matrix library.
  void start(DeviceContext& device) const {
    device.start_products(workspace_.data(), workspace_bytes);
  }

  /// In place, on Stream::update.
  void run(DeviceContext& device, const Matrix& matrix, float* values,
           const NewtonSchulz& iteration) const {
    const std::int64_t size = matrix.range.size();
    const void* source = values;
    auto* reports = reports_.data<TileReport>();
    device.reduce({.tiles = TileList::over(size), .sources = {&source, 1}, .reports = reports},
                  Stream::update);
    device.normalize({values, size, reports, iteration.least_norm}, Stream::update);

    if (iteration.needs_fp32 || !device.has_bf16_products()) {
      const float* result = iterate(device, matrix, values, other_.data<float>(), false, iteration);
      if (result != values) device.copy(values, result, 4 * size, Stream::update);
      return;
    }
    auto* x = other_.data<float>();
    device.add({x, DType::bf16, values, DType::fp32, size}, Stream::update);
    const float* result = iterate(device, matrix, x, values, true, iteration);
    if (result != x) device.copy(x, result, 2 * size, Stream::update);
    device.add({values, DType::fp32, x, DType::bf16, size}, Stream::update);
  }

 private:
  /// Returns the one of `x` and `next` that has the result.
  float* iterate(DeviceContext& device, const Matrix& matrix, float* x, float* next, bool is_bf16,
                 const NewtonSchulz& iteration) const {
    // Read by columns, the matrix is its transpose, and that has the transpose of its result. A is
    // the smaller of X X' and X' X, so nothing is ever transposed in memory.
    const std::int64_t size = matrix.range.size();
    const std::int64_t rows = matrix.columns;
    const std::int64_t side = matrix.shorter_side();
    const bool wide = rows == side;
    const std::int64_t width = is_bf16 ? 2 : 4;
    const auto multiply = [&](ProductJob job) {
      job.is_bf16 = is_bf16;
      device.multiply(job, Stream::update);
    };
    auto* gram = gram_.data<float>();
    auto* polynomial = polynomial_.data<float>();
    for (int step = 1; step <= iteration.steps; ++step) {
      multiply({gram, side, side, size / side, {x, rows, !wide}, {x, rows, wide}, 1, 0, true});
      device.copy(polynomial, gram, width * side * side, Stream::update);
      const Operand square{gram, side};
      multiply({polynomial, side, side, side, square, square, iteration.c, iteration.b, true});
      const float scale = step == iteration.steps ? iteration.scale : 1;
      const Operand factor{polynomial, side};
      const Operand old{x, rows};
      device.copy(next, x, width * size, Stream::update);
      multiply({next, rows, matrix.rows, side, wide ? factor : old, wide ? old : factor, scale,
                scale * iteration.a});
      std::swap(x, next);
    }
    return x;
  }

  /// For cuBLAS, which then allocates nothing and gives the same bits in every run.
  static constexpr std::int64_t workspace_bytes = std::int64_t{4} << 20U;

  std::int64_t elements_ = 0;
  std::int64_t side_ = 0;
  Region other_;
  Region gram_;
  Region polynomial_;
  Region reports_;
  Region workspace_;
};

}  // namespace shardopt::detail
