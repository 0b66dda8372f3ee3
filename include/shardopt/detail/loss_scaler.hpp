#pragma once

#include <algorithm>
#include <cstdint>
#include <limits>

#include "shardopt/options.hpp"

namespace shardopt::detail {

/// All that a dynamic loss scale remembers.
struct LossScaleState {
  double scale = 1;
  int overflows_left = 1;
  std::int64_t clean_steps = 0;
};

/// For types with the range of fp32, whose gradients need no scale.
class NoLossScale {
 public:
  explicit NoLossScale(const LossScaleOptions& /*options*/) {}
  [[nodiscard]] static double scale() { return 1; }
  static bool update(bool /*overflow*/) { return true; }
  static LossScaleState* state() { return nullptr; }
};

/// DeepSpeed 0.19's loss scale: halves after overflows, and doubles after a window of clean steps.
class LossScaler {
 public:
  explicit LossScaler(const LossScaleOptions& options)
      : options_(options), state_{options.initial, options.hysteresis} {}

  [[nodiscard]] double scale() const { return state_.scale; }
  /// Null for a fixed scale, which a checkpoint must not replace.
  LossScaleState* state() { return options_.dynamic ? &state_ : nullptr; }

  /// False if the scale should fall and is at its minimum.
  bool update(bool overflow) {
    if (!options_.dynamic) return true;
    if (overflow) return back_off();
    if (options_.consecutive_hysteresis) state_.overflows_left = options_.hysteresis;
    if (state_.clean_steps > 0 && state_.clean_steps % options_.window == 0) {
      // All-zero gradients never overflow, and trainers multiply by the scale in fp32.
      if (2 * state_.scale <= std::numeric_limits<float>::max()) state_.scale *= 2;
      state_.overflows_left = options_.hysteresis;
    }
    ++state_.clean_steps;
    return true;
  }

 private:
  bool back_off() {
    state_.clean_steps = 0;
    if (state_.overflows_left > 1) {
      --state_.overflows_left;
      return true;
    }
    if (state_.scale <= options_.minimum) return false;
    state_.scale = std::max(state_.scale / 2, options_.minimum);
    return true;
  }

  LossScaleOptions options_;
  LossScaleState state_;
};

}  // namespace shardopt::detail
