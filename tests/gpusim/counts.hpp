#pragma once

#include <atomic>
#include <cstddef>
#include <cstdint>

namespace gpusim {

/// Over all GPUs and threads.
struct Counts {
  /// Every thread's loads and stores in global memory, as if there were no cache.
  std::int64_t kernel_bytes = 0;
  std::int64_t device_copy_bytes = 0;
  /// Either way between a GPU and the host.
  std::int64_t host_copy_bytes = 0;
  std::int64_t fill_bytes = 0;
  std::int64_t launches = 0;
  /// Waits, and queries that found their event reached, on a thread that records events.
  std::int64_t host_syncs = 0;
  /// Of any one launch.
  std::int64_t most_blocks = 0;

  /// As CUDA does, at a kernel's first use on a GPU.
  std::int64_t kernel_loads = 0;
  /// Loads, allocations and frees while some ranks of an NCCL call had launched it and others not.
  /// Each may wait for the other GPUs of the process, and so for ever.
  std::int64_t possible_deadlocks = 0;
  std::int64_t pinned_bytes = 0;

  /// Each is one launch of NCCL's.
  std::int64_t nccl_groups = 0;
  /// Sends, receives and collectives.
  std::int64_t nccl_calls = 0;
  /// By ncclSend to another rank. A machine is 8 consecutive ranks.
  std::int64_t bytes_within_machine = 0;
  std::int64_t bytes_between_machines = 0;
  /// As NCCL does, at the first use of a peer or of a collective. Each takes `connection_bytes`.
  std::int64_t nccl_connections = 0;
  /// Launches that follow another communicator's on another stream, with no implicit order.
  std::int64_t unordered_nccl_groups = 0;
};

inline constexpr std::int64_t connection_bytes = 64 << 10;

}  // namespace gpusim

// Find these with SIMULATOR_CALL, since the real runtime lacks them.
extern "C" {
/// The counts since the last call.
void gpusim_take_counts(gpusim::Counts* counts);
/// Holds a stream, as a kernel that never ends would, until the flag is set.
void gpusim_hold(void* stream, const std::atomic<bool>* until);
/// Makes all NCCL communicators on a GPU report that a remote process has gone.
void gpusim_cut_network(int device, bool is_cut);
bool gpusim_has_context(int device);
/// For a kernel that the host runs itself. It waits for the stream, and counts no sync.
void gpusim_reach(void* stream);
/// Where the host finds the bytes of device memory.
void* gpusim_host_address(const void* address, std::size_t bytes);
}
