#pragma once

#include <cstdint>
#include <string_view>
#include <type_traits>

#include "shardopt/detail/base/require.hpp"
#include "shardopt/options.hpp"

namespace shardopt::detail {

/// What an option may be.
struct OptionRule {
  enum class Bound : std::uint8_t { none, at_least, positive, fraction };

  Bound bound = Bound::none;
  double least = 0;
  bool may_differ_by_rank = false;
};

/// Calls `visit(name, value, rule)` for each option that is a number, a flag or a word.
template <class Visitor>
void for_each_option(const Options& options, const Visitor& visit) {
  using Bound = OptionRule::Bound;
  const auto at_least = [](double least) { return OptionRule{Bound::at_least, least}; };
  constexpr OptionRule any;
  constexpr OptionRule positive{Bound::positive};
  constexpr OptionRule fraction{Bound::fraction};
  constexpr OptionRule own_count{Bound::at_least, 0, true};

  visit("adam.lr", options.adam.lr, at_least(0));
  visit("adam.beta1", options.adam.beta1, fraction);
  visit("adam.beta2", options.adam.beta2, fraction);
  // With no eps in fp32, a zero gradient would make its weight 0 / 0.
  visit("adam.eps", options.adam.eps, at_least(1e-37));
  visit("adam.weight_decay", options.adam.weight_decay, at_least(0));
  visit("adam.decoupled", options.adam.decoupled, any);
  visit("adam.bias_correction", options.adam.bias_correction, any);
  visit("max_grad_norm", options.max_grad_norm, at_least(0));
  visit("accumulation_steps", options.accumulation_steps, at_least(1));
  visit("loss_scale.initial", options.loss_scale.initial, positive);
  visit("loss_scale.dynamic", options.loss_scale.dynamic, any);
  visit("loss_scale.window", options.loss_scale.window, at_least(1));
  visit("loss_scale.hysteresis", options.loss_scale.hysteresis, at_least(1));
  visit("loss_scale.consecutive_hysteresis", options.loss_scale.consecutive_hysteresis, any);
  visit("loss_scale.minimum", options.loss_scale.minimum, positive);
  visit("max_consecutive_skips", options.max_consecutive_skips, at_least(1));
  visit("ema.decay", options.ema.decay, fraction);
  visit("ema.min_decay", options.ema.min_decay, fraction);
  visit("ema.update_after_step", options.ema.update_after_step, at_least(0));
  visit("ema.warmup", options.ema.warmup, any);
  visit("ema.inv_gamma", options.ema.inv_gamma, positive);
  visit("ema.power", options.ema.power, positive);
  visit("reduction", options.reduction == Reduction::exact ? "exact" : "native", any);
  visit("shard_size", options.shard_size, at_least(0));
  visit("max_open_leases", options.max_open_leases, at_least(1));
  visit("prefetch_depth", options.prefetch_depth, at_least(0));
  visit("keep_gathered", options.keep_gathered, at_least(0));
  visit("gather", to_string(options.gather), any);
  visit("offload_ratio", options.offload_ratio, at_least(0));
  visit("communication_sms", options.communication_sms, own_count);
  visit("poison_leases", options.poison_leases, any);
  visit("keeps_gradient_sums", options.keeps_gradient_sums, any);
  visit("threads", options.threads, own_count);
  visit("device_memory_limit", options.device_memory_limit.value_or(0), own_count);
  visit("host_memory_limit", options.host_memory_limit.value_or(0), own_count);
}

inline void require_valid(const Options& options) {
  for_each_option(options, []<class T>(std::string_view name, T value, const OptionRule& rule) {
    if constexpr (std::is_arithmetic_v<T>) {
      const auto number = static_cast<double>(value);
      if (rule.bound == OptionRule::Bound::at_least) require_at_least(name, number, rule.least);
      if (rule.bound == OptionRule::Bound::positive) require_positive(name, number);
      if (rule.bound == OptionRule::Bound::fraction) require_fraction(name, number);
    }
  });
  if (options.offload_ratio > 1)
    fail("offload_ratio is {}, but must be 0 to 1", options.offload_ratio);
  const LossScaleOptions& scale = options.loss_scale;
  if (scale.dynamic) require_at_least("loss_scale.initial", scale.initial, scale.minimum);
  if (options.ema.decay == 0 && options.ema != EmaOptions())
    fail("ema has settings, but ema.decay is 0, which is off");
}

}  // namespace shardopt::detail
