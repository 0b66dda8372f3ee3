#pragma once

#include <algorithm>
#include <bit>
#include <cmath>
#include <cstddef>
#include <cstdint>
#include <cstring>
#include <string>

#include "shardopt/detail/base/format.hpp"
#include "shardopt/detail/device/host_copier.hpp"
#include "shardopt/detail/layout/engine_config.hpp"

namespace shardopt::detail {

/// Finds a number that cannot be a weight, which would otherwise show many steps later as a bad
/// gradient. It compares bits, which the user's -ffast-math leaves alone.
class WeightCheck {
 public:
  explicit WeightCheck(const EngineConfig& config) : model_(config.model), layout_(config.layout) {}

  /// What is wrong with `values` of a parameter, or nothing.
  std::string operator()(std::size_t index, const Values& values) {
    const std::byte* floats = convert_(values, DType::fp32).data;
    const auto bits_at = [&](std::int64_t i) {
      std::uint32_t bits = 0;
      std::memcpy(&bits, floats + (4 * i), sizeof bits);
      return bits;
    };
    const ParamId param = model_.params()[index];
    const DType type = layout_.segment_of(index).type;
    for (std::int64_t i = 0; is_integer(type) && i < values.elements.size(); ++i) {
      const auto value = std::bit_cast<float>(bits_at(i));
      const float least = type == DType::int8 ? -128 : 0;
      if ((bits_at(i) & magnitude) < infinity && value >= least && value <= least + 255 &&
          std::trunc(value) == value)
        continue;
      return formatted("'{}' would hold {} at element {}, which is no {}", model_.name(param),
                       value, values.elements.begin + i, to_string(type));
    }
    const std::uint32_t limit = first_to_overflow(type);
    std::uint32_t largest = 0;
    for (std::int64_t i = 0; i < values.elements.size(); ++i)
      largest = std::max(largest, bits_at(i) & magnitude);

    for (std::int64_t i = 0; largest >= limit && i < values.elements.size(); ++i) {
      const std::uint32_t bits = bits_at(i);
      if ((bits & magnitude) < limit || (model_.options(param).frozen && is_mask(bits))) continue;
      return formatted("'{}' would hold {} at element {}, which is {}", model_.name(param),
                       std::bit_cast<float>(bits), values.elements.begin + i,
                       (bits & magnitude) >= infinity
                           ? "not finite"
                           : formatted("too large for {}", to_string(type)));
    }
    return {};
  }

 private:
  static constexpr std::uint32_t magnitude = 0x7FFF'FFFFU;
  static constexpr std::uint32_t infinity = 0x7F80'0000U;

  static std::uint32_t first_to_overflow(DType type) {
    if (type == DType::fp16) return std::bit_cast<std::uint32_t>(65520.0F);
    return type == DType::bf16 ? infinity - 0x8000U : infinity;
  }

  /// Masks also write minus infinity as -1e9, or as the least float.
  static bool is_mask(std::uint32_t bits) {
    return bits == infinity ||
           (bits >= std::bit_cast<std::uint32_t>(-1e9F) && (bits & magnitude) <= infinity);
  }

  const Model& model_;
  const Layout& layout_;
  Converter convert_;
};

}  // namespace shardopt::detail
