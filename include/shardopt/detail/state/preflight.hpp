#pragma once

// The checks that come before an optimizer allocates anything.

#include <algorithm>
#include <cstddef>
#include <cstdint>
#include <optional>
#include <string>
#include <string_view>
#include <vector>

#include "shardopt/detail/base/format.hpp"
#include "shardopt/detail/base/require.hpp"
#include "shardopt/detail/comm/process_group.hpp"
#include "shardopt/detail/comm/together.hpp"
#include "shardopt/detail/layout/engine_config.hpp"
#include "shardopt/group.hpp"
#include "shardopt/options.hpp"
#include "shardopt/topology.hpp"

namespace shardopt::detail {

inline void require_within_limits(const MemoryPlan& plan, const Options& options) {
  const auto check = [&](std::string_view space, std::int64_t needed,
                         std::optional<std::int64_t> limit) {
    if (!limit || needed <= *limit) return;
    fail<MemoryError>("needs {} bytes ({}) of {} memory, but its {}_memory_limit is {}\n{}", needed,
                      format_bytes(needed), space, space, *limit, to_string(plan));
  };
  check("device", plan.device_bytes(), options.device_memory_limit);
  check("host", plan.host_bytes(), options.host_memory_limit);
}

/// All that must be the same on every rank, one fact to a line.
inline std::string describe(const EngineConfig& config) {
  const Options& options = config.options;
  const Policies& policies = config.policies;
  std::string text = formatted("Optimizer<{}, {}, {}, {}>\n", policies.stage, policies.precision,
                               policies.offload, policies.rule.name());
  const auto line = [&](std::string_view name, const auto& value) {
    text += formatted("{} = {}\n", name, value);
  };
  line("device", config.separate_memories() ? "cuda" : "cpu");
  line("transport", config.topology.transport == TransportKind::nccl ? "nccl" : "direct");
  for_each_option(options, [&](std::string_view name, const auto& value, const OptionRule& rule) {
    if (!rule.may_differ_by_rank) line(name, value);
  });
  line("the size of model_parallel", options.model_parallel ? options.model_parallel->size() : 1);
  for (const ResolvedGroup& group : config.groups.all()) text += group.text;
  text += "no more groups\n";

  const Model& model = config.model;
  for (const UnitId unit : model.units()) text += formatted("unit '{}'\n", model.name(unit));
  for (const ParamId param : model.params()) {
    const ParamOptions& own = model.options(param);
    const ResolvedGroup& group = config.groups.of(param.index());
    std::string blocks = own.row_blocks > 1 ? formatted(", {} row blocks", own.row_blocks) : "";
    for (const std::int64_t rows : own.row_splits) blocks += formatted(", {} rows", rows);
    if (own.type) blocks += formatted(", {}", to_string(*own.type));
    if (const auto& slice = own.slice) {
      blocks += formatted(", from {} of {} in dimension {}", slice->first, slice->whole,
                          slice->dimension);
    }
    if (own.keeps_master) blocks += ", keeps_master";
    text += formatted("'{}' {} in '{}' (weight_decay {}, lr_scale {}{}{}{})\n", model.name(param),
                      to_string(model.shape(param)), model.name(model.unit(param)),
                      own.weight_decay.value_or(group.adam.weight_decay), own.lr_scale,
                      own.frozen ? ", frozen" : "", group.where(),
                      own.replicated ? blocks + ", replicated" : blocks);
    for (const std::string& alias : model.aliases(param)) line(alias, model.name(param));
  }
  return text + "no more parameters\n";
}

/// Collective. Throws on all ranks if any rank's `text` differs from rank 0's, quoting both lines.
inline void require_same_on_all_ranks(ProcessGroup& group, const Call& call,
                                      const std::string& text, std::string_view what_differs) {
  const std::string first = broadcast_text(group, call, text, 0);
  const std::vector<char> differs = group.all_values<char>(call, first == text ? 0 : 1);
  const auto odd_rank = static_cast<int>(std::ranges::find(differs, 1) - differs.begin());
  if (odd_rank == group.size()) return;

  const std::string other = broadcast_text(group, call, text, odd_rank);
  const auto at = static_cast<std::size_t>(std::ranges::mismatch(first, other).in1 - first.begin());
  const std::size_t start = first.substr(0, at).rfind('\n') + 1;  // npos + 1 is 0
  const auto line = [&](const std::string& of) {
    return of.substr(start, of.find('\n', start) - start);
  };
  fail("{}: rank {} has {}, while rank {} has {}", what_differs, group.world_rank(0), line(first),
       group.world_rank(odd_rank), line(other));
}

}  // namespace shardopt::detail
