#include "launch/launch.hpp"

#include <fmt/core.h>

#include <chrono>
#include <cstdio>
#include <exception>
#include <shardopt/run_ranks.hpp>
#include <stdexcept>

#ifdef WITH_MPI
#include <shardopt/mpi.hpp>
#endif

namespace launch {
namespace {

namespace so = shardopt;
using Seconds = std::chrono::duration<double>;

#ifdef WITH_MPI
void run_process(const Ranks& ranks, const Body& body) {
  int provided = 0;
  MPI_Init_thread(nullptr, nullptr, MPI_THREAD_FUNNELED, &provided);
  try {
    so::mpi::run(
        MPI_COMM_WORLD, [&](so::mpi::Group& group) { body(group, group.local_rank()); },
        {.shared_windows = ranks.shared_windows, .timeout = Seconds(ranks.timeout_seconds)});
  } catch (const std::exception& error) {
    std::fflush(stdout);
    fmt::print(stderr, "{}\n", error.what());
    MPI_Abort(MPI_COMM_WORLD, 1);  // MPI_Finalize would wait for a rank that has stalled.
  }
  MPI_Finalize();
}
#else
void run_process(const Ranks& /*ranks*/, const Body& /*body*/) {
  throw std::runtime_error("--mpi: this program was built without MPI");
}
#endif

}  // namespace

void run(const Ranks& ranks, const Body& body) {
  if (ranks.mpi) return run_process(ranks, body);
  so::run_ranks(ranks.threads, [&](so::Group& group) {
    group.set_timeout(Seconds(ranks.timeout_seconds));
    body(group, group.rank());
  });
}

}  // namespace launch
