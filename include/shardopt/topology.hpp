#pragma once

#include <cstdint>
#include <optional>

#include "shardopt/device.hpp"

namespace shardopt {

enum class TransportKind : std::uint8_t {
  /// Ranks are threads of one process, and read each other's buffers.
  threads,
  /// Ranks send each other slices through NCCL, into a staging buffer.
  nccl,
  /// Ranks on one machine read each other's buffers, and send slices to the others through MPI.
  mpi,
};

/// What a memory plan must know of the machines. Planning touches none of them.
struct Topology {
  /// Default: the kind of `Options::device`.
  std::optional<DeviceKind> device{};
  TransportKind transport = TransportKind::threads;
  /// 0 puts all ranks on one machine. Give 1 for MPI without shared windows.
  int ranks_per_machine = 0;
};

}  // namespace shardopt
