// What the MPI standard asks, and an implementation may let pass. One test case, since it must be
// the one that starts MPI.

#include <shardopt/shardopt.hpp>

#include "mpi/world.hpp"
#include "support/files.hpp"

namespace test {
namespace {

TEST_CASE("under MPI_THREAD_SINGLE no thread is started unasked") {
  const TwoUnits m;
  int provided = 0;
  MPI_Init_thread(nullptr, nullptr, MPI_THREAD_SINGLE, &provided);
  const auto threads = [] {
    return std::ranges::distance(std::filesystem::directory_iterator("/proc/self/task"));
  };
  const auto before = threads();
  so::mpi::run(MPI_COMM_WORLD, [&](so::Group& group) {
    const so::Optimizer<so::Stage2> opt(group, m.model);
    CHECK((threads() == before || provided != MPI_THREAD_SINGLE));
  });
  MPI_Finalize();
}

}  // namespace
}  // namespace test
