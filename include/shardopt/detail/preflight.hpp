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

inline void require_within_limits(const Blueprint& blueprint) {
  const auto check = [&](std::string_view space, std::int64_t needed,
                         std::optional<std::int64_t> limit) {
    if (!limit || needed <= *limit) return;
    fail<MemoryError>("needs {} bytes ({}) of {} memory, but its {}_memory_limit is {}\n{}", needed,
                      format_bytes(needed), space, space, *limit, to_string(blueprint.memory()));
  };
  check("device", blueprint.memory().device_bytes(), blueprint.options.device_memory_limit);
  check("host", blueprint.memory().host_bytes(), blueprint.options.host_memory_limit);
}

/// All that must be the same on every rank, one fact to a line.
inline std::string describe(const Blueprint& blueprint) {
  const Options& options = blueprint.options;
  const PolicyFacts& policies = blueprint.policies;
  std::string text = formatted("Optimizer<{}, {}, {}, {}>\n", policies.stage, policies.precision,
                               policies.offload, policies.rule);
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
