// The fused update. The arithmetic is the rule's own, instantiated for vectors.

#include <array>
#include <cstddef>
#include <cstdint>

#include "shardopt/detail/kernels/portable.hpp"
#include "shardopt/detail/kernels/tuned.hpp"
#include "shardopt/rule/adam.hpp"
#include "shardopt/rule/adam8bit.hpp"

#undef HWY_TARGET_INCLUDE
#define HWY_TARGET_INCLUDE "update.cpp"
#include <hwy/cache_control.h>
#include <hwy/foreach_target.h>
#include <hwy/highway.h>

#include "lanes-inl.hpp"

HWY_BEFORE_NAMESPACE();
namespace shardopt::detail::tuned::HWY_NAMESPACE {
namespace {

#ifdef SHARDOPT_SIMD

template <class T, bool streaming>
HWY_INLINE void hand_on(const UpdateJob& job, std::int64_t i, const Lanes& weight) {
  if (job.ema != nullptr)
    store(averaged(Lanes(load(job.ema + i)), weight, job.ema_rate).vector, job.ema + i);
  store<streaming>(weight.vector, static_cast<T*>(job.weights) + i);
}

template <class Rule, class T, bool streaming>
HWY_INLINE void update_vector(const UpdateJob& job, std::int64_t i,
                              const typename Rule::Coefficients& coefficients, Lanes* moments) {
  Lanes weight(load(job.master + i));
  const Lanes gradient = Lanes(load(job.gradient + i)) * Lanes(job.gradient_scale);
  Rule::update(coefficients, gradient, weight, moments);
  store(weight.vector, job.master + i);
  hand_on<T, streaming>(job, i, weight);
}

template <class Rule, class T, bool streaming>
HWY_INLINE void update_block(const UpdateJob& job, std::int64_t first,
                             const typename Rule::Coefficients& coefficients) {
  for (std::int64_t i = first; i < first + block_elements; i += width) {
    const auto stored = [&](std::size_t k) { return static_cast<float*>(job.moments[k]) + i; };
    std::array<Lanes, Rule::moments.size()> moments;
    for (std::size_t k = 0; k < moments.size(); ++k) moments[k] = Lanes(load(stored(k)));
    update_vector<Rule, T, streaming>(job, i, coefficients, moments.data());
    for (std::size_t k = 0; k < moments.size(); ++k) store(moments[k].vector, stored(k));
  }
}

/// The new moments wait on the stack until the block's peaks are known.
template <class Rule, class T, bool streaming>
HWY_INLINE void update_coded_block(const UpdateJob& job, std::int64_t first,
                                   const typename Rule::Coefficients& coefficients) {
  constexpr std::size_t count = Rule::moments.size();
  const auto codes = [&](std::size_t k, std::size_t vector) {
    return static_cast<Code*>(job.moments[k]) + first + (vector * width);
  };
  std::array<std::array<Lanes, count>, block_elements / width> fresh;
  std::array<Lanes, count> old_peaks;
  std::array<Lanes, count> largest;
  for (std::size_t k = 0; k < count; ++k) {
    old_peaks[k] = Lanes(job.peaks[k][first / block_elements]);
    largest[k] = Lanes(0.0F);
  }
  for (std::size_t vector = 0; vector < fresh.size(); ++vector) {
    std::array<Lanes, count> moments;
    for (std::size_t k = 0; k < count; ++k)
      moments[k] = decode(Rule::codings[k], Lanes(load(codes(k, vector))), old_peaks[k]);
    update_vector<Rule, T, streaming>(job, first + static_cast<std::int64_t>(vector * width),
                                      coefficients, moments.data());
    for (std::size_t k = 0; k < count; ++k) {
      largest[k] = max(largest[k], abs(moments[k]));
      fresh[vector][k] = moments[k];
    }
  }
  for (std::size_t k = 0; k < count; ++k) {
    const Lanes peak = stored_peak(Lanes(hn::MaxOfLanes(Floats(), largest[k].vector)));
    job.peaks[k][first / block_elements] = hn::GetLane(peak.vector);
    const Lanes inverse = inverse_of_peak(peak);
    for (std::size_t vector = 0; vector < fresh.size(); ++vector) {
      store(encode(Rule::codings[k], fresh[vector][k], inverse).vector, codes(k, vector));
    }
  }
}

/// The job and the coefficients are copies, so that the stores cannot alias them.
template <class Rule, class T, bool streaming>
HWY_FLATTEN void update_tile(const UpdateJob job, const Tile tile,
                             const typename Rule::Coefficients coefficients) {
  const std::int64_t end = tile.offset + tile.count;
  std::int64_t i = tile.offset;
  for (; i + block_elements <= end; i += block_elements) {
    if constexpr (CodedRule<Rule>) {
      update_coded_block<Rule, T, streaming>(job, i, coefficients);
    } else {
      update_block<Rule, T, streaming>(job, i, coefficients);
    }
  }
  if (i < end) portable::update_block<Rule, T>(job, {i, end}, coefficients);
}

template <class T>
void hand_on_tile(const UpdateJob& job, const Tile& tile) {
  const std::int64_t end = tile.offset + tile.count;
  std::int64_t i = tile.offset;
  for (; i + width <= end; i += width) hand_on<T, false>(job, i, Lanes(load(job.master + i)));
  for (; i < end; ++i) portable::hand_on<T>(job, i);
}

template <class Rule>
void update_tiles(const UpdateJob& job, Extent tiles) {
  const bool streaming = should_stream(job.weights, job.tiles.size);
  with_element_type(job.weight_type, [&]<class T>(T) {
    for (std::int64_t index = tiles.begin; index < tiles.end; ++index) {
      const Tile tile = job.tiles[index];
      const auto& setting = static_cast<const ParamSetting<Rule>*>(job.settings)[tile.param];
      if (!setting.active) {
        hand_on_tile<T>(job, tile);
      } else if (streaming) {
        update_tile<Rule, T, true>(job, tile, setting.coefficients);
      } else {
        update_tile<Rule, T, false>(job, tile, setting.coefficients);
      }
    }
  });
  if (streaming) hwy::FlushStream();
}

#else

template <class Rule>
void update_tiles(const UpdateJob& job, Extent tiles) {
  portable::update<Rule>(job, tiles);
}

#endif

void adam_on_target(const UpdateJob& job, Extent tiles) { update_tiles<Adam>(job, tiles); }
void adam8bit_on_target(const UpdateJob& job, Extent tiles) { update_tiles<Adam8bit>(job, tiles); }

}  // namespace
}  // namespace shardopt::detail::tuned::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#if HWY_ONCE
namespace shardopt::detail::tuned {

HWY_EXPORT(adam_on_target);
HWY_EXPORT(adam8bit_on_target);

template <>
void update<Adam>(const UpdateJob& job, Extent tiles) {
  HWY_DYNAMIC_DISPATCH(adam_on_target)(job, tiles);
}

template <>
void update<Adam8bit>(const UpdateJob& job, Extent tiles) {
  HWY_DYNAMIC_DISPATCH(adam8bit_on_target)(job, tiles);
}

}  // namespace shardopt::detail::tuned
#endif
