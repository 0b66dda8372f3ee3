// One test case, since MPI starts and ends once in a process.

#include "mpi/world.hpp"

namespace test {
namespace {

TEST_CASE("MPI_Finalize ends the groups that are still alive, and using them is then an error") {
  const TwoUnits m;
  check_error([] { so::mpi::Group(MPI_COMM_WORLD, {}); }, {"MPI is not running"});
  so::mpi::Group finished(world());
  so::mpi::Group deserted(world());
  const auto opt = make_optimizer({.stage = 2}, finished, m.model);
  opt->set_all(1);
  opt->contribute(m.a, 1);
  opt->step();

  if (deserted.rank() == 1) {
    check_error<so::GroupError>([&] { deserted.barrier(); },
                                {"rank 0 has returned", "rank 1 called barrier()"});
  }
  MPI_Finalize();
  check_error<so::GroupError>([&] { opt->forward(m.first); }, {"has ended"});
  check_error<so::GroupError>([&] { finished.sum(1); }, {"has ended"});
}

}  // namespace
}  // namespace test
