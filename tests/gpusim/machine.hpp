#pragma once

#include <cuda_runtime_api.h>

#include <mutex>
#include <vector>

#include "counts.hpp"
#include "memory.hpp"
#include "scheduler.hpp"

namespace gpusim {

/// The simulated GPUs. Every entry point holds `mutex` while it uses them.
struct Machine {
  std::mutex mutex;
  Counts counts;
  Memory memory;
  Scheduler scheduler;
  std::vector<Stream*> default_streams;
};

/// Never destroyed, because programs use the runtime from static constructors and destructors.
Machine& machine();

int& current_device();

/// Null is the current device's default stream. Unlike a real one it does not wait for blocking
/// streams, which can only make a correct program fail here, and never hide a fault.
Stream& stream_of(cudaStream_t handle);

/// Keeps an error for cudaGetLastError, and returns it.
cudaError_t failure(cudaError_t error);

}  // namespace gpusim
