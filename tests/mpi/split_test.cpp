#include "mpi/world.hpp"
#include "support/model_parts.hpp"

namespace test {
namespace {

TEST_CASE("processes split, and train a model in two parts") {
  for (const so::mpi::GroupOptions& placement : all_placements())
    so::mpi::run(world(), [](so::Group& group) { check_splits(group); }, placement);
}

TEST_CASE("the trainer's own communicators serve as the parts") {
  const auto group_of = [](int color) {
    MPI_Comm comm = MPI_COMM_NULL;
    MPI_Comm_split(world(), color, 0, &comm);
    so::mpi::Group group(comm);
    MPI_Comm_free(&comm);
    return group;
  };
  const TwoUnits m;
  so::Group data = group_of(world_rank() % 2);
  const auto opt =
      make_optimizer({2}, data, m.model, {.model_parallel = group_of(world_rank() / 2)});
  opt->set_all(0);
  opt->contribute(m.a, 1);
  CHECK(opt->step().grad_norm == doctest::Approx(std::sqrt(2 * TwoUnits::size)));
  MPI_Barrier(world());  // Or the failure may reach ranks that are still in that step.
  if (world_rank() == 3) return data.process_group()->fail("bad label");
  check_error<so::GroupError>([&] { opt->step(); }, {"bad label"});
}

TEST_CASE("an exception or an early return in one part reaches the other") {
  for (const bool throws : {true, false}) {
    const auto body = [&](so::Group& group) {
      ModelPart mine(group, 2);
      if (group.rank() == 3 && throws) throw so::UsageError("bad label");
      if (group.rank() != 3) mine.step();
    };
    check_error<so::Error>([&] { so::mpi::run(world(), body); },
                           {throws ? "bad label" : "rank 3 has returned"});
  }
}

}  // namespace
}  // namespace test
