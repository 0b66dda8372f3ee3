#include <thread>

#include "mpi/world.hpp"

namespace test {
namespace {

TEST_CASE("the trainer's own messages pass undisturbed, whatever their tags") {
  const TwoUnits m;
  for (const so::mpi::GroupOptions& placement : all_placements()) {
    int received = -1;
    MPI_Request wildcard = MPI_REQUEST_NULL;
    MPI_Irecv(&received, 1, MPI_INT, MPI_ANY_SOURCE, MPI_ANY_TAG, world(), &wildcard);
    so::mpi::Group group(world(), placement);
    const auto opt = make_optimizer({.stage = 3}, group, m.model);
    opt->set_all(1);
    opt->contribute(m.a, 1);
    opt->step();
    const int rank = group.rank();
    MPI_Send(&rank, 1, MPI_INT, (rank + 1) % group.size(), 0, world());
    MPI_Wait(&wildcard, MPI_STATUS_IGNORE);
    CHECK(received == (rank + group.size() - 1) % group.size());
  }
  MPI_Errhandler handler = MPI_ERRHANDLER_NULL;
  MPI_Comm_get_errhandler(world(), &handler);
  CHECK(handler == MPI_ERRORS_ARE_FATAL);
}

TEST_CASE(
    "below stage 3, one rank can use new weights while the others wait in the trainer's MPI") {
  TwoUnits m;
  const so::ParamId large = m.model.add_param(m.first, "large", {1'000'000});
  for (const so::mpi::GroupOptions& placement : all_placements()) {
    so::mpi::Group group(world(), placement);
    const auto opt = make_optimizer({.stage = 2}, group, m.model);
    opt->set_all(1);
    opt->contribute(large, 1);
    opt->step();
    const Values seen = group.rank() == 0 ? opt->weight(large) : Values();
    MPI_Barrier(world());
    const Values master = opt->master_weight(large);
    CHECK((group.rank() != 0 || seen == master));
  }
}

TEST_CASE("sub-communicators train apart, and may be freed at once") {
  const TwoUnits m;
  MPI_Comm part = MPI_COMM_NULL;
  MPI_Comm_split(world(), world_rank() % 2, -world_rank(), &part);
  so::mpi::Group group(part);
  MPI_Comm_free(&part);
  CHECK(group.size() == (world_rank() % 2 == 0 ? 2 : 1));
  CHECK(group.rank() == (world_rank() == 0 ? 1 : 0));
  const auto opt = make_optimizer({.stage = 3}, group, m.model, revealing_options());
  opt->set_all(1);
  opt->contribute(m.a, static_cast<float>(1 + (world_rank() * world_rank())));
  opt->step();
  CHECK(last_gradient(*opt, m.a) == TwoUnits::all(world_rank() % 2 == 0 ? 3 : 2));
}

TEST_CASE("two optimizers interleave on one group, and one may end with transfers under way") {
  const TwoUnits m;
  for (const so::mpi::GroupOptions& placement : all_placements()) {
    so::mpi::Group group(world(), placement);
    auto brief = make_optimizer({.stage = 3}, group, m.model);
    const auto lasting = make_optimizer({.stage = 2}, group, m.model, revealing_options());
    brief->set_all(1);
    lasting->set_all(1);
    brief->contribute(m.b, 7);
    lasting->contribute(m.a, static_cast<float>(group.rank()));
    brief->contribute(m.a, 7);
    brief.reset();
    brief = make_optimizer({.stage = 1}, group, m.model);
    lasting->step();
    CHECK(last_gradient(*lasting, m.a) == TwoUnits::all(1));
  }
}

TEST_CASE("what cannot be borrowed is refused") {
  (void)world();
  check_error([] { so::mpi::Group(MPI_COMM_NULL, {}); }, {"MPI_COMM_NULL"});
  check_error([] { so::mpi::Group(world(), {.ranks_per_window = -1}); },
              {"ranks_per_window is -1"});
  std::thread([] {
    check_error([] { so::mpi::Group(world(), {}); }, {"MPI_THREAD_SERIALIZED"});
  }).join();
}

}  // namespace
}  // namespace test
