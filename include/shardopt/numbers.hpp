#pragma once

#include <array>
#include <bit>
#include <concepts>
#include <cstddef>
#include <cstdint>
#include <string_view>
#include <type_traits>

namespace shardopt {

// Both conversions use integer operations alone, so no compiler flag or rounding mode changes them.

/// IEEE binary16, laid out as CUDA's `__half`. Rounds to nearest, ties to even.
struct float16 {  // NOLINT(readability-identifier-naming): named like a built-in number
  std::uint16_t bits;

  float16() = default;
  constexpr explicit float16(float value) : bits(narrow(std::bit_cast<std::uint32_t>(value))) {}
  constexpr explicit operator float() const { return std::bit_cast<float>(widen(bits)); }

 private:
  static constexpr std::uint32_t rebias = (127U - 15U) << 23U;

  static constexpr std::uint32_t shift_to_nearest(std::uint32_t value, std::uint32_t shift) {
    const std::uint32_t odd = (value >> shift) & 1U;
    return (value + (1U << (shift - 1U)) - 1U + odd) >> shift;
  }

  static constexpr std::uint16_t narrow(std::uint32_t wide) {
    const std::uint32_t magnitude = wide & 0x7FFF'FFFFU;
    if (magnitude > 0x7F80'0000U) return 0x7FFF;  // NaN
    const std::uint32_t exponent = magnitude >> 23U;
    std::uint32_t narrowed = 0;
    if (exponent > 127 + 15) {
      narrowed = 0x7C00;
    } else if (exponent > 127 - 15) {
      narrowed = shift_to_nearest(magnitude - rebias, 13);
    } else if (exponent >= 127 - 25) {  // subnormal
      narrowed = shift_to_nearest((magnitude & 0x7F'FFFFU) | 0x80'0000U, 126 - exponent);
    }
    return static_cast<std::uint16_t>(((wide >> 16U) & 0x8000U) | narrowed);
  }

  static constexpr std::uint32_t widen(std::uint32_t narrowed) {
    const std::uint32_t sign = (narrowed & 0x8000U) << 16U;
    const std::uint32_t magnitude = narrowed & 0x7FFFU;
    if (magnitude >= 0x7C00) return sign | 0x7F80'0000U | (magnitude << 13U);
    if (magnitude >= 0x0400) return sign | ((magnitude << 13U) + rebias);
    if (magnitude == 0) return sign;
    const auto shift = static_cast<std::uint32_t>(std::countl_zero(magnitude)) - 21U;
    return sign | ((magnitude << (13U + shift)) + rebias - (shift << 23U));
  }
};

/// The upper half of a float, laid out as CUDA's `__nv_bfloat16`. Rounds to nearest, ties to even.
struct bfloat16 {  // NOLINT(readability-identifier-naming): named like a built-in number
  std::uint16_t bits;

  bfloat16() = default;
  constexpr explicit bfloat16(float value) : bits(narrow(std::bit_cast<std::uint32_t>(value))) {}
  constexpr explicit operator float() const {
    return std::bit_cast<float>(std::uint32_t{bits} << 16U);
  }

 private:
  static constexpr std::uint16_t narrow(std::uint32_t wide) {
    if ((wide & 0x7FFF'FFFFU) > 0x7F80'0000U) return 0x7FFF;  // NaN
    return static_cast<std::uint16_t>((wide + 0x7FFFU + ((wide >> 16U) & 1U)) >> 16U);
  }
};

/// The element types of weights and gradients.
template <class T>
concept Element = std::same_as<T, float> || std::same_as<T, float16> || std::same_as<T, bfloat16>;

/// An element type as a run-time value. The integers are for frozen, quantized weights.
enum class DType : std::uint8_t { fp32, fp16, bf16, int8, uint8 };

inline constexpr std::array all_dtypes = {DType::fp32, DType::fp16, DType::bf16, DType::int8,
                                          DType::uint8};

/// The types that a weight may have.
template <class T>
concept Stored = Element<T> || std::same_as<T, std::int8_t> || std::same_as<T, std::uint8_t>;

template <Stored T>
inline constexpr DType dtype_of = DType::fp32;
template <>
inline constexpr DType dtype_of<float16> = DType::fp16;
template <>
inline constexpr DType dtype_of<bfloat16> = DType::bf16;
template <>
inline constexpr DType dtype_of<std::int8_t> = DType::int8;
template <>
inline constexpr DType dtype_of<std::uint8_t> = DType::uint8;

constexpr bool is_integer(DType type) { return type == DType::int8 || type == DType::uint8; }

/// In bytes.
constexpr std::int64_t size_of(DType type) {
  if (is_integer(type)) return 1;
  return type == DType::fp32 ? 4 : 2;
}

/// Its name, such as "bf16".
constexpr std::string_view to_string(DType type) {
  constexpr std::array names = {"fp32", "fp16", "bf16", "int8", "uint8"};
  return names[static_cast<std::size_t>(type)];
}

/// Calls `visitor` with a zero of the element type that `type` names, which is no integer.
template <class Visitor>
constexpr decltype(auto) with_element_type(DType type, const Visitor& visitor) {
  if (type == DType::fp32) return visitor(float{});
  if (type == DType::fp16) return visitor(float16{});
  return visitor(bfloat16{});
}

}  // namespace shardopt
