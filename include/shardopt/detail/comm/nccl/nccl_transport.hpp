#pragma once

#include <nccl.h>

#include <algorithm>
#include <array>
#include <chrono>
#include <cstddef>
#include <cstdint>
#include <cstring>
#include <future>
#include <memory>
#include <optional>
#include <span>
#include <thread>
#include <utility>
#include <vector>

#include "shardopt/detail/comm/nccl/communicator.hpp"
#include "shardopt/detail/device/cpu/cores.hpp"

namespace shardopt::detail::gpu {

/// Ranks that have nothing but NCCL. Their calls are compared on a communicator of its own, so that
/// no comparison queues behind a tensor. It has no notices, so another rank's failure shows only as
/// a timeout, and no rank can act alone.
class NcclTransport final : public AsyncTransport {
 public:
  /// Collective. Uses `borrowed` once. A communicator that is split off may share its abort flag,
  /// and aborting that would end the trainer's calls.
  static std::shared_ptr<ProcessGroup> make_group(ncclComm_t borrowed,
                                                  std::chrono::duration<double> timeout) {
    const int size = ask(ncclCommCount, borrowed);
    int gpus = 1;
    check(cudaGetDeviceCount(&gpus), "cudaGetDeviceCount");
    const Placement placement{.rank = ask(ncclCommUserRank, borrowed),
                              .size = size,
                              .kind = TransportKind::nccl,
                              .cores = usable_cores() / std::min(size, gpus)};
    const int gpu = ask(ncclCommCuDevice, borrowed);
    auto group = std::make_shared<ProcessGroup>(std::make_unique<NcclTransport>(placement, gpu));
    group->set_timeout(timeout);
    group->note(Call("cuda::Group"));
    // NCCL may block while it connects the ranks, and only the trainer may abort its communicator.
    std::packaged_task task([=] { return share_new_id(borrowed, placement.rank, gpu); });
    std::future id = task.get_future();
    std::thread(std::move(task)).detach();
    group->wait_until([&] { return id.wait_for(poll_interval) == std::future_status::ready; });
    of(*group).nccl_.emplace(id.get(), gpu, *group);
    return group;
  }

  static NcclTransport& of(const ProcessGroup& group) {
    return static_cast<NcclTransport&>(group.transport());
  }

  NcclTransport(const Placement& the_placement, int the_gpu)
      : AsyncTransport(the_placement), gpu(the_gpu) {
    const OnDevice current(gpu);
    stream_ = make_stream(true);
    for (Round& round : rounds_) round.done = make_event();
    on_host_ = allocate(Space::host, std::ssize(rounds_) * round_bytes());
    on_device_ = allocate(Space::device, round_bytes());
  }

  const int gpu;
  [[nodiscard]] std::int64_t nccl_bytes() const { return nccl_ ? nccl_->bytes() : 0; }

  Request start_merge(const CallRange& calls) override {
    constexpr std::int64_t size = sizeof calls.least;
    start_gather(std::as_bytes(std::span(&calls.least, 1)), placement.rank * size,
                 placement.size * size);
    rounds_[started_ % rounds_.size()].is_merge = true;
    return started_;
  }

  /// As a sum with zeros, which needs no table of the ranks' ranges.
  Request start_gather(std::span<const std::byte> mine, std::int64_t offset,
                       std::int64_t size) override {
    const OnDevice current(gpu);
    const auto count = static_cast<std::size_t>(size);
    const auto copy = [&](std::byte* target, const std::byte* source) {
      check(cudaMemcpyAsync(target, source, count, cudaMemcpyDefault, stream_.get()),
            "cudaMemcpyAsync");
    };
    std::byte* staged = staging_of(++started_);
    std::fill_n(staged, count, std::byte{0});
    std::ranges::copy(mine, staged + offset);
    copy(on_device_.get(), staged);
    nccl_.value().enqueue(stream_.get(), [&](ncclComm_t comm) {
      check(ncclAllReduce(on_device_.get(), on_device_.get(), count, ncclUint8, ncclSum, comm,
                          stream_.get()),
            "ncclAllReduce");
    });
    copy(staged, on_device_.get());
    Round& round = rounds_[started_ % rounds_.size()];
    round.is_merge = false;
    check(cudaEventRecord(native(round.done), stream_.get()), "cudaEventRecord");
    return started_;
  }

  bool test(Request request, std::span<std::byte> result) override {
    const Round& round = rounds_[request % rounds_.size()];
    // An abort also lets the event happen.
    if (!has_happened(round.done) || !nccl_.value().is_sound()) return false;
    if (!round.is_merge)
      return std::memcpy(result.data(), staging_of(request), result.size()), true;
    const auto* entries = reinterpret_cast<const CallRange::Entry*>(staging_of(request));
    CallRange calls{entries[0], entries[0]};
    for (int rank = 1; rank < placement.size; ++rank) calls.merge({entries[rank], entries[rank]});
    std::memcpy(result.data(), &calls, sizeof calls);
    return true;
  }
  [[nodiscard]] std::uint64_t most_merges() const override { return rounds_.size(); }

  void tell(const Notice& notice, std::span<const std::byte> /*payload*/) override {
    if (notice.kind == Notice::Kind::abort && nccl_) nccl_->abort();
  }

  std::shared_ptr<Collectives> connect(ProcessGroup& /*group*/, const Call& /*call*/,
                                       DeviceContext& /*device*/,
                                       const CollectivesSpec& /*spec*/) override {
    fail("these ranks have only NCCL, which cannot move host memory");
  }

  std::shared_ptr<ProcessGroup> split(ProcessGroup& group, const Call& call,
                                      const std::vector<int>& members) override {
    Placement its = placement;
    its.rank = group.place_in(members);
    its.size = static_cast<int>(members.size());
    auto child = group.make_child(std::make_unique<NcclTransport>(its, gpu), members);
    group.join(*child);
    of(*child).nccl_.emplace(share_id(group, call, gpu, members.front()), gpu, *child);
    return child;
  }

  void finish(ProcessGroup& /*group*/) override { nccl_.value().finalize(); }
  /// The copies of a round that was aborted still use the buffers.
  void close() noexcept override {
    nccl_.reset();
    cudaStreamSynchronize(stream_.get());
  }

 private:
  struct Round {
    Event done;
    bool is_merge = false;
  };

  static int ask(ncclResult_t (*query)(ncclComm_t, int*), ncclComm_t comm) {
    if (comm == nullptr) fail("cuda::Group: the communicator is null");
    int answer = 0;
    check(query(comm, &answer), "querying the trainer's communicator");
    return answer;
  }

  static ncclUniqueId share_new_id(ncclComm_t borrowed, int rank, int gpu) {
    const OnDevice current(gpu);
    const OwnedStream stream = make_stream(true);
    ncclUniqueId id{};
    const Allocation room = allocate(Space::device, sizeof id);
    if (rank == 0) check(ncclGetUniqueId(&id), "ncclGetUniqueId");
    const auto copy = [&](void* target, const void* source) {
      check(cudaMemcpyAsync(target, source, sizeof id, cudaMemcpyDefault, stream.get()),
            "cudaMemcpyAsync");
      check(cudaStreamSynchronize(stream.get()), "cudaStreamSynchronize");
    };
    copy(room.get(), &id);
    check(ncclBroadcast(room.get(), room.get(), sizeof id, ncclUint8, 0, borrowed, stream.get()),
          "ncclBroadcast");
    while (state_of(borrowed) == ncclInProgress) std::this_thread::sleep_for(poll_interval);
    check(state_of(borrowed), "ncclBroadcast");
    copy(&id, room.get());
    return id;
  }

  [[nodiscard]] std::int64_t round_bytes() const {
    return std::max(max_gather_bytes, placement.size * std::int64_t{sizeof(CallRange::Entry)});
  }
  [[nodiscard]] std::byte* staging_of(Request request) const {
    return on_host_.get() + (static_cast<std::int64_t>(request % rounds_.size()) * round_bytes());
  }

  Request started_ = 0;
  std::array<Round, 8> rounds_;
  OwnedStream stream_;
  Allocation on_host_;
  Allocation on_device_;
  /// Last, so that it aborts before the buffers are freed: cudaFree waits for the GPU.
  std::optional<Communicator> nccl_;
};

}  // namespace shardopt::detail::gpu
