// NCCL: the life of a communicator.

#include <atomic>
#include <cstring>
#include <thread>

#include "fault.hpp"
#include "nccl_comm.hpp"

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

bool all_joined(const ncclComm& comm) {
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
  fmt::format_to(uniqueId->internal, "{}", ++last);
  return ncclSuccess;
}

ncclResult_t ncclCommInitRankConfig(ncclComm_t* comm, int nranks, ncclUniqueId commId, int rank,
                                    ncclConfig_t* config) {
  static auto& cliques = *new std::map<std::string, std::shared_ptr<Clique>>();
  {
    const std::lock_guard lock(machine().mutex);
    *comm = join(cliques[commId.internal], nranks, rank, current_device(),
                 config == nullptr || config->blocking != 0);
  }
  return finish(**comm, [made = *comm] { return all_joined(*made); });
}

/// As in NCCL, it runs in the parent's mode, and sets `newcomm` only when it is complete.
ncclResult_t ncclCommSplit(ncclComm_t comm, int color, int key, ncclComm_t* newcomm,
                           ncclConfig_t* config) {
  if (color != 0 || key != comm->rank || config == nullptr)
    fault("ncclCommSplit: only a copy with its own config is simulated");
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
  }
  return finish(*comm, [=] {
    const std::lock_guard lock(machine().mutex);
    return machine().scheduler.run_towards(comm->last_operation) &&
           comm->clique->finalized == comm->clique->size;
  });
}

ncclResult_t ncclCommDestroy(ncclComm_t comm) {
  if (comm->in_progress) return ncclInvalidArgument;
  std::unique_lock lock(machine().mutex);
  machine().scheduler.run_until(comm->last_operation, lock);
  delete comm;
  return ncclSuccess;
}

/// Ends this rank's operations. The other ranks are not told, and stall.
ncclResult_t ncclCommAbort(ncclComm_t comm) {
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
