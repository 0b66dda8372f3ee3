// The fused update: unscale, clip, the rule's arithmetic and the cast, for many tensors at once.

#include "pack.cuh"
#include "shardopt/detail/cuda/launch.hpp"

namespace shardopt::detail::gpu {
namespace {

template <class Rule>
struct UpdateArguments {
  static constexpr int moments = static_cast<int>(Rule::moments.size());

  UpdateJob job;
  ParamSetting<Rule> only;
  bool aligned;
};

template <class Rule, class T>
__global__ void __launch_bounds__(block_threads)
    update_kernel(const __grid_constant__ UpdateArguments<Rule> arguments) {
  constexpr int moment_count = UpdateArguments<Rule>::moments;
  const UpdateJob& job = arguments.job;
  const Tile tile = job.tiles[blockIdx.x];
  ParamSetting<Rule> setting = arguments.only;
  if (job.settings != nullptr)
    setting = static_cast<const ParamSetting<Rule>*>(job.settings)[tile.param];
  if (!setting.active) return;  // Its weights are in place, since a GPU never updates via staging.

  for_each_pack(tile, arguments.aligned, [&](std::int64_t at, auto access) {
    const Pack gradient = access.load(job.gradient + at);
    Pack weight = access.load(job.master + at);
    Pack moments[moment_count];
#pragma unroll
    for (int k = 0; k < moment_count; ++k) moments[k] = access.load(job.moments[k] + at);
#pragma unroll
    for (int i = 0; i < pack_elements; ++i) {
      Exact moment[moment_count];
#pragma unroll
      for (int k = 0; k < moment_count; ++k) moment[k] = moments[k].lane[i];
      Rule::update(setting.coefficients, gradient.lane[i] * Exact(job.gradient_scale),
                   weight.lane[i], moment);
#pragma unroll
      for (int k = 0; k < moment_count; ++k) moments[k].lane[i] = moment[k];
    }
#pragma unroll
    for (int k = 0; k < moment_count; ++k) access.store(moments[k], job.moments[k] + at);
    access.store(weight, job.master + at);
    access.store(weight, static_cast<T*>(job.weights) + at);
  });
}

}  // namespace

cudaError_t launch_update(const UpdateJob& job, const ParamSetting<Adam>& only,
                          cudaStream_t stream) {
  const bool aligned =
      all_aligned(job.gradient, job.master, job.moments[0], job.moments[1], job.weights);
  return with_element_type(job.weight_type, [&]<class T>(T) {
    return launch(update_kernel<Adam, T>, job.tiles.size, UpdateArguments<Adam>{job, only, aligned},
                  stream);
  });
}

}  // namespace shardopt::detail::gpu
