#pragma once

// The definitions for <shardopt/mpi.hpp>.

#include <mpi.h>

#include <functional>
#include <memory>

#include "shardopt/detail/base/portability.hpp"
#include "shardopt/detail/comm/host_connector.hpp"
#include "shardopt/detail/comm/lost_save.hpp"
#include "shardopt/detail/comm/mpi/mpi_network.hpp"
#include "shardopt/detail/comm/processes/process_transport.hpp"
#include "shardopt/mpi.hpp"

namespace shardopt::detail::mpi {

SHARDOPT_FUNC Group make_group(MPI_Comm comm, const shardopt::mpi::GroupOptions& options) {
  require_at_least("ranks_per_window", options.ranks_per_window, 0);
  require_positive("the timeout in seconds", options.timeout.count());
  require_usable(comm);
  const processes::Sharing sharing{
      .most_peers = options.shared_windows ? options.ranks_per_window : 1,
      .may_start_threads = thread_level() != MPI_THREAD_SINGLE};
  const Call call("mpi::Group", formatted("ranks_per_window {}", sharing.most_peers));
  const auto network = std::make_shared<MpiNetwork>(comm, options.timeout);
  Group group = HostConnector::make_group(
      processes::ProcessTransport::make_group(network, rank_in(comm), ranks_in(comm), sharing, call,
                                              options.timeout),
      "this mpi::Group has ended, with MPI_Finalize or mpi::run");
  // The group may outlive its connector, but has then ended.
  network->on_finalize = [ranks = group.process_group().get(), host = &HostConnector::of(group)] {
    if (!ranks->has_ended()) host->leave_quietly();
  };
  return group;
}

}  // namespace shardopt::detail::mpi

namespace shardopt::mpi {

SHARDOPT_FUNC int Group::local_rank() const {
  return process_group()->transport().placement.local_rank;
}

SHARDOPT_FUNC int Group::local_size() const {
  return process_group()->transport().placement.local_size;
}

SHARDOPT_FUNC void run(MPI_Comm comm, const std::function<void(Group&)>& body,
                       const GroupOptions& options) {
  Group group(comm, options);
  detail::ProcessGroup& ranks = *group.process_group();
  ranks.family().has_runner = true;
  try {
    ranks.failing_together([&] { body(group); });
    detail::HostConnector::of(group).leave();
  } catch (...) {
    detail::report_lost_save(ranks, detail::current_exception_text());
    throw;
  }
  detail::report_lost_save(ranks);
}

}  // namespace shardopt::mpi
