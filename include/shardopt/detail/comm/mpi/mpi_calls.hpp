#pragma once

#include <mpi.h>

#include <array>
#include <string_view>

#include "shardopt/detail/base/require.hpp"

namespace shardopt::detail::mpi {

inline void check(int result, std::string_view call) {
  if (result == MPI_SUCCESS) return;
  std::array<char, MPI_MAX_ERROR_STRING> text{};
  int length = 0;
  MPI_Error_string(result, text.data(), &length);
  fail<GroupError>("{} failed: {}", call, text.data());
}

inline int rank_in(MPI_Comm comm) {
  int rank = 0;
  check(MPI_Comm_rank(comm, &rank), "MPI_Comm_rank");
  return rank;
}

inline int ranks_in(MPI_Comm comm) {
  int size = 0;
  check(MPI_Comm_size(comm, &size), "MPI_Comm_size");
  return size;
}

inline bool is_complete(MPI_Request& request) {
  int complete = 0;
  check(MPI_Test(&request, &complete, MPI_STATUS_IGNORE), "MPI_Test");
  return complete != 0;
}

inline int thread_level() {
  int level = 0;
  check(MPI_Query_thread(&level), "MPI_Query_thread");
  return level;
}

inline void require_usable(MPI_Comm comm) {
  int initialized = 0;
  int finalized = 0;
  MPI_Initialized(&initialized);
  MPI_Finalized(&finalized);
  if (initialized == 0 || finalized != 0) {
    fail("mpi::Group: MPI is not running. Make the group between MPI_Init_thread and MPI_Finalize");
  }
  if (comm == MPI_COMM_NULL) fail("mpi::Group: the communicator is MPI_COMM_NULL");
  int inter = 0;
  check(MPI_Comm_test_inter(comm, &inter), "MPI_Comm_test_inter");
  if (inter != 0)
    fail("mpi::Group: this is an inter-communicator. Merge it with MPI_Intercomm_merge");
  int on_main_thread = 0;
  check(MPI_Is_thread_main(&on_main_thread), "MPI_Is_thread_main");
  if (on_main_thread == 0 && thread_level() < MPI_THREAD_SERIALIZED) {
    fail(
        "mpi::Group: on a thread other than MPI's main one, it needs MPI_THREAD_SERIALIZED or "
        "more");
  }
}

}  // namespace shardopt::detail::mpi
