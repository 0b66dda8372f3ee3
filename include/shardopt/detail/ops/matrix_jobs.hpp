#pragma once

// The arguments of the kernels that work on whole fp32 matrices, and those kernels in plain C++.

#include <algorithm>
#include <cmath>
#include <cstdint>

#include "shardopt/detail/base/range.hpp"
#include "shardopt/detail/ops/jobs.hpp"

namespace shardopt::detail {

/// Divides X by its norm, or by `least_norm`. Then, `steps` times, A = X X' and
/// X = a X + (b A + c A A) X. That takes each singular value near 1. The result is `scale` X.
struct NewtonSchulz {
  int steps = 0;
  float a = 0;
  float b = 0;
  float c = 0;
  double least_norm = 0;
  float scale = 1;
  bool needs_fp32 = false;
};

/// Dense and column-major, as BLAS has it.
struct Operand {
  const float* data = nullptr;
  /// As it is stored.
  std::int64_t rows = 0;
  bool transposed = false;
};

/// out = alpha left right + beta out. At most one side is transposed. With a beta of 0, `out` is
/// not read.
struct ProductJob {
  float* out = nullptr;
  std::int64_t rows = 0;
  std::int64_t columns = 0;
  std::int64_t terms = 0;
  Operand left;
  Operand right;
  float alpha = 1;
  float beta = 0;
  /// Says that the result is, so that half of it may be copied.
  bool symmetric = false;
  /// Says that the arrays hold bf16, for a device that `has_bf16_products`. Sums are still fp32.
  bool is_bf16 = false;
};

/// The side of the tiles in which the CPU makes a product. Each has the same bits on any thread.
inline constexpr std::int64_t product_tile = 256;

/// Divides by the norm that a ReduceJob has left in `reports`, or by `least_norm`.
struct NormalizeJob {
  float* values = nullptr;
  std::int64_t elements = 0;
  const TileReport* reports = nullptr;
  double least_norm = 0;
};

namespace scalar {

/// One tile of the result.
inline void multiply(const ProductJob& job, Range rows, Range columns) {
  const auto at = [](const Operand& x, std::int64_t row, std::int64_t column) -> double {
    return x.transposed ? x.data[column + (row * x.rows)] : x.data[row + (column * x.rows)];
  };
  for (std::int64_t j = columns.begin; j < columns.end; ++j) {
    for (std::int64_t i = rows.begin; i < rows.end; ++i) {
      double sum = 0;
      for (std::int64_t k = 0; k < job.terms; ++k) sum += at(job.left, i, k) * at(job.right, k, j);
      float& out = job.out[i + (j * job.rows)];
      out = static_cast<float>((job.alpha * sum) + (job.beta == 0 ? 0.0 : job.beta * out));
    }
  }
}

inline void normalize(const NormalizeJob& job) {
  double squares = 0;
  for (std::int64_t tile = 0; tile < divide_up(job.elements, tile_elements); ++tile)
    squares += job.reports[tile].sum_of_squares;
  const double inverse = 1 / std::max(std::sqrt(squares), job.least_norm);
  for (std::int64_t i = 0; i < job.elements; ++i)
    job.values[i] = static_cast<float>(job.values[i] * inverse);
}

}  // namespace scalar
}  // namespace shardopt::detail
