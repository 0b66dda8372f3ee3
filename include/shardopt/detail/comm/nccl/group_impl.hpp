#pragma once

// The definitions for <shardopt/cuda/group.hpp>.

#include <memory>

#include "shardopt/cuda/group.hpp"
#include "shardopt/detail/base/portability.hpp"
#include "shardopt/detail/comm/host_connector.hpp"
#include "shardopt/detail/comm/nccl/gpu_connector.hpp"

namespace shardopt::cuda {

SHARDOPT_FUNC Group::Group(shardopt::Group& host, const Device& device, const GroupOptions& options)
    : shardopt::Group(host.process_group(), host.process_group()->guarding_heap([&] {
        return std::make_shared<detail::gpu::GpuConnector>(host, device, options.peer_reads);
      })) {}

SHARDOPT_FUNC std::int64_t Group::nccl_bytes() const {
  return static_cast<const detail::gpu::GpuConnector&>(*connector()).nccl_bytes();
}

#ifdef SHARDOPT_WITH_NCCL
SHARDOPT_FUNC Group::Group(ncclComm_t comm, std::chrono::duration<double> timeout)
    : Group([&] {
        using detail::gpu::NcclTransport;
        shardopt::Group host =
            detail::HostConnector::make_group(NcclTransport::make_group(comm, timeout));
        const int gpu = NcclTransport::of(*host.process_group()).gpu;
        return Group(host, Device(DeviceKind::cuda, gpu, nullptr, nullptr));
      }()) {}
#endif

}  // namespace shardopt::cuda
