#pragma once

#include <cstdint>
#include <string_view>

#include "shardopt/numbers.hpp"

namespace shardopt {

enum class OffloadKind : std::uint8_t { none, cpu, cpu_all };

constexpr std::string_view to_string(OffloadKind offload) {
  if (offload == OffloadKind::none) return "none";
  return offload == OffloadKind::cpu ? "cpu" : "cpu-all";
}

/// An optimizer's first three policies, as run-time values.
struct PolicyChoice {
  int stage = 1;
  DType precision = DType::fp32;
  OffloadKind offload = OffloadKind::none;
};

}  // namespace shardopt
