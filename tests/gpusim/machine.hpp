#pragma once

#include <cuda_runtime_api.h>

#include <map>
#include <mutex>
#include <set>
#include <utility>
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
  /// The GPUs on which the process has one.
  std::set<int> contexts;
  std::set<int> cut_from_network;
  /// The ends of NCCL's messages that have been launched while the other end has not.
  std::int64_t unmatched_ends = 0;

  /// By GPU, the communicator of the last NCCL launch, and the end of that.
  std::map<int, std::pair<const void*, Mark>> last_nccl;

  /// For a call that may wait for all GPUs of the process.
  void note_implicit_sync() { counts.possible_deadlocks += unmatched_ends > 0 ? 1 : 0; }
};

/// Never destroyed, because programs use the runtime from static constructors and destructors.
Machine& machine();

/// Makes a context there, as the first call that needs one does. Needs the lock.
int use_current_device();
int& current_device();

/// Null is the current device's default stream. Unlike a real one it does not wait for blocking
/// streams, which can only make a correct program fail here, and never hide a fault.
Stream& stream_of(cudaStream_t handle);

/// Keeps an error for cudaGetLastError, and returns it.
cudaError_t failure(cudaError_t error);

}  // namespace gpusim
