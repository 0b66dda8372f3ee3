#pragma once

// From policies as types or as run-time choices, to the values that the Engine takes.

#include <concepts>
#include <memory>
#include <utility>

#include "shardopt/detail/base/require.hpp"
#include "shardopt/detail/engine/engine.hpp"
#include "shardopt/offload/offloads.hpp"
#include "shardopt/policy_choice.hpp"
#include "shardopt/precision/precisions.hpp"
#include "shardopt/stage/stage0.hpp"
#include "shardopt/stage/stage1.hpp"
#include "shardopt/stage/stage2.hpp"
#include "shardopt/stage/stage3.hpp"

namespace shardopt::detail {

template <class Stage>
StageParts parts_of() {
  return {make_part<StatePartition, typename Stage::State, RankContext&>,
          make_part<Grads, typename Stage::Gradients, RankContext&>,
          make_part<Params, typename Stage::Weights, RankContext&, const StatePartition&>};
}

template <class Precision>
inline constexpr bool is_lean = std::derived_from<Precision, Bf16Lean>;

template <class Stage, class Precision, class Offload>
Policies values_of(const AnyRule& rule) {
  return {.stage = Stage::name,
          .precision = Precision::name,
          .offload = Offload::name,
          .compute = dtype_of<typename Precision::compute_type>,
          .scales_loss = Precision::scales_loss,
          .lean = is_lean<Precision>,
          .offloads_state = Offload::offloads_state,
          .offloads_weights = Offload::offloads_weights,
          .uses_disk = Offload::uses_disk,
          .rule = rule};
}

/// Collective.
template <class Stage, class Precision, class Offload, class Rule>
std::shared_ptr<Engine> make_engine(const Group& group, const Model& model, const Options& options,
                                    Rule& rule) {
  return group.process_group()->guarding_heap([&] {
    return std::make_shared<Engine>(values_of<Stage, Precision, Offload>(AnyRule(std::move(rule))),
                                    parts_of<Stage>(), group, model, options);
  });
}

inline void require_valid(const PolicyChoice& choice) {
  if (choice.stage < 0 || choice.stage > 3)
    fail("the stage is {}, but must be 0 to 3", choice.stage);
  if (offloads_weights(choice.offload) && choice.stage != 3) {
    fail("offload {} needs stage 3, and the stage is {}. Use offload {} below that",
         to_string(choice.offload), choice.stage, uses_disk(choice.offload) ? "disk" : "cpu");
  }
}

/// Calls `visitor` with the chosen precision policy.
template <class Visitor>
decltype(auto) with_precision(const PolicyChoice& choice, const Visitor& visitor) {
  if (choice.lean && choice.precision != DType::bf16)
    fail("lean is for bf16, and the precision is {}", to_string(choice.precision));
  if (choice.lean) return visitor(Bf16Lean());
  if (choice.precision == DType::fp32) return visitor(Fp32());
  if (choice.precision == DType::fp16) return visitor(Fp16());
  return visitor(Bf16());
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
  if (choice.offload == OffloadKind::disk) return with_stage(DiskOffload());
  if (choice.offload == OffloadKind::disk_all) return visitor(Stage3(), DiskOffloadAll());
  return visitor(Stage3(), CpuOffloadAll());
}

}  // namespace shardopt::detail
