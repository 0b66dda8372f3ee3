#pragma once

#include <cmath>
#include <cstdint>
#include <numbers>

namespace gpt {

/// The `index`-th number of a SplitMix64 stream. Any rank can compute any part of the stream.
inline std::uint64_t random_bits(std::uint64_t stream, std::uint64_t index) {
  std::uint64_t z = stream + ((index + 1) * 0x9E37'79B9'7F4A'7C15U);
  z = (z ^ (z >> 30U)) * 0xBF58'476D'1CE4'E5B9U;
  z = (z ^ (z >> 27U)) * 0x94D0'49BB'1331'11EBU;
  return z ^ (z >> 31U);
}

inline float random_normal(std::uint64_t stream, std::uint64_t index) {
  const std::uint64_t bits = random_bits(stream, index);
  const double radius = std::sqrt(-2 * std::log(static_cast<double>((bits >> 32U) + 1) * 0x1p-32));
  const double angle = 2 * std::numbers::pi * static_cast<std::uint32_t>(bits) * 0x1p-32;
  return static_cast<float>(radius * std::cos(angle));
}

}  // namespace gpt
