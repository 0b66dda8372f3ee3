#pragma once

// Ranks as processes, over MPI-3. Link shardopt::mpi.

#include <mpi.h>

#include <chrono>
#include <functional>

#include "shardopt/detail/base/portability.hpp"
#include "shardopt/group.hpp"
#include "shardopt/model.hpp"

namespace shardopt::mpi {

/// All ranks pass the same options, but for the timeout.
struct GroupOptions {
  /// False sends tensors as messages between the ranks of one machine too.
  bool shared_windows = true;
  /// At most this many consecutive ranks of a machine share memory, such as those of one socket.
  /// 0 is all of them. It has no effect without `shared_windows`.
  int ranks_per_window = 0;
  /// As `set_timeout`, and it also bounds the constructor.
  std::chrono::duration<double> timeout = std::chrono::minutes(10);
};

}  // namespace shardopt::mpi

namespace shardopt::detail::mpi {
SHARDOPT_STD_LAYOUT Group make_group(MPI_Comm comm, const shardopt::mpi::GroupOptions& options);
}

namespace shardopt::mpi {

/// A group whose ranks are the processes of an MPI communicator.
///
/// Below MPI_THREAD_MULTIPLE it calls MPI only on the thread that calls it. A rank that acts alone
/// then gets other machines' shards only while their ranks are in the library. Under
/// MPI_THREAD_SINGLE that holds for its own machine too, and `Options::threads` defaults to 1.
/// The end of the group and its last optimizer is collective; MPI_Finalize also ends it. If
/// an exception ends it, the other ranks get a GroupError. After a timeout, call MPI_Abort:
/// MPI_Finalize would wait for the stalled rank.
class Group : public shardopt::Group {
 public:
  /// Collective. Works on a copy of `comm`, which stays the trainer's own and may be freed.
  /// Throws UsageError if MPI is not running, or `comm` or an option is unusable, and GroupError at
  /// the timeout.
  explicit Group(MPI_Comm comm, const GroupOptions& options = {})
      : shardopt::Group(detail::mpi::make_group(comm, options)) {}

  /// Local. This rank's number among those of its machine: the index of its GPU.
  [[nodiscard]] int local_rank() const;
  [[nodiscard]] int local_size() const;
};

/// Collective. `run_ranks` for processes: runs `body` with a new group, and ends it. Unlike the
/// group's destructor, it can tell the other ranks what was thrown, and throw if their last calls
/// differ. It rethrows what `body` throws on this rank.
SHARDOPT_STD_LAYOUT void run(MPI_Comm comm, const std::function<void(Group&)>& body,
                             const GroupOptions& options = {});

}  // namespace shardopt::mpi

// The macro is 1 if the library was compiled for Open MPI, and 0 for MPICH and its relatives. The
// two families have different handles, so a trainer with the other one compiles the headers.
#if !defined(SHARDOPT_COMPILED_MPI) || SHARDOPT_COMPILED_MPI != defined(OPEN_MPI)
#include "shardopt/detail/comm/mpi/mpi_impl.hpp"
#endif
