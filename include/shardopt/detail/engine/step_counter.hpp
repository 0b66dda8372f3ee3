#pragma once

#include <algorithm>
#include <cmath>
#include <cstddef>
#include <cstdint>
#include <optional>
#include <span>
#include <vector>

#include "shardopt/detail/base/require.hpp"
#include "shardopt/detail/engine/loss_scaler.hpp"
#include "shardopt/detail/engine/step_sync.hpp"
#include "shardopt/detail/state/rank_context.hpp"
#include "shardopt/step.hpp"

namespace shardopt::detail {

/// What a checkpoint keeps beside the tensors.
struct StepCounts {
  std::int64_t applied = 0;
  /// Since the last applied step, but for those that brought a runaway loss scale down.
  std::int64_t skips = 0;
  /// The steps that the EMA has seen.
  std::int64_t averaged = 0;
  /// The updates of each parameter.
  std::vector<std::int64_t> by_param{};
  /// Empty unless the scale is dynamic.
  std::optional<DynamicLossScale> loss_scale{};
};

/// Counts steps and skips, and derives from them the rate and the loss scale.
class StepCounter {
 public:
  explicit StepCounter(const RankContext& context)
      : context_(context),
        counts_{.by_param = std::vector<std::int64_t>(context.layout.params.size())},
        rates_(context.groups.all().size()) {
    const LossScaleOptions& options = context.options.loss_scale;
    if (context.policies.scales_loss && options.dynamic)
      counts_.loss_scale = {options.initial, options.hysteresis};
  }

  [[nodiscard]] StepCounts& counts() { return counts_; }

  [[nodiscard]] double loss_scale() const {
    if (counts_.loss_scale) return counts_.loss_scale->scale;
    return context_.policies.scales_loss ? context_.options.loss_scale.initial : 1;
  }

  /// For the trainer.
  double show_loss_scale() {
    has_shown_scale_ = true;
    return loss_scale();
  }
  /// A trainer that has never asked for a dynamic scale cannot have applied it.
  [[nodiscard]] bool is_scale_unread() const { return counts_.loss_scale && !has_shown_scale_; }

  /// Each group's rate in the next step. Throws UsageError for a bad option, or a bad rate from a
  /// schedule.
  std::span<const double> rates(const StepOptions& given) {
    require_at_least("step: weight", given.weight.value_or(0), 0);
    require_at_least("step: skip_above_norm", given.skip_above_norm.value_or(0), 0);
    require_at_least("step: max_grad_norm", given.max_grad_norm.value_or(0), 0);
    require_at_least("step: lr", given.lr.value_or(0), 0);
    bool is_without_effect = given.lr && rates_.size() > 1;
    for (std::size_t index = 0; index < rates_.size(); ++index) {
      const ResolvedGroup& group = context_.groups.all()[index];
      double& lr = rates_[index] = group.adam.lr;
      if (given.lr && !group.has_own_rate()) {
        lr = *given.lr;
        is_without_effect = is_without_effect && !context_.groups.is_trained(index);
      } else if (group.schedule) {
        lr = group.schedule(counts_.applied, lr);
      }
      if (!is_finite(lr) || lr < 0) {
        fail("step: the schedule's rate is {}, but must be finite and at least 0{}", lr,
             group.where());
      }
    }
    if (is_without_effect)
      fail("step: lr would have no effect, since all groups have their own rate. Use set_group");
    return rates_;
  }

  /// Counts an applied step.
  void advance(const StepDecision& decision, const StepSync& sync) {
    if (counts_.loss_scale)
      counts_.loss_scale->count_clean_step(context_.options.loss_scale, decision.grad_norm == 0);
    ++counts_.applied;
    if (context_.has_ema()) ++counts_.averaged;
    counts_.skips = 0;
    for (std::size_t param = 0; param < counts_.by_param.size(); ++param) {
      if (sync.touched(param)) ++counts_.by_param[param];
    }
  }

  /// Counts a skipped step. Throws DivergenceError if skipping has stopped helping.
  void skip(const StepDecision& decision, const StepSync& sync) {
    const bool overflow = counts_.loss_scale && decision.skip_reason == SkipReason::non_finite;
    if (!overflow || !counts_.loss_scale->is_coming_down(context_.options.loss_scale))
      ++counts_.skips;
    if (overflow && !counts_.loss_scale->count_overflow(context_.options.loss_scale)) {
      fail<DivergenceError>("the loss scale is at its minimum, {}, and {}",
                            context_.options.loss_scale.minimum, sync.explain(decision));
    }
    if (counts_.skips >= context_.options.max_consecutive_skips) {
      fail<DivergenceError>("{} steps in a row were skipped. In the last, {}", counts_.skips,
                            sync.explain(decision));
    }
  }

 private:
  const RankContext& context_;
  StepCounts counts_;
  std::vector<double> rates_;
  bool has_shown_scale_ = false;
};

}  // namespace shardopt::detail
