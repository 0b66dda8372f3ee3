// The block of launching.md. It has a program to itself, since it starts and ends MPI.

#include <cstdio>
#include <shardopt/mpi.hpp>

#include "support/checks.hpp"

namespace test {
namespace {

TEST_CASE("each MPI process becomes a rank") {
  double sum_of_ranks = 0;
  const auto train = [&](so::Group& group) { sum_of_ranks = group.sum(group.rank() + 1); };

  int provided = 0;
  MPI_Init_thread(nullptr, nullptr, MPI_THREAD_FUNNELED, &provided);
  try {
    so::mpi::run(MPI_COMM_WORLD, [&](so::mpi::Group& group) { train(group); });
  } catch (const std::exception& error) {
    std::fprintf(stderr, "%s\n", error.what());
    MPI_Abort(MPI_COMM_WORLD, 1);
  }
  MPI_Finalize();

  CHECK(sum_of_ranks == 1 + 2);
}

}  // namespace
}  // namespace test
