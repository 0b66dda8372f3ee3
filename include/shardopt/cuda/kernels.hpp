#pragma once

// The two fused kernels on their own. Both are local, enqueue on the stream of the output view's
// device, and return at once: the tensors must outlive the work. Any size and alignment works;
// 16-byte alignment is faster. They throw UsageError for a view of another size, or whose pointer
// is not on the GPU, and DeviceError if the launch fails.

#include <array>
#include <cstddef>
#include <cstdint>
#include <limits>
#include <span>
#include <string_view>

#include "shardopt/detail/device/cuda/launch.hpp"
#include "shardopt/detail/device/cuda/runtime_calls.hpp"
#include "shardopt/detail/layout/option_table.hpp"
#include "shardopt/options.hpp"
#include "shardopt/rule/adam8bit.hpp"
#include "shardopt/tensor_view.hpp"

namespace shardopt::detail::gpu {

template <class T>
void require_view(std::string_view name, const TensorView<T>& view, std::int64_t size, int index) {
  if (view.size() != size) fail("{} has {} elements, but must have {}", name, view.size(), size);
  if (view.device().kind() != DeviceKind::cuda)
    fail("{} is a view on the CPU, but must be on a GPU", name);
  if (size > 0) require_on(index, view.data(), name);
}

}  // namespace shardopt::detail::gpu

namespace shardopt::cuda {

template <Element T>
struct AdamTensors {
  TensorView<const float> gradient;
  TensorView<float> master;
  TensorView<float> exp_avg;
  TensorView<float> exp_avg_sq;
  /// Receives the new master weights, rounded.
  TensorView<T> weights;
};

/// Update number `step`, from 1. `gradient_scale` multiplies the gradient, to unscale and clip it.
/// Throws UsageError for numbers that overflow fp32. The gradient itself is not checked.
template <Element T>
void adam_update(const AdamTensors<T>& tensors, const AdamOptions& adam, std::int64_t step,
                 float gradient_scale = 1) {
  detail::require_valid(Options{.adam = adam});
  detail::require_at_least("step", static_cast<double>(step), 1);
  if (!detail::is_finite(gradient_scale))
    detail::fail("gradient_scale is {}, but must be finite", gradient_scale);
  const Device device = tensors.master.device();
  const std::int64_t size = tensors.master.size();
  detail::gpu::require_view("master", tensors.master, size, device.index());
  detail::gpu::require_view("gradient", tensors.gradient, size, device.index());
  detail::gpu::require_view("exp_avg", tensors.exp_avg, size, device.index());
  detail::gpu::require_view("exp_avg_sq", tensors.exp_avg_sq, size, device.index());
  detail::gpu::require_view("weights", tensors.weights, size, device.index());

  const detail::UpdateJob job{.tiles = detail::TileList::over(size),
                              .gradient = tensors.gradient.data(),
                              .gradient_scale = gradient_scale,
                              .master = tensors.master.data(),
                              .moments = {tensors.exp_avg.data(), tensors.exp_avg_sq.data()},
                              .weights = tensors.weights.data(),
                              .weight_type = dtype_of<T>};
  const detail::ParamSetting<Adam> setting{
      Adam::coefficients(adam, {adam.lr, adam.weight_decay, step}), true};
  const double largest = Adam::largest_weight(setting.coefficients, 0, 1);
  if (!detail::is_finite(largest) || largest > std::numeric_limits<float>::max()) {
    detail::fail("the update would overflow, with a rate of {} and a weight_decay of {}", adam.lr,
                 adam.weight_decay);
  }
  const detail::gpu::OnDevice current(device.index());
  detail::gpu::check(
      detail::gpu::launch_update(job, setting, static_cast<cudaStream_t>(device.stream())),
      "launching the update");
}

/// The length of `squares` for a sum of this many elements.
constexpr std::int64_t tile_count(std::int64_t elements) {
  return detail::TileList::over(elements).size;
}

/// `sum` becomes the fp32 sum of the `sources`, plus its old value if `accumulate`. There may be 1
/// to 256 sources, on any GPUs that the sum's can read. `squares` receives the sum of squares of
/// each tile of `sum`; added in order, they give the bits of the optimizer's norm.
template <Element T>
void reduce_scatter(std::span<const TensorView<const T>> sources, const TensorView<float>& sum,
                    const TensorView<double>& squares, bool accumulate = false) {
  if (sources.empty() || std::ssize(sources) > detail::max_gpu_sources) {
    detail::fail("there are {} sources, but must be 1 to {}", sources.size(),
                 detail::max_gpu_sources);
  }
  const Device device = sum.device();
  detail::gpu::require_view("sum", sum, sum.size(), device.index());
  detail::gpu::require_view("squares", squares, tile_count(sum.size()), device.index());
  const detail::gpu::OnDevice current(device.index());
  std::array<const void*, detail::max_gpu_sources> pointers{};
  for (std::size_t i = 0; i < sources.size(); ++i) {
    detail::gpu::require_view("a source", sources[i], sum.size(), sources[i].device().index());
    detail::gpu::reach(device.index(), sources[i].device().index());
    pointers[i] = sources[i].data();
  }
  const detail::ReduceJob job{
      .tiles = detail::TileList::over(sum.size()),
      .sources = {pointers.data(), static_cast<int>(sources.size()), dtype_of<T>},
      .sum = sum.data(),
      .accumulate = accumulate};
  detail::gpu::check(
      detail::gpu::launch_reduce(job, squares.data(), static_cast<cudaStream_t>(device.stream())),
      "launching the reduce-scatter");
}

}  // namespace shardopt::cuda
