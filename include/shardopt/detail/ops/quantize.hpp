#pragma once

// Weights as int8, for the wire alone: ZeRO++'s qwZ (Wang et al., 2023). Each run of 64 has a
// scale. Runs count from a tensor's start and no shard ends in one, so the ranks do not change the
// result.

#include <cfloat>
#include <cstdint>

#include "shardopt/detail/ops/jobs.hpp"
#include "shardopt/detail/ops/moment_code.hpp"

namespace shardopt::detail {

/// `block_elements` weights. Its size keeps every shard aligned for NCCL's widest copies.
struct QuantizedBlock {
  static constexpr int run = 64;
  /// A run's largest finite weight is this many times its scale. One more stands for infinity,
  /// which a frozen mask may hold.
  static constexpr float levels = 126;
  /// The Code of 0.
  static constexpr float zero = Code::base + 128;

  float scales[block_elements / run];  // NOLINT(*-avoid-c-arrays): indexed in GPU code
  Code codes[block_elements];          // NOLINT(*-avoid-c-arrays)
};

constexpr std::int64_t quantized_bytes(std::int64_t elements) {
  return elements / block_elements * std::int64_t{sizeof(QuantizedBlock)};
}

/// Fills the blocks from the weights or, if it `decodes`, the weights from the blocks.
struct QuantizeJob {
  /// fp16 or bf16.
  void* weights = nullptr;
  DType type = DType::bf16;
  QuantizedBlock* blocks = nullptr;
  std::int64_t count = 0;
  bool decodes = false;
};

/// What a weight adds to its run's peak.
template <class Number>
SHARDOPT_KERNEL_INLINE Number finite_magnitude(const Number& weight) {
  return select(abs(weight) <= Number(FLT_MAX), abs(weight), Number(0));
}

template <class Number>
SHARDOPT_KERNEL_INLINE Number quantized(const Number& weight, const Number& scale) {
  return Number(QuantizedBlock::zero) +
         select(abs(weight) <= Number(FLT_MAX), weight / max(scale, Number(FLT_TRUE_MIN)),
                copysign(Number(QuantizedBlock::levels + 1), weight));
}

template <class Number>
SHARDOPT_KERNEL_INLINE Number dequantized(const Number& code, const Number& scale) {
  const Number level = code - Number(QuantizedBlock::zero);
  return level * select(abs(level) <= Number(QuantizedBlock::levels), scale, Number(FLT_MAX));
}

}  // namespace shardopt::detail
