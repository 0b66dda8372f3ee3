#include <cmath>
#include <shardopt/numbers.hpp>

#include "support/checks.hpp"

namespace test {
namespace {

template <class T>
struct Format {
  static constexpr int fraction_bits = std::same_as<T, so::float16> ? 10 : 7;
  static constexpr int bias = std::same_as<T, so::float16> ? 15 : 127;
  static constexpr int infinity = ((2 * bias) + 1) << fraction_bits;

  /// IEEE 754's definition. For the bits of infinity it gives the next power of two.
  static double value(int bits) {
    const int exponent = bits >> fraction_bits;
    const int fraction = bits - (exponent << fraction_bits);
    return std::ldexp(exponent == 0 ? fraction : fraction + (1 << fraction_bits),
                      std::max(exponent, 1) - bias - fraction_bits);
  }

  static T from_bits(int bits) { return std::bit_cast<T>(static_cast<std::uint16_t>(bits)); }
};

TEST_CASE_TEMPLATE("every 16-bit value widens exactly, and floats round to the nearest even", T,
                   so::float16, so::bfloat16) {
  using F = Format<T>;
  int wrong = 0;
  for (int bits = 0; bits < F::infinity; ++bits) {
    const auto value = static_cast<float>(F::value(bits));
    const auto tie = static_cast<float>((F::value(bits) + F::value(bits + 1)) / 2);
    const bool right =
        static_cast<float>(F::from_bits(bits)) == value &&
        static_cast<float>(F::from_bits(bits + 0x8000)) == -value && T(value).bits == bits &&
        T(-value).bits == bits + 0x8000 && T(std::nextafter(tie, 0.0F)).bits == bits &&
        T(tie).bits == bits + (bits % 2) && T(std::nextafter(tie, HUGE_VALF)).bits == bits + 1;
    wrong += right ? 0 : 1;
  }
  CHECK(wrong == 0);
}

TEST_CASE_TEMPLATE("infinities and NaNs survive both ways", T, so::float16, so::bfloat16) {
  CHECK(static_cast<float>(T(HUGE_VALF)) == HUGE_VALF);
  CHECK(static_cast<float>(T(-std::numeric_limits<float>::max())) == -HUGE_VALF);
  CHECK(std::isnan(static_cast<float>(T(std::bit_cast<float>(0x7F80'0001U)))));
  CHECK(std::isnan(static_cast<float>(T(std::bit_cast<float>(0xFFFF'FFFFU)))));
  CHECK(std::isnan(static_cast<float>(Format<T>::from_bits(Format<T>::infinity + 1))));
  CHECK(T(std::numeric_limits<float>::denorm_min()).bits == 0);
  static_assert(sizeof(T) == 2 && std::is_trivially_copyable_v<T>);
  static_assert(!std::is_convertible_v<T, float> && !std::is_convertible_v<float, T>);
}

}  // namespace
}  // namespace test
