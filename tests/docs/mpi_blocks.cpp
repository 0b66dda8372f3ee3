// Only compiled. examples/launch runs the same.

#include <cstdio>
#include <shardopt/mpi.hpp>

namespace so = shardopt;

namespace {

[[maybe_unused]] void launch(int argc, char** argv, void (*train)(so::Group&)) {
  int provided = 0;
  MPI_Init_thread(&argc, &argv, MPI_THREAD_FUNNELED, &provided);
  try {
    so::mpi::run(MPI_COMM_WORLD, [&](so::mpi::Group& group) { train(group); });
  } catch (const std::exception& error) {
    std::fprintf(stderr, "%s\n", error.what());
    MPI_Abort(MPI_COMM_WORLD, 1);
  }
  MPI_Finalize();
}

}  // namespace
