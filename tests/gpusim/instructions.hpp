#pragma once

#include <bit>
#include <cstring>
#include <map>
#include <span>
#include <string>
#include <type_traits>
#include <vector>

#include "memory.hpp"
#include "ptx.hpp"
#include "shared_memory.hpp"

namespace gpusim {

/// All that an instruction can touch.
struct Warp {
  std::vector<Row> rows;
  std::span<const std::byte> parameters;
  SharedMemory* shared = nullptr;
  Memory* global = nullptr;
  int device = 0;
};

struct Operation {
  Handler handler = nullptr;
  Flow flow = Flow::plain;
};

/// Keyed by the whole opcode, so that an unknown modifier is as fatal as an unknown instruction.
using Operations = std::map<std::string, Operation, std::less<>>;

void add_arithmetic(Operations& table);
void add_data_movement(Operations& table);
Operation find_operation(std::string_view opcode);

template <class Visitor>
void for_each_lane(Mask mask, const Visitor& visit) {
  if (mask == ~Mask{0}) {  // The usual case, in a form that vectorises.
    for (unsigned lane = 0; lane < warp_size; ++lane) visit(lane);
  } else {
    for (; mask != 0; mask &= mask - 1) visit(static_cast<unsigned>(std::countr_zero(mask)));
  }
}

/// A value sits in the low bits of its register.
template <class T>
T from_bits(std::uint64_t bits) {
  if constexpr (std::is_same_v<T, bool>) {
    return (bits & 1U) != 0;
  } else if constexpr (std::is_same_v<T, float>) {
    return std::bit_cast<float>(static_cast<std::uint32_t>(bits));
  } else if constexpr (std::is_same_v<T, double>) {
    return std::bit_cast<double>(bits);
  } else {
    return static_cast<T>(bits);
  }
}

/// Signed values are sign-extended, as a load into a wider register requires.
template <class T>
std::uint64_t to_bits(T value) {
  if constexpr (std::is_same_v<T, float>) {
    return std::bit_cast<std::uint32_t>(value);
  } else if constexpr (std::is_same_v<T, double>) {
    return std::bit_cast<std::uint64_t>(value);
  } else {
    return static_cast<std::uint64_t>(value);
  }
}

}  // namespace gpusim
