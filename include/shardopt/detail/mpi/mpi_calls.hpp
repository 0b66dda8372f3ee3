#pragma once

#include <mpi.h>

#include <array>
#include <cstddef>
#include <memory>
#include <new>
#include <string_view>
#include <utility>
#include <vector>

#include "shardopt/detail/require.hpp"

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

/// Empties `requests` once all are complete.
inline bool all_complete(std::vector<MPI_Request>& requests) {
  while (!requests.empty() && is_complete(requests.back())) requests.pop_back();
  return requests.empty();
}

/// Keeps `owner` until the process ends. A collective or a send that another rank never joined
/// cannot be taken back, and MPI may still use its buffers.
inline void abandon(std::shared_ptr<void> owner) {
  // Never destroyed. It takes no heap, whose lack may be why the group failed.
  alignas(std::shared_ptr<void>) std::array<std::byte, sizeof owner> room;
  new (room.data()) std::shared_ptr<void>(std::move(owner));
}

}  // namespace shardopt::detail::mpi
