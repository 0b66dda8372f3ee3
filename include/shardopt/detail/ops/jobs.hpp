#pragma once

// The arguments of the kernels, which are the same on every device.

#include <cstdint>

#include "shardopt/detail/base/portability.hpp"
#include "shardopt/detail/base/range.hpp"
#include "shardopt/detail/ops/dither.hpp"
#include "shardopt/detail/ops/exact_float.hpp"
#include "shardopt/detail/ops/split_master.hpp"
#include "shardopt/numbers.hpp"

namespace shardopt::detail {

/// Tensors start, and shards end, on multiples of this many elements. Loads are then aligned, and
/// blocks counted from a tensor's start are never split between ranks.
inline constexpr std::int32_t block_elements = 256;

inline constexpr std::int32_t tile_elements = 8192;

/// The shape of a tile's sum of squares, on which the norm's bits depend. Element i is added to
/// lane i % 1024 in order of i. Then the upper half of the lanes is added to the lower half until
/// one lane is left. That suits any SIMD width, and a GPU block of 128 threads x 8 elements.
inline constexpr std::int32_t norm_lanes = 1024;

/// Gradients are summed in rank order within runs of this many ranks, then run by run. A cluster
/// can so sum inside each 8-GPU machine first, and still get the bits of a single machine.
inline constexpr int ranks_per_run = 8;

/// A GPU sums at most this many sources. Their pointers are kernel arguments, limited to 4 KiB.
inline constexpr int max_gpu_sources = 256;

/// So many ranks can Reduction::exact sum over NCCL, where each source is the sum of a run.
inline constexpr int max_exact_ranks = max_gpu_sources * ranks_per_run;

inline constexpr int max_moments = 4;

/// The work of one GPU block or one CPU task: up to `tile_elements` elements of one parameter.
struct Tile {
  std::int64_t offset;
  std::int32_t count;
  std::int32_t param;
};

/// A table of tiles or, without a table, `elements` elements of parameter 0 cut into tiles.
struct TileList {
  const Tile* table = nullptr;
  std::int64_t size = 0;
  /// The table's offset of the first element of the job's arrays.
  std::int64_t origin = 0;
  std::int64_t elements = 0;

  static constexpr TileList over(std::int64_t elements) {
    return {nullptr, divide_up(elements, tile_elements), 0, elements};
  }

  SHARDOPT_KERNEL_INLINE Tile operator[](std::int64_t index) const {
    if (table != nullptr) {
      const Tile tile = table[index];
      return {tile.offset - origin, tile.count, tile.param};
    }
    const std::int64_t offset = index * tile_elements;
    const std::int64_t left = elements - offset;
    return {offset, left < tile_elements ? static_cast<std::int32_t>(left) : tile_elements, 0};
  }
};

struct TileReport {
  static constexpr std::int32_t no_source = -1;

  double sum_of_squares;
  /// The first source that brought this tile a non-finite value, since its sum was last
  /// overwritten.
  std::int32_t bad_source;
};

/// One array per rank. The pointers are read during the launch call, the arrays when it runs.
struct Sources {
  const void* const* arrays = nullptr;
  int count = 0;
  DType type = DType::fp32;
  int run_length = ranks_per_run;
  /// The job starts this many elements into each array.
  std::int64_t skip = 0;

  template <class T>
  [[nodiscard]] const T* at(int source) const {
    return static_cast<const T*>(arrays[source]) + skip;
  }
};

/// Fused reduce-scatter: sum = [sum +] the sources, in fp32, with each tile's sum of squares.
struct ReduceJob {
  TileList tiles;
  Sources sources;
  /// Null for the sums of squares alone.
  void* sum = nullptr;
  bool accumulate = false;
  TileReport* reports = nullptr;
  /// fp32 or bf16. The squares are those of the rounded sum, even if it is not stored.
  DType sum_type = DType::fp32;
};

/// Whether a rule's moments are stored as Codes.
template <class Rule>
concept CodedRule = requires { Rule::codings; };

/// Whether such a rule has an `update` that also takes the block's peaks and its own `Bounds`. A
/// rule that derives from one and declares an `update` hides it.
template <class Rule>
concept BoundedRule =
    CodedRule<Rule> && requires(typename Rule::Coefficients coefficients, ExactFloat x) {
      Rule::update(coefficients, x, x, &x, &x, Rule::bounds(coefficients, 1));
    };

template <class Rule>
struct BoundsOf {};
template <BoundedRule Rule>
struct BoundsOf<Rule> : Rule::Bounds {};

/// What an update needs to know of one parameter.
template <class Rule>
struct ParamSetting {
  typename Rule::Coefficients coefficients;
  /// False if no rank had a gradient for it. Only its average then moves. The CPU still redoes the
  /// cast, since its weights may be going to a staging buffer.
  bool active;
};

template <CodedRule Rule>
struct ParamSetting<Rule> {
  typename Rule::Coefficients coefficients;
  bool active = false;
  Dither dither{};
  BoundsOf<Rule> bounds{};
};

/// `peaks` are read only if the moments are coded.
template <class Rule, class Number>
SHARDOPT_KERNEL_INLINE void apply_rule(const ParamSetting<Rule>& setting, const Number& gradient,
                                       Number& weight, Number* moments, const Number* peaks) {
  if constexpr (BoundedRule<Rule>) {
    Rule::update(setting.coefficients, gradient, weight, moments, peaks, setting.bounds);
  } else {
    Rule::update(setting.coefficients, gradient, weight, moments);
  }
}

/// Sums of squares, of a tile's new master weights and of what the update added to them.
struct TileNorms {
  float weight = 0;
  float update = 0;
};

/// Fused update: scales the gradient, applies the rule, averages the master, and casts it.
struct UpdateJob {
  TileList tiles;
  const float* gradient = nullptr;
  /// Averages, unscales and clips.
  float gradient_scale = 1;
  float* master = nullptr;
  /// Floats, or Codes if the rule has codings.
  void* moments[max_moments] = {};  // NOLINT(*-avoid-c-arrays): indexed in GPU code
  void* weights = nullptr;
  DType weight_type = DType::fp32;
  /// A ParamSetting<Rule> per parameter.
  const void* settings = nullptr;
  /// For coded moments, a value per block.
  float* peaks[max_moments] = {};  // NOLINT(*-avoid-c-arrays)
  /// Null for none. It moves by `ema_rate` of its distance to the new master weight.
  float* ema = nullptr;
  float ema_rate = 0;
  /// If there are any, their sum stands in for `gradient`. They are one run, in fp32 or in the type
  /// of the weights. A GPU takes at most one.
  Sources sources{};
  /// Null for none. Their last bits depend on the kind of processor.
  TileNorms* norms = nullptr;
  /// Unless null, these two stand in for `master`, and the weights are the bf16 upper halves. They
  /// may be the same array.
  Bits16* uppers = nullptr;
  Bits16* remainders = nullptr;
  /// With those: rounds a sum of several sources to bf16, as if it had been stored.
  bool rounds_sum = false;
};

template <class Number>
SHARDOPT_KERNEL_INLINE Number averaged(const Number& ema, const Number& weight, float rate) {
  return ema - Number(rate) * (ema - weight);
}

/// Whether the library has SIMD and CUDA kernels for a rule. The rule's own file says so.
template <class Rule>
inline constexpr bool has_compiled_kernels = false;

/// target = [target +] source, added in fp32. The types are equal, or one is fp32.
struct AddJob {
  void* target = nullptr;
  DType target_type = DType::fp32;
  const void* source = nullptr;
  DType source_type = DType::fp32;
  std::int64_t elements = 0;
  bool accumulate = false;
};

/// Calls `visitor` with a zero of the job's target type, and one of its source type.
template <class Visitor>
decltype(auto) with_types_of(const AddJob& job, const Visitor& visitor) {
  const bool narrows = job.source_type == DType::fp32;
  return with_element_type(narrows ? job.target_type : job.source_type, [&]<class T>(T) {
    if (narrows) return visitor(T{}, float{});
    return job.target_type == DType::fp32 ? visitor(float{}, T{}) : visitor(T{}, T{});
  });
}

}  // namespace shardopt::detail
