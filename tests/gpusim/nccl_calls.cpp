// NCCL: groups, collectives and messages.

#include <algorithm>
#include <cstdlib>
#include <cstring>
#include <shardopt/numbers.hpp>
#include <type_traits>

#include "fault.hpp"
#include "nccl_comm.hpp"
#include "settings.hpp"

using namespace gpusim;

namespace {

struct Group {
  int depth = 0;
  ncclComm* comm = nullptr;
  Batch operation;
};

thread_local Group group;

/// Calls `visit` with a zero of that type.
template <class Visit>
auto with_type(ncclDataType_t type, const Visit& visit) {
  switch (type) {
    case ncclInt8:
      return visit(std::int8_t{});
    case ncclUint8:
      return visit(std::uint8_t{});
    case ncclInt32:
      return visit(std::int32_t{});
    case ncclInt64:
      return visit(std::int64_t{});
    case ncclFloat16:
      return visit(shardopt::float16{});
    case ncclBfloat16:
      return visit(shardopt::bfloat16{});
    case ncclFloat32:
      return visit(float{});
    case ncclFloat64:
      return visit(double{});
    default:
      fault("NCCL type {} is not simulated", static_cast<int>(type));
  }
}

std::size_t size_of(ncclDataType_t type) {
  return with_type(type, [](auto zero) { return sizeof zero; });
}

/// As NCCL does, at the first launch.
bool has_implicit_order() {
  static const bool has = [] {
    const char* value = std::getenv("NCCL_LAUNCH_ORDER_IMPLICIT");  // NOLINT(concurrency-mt-unsafe)
    return value != nullptr && std::string_view(value) == "1";
  }();
  return has;
}

std::byte* bytes_of(const Transfer& end) {
  return end.internal ? static_cast<std::byte*>(end.data)
                      : machine().memory.for_copy(end.data, end.bytes);
}

/// Passes messages whose two ends have both reached the heads of their streams.
bool pass_messages(Clique::Link& link, std::vector<Stream*>& blockers) {
  bool moved = false;
  while (!link.sends.empty() && !link.receives.empty()) {
    Transfer& from = *link.sends.front();
    Transfer& to = *link.receives.front();
    if (from.aborted || to.aborted || from.bytes != to.bytes ||
        std::strcmp(from.call, to.call) != 0)
      break;
    if (!from.starts_after.reached() || !to.starts_after.reached()) {
      blockers.push_back((from.starts_after.reached() ? to : from).starts_after.stream);
      break;
    }
    if (to.bytes > 0) std::memmove(bytes_of(to), bytes_of(from), to.bytes);
    if (to.bytes > 0 && settings().peers == "lies-to-nccl") *bytes_of(to) = std::byte{0};
    moved = from.done = to.done = true;
    link.sends.pop_front();
    link.receives.pop_front();
  }
  return moved;
}

/// The same between this process and another.
bool pass_files(Clique::Link& link, Meeting& meeting, std::vector<Stream*>& blockers) {
  auto& ends = link.sends.empty() ? link.receives : link.sends;
  bool moved = false;
  for (; !ends.empty() && !ends.front()->aborted; ends.pop_front()) {
    Transfer& end = *ends.front();
    if (!end.starts_after.reached()) {
      blockers.push_back(end.starts_after.stream);
      break;
    }
    const std::span bytes(end.bytes > 0 ? bytes_of(end) : nullptr, end.bytes);
    if (end.sends) meeting.send(end.peer, end.call, bytes);
    if (!end.sends && !meeting.receive(end.peer, end.call, bytes)) break;
    moved = end.done = true;
  }
  return moved;
}

Clique::Link& link_of(Clique& clique, int rank, const Transfer& end) {
  return clique.links[end.sends ? std::pair(rank, end.peer) : std::pair(end.peer, rank)];
}

/// Needs the machine's lock.
void connect(ncclComm& comm, const Transfer& end) {
  if (end.peer == comm.rank) return;
  const bool is_message = std::string_view(end.call) == "a message";
  Counts& counts = machine().counts;
  if (is_message && end.sends) {
    (end.peer / 8 == comm.rank / 8 ? counts.bytes_within_machine : counts.bytes_between_machines) +=
        static_cast<std::int64_t>(end.bytes);
  }
  const std::string name = is_message ? fmt::format("{} {}", end.sends, end.peer) : end.call;
  if (!comm.connections.insert(name).second) return;
  ++counts.nccl_connections;
  machine().memory.set_aside(comm.device, connection_bytes);
}

/// Adds a call to the thread's group, or runs it as a group of its own.
template <class Add>
ncclResult_t call(ncclComm_t comm, cudaStream_t stream, const Add& add) {
  if (comm->in_progress) return ncclInvalidArgument;
  ncclGroupStart();
  if (group.comm != nullptr && (group.comm != comm || group.operation.stream != stream)) {
    fault("an NCCL group over several communicators or streams is not simulated");
  }
  {
    const std::lock_guard lock(machine().mutex);
    ++machine().counts.nccl_calls;
  }
  group.comm = comm;
  group.operation.stream = stream;
  add([&](const Transfer& end) {
    if (end.peer < 0 || end.peer >= comm->clique->size)
      fault("{}: there is no rank {}", end.call, end.peer);
    group.operation.transfers.push_back(std::make_shared<Transfer>(end));
  });
  return ncclGroupEnd();
}

std::byte* at(const void* buffer, int index = 0, std::size_t bytes = 0) {
  return static_cast<std::byte*>(const_cast<void*>(buffer)) +
         (static_cast<std::size_t>(index) * bytes);  // NOLINT(*-const-cast)
}

void require_in_place_or_apart(const char* name, const void* part, const void* whole,
                               const ncclComm& comm, std::size_t bytes) {
  const bool overlaps =
      at(part, 1, bytes) > at(whole) && at(part) < at(whole, comm.clique->size, bytes);
  if (overlaps && at(part) != at(whole, comm.rank, bytes))
    fault("{}: the buffers overlap, but not in place", name);
}

/// As NCCL's ring does: starting after this rank, and rounding to the element type at every hop.
template <class T>
void reduce_around_ring(const std::vector<std::byte>& slices, ncclRedOp_t op, int rank, int ranks,
                        std::byte* result) {
  using Wide = std::conditional_t<std::is_class_v<T>, float, T>;
  const std::size_t bytes = slices.size() / static_cast<std::size_t>(ranks);
  for (std::size_t offset = 0; offset < bytes; offset += sizeof(T)) {
    T sum{};
    for (int hop = 1; hop <= ranks; ++hop) {
      T term{};
      std::memcpy(&term, at(slices.data(), (rank + hop) % ranks, bytes) + offset, sizeof(T));
      const auto [low, high] = std::minmax({static_cast<Wide>(sum), static_cast<Wide>(term)});
      auto next = static_cast<Wide>(static_cast<Wide>(sum) + static_cast<Wide>(term));
      if (op == ncclMin || op == ncclMax) next = op == ncclMin ? low : high;
      if (op == ncclAvg && hop == ranks) next = static_cast<Wide>(next / static_cast<Wide>(ranks));
      sum = hop == 1 ? term : T(next);
    }
    std::memcpy(result + offset, &sum, sizeof(T));
  }
}

/// Once the thread's group has brought the slices.
void reduce_afterwards(const std::shared_ptr<std::vector<std::byte>>& slices, ncclDataType_t type,
                       ncclRedOp_t op, int rank, int ranks, void* result) {
  if (op != ncclSum && op != ncclAvg && op != ncclMin && op != ncclMax)
    fault("NCCL operation {} is not simulated", static_cast<int>(op));
  group.operation.afterwards.emplace_back([=] {
    if (slices->empty()) return;
    std::byte* target =
        machine().memory.for_copy(result, slices->size() / static_cast<std::size_t>(ranks));
    with_type(type, [&]<class T>(T) { reduce_around_ring<T>(*slices, op, rank, ranks, target); });
  });
}

void count_end(Clique::Link& link, bool sends) {
  const std::int64_t before = std::exchange(link.lead, link.lead + (sends ? 1 : -1));
  machine().unmatched_ends += std::abs(link.lead) - std::abs(before);
}

/// Moves one end's link along, and says whether anything moved.
bool pass(Clique& clique, int rank, const Transfer& end, std::vector<Stream*>& blockers) {
  Clique::Link& link = link_of(clique, rank, end);
  const bool remote = clique.meeting && end.peer != rank;
  return remote ? pass_files(link, *clique.meeting, blockers) : pass_messages(link, blockers);
}

}  // namespace

void gpusim::put_on_stream(ncclComm& comm, const Batch& operation) {
  const std::lock_guard lock(machine().mutex);
  Stream& stream = stream_of(operation.stream);
  if (stream.device != comm.device) fault("an NCCL call is on a stream of another GPU");
  ++machine().counts.nccl_groups;
  for (const auto& end : operation.transfers) connect(comm, *end);
  if (settings().counts_only) return;
  machine().scheduler.push_wait(stream, comm.last_operation);
  auto& [last_comm, last_end] = machine().last_nccl[comm.device];
  if (has_implicit_order()) {
    machine().scheduler.push_wait(stream, last_end);
  } else if (last_comm != nullptr && last_comm != &comm && last_end.stream != &stream) {
    ++machine().counts.unordered_nccl_groups;
  }
  std::erase_if(comm.unfinished, [](const auto& end) { return end->done; });
  for (const auto& end : operation.transfers) {
    end->starts_after = stream.end();
    Clique::Link& link = link_of(*comm.clique, comm.rank, *end);
    (end->sends ? link.sends : link.receives).push_back(end);
    comm.unfinished.push_back(end);
    if (!comm.clique->meeting) count_end(link, end->sends);
  }
  machine().scheduler.push(
      stream, [operation, clique = comm.clique, rank = comm.rank](std::vector<Stream*>& blockers) {
        const auto& ends = operation.transfers;
        if (std::ranges::any_of(ends, &Transfer::aborted)) return Progress::finished;
        bool moved = false;
        for (const auto& end : ends) moved |= !end->done && pass(*clique, rank, *end, blockers);
        if (!std::ranges::all_of(ends, &Transfer::done))
          return moved ? Progress::some : Progress::none;
        for (const auto& work : operation.afterwards) work();
        return Progress::finished;
      });
  last_comm = &comm;
  last_end = comm.last_operation = stream.end();
}

ncclResult_t ncclGroupStart() {
  ++group.depth;
  return ncclSuccess;
}

/// On a non-blocking communicator nothing reaches the stream before the second poll.
ncclResult_t ncclGroupEnd() {
  if (group.depth == 0) return ncclInvalidUsage;
  if (--group.depth > 0) return ncclSuccess;
  const Group ended = std::exchange(group, {});
  if (ended.comm == nullptr) return ncclSuccess;
  if (ended.comm->blocking) {
    put_on_stream(*ended.comm, ended.operation);
    return ncclSuccess;
  }
  ended.comm->in_progress = [ended, polls = 0]() mutable {
    if (++polls == 2) put_on_stream(*ended.comm, ended.operation);
    return polls == 2;
  };
  return ncclInProgress;
}

ncclResult_t ncclSend(const void* sendbuff, size_t count, ncclDataType_t datatype, int peer,
                      ncclComm_t comm, cudaStream_t stream) {
  return call(comm, stream, [&](const auto& add) {
    add({"a message", peer, true, at(sendbuff), count * size_of(datatype)});
  });
}

ncclResult_t ncclRecv(void* recvbuff, size_t count, ncclDataType_t datatype, int peer,
                      ncclComm_t comm, cudaStream_t stream) {
  return call(comm, stream, [&](const auto& add) {
    add({"a message", peer, false, recvbuff, count * size_of(datatype)});
  });
}

ncclResult_t ncclBroadcast(const void* sendbuff, void* recvbuff, size_t count,
                           ncclDataType_t datatype, int root, ncclComm_t comm,
                           cudaStream_t stream) {
  const std::size_t bytes = count * size_of(datatype);
  return call(comm, stream, [&](const auto& add) {
    for (int peer = 0; comm->rank == root && peer < comm->clique->size; ++peer)
      add({"ncclBroadcast", peer, true, at(sendbuff), bytes});
    add({"ncclBroadcast", root, false, recvbuff, bytes});
  });
}

ncclResult_t ncclBcast(void* buff, size_t count, ncclDataType_t datatype, int root, ncclComm_t comm,
                       cudaStream_t stream) {
  return ncclBroadcast(buff, buff, count, datatype, root, comm, stream);
}

ncclResult_t ncclAllGather(const void* sendbuff, void* recvbuff, size_t sendcount,
                           ncclDataType_t datatype, ncclComm_t comm, cudaStream_t stream) {
  const std::size_t bytes = sendcount * size_of(datatype);
  require_in_place_or_apart("ncclAllGather", sendbuff, recvbuff, *comm, bytes);
  return call(comm, stream, [&](const auto& add) {
    for (int peer = 0; peer < comm->clique->size; ++peer) {
      add({"ncclAllGather", peer, true, at(sendbuff), bytes});
      add({"ncclAllGather", peer, false, at(recvbuff, peer, bytes), bytes});
    }
  });
}

ncclResult_t ncclAllReduce(const void* sendbuff, void* recvbuff, size_t count,
                           ncclDataType_t datatype, ncclRedOp_t op, ncclComm_t comm,
                           cudaStream_t stream) {
  const std::size_t bytes = count * size_of(datatype);
  const int ranks = comm->clique->size;
  const auto terms =
      std::make_shared<std::vector<std::byte>>(bytes * static_cast<std::size_t>(ranks));
  return call(comm, stream, [&](const auto& add) {
    for (int peer = 0; peer < ranks; ++peer) {
      add({"ncclAllReduce", peer, true, at(sendbuff), bytes});
      add({"ncclAllReduce", peer, false, at(terms->data(), peer, bytes), bytes, true});
    }
    reduce_afterwards(terms, datatype, op, 0, ranks, recvbuff);
  });
}

ncclResult_t ncclReduceScatter(const void* sendbuff, void* recvbuff, size_t recvcount,
                               ncclDataType_t datatype, ncclRedOp_t op, ncclComm_t comm,
                               cudaStream_t stream) {
  const std::size_t bytes = recvcount * size_of(datatype);
  require_in_place_or_apart("ncclReduceScatter", recvbuff, sendbuff, *comm, bytes);
  const int ranks = comm->clique->size;
  const auto slices =
      std::make_shared<std::vector<std::byte>>(bytes * static_cast<std::size_t>(ranks));
  return call(comm, stream, [&](const auto& add) {
    for (int peer = 0; peer < ranks; ++peer) {
      add({"ncclReduceScatter", peer, true, at(sendbuff, peer, bytes), bytes});
      add({"ncclReduceScatter", peer, false, at(slices->data(), peer, bytes), bytes, true});
    }
    reduce_afterwards(slices, datatype, op, comm->rank, ranks, recvbuff);
  });
}
