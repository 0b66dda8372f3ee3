#pragma once

// The kernels in plain C++. They define the bits that the SIMD and GPU kernels must match.

#include <algorithm>
#include <array>
#include <bit>
#include <cstddef>
#include <cstdint>
#include <cstring>

#include "shardopt/detail/base/range.hpp"
#include "shardopt/detail/base/require.hpp"
#include "shardopt/detail/ops/exact_float.hpp"
#include "shardopt/detail/ops/jobs.hpp"
#include "shardopt/detail/ops/moment_code.hpp"
#include "shardopt/detail/ops/quantize.hpp"
#include "shardopt/numbers.hpp"

namespace shardopt::detail::scalar {

using NormLanes = std::array<double, norm_lanes>;

template <Element T>
ExactFloat load(const void* array, std::int64_t index) {
  return ExactFloat(static_cast<float>(static_cast<const T*>(array)[index]));
}

template <Element T>
ExactFloat sum_of_sources(const Sources& sources, std::int64_t index) {
  ExactFloat total;
  for (int first = 0; first < sources.count; first += sources.run_length) {
    ExactFloat run = load<T>(sources.at<T>(first), index);
    const int end = std::min(first + sources.run_length, sources.count);
    for (int source = first + 1; source < end; ++source) {
      run = run + load<T>(sources.at<T>(source), index);
    }
    total = first == 0 ? run : total + run;
  }
  return total;
}

/// Leaves the sum in `value` too, as it is stored.
template <Element Sum>
void add_to_sum(const ReduceJob& job, std::int64_t index, ExactFloat& value) {
  if (job.accumulate) value = load<Sum>(job.sum, index) + value;
  const Sum stored(static_cast<float>(value));
  if (job.sum != nullptr) static_cast<Sum*>(job.sum)[index] = stored;
  value = load<Sum>(&stored, 0);
}

/// Reduces a tile from its element `from` on. The SIMD kernels leave their tails to this.
template <Element T>
void reduce_rest(const ReduceJob& job, const Tile& tile, std::int32_t from, NormLanes& lanes) {
  for (std::int32_t i = from; i < tile.count; ++i) {
    ExactFloat value = sum_of_sources<T>(job.sources, tile.offset + i);
    job.sum_type == DType::bf16 ? add_to_sum<bfloat16>(job, tile.offset + i, value)
                                : add_to_sum<float>(job, tile.offset + i, value);
    const auto wide = static_cast<double>(static_cast<float>(value));
    double& lane = lanes[static_cast<std::size_t>(i % norm_lanes)];
    lane = opaque(lane + (wide * wide));  // The square is exact, so fusing it changes nothing.
  }
}

/// Adds the first `width` lanes into one.
inline double fold(NormLanes& lanes, std::size_t width) {
  for (std::size_t half = width / 2; half > 0; half /= 2) {
    for (std::size_t i = 0; i < half; ++i) lanes[i] = opaque(lanes[i] + lanes[i + half]);
  }
  return lanes[0];
}

template <Element T>
std::int32_t first_bad_source(const ReduceJob& job, const Tile& tile) {
  for (int source = 0; source < job.sources.count; ++source) {
    const T* values = job.sources.at<T>(source) + tile.offset;
    for (std::int32_t i = 0; i < tile.count; ++i) {
      if (!is_finite(static_cast<float>(values[i]))) return source;
    }
  }
  return TileReport::no_source;
}

template <Element T>
void report(const ReduceJob& job, std::int64_t index, double sum_of_squares) {
  TileReport& out = job.reports[index];
  out.sum_of_squares = sum_of_squares;
  if (!job.accumulate) out.bad_source = TileReport::no_source;
  if (!is_finite(sum_of_squares) && out.bad_source == TileReport::no_source) {
    out.bad_source = first_bad_source<T>(job, job.tiles[index]);
  }
}

inline void reduce(const ReduceJob& job, Range tiles) {
  with_element_type(job.sources.type, [&]<class T>(T) {
    for (std::int64_t index = tiles.begin; index < tiles.end; ++index) {
      NormLanes lanes{};
      reduce_rest<T>(job, job.tiles[index], 0, lanes);
      report<T>(job, index, fold(lanes, norm_lanes));
    }
  });
}

inline ExactFloat load_code(const void* codes, std::int64_t index) {
  return ExactFloat(
      std::bit_cast<float>(Code::base_bits | static_cast<const Code*>(codes)[index].byte));
}

/// TileNorms, while they are added up.
struct Squares {
  double weight = 0;
  double update = 0;

  void store(const UpdateJob& job, std::int64_t tile) const {
    if (job.norms != nullptr)
      job.norms[tile] = {static_cast<float>(weight), static_cast<float>(update)};
  }
};

inline float load_master(const UpdateJob& job, std::int64_t i) {
  if (job.remainders == nullptr) return job.master[i];
  return std::bit_cast<float>(SplitMaster{job.uppers[i], job.remainders[i]}.joined());
}

/// Stores a master weight, and passes it on to its average, its compute-type copy and the norms.
template <Element T>
void write_outputs(const UpdateJob& job, std::int64_t i, float weight, Squares& squares) {
  if (job.norms != nullptr) {
    const double change = double{weight} - load_master(job, i);
    squares.weight += double{weight} * weight;
    squares.update += change * change;
  }
  if (job.ema != nullptr) {
    job.ema[i] =
        static_cast<float>(averaged(ExactFloat(job.ema[i]), ExactFloat(weight), job.ema_rate));
  }
  if (job.remainders == nullptr) {
    job.master[i] = weight;
    static_cast<T*>(job.weights)[i] = T(weight);
    return;
  }
  const SplitMaster split = SplitMaster::of(std::bit_cast<std::uint32_t>(weight));
  static_cast<Bits16*>(job.weights)[i] = job.uppers[i] = split.upper;
  job.remainders[i] = split.remainder;
}

template <Element T>
ExactFloat gradient_at(const UpdateJob& job, std::int64_t i) {
  if (job.sources.count == 0) return ExactFloat(job.gradient[i]);
  if (job.sources.type == DType::fp32) return sum_of_sources<float>(job.sources, i);
  const ExactFloat sum = sum_of_sources<T>(job.sources, i);
  return job.rounds_sum ? ExactFloat(static_cast<float>(bfloat16(static_cast<float>(sum)))) : sum;
}

/// Updates the block that starts at `block.begin`. It is short at the end of a tensor.
template <class Rule, Element T>
void update_block(const UpdateJob& job, Range block, const ParamSetting<Rule>& setting,
                  Squares& squares) {
  constexpr std::size_t count = Rule::moments.size();
  std::array<std::array<ExactFloat, count>, block_elements> fresh;
  const auto moments_at = [&](std::int64_t i) {
    return fresh[static_cast<std::size_t>(i - block.begin)].data();
  };
  std::array<ExactFloat, count> peaks;
  for (std::size_t k = 0; CodedRule<Rule> && k < count; ++k)
    peaks[k] = ExactFloat(job.peaks[k][block.begin / block_elements]);
  for (std::int64_t i = block.begin; i < block.end; ++i) {
    for (std::size_t k = 0; k < count; ++k) {
      if constexpr (CodedRule<Rule>) {
        moments_at(i)[k] = decode(Rule::codings[k], load_code(job.moments[k], i), peaks[k]);
      } else {
        moments_at(i)[k] = load<float>(job.moments[k], i);
      }
    }
    ExactFloat weight(load_master(job, i));
    const ExactFloat gradient = gradient_at<T>(job, i) * ExactFloat(job.gradient_scale);
    apply_rule(setting, gradient, weight, moments_at(i), peaks.data());
    write_outputs<T>(job, i, static_cast<float>(weight), squares);
  }

  for (std::size_t k = 0; k < count; ++k) {
    if constexpr (CodedRule<Rule>) {
      ExactFloat peak;
      for (std::int64_t i = block.begin; i < block.end; ++i)
        peak = max(peak, abs(moments_at(i)[k]));
      peak = stored_peak<Rule>(Rule::codings[k], peak);
      job.peaks[k][block.begin / block_elements] = static_cast<float>(peak);
      const ExactFloat inverse = inverse_of_peak(Rule::codings[k], peak);
      for (std::int64_t i = block.begin; i < block.end; ++i) {
        const ExactFloat phase(static_cast<float>(setting.dither.phase(job.tiles.origin + i)));
        const auto code =
            static_cast<float>(encode(Rule::codings[k], moments_at(i)[k], inverse, phase));
        static_cast<Code*>(job.moments[k])[i] = {
            static_cast<std::uint8_t>(std::bit_cast<std::uint32_t>(code))};
      }
    } else {
      for (std::int64_t i = block.begin; i < block.end; ++i) {
        static_cast<float*>(job.moments[k])[i] = static_cast<float>(moments_at(i)[k]);
      }
    }
  }
}

template <class Rule>
void update(const UpdateJob& job, Range tiles) {
  with_element_type(job.weight_type, [&]<class T>(T) {
    for (std::int64_t index = tiles.begin; index < tiles.end; ++index) {
      const Tile tile = job.tiles[index];
      const Range elements{tile.offset, tile.offset + tile.count};
      const auto& setting = static_cast<const ParamSetting<Rule>*>(job.settings)[tile.param];
      Squares squares;
      if (setting.active) {
        elements.in_chunks(block_elements, [&](Range block) {
          update_block<Rule, T>(job, block, setting, squares);
        });
      } else {
        for (std::int64_t i = elements.begin; i < elements.end; ++i)
          write_outputs<T>(job, i, load_master(job, i), squares);
      }
      squares.store(job, index);
    }
  });
}

template <Element Target, Element Source>
void add_as(const AddJob& job, Range elements) {
  for (std::int64_t i = elements.begin; i < elements.end; ++i) {
    ExactFloat value = load<Source>(job.source, i);
    if (job.accumulate) value = load<Target>(job.target, i) + value;
    static_cast<Target*>(job.target)[i] = Target(static_cast<float>(value));
  }
}

inline void add(const AddJob& job, Range elements) {
  with_types_of(job, [&]<class Target, class Source>(Target, Source) {
    add_as<Target, Source>(job, elements);
  });
}

template <Element T>
void quantize_as(const QuantizeJob& job, Range blocks) {
  constexpr int run = QuantizedBlock::run;
  for (std::int64_t first = blocks.begin * block_elements; first < blocks.end * block_elements;
       first += run) {
    T* weights = static_cast<T*>(job.weights) + first;
    Code* codes = &job.blocks[first / block_elements].codes[first % block_elements];
    float& scale = job.blocks[first / block_elements].scales[first % block_elements / run];
    if (job.decodes) {
      for (int i = 0; i < run; ++i)
        weights[i] = T(static_cast<float>(dequantized(load_code(codes, i), ExactFloat(scale))));
      continue;
    }
    ExactFloat peak;
    for (int i = 0; i < run; ++i) peak = max(peak, finite_magnitude(load<T>(weights, i)));
    scale = static_cast<float>(peak / ExactFloat(QuantizedBlock::levels));
    for (int i = 0; i < run; ++i) {
      const auto code = static_cast<float>(quantized(load<T>(weights, i), ExactFloat(scale)));
      codes[i] = {static_cast<std::uint8_t>(std::bit_cast<std::uint32_t>(code))};
    }
  }
}

#ifndef SHARDOPT_GPU_KERNELS  // There the arithmetic is compiled for the GPU too, which has no
                              // ExactFloat.
inline void quantize(const QuantizeJob& job, Range blocks) {
  job.type == DType::fp16 ? quantize_as<float16>(job, blocks) : quantize_as<bfloat16>(job, blocks);
}
#endif

inline void copy(std::byte* target, const std::byte* source, std::int64_t bytes) {
  std::memcpy(target, source, static_cast<std::size_t>(bytes));
}

}  // namespace shardopt::detail::scalar
