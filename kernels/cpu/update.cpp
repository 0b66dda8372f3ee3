// The fused update. The arithmetic is the rule's own, instantiated for vectors.

#include <array>
#include <cstddef>
#include <cstdint>

#include "shardopt/detail/kernels/portable.hpp"
#include "shardopt/detail/kernels/tuned.hpp"
#include "shardopt/rule/adam.hpp"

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

/// The job and the coefficients are copies, so that the stores cannot alias them.
template <class Rule, class T, bool streaming>
HWY_FLATTEN void update_tile(const UpdateJob job, const Tile tile,
                             const typename Rule::Coefficients coefficients) {
  const std::int32_t whole_vectors = tile.count - (tile.count % width);
  for (std::int64_t i = tile.offset; i < tile.offset + whole_vectors; i += width) {
    std::array<Lanes, Rule::moments.size()> moments;
    for (std::size_t k = 0; k < moments.size(); ++k) moments[k] = Lanes(load(job.moments[k] + i));
    Lanes weight(load(job.master + i));
    const Lanes gradient = Lanes(load(job.gradient + i)) * Lanes(job.gradient_scale);
    Rule::update(coefficients, gradient, weight, moments.data());
    for (std::size_t k = 0; k < moments.size(); ++k) store(moments[k].vector, job.moments[k] + i);
    store(weight.vector, job.master + i);
    store<streaming>(weight.vector, static_cast<T*>(job.weights) + i);
  }
  portable::update_rest<Rule, T>(job, tile, whole_vectors, coefficients);
}

template <class T>
void cast_tile(const UpdateJob& job, const Tile& tile) {
  std::int32_t i = 0;
  for (; i + width <= tile.count; i += width) {
    store(load(job.master + tile.offset + i), static_cast<T*>(job.weights) + tile.offset + i);
  }
  portable::cast_rest<T>(job, tile, i);
}

template <class Rule>
void update_tiles(const UpdateJob& job, Extent tiles) {
  const bool streaming = should_stream(job.weights, job.tiles.size);
  with_element_type(job.weight_type, [&]<class T>(T) {
    for (std::int64_t index = tiles.begin; index < tiles.end; ++index) {
      const Tile tile = job.tiles[index];
      const auto& setting = static_cast<const ParamSetting<Rule>*>(job.settings)[tile.param];
      if (!setting.active) {
        cast_tile<T>(job, tile);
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

}  // namespace
}  // namespace shardopt::detail::tuned::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#if HWY_ONCE
namespace shardopt::detail::tuned {

HWY_EXPORT(adam_on_target);

template <>
void update<Adam>(const UpdateJob& job, Extent tiles) {
  HWY_DYNAMIC_DISPATCH(adam_on_target)(job, tiles);
}

}  // namespace shardopt::detail::tuned
#endif
