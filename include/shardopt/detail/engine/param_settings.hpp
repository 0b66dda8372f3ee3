#pragma once

#include <algorithm>
#include <cstddef>
#include <cstdint>
#include <limits>
#include <optional>
#include <span>
#include <string_view>
#include <vector>

#include "shardopt/detail/base/require.hpp"
#include "shardopt/detail/device/cpu/float_mode.hpp"
#include "shardopt/detail/engine/step_sync.hpp"
#include "shardopt/detail/state/rank_context.hpp"
#include "shardopt/detail/state/updater.hpp"
#include "shardopt/rule/rule.hpp"

namespace shardopt::detail {

/// Writes each parameter's ParamSetting for the update, and checks them before any weight changes.
class ParamSettings {
 public:
  /// Collective. `updates` has each parameter's count so far. Throws UsageError on all ranks if
  /// their rules would differ in the first update.
  ParamSettings(const RankContext& context, const std::vector<std::int64_t>& updates,
                const Updater& updater)
      : context_(context), updates_(updates), updater_(updater) {
    if (std::ranges::none_of(context.groups.rules(), &RuleInfo::fingerprint)) return;
    std::vector<double> rates;
    for (const ResolvedGroup& group : context.groups.all()) rates.push_back(group.adam.lr);
    own_fingerprints_.resize(rates.size());
    fingerprints_.resize(rates.size() * static_cast<std::size_t>(context.world_size));
    const DefaultFloatMode ieee;
    write(rates, [](std::size_t /*param*/) { return true; });
    require_same_rules("Optimizer");
  }

  /// Collective. `rates` are by group. Throws UsageError on all ranks if their rules differ, or a
  /// weight may overflow.
  void prepare(std::span<const double> rates, const StepSync& sync, const StepDecision& decision) {
    write(rates, [&](std::size_t param) { return sync.touched(param); });
    require_same_rules("step");
    double largest = largest_weight_;
    for (const ParamId param : context_.model.params()) {
      if (!sync.touched(param.index())) continue;
      const ParamStep step = next_step(param, rates);
      const auto bound_after = [&](double weight, double limit) {
        const double bound = context_.groups.of(param.index())
                                 .rule.info()
                                 .largest_weight(updater_.setting(param.index()), step,
                                                 decision.largest_gradient, weight);
        if (is_finite(bound) && bound <= limit) return bound;
        fail(
            "step: the update of '{}' would overflow, with a rate of {}, a weight_decay of {} and "
            "a gradient norm of {}",
            context_.model.name(param), step.lr, step.weight_decay, decision.grad_norm);
      };
      largest = std::max(largest, bound_after(largest_weight_, std::numeric_limits<float>::max()));
      if (context_.layout.segment_of(param.index()).type == DType::fp16) bound_after(1, 65504);
    }
    largest_weight_ = largest;
  }

  /// For a pass that only reads the weights.
  void prepare_no_update() {
    write({}, [](std::size_t /*param*/) { return false; });
  }

 private:
  [[nodiscard]] ParamStep next_step(ParamId param, std::span<const double> rates) const {
    const ParamOptions& own = context_.model.options(param);
    const ResolvedGroup& group = context_.groups.of(param.index());
    return {rates[context_.groups.index_of(param.index())] * own.lr_scale,
            own.weight_decay.value_or(group.adam.weight_decay), updates_[param.index()] + 1,
            group.given.beta1, group.given.beta2};
  }

  template <class IsUpdated>
  void write(std::span<const double> rates, const IsUpdated& is_updated) {
    std::ranges::fill(own_fingerprints_, 0);
    std::optional<ParamStep> previous_step;
    std::size_t previous = 0;
    for (const ParamId id : context_.model.params()) {
      const std::size_t param = id.index();
      if (context_.layout.params[param].frozen) continue;
      const ResolvedGroup& group = context_.groups.of(param);
      const RuleInfo& rule = group.rule.info();
      std::optional<ParamStep> step;
      if (is_updated(param)) step = next_step(id, rates);
      std::byte* target = updater_.setting(param);
      // Neighbours mostly share their coefficients, but never a dither.
      const bool repeats = step && step == previous_step && &group == &context_.groups.of(previous);
      if (repeats && rule.codings.empty()) {
        std::copy_n(updater_.setting(previous), rule.setting_bytes, target);
        continue;
      }
      rule.write_setting(group.rule.object(), group.adam, step,
                         {context_.model.name(id), context_.layout.params[param].range.begin},
                         target);
      if (step && !repeats && rule.fingerprint != nullptr) {
        std::uint64_t& hash = own_fingerprints_[context_.groups.index_of(param)];
        hash = hashed(hash, rule.fingerprint(target));
      }
      previous_step = step;
      previous = param;
    }
  }

  void require_same_rules(std::string_view call) {
    if (fingerprints_.empty()) return;
    context_.group().all_gather(context_.call(call), std::as_bytes(std::span(own_fingerprints_)),
                                std::as_writable_bytes(std::span(fingerprints_)));
    const std::size_t groups = own_fingerprints_.size();
    for (std::size_t at = groups; at < fingerprints_.size(); ++at) {
      if (fingerprints_[at] == fingerprints_[at % groups]) continue;
      const ResolvedGroup& group = context_.groups.all()[at % groups];
      fail(
          "the ranks build different optimizers: the rule {} has other settings on rank {} than "
          "on rank 0{}",
          group.rule.name(), at / groups, group.where());
    }
  }

  const RankContext& context_;
  const std::vector<std::int64_t>& updates_;
  const Updater& updater_;
  /// By group, and the same by rank. Empty unless a rule is compared in this way.
  std::vector<std::uint64_t> own_fingerprints_;
  std::vector<std::uint64_t> fingerprints_;
  /// How large a weight can have become. A decay above 2 / lr multiplies it in every step, so no
  /// single step tells. The weights are never read for it, and are taken to start below this.
  double largest_weight_ = 1e6;
};

}  // namespace shardopt::detail
