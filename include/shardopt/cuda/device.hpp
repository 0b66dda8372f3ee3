#pragma once

#include <cuda_runtime_api.h>

#include <memory>

#include "shardopt/detail/cuda/cuda_backend.hpp"
#include "shardopt/detail/cuda/runtime_calls.hpp"
#include "shardopt/device.hpp"

namespace shardopt::cuda {

/// Local. The GPUs that this process sees. Throws DeviceError if there is none, or no driver.
inline int device_count() {
  int count = 0;
  const cudaError_t result = cudaGetDeviceCount(&count);
  if (result == cudaErrorInsufficientDriver || result == cudaErrorStubLibrary) {
    detail::fail<DeviceError>("there is no NVIDIA driver, or it is too old for CUDA {}",
                              CUDART_VERSION / 1000);
  }
  if (result == cudaErrorNoDevice) {
    detail::fail<DeviceError>("there is no GPU, or CUDA_VISIBLE_DEVICES hides all");
  }
  detail::gpu::check(result, "cudaGetDeviceCount");
  return count;
}

/// Local. GPU `index`, for `Options::device` and for views. Leases begin and end in order on
/// `stream`, which must be of that GPU and outlive the optimizer. The thread's current GPU is left
/// as it is. Throws DeviceError if there is no such GPU.
inline Device device(int index, cudaStream_t stream = nullptr) {
  const int count = device_count();
  if (index < 0 || index >= count) {
    detail::fail<DeviceError>("there is no GPU {}: this process sees {}", index, count);
  }
  return {DeviceKind::cuda, index, stream,
          [](const Device& chosen) -> std::unique_ptr<detail::Backend> {
            return std::make_unique<detail::gpu::CudaBackend>(chosen);
          }};
}

}  // namespace shardopt::cuda
