#pragma once

#include <memory>

#include "shardopt/detail/cuda/gpu_connector.hpp"
#include "shardopt/device.hpp"
#include "shardopt/group.hpp"

#ifdef SHARDOPT_WITH_NCCL
#include "shardopt/detail/cuda/nccl_channel.hpp"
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
  /// Collective. Threads whose GPUs can all read each other do so, and may then share a GPU. Any
  /// other ranks use NCCL. Shares its calls, timeout and failure with `host`.
  /// Throws UsageError if `device` is no GPU, or if ranks that need NCCL share one.
  Group(shardopt::Group& host, const Device& device, const GroupOptions& options = {})
      : shardopt::Group(host.channel(), host.channel()->guarding_heap([&] {
          return std::make_shared<detail::gpu::GpuConnector>(host, device, options.peer_reads);
        })) {}

#ifdef SHARDOPT_WITH_NCCL
  /// Collective, and with no timeout. Splits a communicator off the trainer's, which stays the
  /// trainer's own and may be destroyed. A later stall can name only this rank's call.
  /// Throws UsageError if `comm` is null, and DeviceError if NCCL fails.
  explicit Group(ncclComm_t comm) : Group(std::make_shared<detail::gpu::NcclChannel>(comm)) {}

 private:
  explicit Group(const std::shared_ptr<detail::gpu::NcclChannel>& channel)
      : shardopt::Group(channel, channel) {}
#endif
};

}  // namespace shardopt::cuda
