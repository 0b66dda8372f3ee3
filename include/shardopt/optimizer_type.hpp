#pragma once

#include <type_traits>

#include "shardopt/detail/require.hpp"
#include "shardopt/numbers.hpp"
#include "shardopt/optimizer.hpp"
#include "shardopt/policy_choice.hpp"

namespace shardopt {

/// Stands for all three precisions where a template could fix one.
struct AnyPrecision {};

namespace detail {

inline void require_valid(const PolicyChoice& choice) {
  if (choice.stage < 0 || choice.stage > 3)
    fail("the stage is {}, but must be 0 to 3", choice.stage);
  if (choice.offload == OffloadKind::cpu_all && choice.stage != 3) {
    fail("offload cpu-all needs stage 3, and the stage is {}. Use offload cpu below that",
         choice.stage);
  }
}

template <class Precision, class Rule, class Visitor>
decltype(auto) with_stage_and_offload(const PolicyChoice& choice, Visitor& visitor) {
  const auto with_stage = [&]<class Offload>(Offload) -> decltype(auto) {
    if (choice.stage == 0)
      return visitor(std::type_identity<Optimizer<Stage0, Precision, Offload, Rule>>());
    if (choice.stage == 1)
      return visitor(std::type_identity<Optimizer<Stage1, Precision, Offload, Rule>>());
    if (choice.stage == 2)
      return visitor(std::type_identity<Optimizer<Stage2, Precision, Offload, Rule>>());
    return visitor(std::type_identity<Optimizer<Stage3, Precision, Offload, Rule>>());
  };
  if (choice.offload == OffloadKind::none) return with_stage(NoOffload());
  if (choice.offload == OffloadKind::cpu) return with_stage(CpuOffload());
  return visitor(std::type_identity<Optimizer<Stage3, Precision, CpuOffloadAll, Rule>>());
}

}  // namespace detail

/// Local. Calls `visitor` with the `std::type_identity` of the chosen Optimizer, and returns its
/// result. The visitor is compiled for 27 types, or for 9 if `Precision` names one.
/// Throws UsageError for a choice that does not exist, or that has another precision.
template <class Precision = AnyPrecision, class Rule = Adam, class Visitor>
decltype(auto) with_optimizer_type(const PolicyChoice& choice, Visitor&& visitor) {
  detail::require_valid(choice);
  if constexpr (std::is_same_v<Precision, AnyPrecision>) {
    if (choice.precision == DType::fp32)
      return detail::with_stage_and_offload<Fp32, Rule>(choice, visitor);
    if (choice.precision == DType::fp16)
      return detail::with_stage_and_offload<Fp16, Rule>(choice, visitor);
    return detail::with_stage_and_offload<Bf16, Rule>(choice, visitor);
  } else {
    constexpr DType compiled = dtype_of<typename Precision::compute_type>;
    if (choice.precision != compiled) {
      detail::fail("the precision is {}, but this program was compiled for {} alone",
                   to_string(choice.precision), to_string(compiled));
    }
    return detail::with_stage_and_offload<Precision, Rule>(choice, visitor);
  }
}

}  // namespace shardopt
