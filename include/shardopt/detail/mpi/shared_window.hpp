#pragma once

#include <mpi.h>

#include <atomic>
#include <cerrno>
#include <cstddef>
#include <cstdint>
#include <cstring>
#include <filesystem>
#include <new>
#include <system_error>
#include <utility>
#include <vector>

#ifdef __linux__
#include <sys/mman.h>
#include <unistd.h>
#endif

#include "shardopt/detail/backend.hpp"
#include "shardopt/detail/mpi/mpi_calls.hpp"
#include "shardopt/detail/mpi/neighbourhood.hpp"
#include "shardopt/memory_plan.hpp"

namespace shardopt::detail::mpi {

/// How many transfers a rank has started and finished. Its neighbours read them.
struct alignas(Backend::alignment) Counters {
  static_assert(std::atomic<std::uint64_t>::is_always_lock_free, "locks do not cross processes");

  std::atomic<std::uint64_t> started{0};
  std::atomic<std::uint64_t> finished{0};
};

/// One rank's part of a window: its counters, and behind them its memory.
struct Segment {
  int rank = 0;
  Counters* counters = nullptr;

  [[nodiscard]] std::byte* memory() const { return reinterpret_cast<std::byte*>(counters + 1); }
};

/// Memory that all ranks of a neighbourhood can read. Freeing it is collective, so the destructor
/// does not.
class SharedWindow {
 public:
  /// Local. MPI maps a sparse file, and touching a page that finds no room there is a bus error.
  static void require_room(const Neighbourhood& near, std::int64_t bytes) {
    std::error_code absent;
    const std::uintmax_t room = std::filesystem::space("/dev/shm", absent).available;
    const std::int64_t needed = near.local_size * (bytes + mpi_overhead);
    if (absent || std::cmp_greater_equal(room, needed)) return;
    fail<MemoryError>(
        "needs {} of shared memory for its machine's {} ranks, but /dev/shm has {} free. {}",
        format_bytes(needed), near.local_size, format_bytes(static_cast<std::int64_t>(room)),
        remedy);
  }

  /// Collective in the neighbourhood, and blocking.
  SharedWindow(const Neighbourhood& near, std::int64_t bytes) : bytes_(bytes) {
    MPI_Info info = MPI_INFO_NULL;
    check(MPI_Info_create(&info), "MPI_Info_create");
    // Each rank's part can then lie in the memory next to its own cores.
    check(MPI_Info_set(info, "alloc_shared_noncontig", "true"), "MPI_Info_set");
    void* base = nullptr;
    const int result = MPI_Win_allocate_shared(bytes + (2 * Backend::alignment), 1, info, near.comm,
                                               static_cast<void*>(&base), &window_);
    MPI_Info_free(&info);
    check(result, "MPI_Win_allocate_shared");
    own_ = aligned(base);
    for (const int rank : near.ranks) {
      MPI_Aint size = 0;
      int unit = 0;
      check(MPI_Win_shared_query(window_, static_cast<int>(segments_.size()), &size, &unit,
                                 static_cast<void*>(&base)),
            "MPI_Win_shared_query");
      segments_.push_back({rank, aligned(base)});
    }
  }

  /// Local. Zeroes this rank's part. Throws MemoryError if another job has taken the room since.
  void claim_pages() {
    const std::size_t size = sizeof(Counters) + static_cast<std::size_t>(bytes_);
#ifdef MADV_POPULATE_WRITE
    const std::size_t into_page =
        reinterpret_cast<std::uintptr_t>(own_) % static_cast<std::size_t>(getpagesize());
    std::byte* page = reinterpret_cast<std::byte*>(own_) - into_page;
    madvise(page, into_page + size, MADV_HUGEPAGE);  // A hint: failure only costs speed.
    // Before Linux 5.14 this gives EINVAL, and `require_room` is the only guard.
    if (madvise(page, into_page + size, MADV_POPULATE_WRITE) != 0 && errno != EINVAL) {
      fail<MemoryError>("found no room for {} of shared memory. {}", format_bytes(bytes_), remedy);
    }
#endif
    std::memset(static_cast<void*>(own_), 0, size);
    new (own_) Counters();
  }

  [[nodiscard]] const std::vector<Segment>& segments() const { return segments_; }

  /// Collective in the neighbourhood, and blocking.
  void free() { check(MPI_Win_free(&window_), "MPI_Win_free"); }

 private:
  static constexpr std::int64_t mpi_overhead = std::int64_t{1} << 20U;
  static constexpr const char* remedy =
      "Enlarge it (docker run --shm-size), or set mpi::GroupOptions::shared_windows to false";

  /// MPI promises no alignment. All processes map whole pages, so they round up alike.
  static Counters* aligned(void* base) {
    const auto past =
        static_cast<std::int64_t>(reinterpret_cast<std::uintptr_t>(base) % Backend::alignment);
    return reinterpret_cast<Counters*>(static_cast<std::byte*>(base) +
                                       (past > 0 ? Backend::alignment - past : 0));
  }

  std::int64_t bytes_;
  MPI_Win window_ = MPI_WIN_NULL;
  Counters* own_ = nullptr;
  std::vector<Segment> segments_;
};

}  // namespace shardopt::detail::mpi
