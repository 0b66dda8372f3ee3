#pragma once

#include <functional>
#include <shardopt/group.hpp>

namespace launch {

/// How an example gets its ranks.
struct Ranks {
  int threads = 2;
  /// A rank for each of mpirun's processes instead.
  bool mpi = false;
  bool shared_windows = true;
  double timeout_seconds = 600;
};

using Body = std::function<void(shardopt::Group& group, int local_rank)>;

/// Runs `body` on every rank of this process. Under MPI, an error is printed and ends the job.
void run(const Ranks& ranks, const Body& body);

}  // namespace launch
