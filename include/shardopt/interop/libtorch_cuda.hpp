#pragma once

// LibTorch on a GPU. Link shardopt::libtorch and shardopt::cuda.

#include <c10/core/impl/VirtualGuardImpl.h>

#include "shardopt/cuda/device.hpp"
#include "shardopt/interop/libtorch.hpp"  // IWYU pragma: export

namespace shardopt::libtorch {

/// Local. A LibTorch device, for `Options::device`. A GPU comes with LibTorch's current stream,
/// which must also be the current one whenever the module runs. With no index it is the current
/// GPU. Throws UsageError for any kind but the CPU and CUDA, and DeviceError if there is no such
/// GPU.
inline Device device(torch::Device device) {
  if (device.is_cpu()) return {};
  if (!device.is_cuda()) detail::fail("shardopt cannot run on {}", device.str());
  if (!c10::impl::hasDeviceGuardImpl(torch::kCUDA))
    detail::fail<DeviceError>("this LibTorch was built without CUDA");
  if (!device.has_index()) device = c10::impl::VirtualGuardImpl(torch::kCUDA).getDevice();
  cuda::device(device.index());  // Throws before LibTorch is asked for a stream.
  return cuda::device(device.index(),
                      static_cast<cudaStream_t>(detail::libtorch::current_stream(device)));
}

}  // namespace shardopt::libtorch
