#pragma once

#include <sys/mman.h>

#include <algorithm>
#include <cstddef>
#include <cstdint>
#include <memory>
#include <new>
#include <vector>

#include "shardopt/detail/comm/processes/machine.hpp"
#include "shardopt/detail/comm/queued_collectives.hpp"
#include "shardopt/detail/comm/together.hpp"
#include "shardopt/memory_plan.hpp"

namespace shardopt::detail::processes {

/// Collective. This rank's peers, with zeroed arenas. They lie in one file in memory, in which
/// each rank of the machine has its counters and then its arena, and the common one comes last. The
/// file has no name, so it needs no room in /dev/shm, and goes with the last process that maps it.
inline std::vector<Peer> share_memory(ProcessGroup& group, const Call& call, const Machine& machine,
                                      DeviceContext& device, const CollectivesSpec& spec) {
  const std::int64_t bytes = spec.shared_bytes;
  const Placement& placement = machine.placement;
  const std::int64_t part = round_up(alignment + bytes, 2 << 20);
  const bool leads = placement.rank == machine.leader();
  Descriptor file;
  allocate_together(group, call, [&] {
    if (!leads || machine.file_sockets.empty()) return;
    file = Descriptor(checked<MemoryError>(memfd_create("shardopt", MFD_CLOEXEC), "memfd_create"));
    checked<MemoryError>(ftruncate(file.get(), (placement.local_size * part) + spec.common_bytes),
                         "sizing shared memory");
  });
  group.failing_together([&] {
    for (const auto& [rank, socket] : machine.file_sockets) {
      if (leads) Word::send(socket, 1, file.get());
    }
    if (leads) return;
    group.wait_until([&] {
      return (file = Word::receive(machine.file_sockets.begin()->second).second).get() >= 0;
    });
  });

  std::vector<Peer> peers;
  allocate_together(group, call, [&] {
    if (placement.peers == 1) {
      const auto own = std::make_shared<std::pair<Allocation, TransferCounters>>();
      own->first = device.allocate(Space::device, bytes);
      return peers.push_back({placement.rank, {own, own->first.get()}, &own->second});
    }
    const auto size = static_cast<std::size_t>((placement.peers * part) + spec.common_bytes);
    void* start = mmap(nullptr, size, PROT_READ | PROT_WRITE, MAP_SHARED, file.get(),
                       machine.first_peer * part);
    checked<MemoryError>(start == MAP_FAILED ? -1 : 0, "mapping shared memory");
    const Allocation mapping(static_cast<std::byte*>(start),
                             [size, fork_guard = ForkGuard()](void* mapped) {
                               if (!fork_guard.is_forked()) munmap(mapped, size);
                             });
    madvise(start, size, MADV_DONTFORK);
    madvise(start, size, MADV_HUGEPAGE);  // A hint, for speed.
    for (int peer = 0; peer < placement.peers; ++peer) {
      std::byte* its = mapping.get() + (peer * part);
      const int rank = *(machine.ranks.begin() + machine.first_peer + peer);
      peers.push_back({rank, {mapping, its + alignment}, reinterpret_cast<TransferCounters*>(its)});
      if (rank == placement.rank) new (its) TransferCounters();
    }
    peers.front().common_arena = {mapping, mapping.get() + (placement.peers * part)};
  });
  return peers;
}

/// Maps a peer's pages at once, or takes them out of this process's resident size. The contents
/// stay.
inline void map_pages(const std::byte* start, std::int64_t bytes, bool is_needed) {
  constexpr int populate_read = 22;       // MADV_POPULATE_READ, which an older kernel refuses.
  constexpr std::int64_t step = 1 << 16;  // A multiple of any page size.
  const auto address = reinterpret_cast<std::intptr_t>(start);
  const std::int64_t skipped = round_up(address, step) - address;
  const std::int64_t size = (bytes - skipped) / step * step;
  // NOLINTNEXTLINE(*-const-cast)
  auto* first = const_cast<std::byte*>(start) + skipped;
  if (size >= 16 * step)
    madvise(first, static_cast<std::size_t>(size), is_needed ? populate_read : MADV_DONTNEED);
}

}  // namespace shardopt::detail::processes
