#pragma once

#include <algorithm>
#include <bit>
#include <cstddef>
#include <cstdint>
#include <cstring>
#include <optional>
#include <span>
#include <string>
#include <string_view>
#include <vector>

#include "shardopt/detail/base/range.hpp"
#include "shardopt/detail/ops/jobs.hpp"
#include "shardopt/detail/ops/moment_code.hpp"
#include "shardopt/detail/ops/scalar.hpp"
#include "shardopt/rule/coding.hpp"
#include "shardopt/shard.hpp"

namespace shardopt::detail {

/// One array of a slot, over all trainable parameters. Checkpoints store a moment's as it is.
struct SlotArray {
  std::string name;
  /// 4 for fp32 values, 2 for their halves, 1 for codes.
  std::int64_t value_bytes = 4;
  /// The elements that share one value, counted from the start of each tensor.
  std::int64_t span = 1;

  [[nodiscard]] Range values(Range elements) const {
    return {divide_up(elements.begin, span), divide_up(elements.end, span)};
  }
  [[nodiscard]] std::int64_t bytes(std::int64_t elements) const {
    return divide_up(elements, span) * value_bytes;
  }

  bool operator==(const SlotArray&) const = default;
};

/// `uppers` and `remainders` are host copies of the halves of `count` floats.
inline void join_halves(const std::byte* uppers, const std::byte* remainders, std::size_t count,
                        std::byte* floats) {
  for (std::size_t i = 0; i < count; ++i) {
    SplitMaster split{};
    std::memcpy(&split.upper, uppers + (2 * i), 2);
    std::memcpy(&split.remainder, remainders + (2 * i), 2);
    const std::uint32_t bits = split.joined();
    std::memcpy(floats + (4 * i), &bits, 4);
  }
}

/// The reverse.
inline void split_floats(const std::byte* floats, std::size_t count, std::byte* uppers,
                         std::byte* remainders) {
  for (std::size_t i = 0; i < count; ++i) {
    std::uint32_t bits = 0;
    std::memcpy(&bits, floats + (4 * i), 4);
    const SplitMaster split = SplitMaster::of(bits);
    std::memcpy(uppers + (2 * i), &split.upper, 2);
    std::memcpy(remainders + (2 * i), &split.remainder, 2);
  }
}

/// How a slot stores its number for each element: as fp32, as its two halves, or in 8-bit blocks.
/// All zero bytes stand for zeros in each.
struct Codec {
  std::optional<Coding> coding{};
  bool is_split = false;

  /// The values and, for blocks, their peaks. Halves come as the upper ones, and the remainders.
  [[nodiscard]] std::vector<SlotArray> arrays(std::string_view slot) const {
    if (is_split) return {{std::string(slot), 2}, {std::string(slot) + "_remainder", 2}};
    if (!coding) return {{std::string(slot)}};
    return {{std::string(slot), 1}, {std::string(slot) + "_peak", 4, block_elements}};
  }

  /// `stored` has a host copy of each array, from the start of a block.
  void to_floats(std::span<const std::vector<std::byte>> stored, std::span<float> floats) const {
    if (is_split) {
      return join_halves(stored[0].data(), stored[1].data(), floats.size(),
                         std::as_writable_bytes(floats).data());
    }
    if (!coding) return void(std::memcpy(floats.data(), stored[0].data(), floats.size_bytes()));
    for (std::int64_t i = 0; float& value : floats) {
      value = static_cast<float>(decode(*coding, scalar::load_code(stored[0].data(), i),
                                        scalar::load<float>(stored[1].data(), i / block_elements)));
      ++i;
    }
  }

  /// The reverse for a moment, to the nearest code. Each of `stored` has the size that `floats`
  /// need.
  void from_floats(std::span<const float> floats, std::span<std::vector<std::byte>> stored) const {
    if (!coding) return void(std::memcpy(stored[0].data(), floats.data(), floats.size_bytes()));
    for (std::size_t block = 0; block * block_elements < floats.size(); ++block) {
      const std::size_t first = block * block_elements;
      const auto values =
          floats.subspan(first, std::min<std::size_t>(block_elements, floats.size() - first));
      float peak = 0;
      for (const float value : values) peak = std::max(peak, std::abs(value));
      std::memcpy(&stored[1][block * sizeof peak], &peak, sizeof peak);
      const ExactFloat inverse = inverse_of_peak(*coding, ExactFloat(peak));
      for (std::size_t i = first; const float value : values) {
        const ExactFloat code = encode(*coding, ExactFloat(value), inverse, ExactFloat(0));
        stored[0][i++] =
            static_cast<std::byte>(std::bit_cast<std::uint32_t>(static_cast<float>(code)));
      }
    }
  }
};

}  // namespace shardopt::detail
