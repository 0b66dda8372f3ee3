#pragma once

#include <string_view>

#include "shardopt/numbers.hpp"
#include "shardopt/rule/any_rule.hpp"

namespace shardopt::detail {

/// What the four policies decide, as values.
struct Policies {
  /// Names, for messages alone.
  std::string_view stage;
  std::string_view precision;
  std::string_view offload;

  DType compute = DType::fp32;
  bool scales_loss = false;
  /// As Bf16Lean.
  bool lean = false;
  bool offloads_state = false;
  bool offloads_weights = false;
  bool uses_disk = false;
  /// For the groups that have none.
  AnyRule rule;
};

}  // namespace shardopt::detail
