#pragma once

#include <cstdint>

#include "shardopt/detail/kernels/jobs.hpp"
#include "shardopt/step.hpp"

namespace shardopt::detail {

/// What one rank knows of the gradient's norm.
struct ShardNorm {
  static constexpr std::int32_t none = -1;

  double sum_of_squares = 0;
  /// The first parameter with a non-finite sum, and the source that brought the value, if one did.
  std::int32_t bad_param = none;
  std::int32_t bad_source = TileReport::no_source;
};

/// What all ranks conclude about a step.
struct Verdict {
  SkipReason skip_reason = SkipReason::none;
  double grad_norm = 0;
  /// Averages, unscales and clips the gradient sums.
  float gradient_scale = 0;
};

}  // namespace shardopt::detail
