#pragma once

#include <algorithm>
#include <cmath>
#include <cstddef>
#include <cstdint>
#include <optional>
#include <vector>

#include "shardopt/detail/agreement.hpp"
#include "shardopt/detail/any_rule.hpp"
#include "shardopt/detail/require.hpp"
#include "shardopt/detail/runtime.hpp"
#include "shardopt/rule/rule.hpp"
#include "shardopt/step.hpp"

namespace shardopt::detail {

struct StepTally {
  std::int64_t applied = 0;
  /// Since the last applied step.
  std::int64_t skips = 0;
  /// The steps that the EMA has seen.
  std::int64_t averaged = 0;
  /// The updates of each parameter.
  std::vector<std::int64_t> by_param{};
};

/// Counts steps and skips, and derives from them the rate and each parameter's coefficients.
class StepCounts {
 public:
  explicit StepCounts(const Runtime& runtime)
      : runtime_(runtime),
        tally_{.by_param = std::vector<std::int64_t>(runtime.layout().params.size())} {}

  [[nodiscard]] std::int64_t applied() const { return tally_.applied; }
  [[nodiscard]] StepTally& tally() { return tally_; }

  /// The rate of the next step. Throws UsageError for a bad option, or a bad rate from the
  /// schedule.
  [[nodiscard]] double rate(const StepOptions& given) const {
    require_at_least("step: weight", given.weight.value_or(0), 0);
    require_at_least("step: skip_above_norm", given.skip_above_norm.value_or(0), 0);
    require_at_least("step: lr", given.lr.value_or(0), 0);
    const Options& options = runtime_.options();
    if (given.lr || !options.schedule) return given.lr.value_or(options.adam.lr);
    const double lr = options.schedule(tally_.applied, options.adam.lr);
    require_at_least("step: the schedule's rate", lr, 0);
    return lr;
  }

  /// Counts an applied step, and writes a setting for every parameter.
  void advance(const AnyRule& rule, double lr, const Agreement& agreement, std::byte* settings) {
    ++tally_.applied;
    if (runtime_.blueprint().has_ema()) ++tally_.averaged;
    tally_.skips = 0;
    const AdamOptions& adam = runtime_.options().adam;
    const std::int64_t width = runtime_.blueprint().policies.setting_bytes;
    std::optional<ParamStep> previous;
    for (const ParamId param : runtime_.model().params()) {
      std::optional<ParamStep> step;
      if (agreement.touched(param.index())) {
        const ParamOptions& own = runtime_.model().options(param);
        step = {lr * own.lr_scale, own.weight_decay.value_or(adam.weight_decay),
                ++tally_.by_param[param.index()]};
      }
      if (step && step == previous) {  // Neighbours mostly share their coefficients.
        std::copy_n(settings - width, width, settings);
      } else {
        rule.write_setting(adam, step, settings);
      }
      previous = step;
      settings += width;
    }
  }

  /// One minus the EMA's decay, for the step that was last counted.
  [[nodiscard]] float ema_rate() const {
    const EmaOptions& ema = runtime_.options().ema;
    const auto steps = static_cast<double>(tally_.averaged - ema.update_after_step - 1);
    if (steps <= 0) return 1;
    const double rising = ema.warmup ? 1 - std::pow(1 + opaque(steps / ema.inv_gamma), -ema.power)
                                     : (1 + steps) / (10 + steps);
    return static_cast<float>(1 - std::max(std::min(opaque(rising), ema.decay), ema.min_decay));
  }

  /// Counts a skipped step. Throws DivergenceError if skipping has stopped helping.
  void skip(const Verdict& verdict, const Agreement& agreement, bool scale_exhausted) {
    ++tally_.skips;
    if (scale_exhausted) {
      fail<DivergenceError>("the loss scale is at its minimum, {}, and {}",
                            runtime_.options().loss_scale.minimum, agreement.explain(verdict));
    }
    if (tally_.skips >= runtime_.options().max_consecutive_skips) {
      fail<DivergenceError>("{} steps in a row were skipped. In the last, {}", tally_.skips,
                            agreement.explain(verdict));
    }
  }

 private:
  const Runtime& runtime_;
  StepTally tally_;
};

}  // namespace shardopt::detail
