#pragma once

#include <cstdint>
#include <span>
#include <string_view>

#include "shardopt/numbers.hpp"
#include "shardopt/rule/coding.hpp"

namespace shardopt::detail {

/// What the four policies decide, as run-time values.
struct PolicyFacts {
  DType compute = DType::fp32;
  bool shards_state = true;
  bool offloads_weights = false;
  std::span<const std::string_view> moments{};
  /// Empty if the moments are fp32.
  std::span<const Coding> codings{};
  std::int64_t setting_bytes = 0;
  std::string_view stage{};
  std::string_view precision{};
  std::string_view offload{};
  std::string_view rule{};
  /// By its type, since a rule that derives from Adam may keep the name.
  bool foreign_rule = false;
};

}  // namespace shardopt::detail
