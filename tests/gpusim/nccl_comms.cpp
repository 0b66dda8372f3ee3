// NCCL: the life of a communicator.

#include <unistd.h>

#include <atomic>
#include <cstring>
#include <thread>

#include "fault.hpp"
#include "nccl_comm.hpp"
#include "settings.hpp"

using namespace gpusim;

namespace {

/// A blocking communicator waits for `finished`. Any other leaves it to the caller's polls.
ncclResult_t finish(ncclComm& comm, const std::function<bool()>& finished) {
  if (!comm.blocking) {
    comm.in_progress = finished;
    return ncclInProgress;
  }
  for (int tries = 0; !finished(); ++tries) {
    if (tries == 120'000) fault("deadlock: a blocking NCCL call has waited for two minutes");
    std::this_thread::sleep_for(std::chrono::milliseconds(1));
  }
  return ncclSuccess;
}

/// Needs the machine's lock.
ncclComm* join(std::shared_ptr<Clique>& clique, int size, int rank, int device, bool blocking) {
  if (!clique) clique = std::make_shared<Clique>(Clique{size});
  for (const auto& [other, its_device] : clique->devices_by_rank) {
    if (other == rank || its_device == device)
      fault("NCCL ranks {} and {} share a number or a GPU", other, rank);
  }
  clique->devices_by_rank[rank] = device;
  ++clique->joined;
  return new ncclComm{clique, rank, device, blocking};
}

/// Needs the machine's lock.
void meet_processes(ncclComm& comm, const std::string& id) {
  Meeting& meeting =
      comm.clique->meeting.emplace(std::filesystem::path(settings().meeting) / id, comm.rank);
  const char* host = settings().nccl_host;
  if (!meeting.sign("gpu", fmt::format("{} of {}", comm.device, host != nullptr ? host : "")))
    fault("NCCL rank {} shares a GPU with another", comm.rank);
  comm.runner = std::jthread([&comm](const std::stop_token& stop) {
    while (!stop.stop_requested()) {
      std::this_thread::sleep_for(std::chrono::milliseconds(1));
      const std::lock_guard lock(machine().mutex);
      machine().scheduler.run_towards(comm.last_operation);
    }
  });
}

/// Needs the machine's lock.
void release(ncclComm* comm) {
  machine().memory.set_aside(comm->device, -connection_bytes * std::ssize(comm->connections));
  comm->clique->devices_by_rank.erase(comm->rank);
  for (auto& [ranks, link] : comm->clique->links) {
    if (comm->clique->devices_by_rank.empty())
      machine().unmatched_ends -= std::abs(std::exchange(link.lead, 0));
  }
  delete comm;
}

bool all_joined(const ncclComm& comm) {
  if (settings().counts_only) return true;
  if (comm.clique->meeting) return comm.clique->meeting->signatures("gpu") == comm.clique->size;
  const std::lock_guard lock(machine().mutex);
  return comm.clique->joined == comm.clique->size;
}

}  // namespace

const char* ncclGetErrorString(ncclResult_t result) {
  if (result == ncclRemoteError) return "remote process exited or there was a network error";
  return result == ncclInvalidArgument ? "invalid argument" : "invalid usage";
}

const char* ncclGetLastError(ncclComm_t /*comm*/) { return ""; }

ncclResult_t ncclGetVersion(int* version) {
  *version = settings().nccl_version;
  return ncclSuccess;
}

ncclResult_t ncclGetUniqueId(ncclUniqueId* uniqueId) {
  static std::atomic<int> last = 0;
  *uniqueId = {};
  fmt::format_to(uniqueId->internal, "{}-{}", getpid(), ++last);
  return ncclSuccess;
}

ncclResult_t ncclCommInitRankConfig(ncclComm_t* comm, int nranks, ncclUniqueId commId, int rank,
                                    ncclConfig_t* config) {
  static auto& cliques = *new std::map<std::string, std::shared_ptr<Clique>>();
  {
    const std::lock_guard lock(machine().mutex);
    *comm = join(cliques[commId.internal], nranks, rank, current_device(),
                 config == nullptr || config->blocking != 0);
    if (settings().meeting != nullptr) meet_processes(**comm, commId.internal);
  }
  return finish(**comm, [made = *comm] { return all_joined(*made); });
}

ncclResult_t ncclCommInitRank(ncclComm_t* comm, int nranks, ncclUniqueId commId, int rank) {
  return ncclCommInitRankConfig(comm, nranks, commId, rank, nullptr);
}

ncclResult_t ncclCommGetAsyncError(ncclComm_t comm, ncclResult_t* asyncError) {
  if (comm->in_progress && comm->in_progress()) comm->in_progress = nullptr;
  *asyncError = comm->in_progress ? ncclInProgress : ncclSuccess;
  const std::lock_guard lock(machine().mutex);
  if (machine().cut_from_network.contains(comm->device)) *asyncError = ncclRemoteError;
  return ncclSuccess;
}

ncclResult_t ncclCommFinalize(ncclComm_t comm) {
  if (comm->in_progress) return ncclInvalidArgument;
  {
    const std::lock_guard lock(machine().mutex);
    ++comm->clique->finalized;
    if (comm->clique->meeting) comm->clique->meeting->sign("finalized", std::to_string(comm->rank));
  }
  return finish(*comm, [=] {
    const std::lock_guard lock(machine().mutex);
    const Clique& clique = *comm->clique;
    const int finalized =
        clique.meeting ? clique.meeting->signatures("finalized") : clique.finalized;
    return machine().scheduler.run_towards(comm->last_operation) && finalized == clique.size;
  });
}

ncclResult_t ncclCommDestroy(ncclComm_t comm) {
  if (comm->in_progress) return ncclInvalidArgument;
  comm->runner = {};
  std::unique_lock lock(machine().mutex);
  machine().scheduler.run_until(comm->last_operation, lock);
  release(comm);
  return ncclSuccess;
}

/// Ends this rank's operations. The other ranks are not told, and stall.
ncclResult_t ncclCommAbort(ncclComm_t comm) {
  comm->runner = {};
  const std::lock_guard lock(machine().mutex);
  for (const auto& end : comm->unfinished) end->aborted = !end->done;
  release(comm);
  machine().scheduler.notify();
  return ncclSuccess;
}

ncclResult_t ncclCommCount(ncclComm_t comm, int* count) {
  *count = comm->clique->size;
  return ncclSuccess;
}

ncclResult_t ncclCommUserRank(ncclComm_t comm, int* rank) {
  *rank = comm->rank;
  return ncclSuccess;
}

ncclResult_t ncclCommCuDevice(ncclComm_t comm, int* device) {
  *device = comm->device;
  return ncclSuccess;
}
