#pragma once

#include <cstdint>
#include <string_view>

#include "shardopt/device.hpp"
#include "shardopt/numbers.hpp"

namespace shardopt {

/// What a rank can ask for its `Shard` of, beside the names of the rule's moments.
namespace slot {
inline constexpr std::string_view master = "master";
inline constexpr std::string_view ema = "ema";
/// The sum over ranks and micro-batches, which is not yet averaged, unscaled or clipped.
inline constexpr std::string_view gradient = "gradient";
}  // namespace slot

/// The consecutive elements of one tensor that a rank holds. Owns nothing.
struct Shard {
  /// Null if there are none, or if they are no plain array in memory, as 8-bit moments, Bf16Lean's
  /// masters and state on a disk are not. `read_shard` and `write_shard` serve for all.
  void* data = nullptr;
  DType type = DType::fp32;
  Device device{};
  /// The flat index of the first one.
  std::int64_t first = 0;
  std::int64_t size = 0;
  /// Whether every rank holds the whole tensor.
  bool is_replicated = false;
};

}  // namespace shardopt
