#pragma once

#include <cuda_runtime_api.h>

#include <chrono>
#include <cstdint>

#include "shardopt/detail/base/portability.hpp"
#include "shardopt/device.hpp"
#include "shardopt/group.hpp"
#include "shardopt/model.hpp"

#ifdef SHARDOPT_WITH_NCCL
#include <nccl.h>
#endif

namespace shardopt::cuda {

struct GroupOptions {
  /// False goes through NCCL even between threads whose GPUs can read each other.
  bool peer_reads = true;
};

/// A group whose ranks each have a GPU. Once NCCL is in use, the end of the group and its last
/// optimizer is collective too; after a failure, or during an exception, it aborts NCCL instead.
class Group : public shardopt::Group {
 public:
  /// Collective. Threads whose GPUs all pass a test of reading each other do so, and may then share
  /// a GPU. Any other ranks use NCCL. Shares its calls, timeout and failure with `host`. Throws
  /// UsageError if `device` is no GPU, or if ranks that need NCCL share one.
  SHARDOPT_STD_LAYOUT Group(shardopt::Group& host, const Device& device,
                            const GroupOptions& options = {});

#ifdef SHARDOPT_WITH_NCCL
  /// Collective. Starts its communicators by way of the trainer's, which stays the trainer's own
  /// and may be destroyed. With only NCCL, a stall can name only this rank's call, and no rank can
  /// act alone. Throws UsageError if `comm` is null, DeviceError if NCCL fails, and GroupError at
  /// the timeout.
  SHARDOPT_STD_LAYOUT explicit Group(
      ncclComm_t comm, std::chrono::duration<double> timeout = std::chrono::minutes(10));
#endif

  /// Local. The GPU memory that NCCL took to start and to connect the ranks for the optimizers so
  /// far. No plan counts it. It is the fall in free memory, which other processes can disturb.
  [[nodiscard]] std::int64_t nccl_bytes() const;
};

}  // namespace shardopt::cuda

// The macro is 1 if the library was compiled with NCCL. A trainer that differs compiles the
// headers.
#if !defined(SHARDOPT_COMPILED_CUDA) || SHARDOPT_COMPILED_CUDA != defined(SHARDOPT_WITH_NCCL)
#include "shardopt/detail/comm/nccl/group_impl.hpp"
#endif
