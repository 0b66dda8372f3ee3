#pragma once

#include <shardopt/shardopt.hpp>
#include <type_traits>

#include "launch/recipe.hpp"

namespace launch {

/// Calls `visitor` with the `std::type_identity` of the DynamicOptimizer that was asked for.
template <class Visitor>
void with_optimizer_type(const Wishes& wishes, const Recipe& recipe, const Visitor& visitor) {
  namespace so = shardopt;
  const auto with_rule = [&]<class Precision>(Precision) {
    wishes.adam8bit ? visitor(std::type_identity<so::DynamicOptimizer<Precision, so::Adam8bit>>())
                    : visitor(std::type_identity<so::DynamicOptimizer<Precision>>());
  };
  if (recipe.policies.precision == so::DType::fp32) return with_rule(so::Fp32());
  recipe.policies.precision == so::DType::fp16 ? with_rule(so::Fp16()) : with_rule(so::Bf16());
}

}  // namespace launch
