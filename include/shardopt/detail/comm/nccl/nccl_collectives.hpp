#pragma once

#include <nccl.h>

#include <algorithm>
#include <array>
#include <cstddef>
#include <cstdint>
#include <memory>
#include <span>
#include <string>
#include <vector>

#include "shardopt/detail/comm/collectives.hpp"
#include "shardopt/detail/comm/nccl/communicator.hpp"
#include "shardopt/detail/comm/reduce_pipeline.hpp"
#include "shardopt/detail/comm/together.hpp"
#include "shardopt/detail/device/cuda/cuda_context.hpp"

namespace shardopt::detail::gpu {

/// NCCL's calls go on Stream::network as they are started, and the sums on Stream::transfer. No
/// other rank reads this one's memory, so a transfer's input is free once this rank is done with
/// it.
class NcclCollectives final : public Collectives {
 public:
  /// Collective.
  static std::shared_ptr<Collectives> connect(const Call& call, ProcessGroup& group,
                                              Communicator& nccl, DeviceContext& device,
                                              const CollectivesSpec& spec) {
    std::shared_ptr<NcclCollectives> made;
    allocate_together(group, call, [&] {
      made =
          std::make_shared<NcclCollectives>(group, nccl, dynamic_cast<CudaContext&>(device), spec);
    });
    for (const Scope scope : {Scope::shard_group, Scope::replicas}) {
      nccl.add(call, made->team(scope));
      group.failing_together([&] { nccl.counting_memory([&] { made->warm_up(spec, scope); }); });
    }
    return made;
  }

  NcclCollectives(ProcessGroup& group, Communicator& nccl, CudaContext& device,
                  const CollectivesSpec& spec)
      : Collectives(nccl.adopt(device.allocate(Space::device, spec.shared_bytes))),
        group_(group),
        nccl_(nccl),
        device_(device),
        stream_(device.of(Stream::network)),
        native_(spec.reduction == Reduction::native),
        place_(group.rank(), group.size(), spec.shard_size),
        ready_(device.make_event()),
        done_(2 * spec.max_transfers) {
    if (!native_ && std::max(place_.shard_size, place_.replicas) > max_exact_ranks) {
      fail(
          "Reduction::exact serves up to {0} shard groups of up to {0} ranks, and there are {1} of "
          "{2}. Change shard_size, or use Reduction::native",
          max_exact_ranks, place_.replicas, place_.shard_size);
    }
    for (const Scope scope : {Scope::shard_group, Scope::replicas}) {
      pipelines_.emplace_back(
          team(scope).member, team(scope).size, spec.staging_of(scope), memory(), device,
          [this, scope](std::span<const Message> messages) { exchange(scope, messages); });
    }
    for (Event& event : done_) event = device.make_event();
    group_.attach(*this);
  }
  ~NcclCollectives() override { group_.detach(*this); }

  Work start(const ReduceScatter& transfer, Stream producer) override {
    device_.record(ready_, producer);
    native_ ? sum_natively(transfer) : pipeline(transfer.scope).start(transfer, ready_);
    return ends_on(Stream::transfer, reductions_);
  }

  Work start(const AllGather& transfer, Stream producer) override {
    device_.record(ready_, producer);
    device_.wait(Stream::network, ready_);
    all_gather(transfer);
    return ends_on(Stream::network, others_);
  }

  Work start(const AllToAll& transfer, Stream producer) override {
    device_.record(ready_, producer);
    device_.wait(Stream::network, ready_);
    for (const auto& [sender, receiver, source, target, bytes] : transfer.parts) {
      if (sender == receiver)
        device_.copy(memory() + target, memory() + source, bytes, Stream::network);
    }
    nccl_.enqueue(stream_, [&](ncclComm_t comm) {
      for (const auto& [sender, receiver, source, target, bytes] : transfer.parts) {
        if (receiver != group_.rank())
          post(comm, {Message::Direction::send, memory() + source, bytes, receiver});
        if (sender != group_.rank())
          post(comm, {Message::Direction::receive, memory() + target, bytes, sender});
      }
    });
    return ends_on(Stream::network, others_);
  }

  /// NCCL would also join the parts of two different tensors.
  void await_result(Work work, Stream consumer) override {
    group_.await_agreement(work.calls);
    await_release(work, consumer);
  }
  void await_release(Work work, Stream writer) override {
    if (work.number != 0) device_.wait(writer, done_[work.number % done_.size()]);
  }

  void drain() override {
    group_.failing_together([&] {
      for (ReducePipeline& each : pipelines_) each.flush();
    });
  }
  void synchronize() override {
    drain();
    nccl_.synchronize(device_.join());
  }
  void progress() override { nccl_.relay_failure(); }

  /// It must not drain, since the other ranks may not. If they have stopped, NCCL is aborted.
  void close() override { nccl_.synchronize(device_.join()); }

  [[nodiscard]] Range members_in(int source, Scope scope) const override {
    return native_ ? Range{0, team(scope).size}
                   : pipelines_[static_cast<std::size_t>(scope)].ranks_in(source);
  }

 private:
  [[nodiscard]] Team team(Scope scope) const { return place_.team(scope); }
  [[nodiscard]] bool has_no_communicator(Scope scope) const {
    return team(scope).size == 1 && group_.size() > 1;
  }
  ReducePipeline& pipeline(Scope scope) { return pipelines_[static_cast<std::size_t>(scope)]; }
  /// Reductions have the odd numbers, and the others the even. So a later transfer that takes an
  /// event over ends later on the same stream.
  Work ends_on(Stream stream, std::uint64_t& last) {
    last += 2;
    device_.record(done_[last % done_.size()], stream);
    return {last, group_.announced()};
  }

  /// NCCL connects a pair of ranks, and each algorithm of a collective, at its first use. That
  /// allocates, which must not wait for the backward pass, when memory is fullest.
  void warm_up(const CollectivesSpec& spec, Scope scope) {
    constexpr std::int64_t past_last_algorithm = std::int64_t{256} << 20U;
    const Team ranks = team(scope);
    const std::int64_t most = std::min(spec.shared_bytes, past_last_algorithm) / ranks.size;
    if (most < alignment || ranks.size == 1) return;
    pipeline(scope).greet_peers();
    const DType type = spec.staging_of(scope).type;
    for (std::int64_t bytes = most / alignment * alignment; bytes > 0;
         bytes = bytes / 8 / alignment * alignment) {
      all_gather({memory() + (ranks.member * bytes), memory(), bytes, scope});
      if (native_) reduce_scatter({memory(), type, bytes / size_of(type), 0, nullptr, scope});
    }
    require_faithful_links(scope);
  }

  /// NCCL trusts a driver that claims peer access, and on some systems that moves wrong data.
  void require_faithful_links(Scope scope) {
    const Team ranks = team(scope);
    const auto mark = [](std::int64_t rank) { return static_cast<std::byte>(1 + (rank % 255)); };
    std::vector<std::byte> all(static_cast<std::size_t>(ranks.size * alignment));
    std::byte* own = memory() + (ranks.member * alignment);
    device_.fill(own, mark(ranks.member), alignment, Stream::network);
    all_gather({own, memory(), alignment, scope});
    synchronize();
    device_.copy(all.data(), memory(), std::ssize(all), Stream::network);
    device_.fill(memory(), std::byte{0}, std::ssize(all), Stream::network);
    synchronize();
    for (std::int64_t at = 0; const std::byte got : all) {
      if (const std::int64_t from = at++ / alignment; got != mark(from)) {
        fail<DeviceError>(
            "NCCL brought wrong data from rank {}. Peer access may be broken on this system: set "
            "NCCL_P2P_DISABLE=1",
            group_.world_rank(ranks.rank_of(static_cast<int>(from))));
      }
    }
  }

  void all_gather(const AllGather& transfer) {
    if (has_no_communicator(transfer.scope)) {
      if (transfer.shard != transfer.whole)
        device_.copy(transfer.whole, transfer.shard, transfer.shard_bytes, Stream::network);
      return;
    }
    nccl_.enqueue(stream_, team(transfer.scope), [&](ncclComm_t comm) {
      check(ncclAllGather(transfer.shard, transfer.whole,
                          static_cast<std::size_t>(transfer.shard_bytes), ncclUint8, comm, stream_),
            "ncclAllGather");
    });
  }

  void post(ncclComm_t comm, const Message& message) {
    const auto bytes = static_cast<std::size_t>(message.bytes);
    message.direction == Message::Direction::send
        ? check(ncclSend(message.data, bytes, ncclUint8, message.peer, comm, stream_), "ncclSend")
        : check(ncclRecv(message.data, bytes, ncclUint8, message.peer, comm, stream_), "ncclRecv");
  }

  void exchange(Scope scope, std::span<const Message> messages) {
    nccl_.enqueue(stream_, team(scope), [&](ncclComm_t comm) {
      for (const Message& message : messages) post(comm, message);
    });
  }

  /// In place, and in the wire type. Returns this rank's part.
  const void* reduce_scatter(const ReduceScatter& transfer) {
    const Team ranks = team(transfer.scope);
    std::byte* mine =
        transfer.whole + (ranks.member * transfer.shard_elements * size_of(transfer.type));
    if (has_no_communicator(transfer.scope)) return mine;
    const ncclDataType_t narrow = transfer.type == DType::fp16 ? ncclFloat16 : ncclBfloat16;
    nccl_.enqueue(stream_, ranks, [&](ncclComm_t comm) {
      check(ncclReduceScatter(
                transfer.whole, mine, static_cast<std::size_t>(transfer.shard_elements),
                transfer.type == DType::fp32 ? ncclFloat32 : narrow, ncclSum, comm, stream_),
            "ncclReduceScatter");
    });
    return mine;
  }

  /// The fused kernel accumulates NCCL's sum as a single source.
  void sum_natively(const ReduceScatter& transfer) {
    device_.wait(Stream::network, ready_);
    const void* source = reduce_scatter(transfer);
    device_.record(ready_, Stream::network);
    device_.wait(Stream::transfer, ready_);
    transfer.sink->receive(transfer.segment, {0, transfer.shard_elements},
                           {&source, 1, transfer.type});
  }

  ProcessGroup& group_;
  Communicator& nccl_;
  CudaContext& device_;
  cudaStream_t stream_;
  bool native_;
  Coordinates place_;
  /// By scope.
  std::vector<ReducePipeline> pipelines_;
  Event ready_;
  std::vector<Event> done_;
  std::uint64_t others_ = 0;
  std::uint64_t reductions_ = 1;
};

}  // namespace shardopt::detail::gpu
