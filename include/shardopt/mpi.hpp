#pragma once

// Ranks as processes, over MPI-3. Link shardopt::mpi.

#include <mpi.h>

#include <chrono>
#include <functional>
#include <memory>

#include "shardopt/detail/mpi/borrow.hpp"
#include "shardopt/detail/mpi/mpi_connector.hpp"
#include "shardopt/group.hpp"

namespace shardopt::mpi {

/// All ranks pass the same options, but for the timeout.
struct GroupOptions {
  /// False sends messages between the ranks of one machine too, and needs no room in /dev/shm.
  bool shared_windows = true;
  /// At most this many consecutive ranks of a machine share windows, such as those of one socket.
  /// 0 is all of them. It has no effect without `shared_windows`.
  int ranks_per_window = 0;
  /// As `set_timeout`, and it also bounds the constructor.
  std::chrono::duration<double> timeout = std::chrono::minutes(10);
};

/// A group whose ranks are the processes of an MPI communicator.
///
/// It calls MPI only on the thread that calls it, so MPI_THREAD_FUNNELED is enough on the main
/// thread. The end of the group and its last optimizer is collective; MPI_Finalize also ends it. If
/// an exception ends it, the other ranks get a GroupError. After a timeout, call MPI_Abort:
/// MPI_Finalize would wait for the stalled rank.
class Group : public shardopt::Group {
 public:
  /// Collective. Works on a copy of `comm`, which stays the trainer's own and may be freed.
  /// Throws UsageError if MPI is not running, or `comm` or an option is unusable, and GroupError at
  /// the timeout.
  explicit Group(MPI_Comm comm, const GroupOptions& options = {})
      : Group(open(comm, options), options) {}

  /// Local. This rank's number among those of its machine: the index of its GPU.
  [[nodiscard]] int local_rank() const { return own_connector().neighbourhood().local_rank; }
  [[nodiscard]] int local_size() const { return own_connector().neighbourhood().local_size; }

 private:
  friend void run(MPI_Comm comm, const std::function<void(Group&)>& body,
                  const GroupOptions& options);

  Group(const std::shared_ptr<detail::mpi::MpiChannel>& channel, const GroupOptions& options)
      : shardopt::Group(channel,
                        std::make_shared<detail::mpi::MpiConnector>(
                            channel, options.shared_windows ? options.ranks_per_window : 1)) {}

  static std::shared_ptr<detail::mpi::MpiChannel> open(MPI_Comm comm, const GroupOptions& options) {
    detail::require_at_least("ranks_per_window", options.ranks_per_window, 0);
    detail::require_positive("the timeout in seconds", options.timeout.count());
    auto channel =
        std::make_shared<detail::mpi::MpiChannel>(detail::mpi::borrow(comm, options.timeout));
    channel->set_timeout(options.timeout);
    return channel;
  }

  [[nodiscard]] detail::mpi::MpiConnector& own_connector() const {
    return static_cast<detail::mpi::MpiConnector&>(*connector());
  }
};

/// Collective. `run_ranks` for processes: runs `body` with a new group, and ends it. Unlike the
/// group's destructor, it can tell the other ranks what was thrown, and throw if their last calls
/// differ. It rethrows what `body` throws on this rank.
inline void run(MPI_Comm comm, const std::function<void(Group&)>& body,
                const GroupOptions& options = {}) {
  Group group(comm, options);
  group.channel()->failing_together([&] { body(group); });
  group.own_connector().leave();
}

}  // namespace shardopt::mpi
