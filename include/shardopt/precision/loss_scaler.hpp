#pragma once

#include <algorithm>
#include <cstdint>
#include <limits>

#include "shardopt/options.hpp"

namespace shardopt::detail {

/// For types with the range of fp32, whose gradients need no scale.
class NoLossScale {
 public:
  explicit NoLossScale(const LossScaleOptions& /*options*/) {}
  [[nodiscard]] static double scale() { return 1; }
  static bool update(bool /*overflow*/) { return true; }
};

/// DeepSpeed 0.19's loss scale: halves after overflows, and doubles after a window of clean steps.
class LossScaler {
 public:
  explicit LossScaler(const LossScaleOptions& options)
      : options_(options), scale_(options.initial), overflows_left_(options.hysteresis) {}

  [[nodiscard]] double scale() const { return scale_; }

  /// False if the scale should fall and is at its minimum.
  bool update(bool overflow) {
    if (!options_.dynamic) return true;
    if (overflow) return back_off();
    if (options_.consecutive_hysteresis) overflows_left_ = options_.hysteresis;
    if (clean_steps_ > 0 && clean_steps_ % options_.window == 0) {
      // All-zero gradients never overflow, and trainers multiply by the scale in fp32.
      if (2 * scale_ <= std::numeric_limits<float>::max()) scale_ *= 2;
      overflows_left_ = options_.hysteresis;
    }
    ++clean_steps_;
    return true;
  }

 private:
  bool back_off() {
    clean_steps_ = 0;
    if (overflows_left_ > 1) {
      --overflows_left_;
      return true;
    }
    if (scale_ <= options_.minimum) return false;
    scale_ = std::max(scale_ / 2, options_.minimum);
    return true;
  }

  LossScaleOptions options_;
  double scale_;
  int overflows_left_;
  std::int64_t clean_steps_ = 0;
};

}  // namespace shardopt::detail
