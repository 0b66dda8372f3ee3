#pragma once

#include <cstddef>
#include <cstdint>
#include <optional>
#include <vector>

#include "shardopt/detail/agreement.hpp"
#include "shardopt/detail/kernels/jobs.hpp"
#include "shardopt/detail/require.hpp"
#include "shardopt/detail/runtime.hpp"
#include "shardopt/rule/rule.hpp"
#include "shardopt/step.hpp"

namespace shardopt::detail {

/// Counts steps and skips, and derives from them the rate and each parameter's coefficients.
class StepCounts {
 public:
  explicit StepCounts(const Runtime& runtime)
      : runtime_(runtime), by_param_(runtime.layout().params.size()) {}

  [[nodiscard]] std::int64_t applied() const { return applied_; }

  /// The rate of the next step. Throws UsageError for a bad option, or a bad rate from the
  /// schedule.
  [[nodiscard]] double rate(const StepOptions& given) const {
    require_at_least("step: weight", given.weight.value_or(0), 0);
    require_at_least("step: skip_above_norm", given.skip_above_norm.value_or(0), 0);
    require_at_least("step: lr", given.lr.value_or(0), 0);
    const Options& options = runtime_.options();
    if (given.lr || !options.schedule) return given.lr.value_or(options.adam.lr);
    const double lr = options.schedule(applied_, options.adam.lr);
    require_at_least("step: the schedule's rate", lr, 0);
    return lr;
  }

  /// Counts an applied step, and writes a setting for every parameter.
  template <class Rule>
  void advance(const Rule& rule, double lr, const Agreement& agreement,
               ParamSetting<Rule>* settings) {
    ++applied_;
    skips_ = 0;
    const AdamOptions& adam = runtime_.options().adam;
    std::optional<ParamStep> previous;  // Neighbours mostly share their coefficients.
    typename Rule::Coefficients coefficients{};
    for (const ParamId param : runtime_.model().params()) {
      const bool active = agreement.touched(param.index());
      if (active) {
        const ParamOptions& own = runtime_.model().options(param);
        const ParamStep step{lr * own.lr_scale, own.weight_decay.value_or(adam.weight_decay),
                             ++by_param_[param.index()]};
        if (step != previous) coefficients = rule.coefficients(adam, step);
        previous = step;
      }
      settings[param.index()] = {coefficients, active};
    }
  }

  /// Counts a skipped step. Throws DivergenceError if skipping has stopped helping.
  void skip(const Verdict& verdict, const Agreement& agreement, bool scale_exhausted) {
    ++skips_;
    if (scale_exhausted) {
      fail<DivergenceError>("the loss scale is at its minimum, {}, and {}",
                            runtime_.options().loss_scale.minimum, agreement.explain(verdict));
    }
    if (skips_ >= runtime_.options().max_consecutive_skips) {
      fail<DivergenceError>("{} steps in a row were skipped. In the last, {}", skips_,
                            agreement.explain(verdict));
    }
  }

 private:
  const Runtime& runtime_;
  std::int64_t applied_ = 0;
  std::int64_t skips_ = 0;
  std::vector<std::int64_t> by_param_;
};

}  // namespace shardopt::detail
