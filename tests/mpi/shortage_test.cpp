#include "mpi/world.hpp"
#include "support/little_job.hpp"

namespace test {
namespace {

TEST_CASE("whichever allocation of set-up fails in one process, every process gets an error") {
  const TwoUnits m;
  const std::function<void(so::mpi::Group&)> body = [&](so::mpi::Group& group) {
    so::Optimizer<so::Stage3> opt(group, m.model, little_options(1));
    set_zeros(opt, m);
    take_little_step(opt);
  };
  // The first comes before any MPI call, and would leave the others' pending on the communicator.
  std::int64_t point = 1;
  for (int struck = 1; struck != 0; ++point) {
    Shortage shortage{.after = point};
    // Until it has a group, a rank cannot tell the others, and they wait for the timeout.
    const bool has_group = point > 32;
    bool threw = false;
    try {
      const UnderShortage own(world_rank() == 1 ? &shortage : nullptr);
      so::mpi::run(world(), body, {.timeout = std::chrono::seconds(has_group ? 60 : 1)});
    } catch (const std::exception& error) {
      threw = true;
      CHECK_MESSAGE(!(has_group && std::string_view(error.what()).starts_with("timeout")), point);
    }
    struck = shortage.has_struck ? 1 : 0;
    MPI_Allreduce(MPI_IN_PLACE, &struck, 1, MPI_INT, MPI_MAX, world());
    CAPTURE(point);
    CHECK(threw == (struck != 0));
  }
  CHECK(point > 100);
}

}  // namespace
}  // namespace test
