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
  return new ncclComm{clique, rank, device, blocking};
}

/// Needs the machine's lock.
void meet_processes(ncclComm& comm, const std::string& id) {
  Meeting& meeting =
      comm.clique->meeting.emplace(std::filesystem::path(settings().meeting) / id, comm.rank);
  if (!meeting.sign("gpu", comm.device)) fault("NCCL rank {} shares a GPU with another", comm.rank);
  comm.runner = std::jthread([&comm](const std::stop_token& stop) {
    while (!stop.stop_requested()) {
      std::this_thread::sleep_for(std::chrono::milliseconds(1));
      const std::lock_guard lock(machine().mutex);
      machine().scheduler.run_towards(comm.last_operation);
    }
  });
}

bool all_joined(const ncclComm& comm) {
  if (comm.clique->meeting) return comm.clique->meeting->signatures("gpu") == comm.clique->size;
  const std::lock_guard lock(machine().mutex);
  return std::ssize(comm.clique->devices_by_rank) == comm.clique->size;
}

}  // namespace

const char* ncclGetErrorString(ncclResult_t result) {
  return result == ncclInvalidArgument ? "invalid argument" : "invalid usage";
}

const char* ncclGetLastError(ncclComm_t /*comm*/) { return ""; }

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

/// As in NCCL, it runs in the parent's mode, and sets `newcomm` only when it is complete.
ncclResult_t ncclCommSplit(ncclComm_t comm, int color, int key, ncclComm_t* newcomm,
                           ncclConfig_t* config) {
  if (color != 0 || key != comm->rank || config == nullptr || comm->clique->meeting)
    fault("ncclCommSplit: only a copy with its own config, within a process, is simulated");
  if (comm->in_progress) return ncclInvalidArgument;
  *newcomm = nullptr;
  std::unique_lock lock(machine().mutex);
  ncclComm* child = join(comm->clique->children[comm->splits++], comm->clique->size, comm->rank,
                         comm->device, config->blocking != 0);
  lock.unlock();
  return finish(*comm, [=] {
    if (all_joined(*child)) *newcomm = child;
    return *newcomm != nullptr;
  });
}

ncclResult_t ncclCommGetAsyncError(ncclComm_t comm, ncclResult_t* asyncError) {
  if (comm->in_progress && comm->in_progress()) comm->in_progress = nullptr;
  *asyncError = comm->in_progress ? ncclInProgress : ncclSuccess;
  return ncclSuccess;
}

ncclResult_t ncclCommFinalize(ncclComm_t comm) {
  if (comm->in_progress) return ncclInvalidArgument;
  {
    const std::lock_guard lock(machine().mutex);
    ++comm->clique->finalized;
    if (comm->clique->meeting) comm->clique->meeting->sign("finalized", comm->rank);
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
  delete comm;
  return ncclSuccess;
}

/// Ends this rank's operations. The other ranks are not told, and stall.
ncclResult_t ncclCommAbort(ncclComm_t comm) {
  comm->runner = {};
  const std::lock_guard lock(machine().mutex);
  for (const auto& end : comm->unfinished) end->aborted = !end->done;
  delete comm;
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
