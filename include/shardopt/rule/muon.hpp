#pragma once

#include <algorithm>
#include <array>
#include <cmath>
#include <cstdint>
#include <string>
#include <string_view>

#include "shardopt/detail/base/require.hpp"
#include "shardopt/detail/ops/matrix_jobs.hpp"
#include "shardopt/rule/rule.hpp"

namespace shardopt {

/// What multiplies the update of a matrix with R rows and C columns.
enum class MuonScale : std::uint8_t {
  /// sqrt(max(1, R / C)).
  original,
  /// 0.2 sqrt(max(R, C)), with which AdamW's rate and decay carry over (Liu et al., 2025).
  match_rms_adamw,
};

/// Muon (Jordan et al., 2024), as `torch.optim.Muon` defines it. It is for the hidden
/// matrices of a model, and moves each along the orthogonal matrix nearest to its momentum.
///
/// A step has three parts: `Direction` on each shard, `iteration` on each whole matrix, and
/// `update` on each shard again. detail/state/orthogonalizer.hpp runs the first two.
struct Muon {
  double momentum = 0.95;
  bool nesterov = true;
  /// Of the Newton-Schulz iteration.
  int steps = 5;
  MuonScale scale = MuonScale::original;
  /// The iteration is in bf16 on GPUs that have tensor cores for it, unless this is true.
  bool fp32 = false;

  static constexpr std::string_view name = "Muon";
  static constexpr std::array<std::string_view, 1> moments = {"momentum_buffer"};

  struct Coefficients {
    float lr;
    float shrink;
    float momentum;
    float one_minus_momentum;
    bool nesterov;
  };

  [[nodiscard]] Coefficients coefficients(const AdamOptions& /*adam*/,
                                          const ParamStep& step) const {
    return {static_cast<float>(step.lr),
            static_cast<float>(1 - detail::opaque(step.lr * step.weight_decay)),
            static_cast<float>(momentum), static_cast<float>(1 - momentum), nesterov};
  }

  struct Direction {
    using Coefficients = Muon::Coefficients;
    static constexpr auto moments = Muon::moments;

    template <class Number>
    SHARDOPT_KERNEL_INLINE static void update(const Coefficients& c, const Number& gradient,
                                              Number& direction, Number* moment) {
      Number& m = moment[0];
      m = m + Number(c.one_minus_momentum) * (gradient - m);
      // Written as g + mu (m - g) it would cancel, and the iteration multiplies errors by 480.
      direction = c.nesterov ? Number(c.one_minus_momentum) * gradient + Number(c.momentum) * m : m;
    }
  };

  [[nodiscard]] detail::NewtonSchulz iteration(double rows, double columns) const {
    const double factor = scale == MuonScale::original
                              ? std::sqrt(std::max(1.0, rows / columns))
                              : 0.2 * detail::opaque(std::sqrt(std::max(rows, columns)));
    return {steps, 3.4445F, -4.7750F, 2.0315F, 1e-7, static_cast<float>(factor), fp32};
  }

  template <class Number>
  SHARDOPT_KERNEL_INLINE static void update(const Coefficients& c, const Number& orthogonal,
                                            Number& weight, Number* /*moment*/) {
    weight = Number(c.shrink) * weight - Number(c.lr) * orthogonal;
  }

  // The rest is not public. detail/ops/rule_info.hpp explains it.

  static constexpr std::array<std::string_view, 3> ignored_options = {"beta1", "beta2", "eps"};
  static constexpr double largest_gradient = 1e38;

  /// No element of the iteration's result is above 1.21, and few matrices are scaled by 200.
  static double largest_weight(const Coefficients& c, double /*gradient*/, double weight) {
    return (std::abs(c.shrink) * weight) + (242.0 * c.lr);
  }

  [[nodiscard]] std::string checked_settings() const {
    detail::require_fraction("Muon's momentum", momentum);
    if (steps < 1 || steps > 99) detail::fail("Muon's steps is {}, but must be 1 to 99", steps);
    return detail::formatted(
        "{{momentum {}, nesterov {}, steps {}, scale {}{}}}", momentum, nesterov, steps,
        scale == MuonScale::original ? "original" : "match_rms_adamw", fp32 ? ", fp32" : "");
  }
};

static_assert(RulePolicy<Muon>);

template <>
inline constexpr bool detail::has_compiled_kernels<Muon> = true;
template <>
inline constexpr bool detail::has_compiled_kernels<Muon::Direction> = true;

}  // namespace shardopt
