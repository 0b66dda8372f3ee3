#pragma once

#include <functional>
#include <shardopt/group.hpp>

namespace bench {

struct Seat {
  shardopt::Group& group;
  /// One rank in each process drives the benchmark's state.
  bool leads_process = false;
};

/// Runs `body` on two threads or, in a program with mpi_main.cpp, on mpirun's processes.
void on_ranks(const std::function<void(const Seat&)>& body);

}  // namespace bench
