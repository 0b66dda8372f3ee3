#pragma once

// The kernels in plain C++. They define the bits that the SIMD and GPU kernels must match.

#include <algorithm>
#include <array>
#include <cstddef>
#include <cstdint>

#include "shardopt/detail/extent.hpp"
#include "shardopt/detail/kernels/exact_float.hpp"
#include "shardopt/detail/kernels/jobs.hpp"
#include "shardopt/detail/require.hpp"
#include "shardopt/numbers.hpp"

namespace shardopt::detail::portable {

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

/// Reduces a tile from its element `from` on. The SIMD kernels leave their tails to this.
template <Element T>
void reduce_rest(const ReduceJob& job, const Tile& tile, std::int32_t from, NormLanes& lanes) {
  float* sum = job.sum + tile.offset;
  for (std::int32_t i = from; i < tile.count; ++i) {
    ExactFloat value = sum_of_sources<T>(job.sources, tile.offset + i);
    if (job.accumulate) value = ExactFloat(sum[i]) + value;
    sum[i] = static_cast<float>(value);
    const auto wide = static_cast<double>(sum[i]);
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

inline void reduce(const ReduceJob& job, Extent tiles) {
  with_element_type(job.sources.type, [&]<class T>(T) {
    for (std::int64_t index = tiles.begin; index < tiles.end; ++index) {
      NormLanes lanes{};
      reduce_rest<T>(job, job.tiles[index], 0, lanes);
      report<T>(job, index, fold(lanes, norm_lanes));
    }
  });
}

template <class Rule, Element T>
void update_rest(const UpdateJob& job, const Tile& tile, std::int32_t from,
                 const typename Rule::Coefficients& coefficients) {
  for (std::int64_t i = tile.offset + from; i < tile.offset + tile.count; ++i) {
    std::array<ExactFloat, Rule::moments.size()> moments;
    for (std::size_t k = 0; k < moments.size(); ++k) moments[k] = ExactFloat(job.moments[k][i]);
    ExactFloat weight(job.master[i]);
    const ExactFloat gradient = ExactFloat(job.gradient[i]) * ExactFloat(job.gradient_scale);
    Rule::update(coefficients, gradient, weight, moments.data());
    for (std::size_t k = 0; k < moments.size(); ++k) {
      job.moments[k][i] = static_cast<float>(moments[k]);
    }
    job.master[i] = static_cast<float>(weight);
    static_cast<T*>(job.weights)[i] = T(static_cast<float>(weight));
  }
}

template <Element T>
void cast_rest(const UpdateJob& job, const Tile& tile, std::int32_t from) {
  for (std::int64_t i = tile.offset + from; i < tile.offset + tile.count; ++i) {
    static_cast<T*>(job.weights)[i] = T(job.master[i]);
  }
}

template <class Rule>
void update(const UpdateJob& job, Extent tiles) {
  with_element_type(job.weight_type, [&]<class T>(T) {
    for (std::int64_t index = tiles.begin; index < tiles.end; ++index) {
      const Tile tile = job.tiles[index];
      const auto& setting = static_cast<const ParamSetting<Rule>*>(job.settings)[tile.param];
      if (setting.active) {
        update_rest<Rule, T>(job, tile, 0, setting.coefficients);
      } else {
        cast_rest<T>(job, tile, 0);
      }
    }
  });
}

template <Element Target, Element Source>
void add_as(const AddJob& job, Extent elements) {
  for (std::int64_t i = elements.begin; i < elements.end; ++i) {
    ExactFloat value = load<Source>(job.source, i);
    if (job.accumulate) value = load<Target>(job.target, i) + value;
    static_cast<Target*>(job.target)[i] = Target(static_cast<float>(value));
  }
}

inline void add(const AddJob& job, Extent elements) {
  with_element_type(job.source_type, [&]<class T>(T) {
    job.target_type == DType::fp32 ? add_as<float, T>(job, elements) : add_as<T, T>(job, elements);
  });
}

}  // namespace shardopt::detail::portable
