#pragma once

#include <type_traits>

#include "shardopt/detail/base/require.hpp"
#include "shardopt/detail/engine/policies.hpp"
#include "shardopt/numbers.hpp"
#include "shardopt/optimizer.hpp"
#include "shardopt/policy_choice.hpp"

namespace shardopt {

/// Stands for all precisions where a template could fix one.
struct AnyPrecision {};

/// Local. Calls `visitor` with the `std::type_identity` of the chosen Optimizer, and returns its
/// result. The visitor is compiled for 56 types, or for 14 if `Precision` names one.
/// Throws UsageError for a choice that does not exist, or that has another precision.
template <class Precision = AnyPrecision, class Rule = Adam, class Visitor>
decltype(auto) with_optimizer_type(const PolicyChoice& choice, Visitor&& visitor) {
  if constexpr (std::is_same_v<Precision, AnyPrecision>) {
    return detail::with_precision(choice, [&]<class Chosen>(Chosen) -> decltype(auto) {
      return with_optimizer_type<Chosen, Rule>(choice, visitor);
    });
  } else {
    constexpr DType compiled = dtype_of<typename Precision::compute_type>;
    if (choice.precision != compiled || (choice.lean && !detail::is_lean<Precision>)) {
      detail::fail("the precision is {}, but this program was compiled for {} alone",
                   choice.precision_name(), to_string(compiled));
    }
    return detail::with_stage_and_offload(
        choice, [&]<class Stage, class Offload>(Stage, Offload) -> decltype(auto) {
          return visitor(std::type_identity<Optimizer<Stage, Precision, Offload, Rule>>());
        });
  }
}

}  // namespace shardopt
