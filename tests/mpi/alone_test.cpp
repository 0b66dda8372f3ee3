#include "mpi/world.hpp"
#include "support/alone_checks.hpp"

namespace test {
namespace {

TEST_CASE("a process acts alone while the others wait in the trainer's own MPI") {
  const so::Model model = model_for_one_rank(900'000);
  for (const bool windows : {true, false}) {
    so::mpi::run(world(),
                 [&](so::Group& group) {
                   const ScratchFolder own;
                   std::string folder = fs::path(own);
                   folder.resize(1000);
                   group.broadcast(folder);
                   const auto opt = make_optimizer({3, so::DType::bf16}, group, model);
                   // NOLINTNEXTLINE(readability-redundant-string-cstr): it ends at the first NUL
                   check_acts_alone(*opt, group, windows ? 0 : 2, folder.c_str(),
                                    [] { MPI_Barrier(world()); });
                 },
                 {.shared_windows = windows});
  }
}

}  // namespace
}  // namespace test
