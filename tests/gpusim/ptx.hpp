#pragma once

// A PTX kernel, parsed for the interpreter.

#include <array>
#include <cstddef>
#include <cstdint>
#include <string>
#include <string_view>
#include <vector>

namespace gpusim {

inline constexpr unsigned warp_size = 32;

/// A register of all a warp's lanes. Literals and special registers are rows too.
using Row = std::array<std::uint64_t, warp_size>;
/// A bit per lane.
using Mask = std::uint32_t;

/// The first rows of every kernel.
enum FixedRow : std::uint8_t {
  thread_index,
  block_size,
  block_index,
  grid_size,
  lane_index,
  fixed_rows
};

struct Warp;
struct Instruction;
using Handler = void (*)(const Instruction&, Warp&, Mask);

/// What the interpreter itself must know about an instruction.
enum class Flow : std::uint8_t { plain, branch, exit, barrier, barrier_or, shuffle };

struct Instruction {
  Flow flow = Flow::plain;
  Handler handler = nullptr;
  /// In the order written, with `{a, b}` flattened. An address `[a+4]` is its row and `offset`.
  std::vector<std::size_t> rows;
  std::int64_t offset = 0;
  /// How many of `rows` come from the first operand.
  std::size_t first_operand_size = 0;
  /// The predicate that `d|p` also sets, or 0.
  std::size_t second_result = 0;
  /// `@p` or `@!p`; row 0 for none.
  std::size_t guard = 0;
  bool guard_negated = false;
  std::size_t target = 0;
};

struct Kernel {
  struct Parameter {
    std::size_t offset;
    std::size_t bytes;
  };

  std::vector<Parameter> parameters;
  std::size_t parameter_bytes = 0;
  std::size_t shared_bytes = 0;
  unsigned max_threads = 1024;
  /// Every row as a new warp starts with it: a literal's value, or garbage.
  std::vector<Row> rows;
  std::vector<Instruction> code;
};

/// The PTX for a GPU of this architecture, from what nvcc registers for a source file.
std::string_view find_ptx(const void* fatbin_wrapper, int architecture);

/// Faults on anything that the interpreter does not know.
Kernel parse_kernel(std::string_view ptx, std::string_view name);

}  // namespace gpusim
