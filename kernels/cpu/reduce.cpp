// The fused reduce-scatter, and the local sum of contributions.

#include <algorithm>
#include <array>
#include <cstddef>
#include <cstdint>

#include "shardopt/detail/kernels/portable.hpp"
#include "shardopt/detail/kernels/tuned.hpp"

#undef HWY_TARGET_INCLUDE
#define HWY_TARGET_INCLUDE "reduce.cpp"
#include <hwy/cache_control.h>
#include <hwy/foreach_target.h>
#include <hwy/highway.h>

#include "lanes-inl.hpp"

HWY_BEFORE_NAMESPACE();
namespace shardopt::detail::tuned::HWY_NAMESPACE {
namespace {

#ifdef SHARDOPT_SIMD

using Doubles = hn::ScalableTag<double>;

/// Vectors per loop iteration, over which the cost of walking the sources is spread.
constexpr std::int32_t unroll = 4;
using Strip = std::array<Lanes, unroll>;

template <class T>
HWY_INLINE Strip load_strip(const T* from) {
  Strip strip;
  for (std::size_t k = 0; k < strip.size(); ++k) strip[k] = Lanes(load(from + (k * width)));
  return strip;
}

HWY_INLINE Strip operator+(const Strip& a, const Strip& b) {
  Strip sum;
  for (std::size_t k = 0; k < sum.size(); ++k) sum[k] = a[k] + b[k];
  return sum;
}

template <class T>
HWY_INLINE Strip sum_of_run(const Sources& sources, int first, std::int64_t index) {
  Strip run = load_strip(sources.at<T>(first) + index);
  const int end = std::min(first + sources.run_length, sources.count);
  for (int source = first + 1; source < end; ++source) {
    run = run + load_strip(sources.at<T>(source) + index);
  }
  return run;
}

/// A float's square is exact as a double, so whether MulAdd is fused does not matter here.
HWY_INLINE void add_squares(Vector values, double* lanes) {
  const Doubles doubles;
  const hn::Half<Floats> half;
  const auto lower = hn::PromoteTo(doubles, hn::LowerHalf(half, values));
  const auto upper = hn::PromoteTo(doubles, hn::UpperHalf(half, values));
  double* next = lanes + (width / 2);
  hn::Store(hn::MulAdd(lower, lower, hn::Load(doubles, lanes)), doubles, lanes);
  hn::Store(hn::MulAdd(upper, upper, hn::Load(doubles, next)), doubles, next);
}

double fold(portable::NormLanes& lanes) {
  const Doubles doubles;
  constexpr std::size_t step = width / 2;
  for (std::size_t half = norm_lanes / 2; half >= step; half /= 2) {
    for (std::size_t i = 0; i < half; i += step) {
      hn::Store(hn::Add(hn::Load(doubles, &lanes[i]), hn::Load(doubles, &lanes[i + half])), doubles,
                &lanes[i]);
    }
  }
  return portable::fold(lanes, step);
}

template <class T, bool streaming>
HWY_FLATTEN void reduce_tiles(const ReduceJob& job, Extent tiles) {
  const Sources sources = job.sources;
  const bool accumulate = job.accumulate;
  for (std::int64_t index = tiles.begin; index < tiles.end; ++index) {
    const Tile tile = job.tiles[index];
    float* sum = job.sum + tile.offset;
    HWY_ALIGN portable::NormLanes lanes{};
    std::int32_t i = 0;
    for (; i + (unroll * width) <= tile.count; i += unroll * width) {
      Strip total = sum_of_run<T>(sources, 0, tile.offset + i);
      for (int first = sources.run_length; first < sources.count; first += sources.run_length) {
        total = total + sum_of_run<T>(sources, first, tile.offset + i);
      }
      if (accumulate) total = load_strip(sum + i) + total;
      for (std::size_t k = 0; k < total.size(); ++k) {
        store<streaming>(total[k].vector, sum + i + (k * width));
        add_squares(total[k].vector, lanes.data() + (i % norm_lanes) + (k * width));
      }
    }
    portable::reduce_rest<T>(job, tile, i, lanes);
    portable::report<T>(job, index, fold(lanes));
  }
  if (streaming) hwy::FlushStream();
}

void reduce_on_target(const ReduceJob& job, Extent tiles) {
  const bool streaming = !job.accumulate && should_stream(job.sum, job.tiles.size);
  with_element_type(job.sources.type, [&]<class T>(T) {
    streaming ? reduce_tiles<T, true>(job, tiles) : reduce_tiles<T, false>(job, tiles);
  });
}

#else

void reduce_on_target(const ReduceJob& job, Extent tiles) { portable::reduce(job, tiles); }

#endif

}  // namespace
}  // namespace shardopt::detail::tuned::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#if HWY_ONCE
namespace shardopt::detail::tuned {

HWY_EXPORT(reduce_on_target);

void reduce(const ReduceJob& job, Extent tiles) {
  HWY_DYNAMIC_DISPATCH(reduce_on_target)(job, tiles);
}

}  // namespace shardopt::detail::tuned
#endif
