#pragma once

#include <cuda_runtime_api.h>

#include "shardopt/device.hpp"
#include "shardopt/error.hpp"
#include "shardopt/rule/adam8bit.hpp"

namespace shardopt::cuda {

/// Local. The GPUs that this process sees. Throws DeviceError if there is none, or no driver.
int device_count();

/// Local. GPU `index`, for `Options::device` and for views. Leases begin and end in order on
/// `stream`, which must be of that GPU and last while the optimizer uses it. The thread's current
/// GPU is left as it is. Throws DeviceError if there is no such GPU.
Device device(int index, cudaStream_t stream = nullptr);

}  // namespace shardopt::cuda

#ifndef SHARDOPT_COMPILED_CUDA
#include "shardopt/detail/device/cuda/device_impl.hpp"
#endif
