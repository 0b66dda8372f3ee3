#pragma once

#include "shardopt/detail/require.hpp"
#include "shardopt/options.hpp"
#include "shardopt/topology.hpp"

namespace shardopt::detail {

inline void require_valid(const Options& options) {
  require_at_least("adam.lr", options.adam.lr, 0);
  require_fraction("adam.beta1", options.adam.beta1);
  require_fraction("adam.beta2", options.adam.beta2);
  // With no eps in fp32, a zero gradient would make its weight 0 / 0.
  require_at_least("adam.eps", options.adam.eps, 1e-37);
  require_at_least("adam.weight_decay", options.adam.weight_decay, 0);
  require_at_least("max_grad_norm", options.max_grad_norm, 0);
  require_at_least("accumulation_steps", options.accumulation_steps, 1);
  require_at_least("max_consecutive_skips", options.max_consecutive_skips, 1);
  require_at_least("threads", options.threads, 0);
  require_at_least("max_open_leases", options.max_open_leases, 1);
  require_at_least("device_memory_limit",
                   static_cast<double>(options.device_memory_limit.value_or(0)), 0);
  require_at_least("host_memory_limit", static_cast<double>(options.host_memory_limit.value_or(0)),
                   0);

  const LossScaleOptions& scale = options.loss_scale;
  require_positive("loss_scale.initial", scale.initial);
  require_positive("loss_scale.minimum", scale.minimum);
  if (scale.dynamic) require_at_least("loss_scale.initial", scale.initial, scale.minimum);
  require_at_least("loss_scale.window", static_cast<double>(scale.window), 1);
  require_at_least("loss_scale.hysteresis", scale.hysteresis, 1);

  const EmaOptions& ema = options.ema;
  require_fraction("ema.decay", ema.decay);
  require_fraction("ema.min_decay", ema.min_decay);
  require_at_least("ema.update_after_step", static_cast<double>(ema.update_after_step), 0);
  require_positive("ema.inv_gamma", ema.inv_gamma);
  require_positive("ema.power", ema.power);
  if (ema.decay == 0 && ema != EmaOptions())
    fail("ema has settings, but ema.decay is 0, which is off");
}

inline void require_valid(int ranks, const Topology& topology) {
  require_at_least("the world size", ranks, 1);
  require_at_least("ranks_per_machine", topology.ranks_per_machine, 0);
}

}  // namespace shardopt::detail
