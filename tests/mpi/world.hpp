#pragma once

#include <shardopt/mpi.hpp>

#include "support/checks.hpp"

namespace test {

/// MPI_COMM_WORLD. The first use starts MPI, which then runs until the program ends.
MPI_Comm world();
int world_rank();
int world_size();

/// With windows, with none, and with windows for pairs of ranks and for eights, where those differ.
std::vector<so::mpi::GroupOptions> all_placements();

std::string to_string(const so::mpi::GroupOptions& placement);

}  // namespace test
