#pragma once

#include <array>
#include <cstddef>

#include "shardopt/numbers.hpp"

namespace shardopt::detail {

/// One open lease: which kind was asked for, and the buffers that it got.
struct OpenLease {
  struct Buffers {
    const std::byte* weights = nullptr;
    std::byte* gradients = nullptr;
    /// With `ema`, this stands in for the trainable range of `weights`.
    const std::byte* averages = nullptr;
  };

  /// Those of the unit's segment of this type.
  Buffers& operator[](DType type) { return by_type[static_cast<std::size_t>(type)]; }
  const Buffers& operator[](DType type) const { return by_type[static_cast<std::size_t>(type)]; }

  std::size_t unit = 0;
  bool backward = false;
  bool last = false;
  bool ema = false;
  std::array<Buffers, all_dtypes.size()> by_type{};
};

}  // namespace shardopt::detail
