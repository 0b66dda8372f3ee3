#pragma once

// From policies as types or as run-time values, to an engine.

#include "shardopt/detail/engine.hpp"
#include "shardopt/detail/require.hpp"
#include "shardopt/offload/offloads.hpp"
#include "shardopt/policy_choice.hpp"
#include "shardopt/stage/stage0.hpp"
#include "shardopt/stage/stage1.hpp"
#include "shardopt/stage/stage2.hpp"
#include "shardopt/stage/stage3.hpp"

#ifndef SHARDOPT_COMPILED
#include "shardopt/detail/core.hpp"
#endif

namespace shardopt::detail {

template <class Stage, class Offload>
using MakerFor =
    EngineMaker<typename Stage::Weights, typename Stage::Gradients, typename Offload::State>;

template <class Stage, class Precision, class Offload, class Rule>
PolicyFacts facts_of() {
  PolicyFacts facts{.compute = dtype_of<typename Precision::compute_type>,
                    .shards_state = Stage::shards_state,
                    .offloads_weights = Offload::offloads_weights,
                    .moments = Rule::moments,
                    .setting_bytes = sizeof(ParamSetting<Rule>),
                    .stage = Stage::name,
                    .precision = Precision::name,
                    .offload = Offload::name,
                    .rule = Rule::name,
                    .foreign_rule = !tuned::TunedRule<Rule>};
  if constexpr (CodedRule<Rule>) facts.codings = Rule::codings;
  return facts;
}

inline void require_valid(const PolicyChoice& choice) {
  if (choice.stage < 0 || choice.stage > 3)
    fail("the stage is {}, but must be 0 to 3", choice.stage);
  if (choice.offload == OffloadKind::cpu_all && choice.stage != 3) {
    fail("offload cpu-all needs stage 3, and the stage is {}. Use offload cpu below that",
         choice.stage);
  }
}

/// Calls `visitor` with the chosen stage and offload policy.
template <class Visitor>
decltype(auto) with_stage_and_offload(const PolicyChoice& choice, const Visitor& visitor) {
  require_valid(choice);
  const auto with_stage = [&](auto offload) -> decltype(auto) {
    if (choice.stage == 0) return visitor(Stage0(), offload);
    if (choice.stage == 1) return visitor(Stage1(), offload);
    if (choice.stage == 2) return visitor(Stage2(), offload);
    return visitor(Stage3(), offload);
  };
  if (choice.offload == OffloadKind::none) return with_stage(NoOffload());
  if (choice.offload == OffloadKind::cpu) return with_stage(CpuOffload());
  return visitor(Stage3(), CpuOffloadAll());
}

}  // namespace shardopt::detail
