#pragma once

// The arguments of the kernels, which are the same on every device.

#include <cstdint>
#include <string_view>

#include "shardopt/detail/extent.hpp"
#include "shardopt/detail/portability.hpp"
#include "shardopt/numbers.hpp"

namespace shardopt::detail {

inline constexpr std::int32_t tile_elements = 8192;

/// The shape of a tile's sum of squares, on which the norm's bits depend. Element i is added to
/// lane i % 1024 in order of i. Then the upper half of the lanes is added to the lower half until
/// one lane is left. That suits any SIMD width, and a GPU block of 128 threads x 8 elements.
inline constexpr std::int32_t norm_lanes = 1024;

/// Gradients are summed in rank order within runs of this many ranks, then run by run. A cluster
/// can so sum inside each 8-GPU machine first, and still get the bits of a single machine.
inline constexpr int ranks_per_run = 8;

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
  float* sum = nullptr;
  bool accumulate = false;
  TileReport* reports = nullptr;
};

/// What an update needs to know of one parameter.
template <class Rule>
struct ParamSetting {
  typename Rule::Coefficients coefficients;
  /// False if no rank had a gradient for it. Its state then stays. The CPU still redoes the cast,
  /// since its weights may be going to a staging buffer.
  bool active;
};

/// Fused update: scales the gradient, applies the rule, and casts the master to the compute type.
struct UpdateJob {
  TileList tiles;
  const float* gradient = nullptr;
  /// Averages, unscales and clips.
  float gradient_scale = 1;
  float* master = nullptr;
  float* moments[max_moments] = {};  // NOLINT(*-avoid-c-arrays): indexed in GPU code
  void* weights = nullptr;
  DType weight_type = DType::fp32;
  /// A ParamSetting<Rule> per parameter.
  const void* settings = nullptr;
};

/// A rule's update. A GPU finds its own kernel by the rule's name.
struct UpdateKernel {
  std::string_view rule;
  void (*on_host)(const UpdateJob& job, Extent tiles) = nullptr;
};

/// target = [target +] source, added in fp32. The types are equal, or the target is fp32.
struct AddJob {
  void* target = nullptr;
  DType target_type = DType::fp32;
  const void* source = nullptr;
  DType source_type = DType::fp32;
  std::int64_t elements = 0;
  bool accumulate = false;
};

}  // namespace shardopt::detail
