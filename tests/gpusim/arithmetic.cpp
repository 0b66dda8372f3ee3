// Instructions that compute a register from others, as the PTX ISA defines them.

#include <algorithm>
#include <cmath>
#include <functional>
#include <utility>

#include "fault.hpp"
#include "half.hpp"
#include "instructions.hpp"

namespace gpusim {
namespace {

using std::int16_t, std::int32_t, std::int64_t, std::uint16_t, std::uint32_t, std::uint64_t;

template <class Function, class... Inputs>
void compute(const Instruction& instruction, Warp& warp, Mask mask) {
  if (instruction.rows.size() != 1 + sizeof...(Inputs) || instruction.second_result != 0) {
    fault("PTX: an instruction has unexpected operands");
  }
  [&]<std::size_t... i>(std::index_sequence<i...>) {
    Row& result = warp.rows[instruction.rows[0]];
    const std::array inputs = {&warp.rows[instruction.rows[i + 1]]...};
    for_each_lane(mask, [&](unsigned lane) {
      result[lane] = to_bits(Function()(from_bits<Inputs>((*inputs[i])[lane])...));
    });
  }(std::index_sequence_for<Inputs...>());
}

/// Adds `opcode`, which applies a function with no captures to operands of the types `Inputs`.
template <class... Inputs, class Function>
void define(Operations& table, const std::string& opcode, Function /*function*/) {
  table[opcode] = {compute<Function, Inputs...>};
}

template <class T>
T nonzero(T divisor) {
  if (divisor == 0) fault("a kernel divides an integer by 0");
  return divisor;
}

template <class T>
void add_comparisons(Operations& table, const std::string& type) {
  define<T, T>(table, "setp.eq." + type, std::equal_to<T>());
  define<T, T>(table, "setp.ne." + type, [](T a, T b) { return a < b || a > b; });
  define<T, T>(table, "setp.lt." + type, std::less<T>());
  define<T, T>(table, "setp.le." + type, std::less_equal<T>());
  define<T, T>(table, "setp.gt." + type, std::greater<T>());
  define<T, T>(table, "setp.ge." + type, std::greater_equal<T>());
}

/// Results are cut to size when they are read, so wrapping arithmetic is done in 64 bits.
template <class T>
void add_integers(Operations& table, const std::string& type) {
  using Bits = uint64_t;
  using Wide = std::conditional_t<std::is_signed_v<T>, int64_t, uint64_t>;
  add_comparisons<T>(table, type);
  define<Bits, Bits>(table, "add." + type, std::plus<Bits>());
  define<Bits, Bits>(table, "sub." + type, std::minus<Bits>());
  define<Bits, Bits>(table, "mul.lo." + type, std::multiplies<Bits>());
  define<Bits>(table, "neg." + type, std::negate<Bits>());
  define<T, T>(table, "min." + type, [](T a, T b) { return std::min(a, b); });
  define<T, T>(table, "max." + type, [](T a, T b) { return std::max(a, b); });
  define<Bits, Bits, Bits>(table, "mad.lo." + type,
                           [](Bits a, Bits b, Bits c) { return (a * b) + c; });
  define<T, uint32_t>(table, "shr." + type, [](T a, uint32_t by) {
    return by > 63 && !std::is_signed_v<T> ? Wide{0} : Wide{a} >> std::min(by, 63U);
  });
  if constexpr (sizeof(T) < 8) {
    define<T, T>(table, "div." + type, [](T a, T b) { return Wide{a} / nonzero(Wide{b}); });
    define<T, T>(table, "rem." + type, [](T a, T b) { return Wide{a} % nonzero(Wide{b}); });
    define<T, T>(table, "mul.wide." + type, [](T a, T b) { return Wide{a} * Wide{b}; });
  }
  // The source's sign decides how it is extended. A target narrower than its register would differ.
  for (const char* to : {"s16", "u16", "s32", "u32", "s64", "u64"}) {
    define<T>(table, fmt::format("cvt.{}.{}", to, type), [](T a) { return a; });
  }
}

template <class T>
void add_bits(Operations& table, const std::string& type) {
  define<T, T>(table, "and." + type, std::bit_and<T>());
  define<T, T>(table, "or." + type, std::bit_or<T>());
  define<T, T>(table, "xor." + type, std::bit_xor<T>());
  if constexpr (std::is_same_v<T, bool>) {
    define<T>(table, "not." + type, std::logical_not<T>());
  } else {
    define<T>(table, "not." + type, std::bit_not<T>());
    define<T, T>(table, "setp.eq." + type, std::equal_to<T>());
    define<T, T>(table, "setp.ne." + type, std::not_equal_to<T>());
    define<T, uint32_t>(table, "shl." + type,
                        [](uint64_t a, uint32_t by) { return by > 63 ? 0 : a << by; });
  }
}

/// A plain `mul` is left out on purpose: ptxas may fuse it with an `add`, which would change bits
/// in a way that no interpreter of PTX can see.
template <class T>
void add_floats(Operations& table, const std::string& type) {
  add_comparisons<T>(table, type);
  define<T, T>(table, "setp.equ." + type, [](T a, T b) { return !(a < b || a > b); });
  define<T, T>(table, "setp.geu." + type, [](T a, T b) { return !(a < b); });
  define<T, T>(table, "setp.leu." + type, [](T a, T b) { return !(a > b); });
  define<T, T>(table, "setp.gtu." + type, [](T a, T b) { return !(a <= b); });
  define<T, T>(table, "setp.ltu." + type, [](T a, T b) { return !(a >= b); });
  define<T, T>(table, "add." + type, std::plus<T>());
  define<T, T>(table, "add.rn." + type, std::plus<T>());
  define<T, T>(table, "sub.rn." + type, std::minus<T>());
  define<T, T>(table, "mul.rn." + type, std::multiplies<T>());
  define<T, T>(table, "div.rn." + type, std::divides<T>());
  define<T, T, T>(table, "fma.rn." + type, [](T a, T b, T c) { return std::fma(a, b, c); });
  define<T>(table, "sqrt.rn." + type, [](T a) { return std::sqrt(a); });
  define<T>(table, "abs." + type, [](T a) { return std::abs(a); });
  define<T, T>(table, "min." + type, [](T a, T b) { return std::fmin(a, b); });
  define<T, T>(table, "max." + type, [](T a, T b) { return std::fmax(a, b); });
  define<T, T>(table, "copysign." + type, [](T sign, T a) { return std::copysign(a, sign); });
  define<T>(table, "rcp.rn." + type, [](T a) { return 1 / a; });
  define<T>(table, "neg." + type, std::negate<T>());
  define<int32_t>(table, "cvt.rn." + type + ".s32", [](int32_t a) { return static_cast<T>(a); });
}

float flushed(float a) { return std::fpclassify(a) == FP_SUBNORMAL ? std::copysign(0.0F, a) : a; }

/// fma.rm. The product is exact in a double, and the sum's error is recovered as Knuth does.
struct FmaDown {
  float operator()(float a, float b, float c) const {
    const double product = double{a} * b;
    const double sum = product + c;
    const double part = sum - product;
    const double error = (product - (sum - part)) + (c - part);
    const auto nearest = static_cast<float>(sum);
    return nearest - sum > error ? std::nextafter(nearest, -HUGE_VALF) : nearest;
  }
};

/// What expf and tanhf are made of. A GPU's approximations differ from these in the last 2 bits, so
/// shardopt's own kernels must not use them.
void add_elementary(Operations& table) {
  define<float>(table, "ex2.approx.ftz.f32", [](float a) { return flushed(std::exp2(a)); });
  define<float>(table, "rcp.approx.ftz.f32", [](float a) { return flushed(1 / flushed(a)); });
  define<float>(table, "cvt.sat.f32.f32", [](float a) { return a > 0 ? std::min(a, 1.0F) : 0.0F; });
  define<float, float, float>(table, "fma.rm.f32", FmaDown());
}

/// Each of the selector's four nibbles picks a byte of `high` and `low`, or that byte's sign.
struct Permute {
  uint32_t operator()(uint32_t low, uint32_t high, uint32_t selector) const {
    const uint64_t bytes = (uint64_t{high} << 32U) | low;
    uint32_t result = 0;
    for (uint32_t i = 0; i < 4; ++i) {
      const uint32_t nibble = selector >> (4 * i);
      const auto byte = static_cast<uint32_t>(bytes >> (8 * (nibble & 7U))) & 0xFFU;
      result |= ((nibble & 8U) != 0 ? 0xFFU * (byte >> 7U) : byte) << (8 * i);
    }
    return result;
  }
};

}  // namespace

void add_arithmetic(Operations& table) {
  add_integers<int16_t>(table, "s16");
  add_integers<uint16_t>(table, "u16");
  add_integers<int32_t>(table, "s32");
  add_integers<uint32_t>(table, "u32");
  add_integers<int64_t>(table, "s64");
  add_integers<uint64_t>(table, "u64");
  add_bits<bool>(table, "pred");
  add_bits<uint16_t>(table, "b16");
  add_bits<uint32_t>(table, "b32");
  add_bits<uint64_t>(table, "b64");
  add_floats<float>(table, "f32");
  add_floats<double>(table, "f64");
  add_elementary(table);
  for (const std::string type :
       {"b16", "u16", "s16", "b32", "u32", "s32", "f32", "b64", "u64", "s64", "f64"}) {
    define<uint64_t, uint64_t, bool>(
        table, "selp." + type, [](uint64_t a, uint64_t b, bool first) { return first ? a : b; });
  }
  define<uint32_t, uint32_t, uint32_t>(table, "prmt.b32", Permute());
  define<float>(table, "cvt.f64.f32", [](float a) { return double{a}; });
  define<double>(table, "cvt.rn.f32.f64", [](double a) { return static_cast<float>(a); });
  define<float>(table, "cvt.rn.f16.f32", Half<10>());
  define<float>(table, "cvt.rn.bf16.f32", Half<7>());
  define<uint16_t>(table, "cvt.f32.f16", Half<10>());
  define<uint16_t>(table, "cvt.f32.bf16", Half<7>());
}

}  // namespace gpusim
