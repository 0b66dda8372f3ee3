#pragma once

#include <nccl.h>

#include <cstddef>
#include <cstdint>
#include <memory>
#include <string>
#include <vector>

#include "shardopt/detail/cuda/communicator.hpp"
#include "shardopt/detail/cuda/cuda_backend.hpp"
#include "shardopt/detail/transport/exchange.hpp"
#include "shardopt/detail/transport/together.hpp"
#include "shardopt/detail/transport/transport.hpp"

namespace shardopt::detail::gpu {

/// Everything goes on Stream::transfer as it is started. No other rank reads this one's memory, so
/// a transfer's input is free as soon as its result is there.
class NcclTransport final : public Transport {
 public:
  /// Collective.
  static std::shared_ptr<Transport> connect(const Call& call, Channel& channel, Communicator& nccl,
                                            Backend& backend, const TransportNeeds& needs) {
    std::shared_ptr<Transport> transport;
    allocate_together(channel, call, [&] {
      transport = std::make_shared<NcclTransport>(channel, nccl,
                                                  dynamic_cast<CudaBackend&>(backend), needs);
    });
    return transport;
  }

  NcclTransport(Channel& channel, Communicator& nccl, CudaBackend& backend,
                const TransportNeeds& needs)
      : channel_(channel),
        nccl_(nccl),
        backend_(backend),
        stream_(backend.of(Stream::transfer)),
        native_(needs.reduction == Reduction::native),
        memory_(backend.allocate(Space::device, needs.shared_bytes)),
        exchange_(channel.rank(), channel.size(), needs.staging, memory_.get()),
        ready_(backend.make_event()),
        done_(needs.max_transfers) {
    if (!native_ && channel.size() > max_sources * ranks_per_run) {
      fail("Reduction::exact serves up to {} ranks, and there are {}. Use Reduction::native",
           max_sources * ranks_per_run, channel.size());
    }
    for (Event& event : done_) event = backend.make_event();
    channel_.attach(*this);
  }
  ~NcclTransport() override { channel_.detach(*this); }

  std::byte* memory() override { return memory_.get(); }

  Ticket start(const ReduceScatter& transfer, Stream producer) override {
    return ordered_after(producer,
                         [&] { native_ ? sum_in_nccl(transfer) : sum_exactly(transfer); });
  }

  Ticket start(const AllGather& transfer, Stream producer) override {
    return ordered_after(producer, [&] {
      nccl_.enqueue(stream_, [&](ncclComm_t comm) {
        check(
            ncclAllGather(transfer.shard, transfer.whole,
                          static_cast<std::size_t>(transfer.shard_bytes), ncclUint8, comm, stream_),
            "ncclAllGather");
      });
    });
  }

  void await_result(Ticket ticket, Stream consumer) override {
    // A later transfer may have taken the event over, but that one ends later on the same stream.
    if (ticket.number != 0) backend_.wait(consumer, done_[ticket.number % done_.size()]);
  }
  void await_release(Ticket ticket, Stream writer) override { await_result(ticket, writer); }

  void drain() override {}
  void synchronize() override { nccl_.synchronize(backend_.join()); }
  void progress() override { nccl_.relay_failure(); }

  void close() override {
    try {
      synchronize();
    } catch (const Error&) {
      backend_.synchronize();  // NCCL has been aborted, so this ends.
      throw;
    }
  }

  [[nodiscard]] std::string describe_source(int source) const override {
    return native_ ? "on some rank, or in NCCL's sum" : exchange_.describe_source(source);
  }

 private:
  template <class Work>
  Ticket ordered_after(Stream producer, const Work& work) {
    backend_.record(ready_, producer);
    backend_.wait(Stream::transfer, ready_);
    work();
    backend_.record(done_[++started_ % done_.size()], Stream::transfer);
    return {started_};
  }

  void sum_exactly(const ReduceScatter& transfer) {
    Extent{0, transfer.shard_elements}.in_chunks(exchange_.chunk(), [&](Extent part) {
      send(exchange_.slices(transfer, part));
      exchange_.sum_slices(transfer, part, backend_);
      send(exchange_.partial_sums(part));
      exchange_.deliver(transfer, part);
    });
  }

  void send(const std::vector<Message>& messages) {
    if (messages.empty()) return;
    nccl_.enqueue(stream_, [&](ncclComm_t comm) {
      for (const Message& message : messages) {
        const auto bytes = static_cast<std::size_t>(message.bytes);
        message.direction == Message::Direction::send
            ? check(ncclSend(message.data, bytes, ncclUint8, message.peer, comm, stream_),
                    "ncclSend")
            : check(ncclRecv(message.data, bytes, ncclUint8, message.peer, comm, stream_),
                    "ncclRecv");
      }
    });
  }

  /// In place, and in the wire type. The fused kernel then accumulates it as a single source.
  void sum_in_nccl(const ReduceScatter& transfer) {
    std::byte* mine =
        transfer.whole + (channel_.rank() * transfer.shard_elements * size_of(transfer.type));
    const ncclDataType_t narrow = transfer.type == DType::fp16 ? ncclFloat16 : ncclBfloat16;
    nccl_.enqueue(stream_, [&](ncclComm_t comm) {
      check(ncclReduceScatter(
                transfer.whole, mine, static_cast<std::size_t>(transfer.shard_elements),
                transfer.type == DType::fp32 ? ncclFloat32 : narrow, ncclSum, comm, stream_),
            "ncclReduceScatter");
    });
    const void* source = mine;
    transfer.sink->receive(transfer.unit, {0, transfer.shard_elements},
                           {&source, 1, transfer.type});
  }

  Channel& channel_;
  Communicator& nccl_;
  CudaBackend& backend_;
  cudaStream_t stream_;
  bool native_;
  Allocation memory_;
  Exchange exchange_;
  Event ready_;
  std::vector<Event> done_;
  std::uint64_t started_ = 0;
};

}  // namespace shardopt::detail::gpu
