#pragma once

#include <cstdint>
#include <string>
#include <string_view>

#include "shardopt/detail/extent.hpp"

namespace shardopt::detail {

inline constexpr std::string_view master_slot = "master";
inline constexpr std::string_view ema_slot = "ema";

/// One array of optimizer state, over all trainable parameters: the master weights, their average,
/// or a part of a moment.
struct StateSlot {
  std::string name;
  /// 4 for fp32 values, 1 for codes.
  std::int64_t value_bytes = 4;
  /// The elements that share one value, counted from the start of each tensor.
  std::int64_t span = 1;

  [[nodiscard]] Extent values(Extent elements) const {
    return {divide_up(elements.begin, span), divide_up(elements.end, span)};
  }
  [[nodiscard]] std::int64_t bytes(std::int64_t elements) const {
    return divide_up(elements, span) * value_bytes;
  }

  bool operator==(const StateSlot&) const = default;
};

}  // namespace shardopt::detail
