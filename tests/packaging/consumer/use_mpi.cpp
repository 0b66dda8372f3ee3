#include <cstdio>
#include <shardopt/mpi.hpp>

#include "one_step.hpp"

int main() try {
  MPI_Init(nullptr, nullptr);
  shardopt::mpi::Group group(MPI_COMM_WORLD);
  const int status = one_step(group);
  MPI_Finalize();
  return status;
} catch (const std::exception& error) {
  std::puts(error.what());
  return 1;
}
