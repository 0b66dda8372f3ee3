#pragma once

#include <array>
#include <cstddef>
#include <cstdint>
#include <string_view>

#include "shardopt/numbers.hpp"

namespace shardopt {

enum class OffloadKind : std::uint8_t { none, cpu, cpu_all, disk, disk_all };

inline constexpr std::array all_offloads = {OffloadKind::none, OffloadKind::cpu,
                                            OffloadKind::cpu_all, OffloadKind::disk,
                                            OffloadKind::disk_all};

constexpr std::string_view to_string(OffloadKind offload) {
  return std::array{"none", "cpu", "cpu-all", "disk",
                    "disk-all"}[static_cast<std::size_t>(offload)];
}

constexpr bool offloads_weights(OffloadKind offload) {
  return offload == OffloadKind::cpu_all || offload == OffloadKind::disk_all;
}

constexpr bool uses_disk(OffloadKind offload) {
  return offload == OffloadKind::disk || offload == OffloadKind::disk_all;
}

/// An optimizer's first three policies, as run-time values.
struct PolicyChoice {
  int stage = 1;
  DType precision = DType::fp32;
  OffloadKind offload = OffloadKind::none;
  /// With bf16, it chooses `Bf16Lean`.
  bool lean = false;

  /// "fp32", "fp16", "bf16" or "bf16-lean".
  [[nodiscard]] constexpr std::string_view precision_name() const {
    return lean ? "bf16-lean" : to_string(precision);
  }
};

/// One choice with each precision, for a program that looks a name up.
inline constexpr std::array<PolicyChoice, 4> all_precisions = {
    {{.precision = DType::fp32},
     {.precision = DType::fp16},
     {.precision = DType::bf16},
     {.precision = DType::bf16, .lean = true}}};

}  // namespace shardopt
