#pragma once

// The checks that come before an optimizer allocates anything.

#include <algorithm>
#include <cstddef>
#include <cstdint>
#include <optional>
#include <span>
#include <string>
#include <string_view>
#include <vector>

#include "shardopt/detail/blueprint.hpp"
#include "shardopt/detail/formatted.hpp"
#include "shardopt/detail/require.hpp"
#include "shardopt/detail/transport/channel.hpp"
#include "shardopt/detail/transport/together.hpp"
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

inline void require_within_limits(const Blueprint& blueprint) {
  const auto check = [&](std::string_view space, std::int64_t needed,
                         std::optional<std::int64_t> limit) {
    if (!limit || needed <= *limit) return;
    fail<MemoryError>("each rank needs {} bytes ({}) of {} memory, but {}_memory_limit is {}\n{}",
                      needed, format_bytes(needed), space, space, *limit,
                      to_string(blueprint.memory()));
  };
  check("device", blueprint.memory().device_bytes(), blueprint.options.device_memory_limit);
  check("host", blueprint.memory().host_bytes(), blueprint.options.host_memory_limit);
}

/// All that must be the same on every rank, one fact to a line.
inline std::string describe(const Blueprint& blueprint, std::string_view policy_names) {
  const Options& options = blueprint.options;
  std::string text = formatted("{}\n", policy_names);
  const auto line = [&](std::string_view name, const auto& value) {
    text += formatted("{} = {}\n", name, value);
  };
  line("device", blueprint.separate_memories() ? "cuda" : "cpu");
  line("transport", blueprint.topology.transport == TransportKind::nccl ? "nccl" : "direct");
  line("adam.lr", options.adam.lr);
  line("adam.beta1", options.adam.beta1);
  line("adam.beta2", options.adam.beta2);
  line("adam.eps", options.adam.eps);
  line("adam.weight_decay", options.adam.weight_decay);
  line("adam.decoupled", options.adam.decoupled);
  line("adam.bias_correction", options.adam.bias_correction);
  line("max_grad_norm", options.max_grad_norm);
  line("accumulation_steps", options.accumulation_steps);
  line("loss_scale.initial", options.loss_scale.initial);
  line("loss_scale.dynamic", options.loss_scale.dynamic);
  line("loss_scale.window", options.loss_scale.window);
  line("loss_scale.hysteresis", options.loss_scale.hysteresis);
  line("loss_scale.consecutive_hysteresis", options.loss_scale.consecutive_hysteresis);
  line("loss_scale.minimum", options.loss_scale.minimum);
  line("max_consecutive_skips", options.max_consecutive_skips);
  line("ema.decay", options.ema.decay);
  line("ema.min_decay", options.ema.min_decay);
  line("ema.update_after_step", options.ema.update_after_step);
  line("ema.warmup", options.ema.warmup);
  line("ema.inv_gamma", options.ema.inv_gamma);
  line("ema.power", options.ema.power);
  line("reduction", options.reduction == Reduction::exact ? "exact" : "native");
  line("max_open_leases", options.max_open_leases);
  line("poison_leases", options.poison_leases);

  const Model& model = blueprint.model;
  for (const UnitId unit : model.units()) text += formatted("unit '{}'\n", model.name(unit));
  for (const ParamId param : model.params()) {
    const ParamOptions& own = model.options(param);
    text += formatted("'{}' {} in '{}' (weight_decay {}, lr_scale {}{})\n", model.name(param),
                      to_string(model.shape(param)), model.name(model.unit(param)),
                      own.weight_decay.value_or(options.adam.weight_decay), own.lr_scale,
                      own.frozen ? ", frozen" : "");
    for (const std::string& alias : model.aliases(param)) line(alias, model.name(param));
  }
  return text + "no more parameters\n";
}

/// Collective. Throws on all ranks if any rank's `text` differs from rank 0's, quoting both lines.
inline void require_same_on_all_ranks(Channel& channel, const Call& call, const std::string& text) {
  const std::string first = broadcast_text(channel, call, text, 0);
  const std::byte differs = first == text ? std::byte{0} : std::byte{1};
  std::vector<std::byte> all(static_cast<std::size_t>(channel.size()));
  channel.all_gather(call, {&differs, 1}, all);
  const auto odd_rank = static_cast<int>(std::ranges::find(all, std::byte{1}) - all.begin());
  if (odd_rank == channel.size()) return;

  const std::string other = broadcast_text(channel, call, text, odd_rank);
  const auto at = static_cast<std::size_t>(std::ranges::mismatch(first, other).in1 - first.begin());
  const std::size_t start = first.substr(0, at).rfind('\n') + 1;  // npos + 1 is 0
  const auto line = [&](const std::string& of) {
    return of.substr(start, of.find('\n', start) - start);
  };
  fail("the ranks build different optimizers: rank 0 has {}, while rank {} has {}", line(first),
       odd_rank, line(other));
}

}  // namespace shardopt::detail
