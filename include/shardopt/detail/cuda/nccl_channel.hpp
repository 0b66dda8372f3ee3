#pragma once

#include <nccl.h>

#include <algorithm>
#include <cstddef>
#include <cstdint>
#include <cstring>
#include <exception>
#include <functional>
#include <memory>
#include <optional>
#include <span>
#include <string>
#include <string_view>
#include <thread>
#include <utility>
#include <vector>

#include "shardopt/detail/cpu/cores.hpp"
#include "shardopt/detail/cuda/gpu_connector.hpp"
#include "shardopt/detail/cuda/nccl_transport.hpp"
#include "shardopt/detail/formatted.hpp"
#include "shardopt/detail/transport/failure_text.hpp"

namespace shardopt::detail::gpu {

/// A group with nothing but NCCL. The ranks cannot watch each other's calls, so they compare a
/// digest of them before each host collective, which includes every step. A stall, or another
/// rank's failure, shows only as a timeout.
class NcclChannel final : public Channel, public Connector {
 public:
  /// Collective. Splits its own communicator off `borrowed`, and does not use that again.
  explicit NcclChannel(ncclComm_t borrowed)
      : Channel(ask(ncclCommUserRank, borrowed), ask(ncclCommCount, borrowed)),
        device_(DeviceKind::cuda, ask(ncclCommCuDevice, borrowed), nullptr, nullptr),
        records_(static_cast<std::size_t>(size())) {
    const OnDevice current(device_.index());
    check(cudaGetDeviceCount(&gpus_), "cudaGetDeviceCount");
    stream_ = make_stream(true);
    done_ = make_event();
    on_host_ = allocate(Space::host, capacity());
    on_device_ = allocate(Space::device, capacity());
    nccl_.emplace([&] { return split(borrowed); }, device_.index(), *this);
  }

  ~NcclChannel() override {
    if (std::uncaught_exceptions() > exceptions_ || failed_) return;
    try {
      barrier(Call::departure());
      nccl_->finalize();
    } catch (...) {  // NOLINT(bugprone-empty-catch): the other ranks report it
    }
  }

  [[nodiscard]] int cores() const override {
    return std::max(1, usable_cores() / std::min(size(), gpus_));
  }
  std::uint64_t agreed() override { return agreed_; }
  void wake() override {}

  void fail(std::string_view message) override {
    if (!std::exchange(failed_, true)) failure_.set(message);
    if (nccl_) nccl_->relay_failure();
  }
  [[nodiscard]] bool failed() override { return failed_; }

  void barrier(const Call& call) override {
    throw_if_failed();
    announce(call);
    const Record mine{digest_, call};
    gather(std::as_bytes(std::span(&mine, 1)), std::as_writable_bytes(std::span(records_)));
    for (int other = 1; other < size(); ++other) {
      const Record& theirs = records_[static_cast<std::size_t>(other)];
      if (theirs.call != records_[0].call)
        fail(describe_mismatch(0, records_[0].call, other, theirs.call));
      if (theirs.digest != records_[0].digest) {
        fail(formatted(
            "the ranks disagree: ranks 0 and {} opened or ended different leases before they {}",
            other, call.describe()));
      }
    }
    throw_if_failed();
    agreed_ = announced();
  }

  void all_gather(const Call& call, std::span<const std::byte> mine,
                  std::span<std::byte> all) override {
    barrier(call);
    gather(mine, all);
  }

  void broadcast(const Call& call, std::span<std::byte> bytes, int root) override {
    barrier(call);
    Extent{0, std::ssize(bytes)}.in_chunks(capacity(), [&](Extent part) {
      const auto count = static_cast<std::size_t>(part.size());
      if (rank() == root) std::memcpy(on_host_.get(), bytes.data() + part.begin, count);
      round_trip(count, [&](ncclComm_t comm) {
        check(ncclBroadcast(on_device_.get(), on_device_.get(), count, ncclUint8, root, comm,
                            stream_.get()),
              "ncclBroadcast");
      });
      std::memcpy(bytes.data() + part.begin, on_host_.get(), count);
    });
  }

  [[nodiscard]] Topology topology(const Options& options) const override {
    require_group_device(device_, options);
    return {DeviceKind::cuda, TransportKind::nccl};
  }

  std::shared_ptr<Transport> connect(const Call& call, Backend& backend,
                                     const TransportNeeds& needs) override {
    return NcclTransport::connect(call, *this, *nccl_, backend, needs);
  }

 private:
  struct Record {
    std::size_t digest = 0;
    Call call;
  };

  static int ask(ncclResult_t (*query)(ncclComm_t, int*), ncclComm_t comm) {
    if (comm == nullptr) detail::fail("cuda::Group: the communicator is null");
    int answer = 0;
    check(query(comm, &answer), "querying the trainer's communicator");
    return answer;
  }

  /// NCCL runs a split in the parent's mode. Only aborting the parent could time it out, and that
  /// is the trainer's to do.
  [[nodiscard]] ncclComm_t split(ncclComm_t parent) const {
    ncclConfig_t config = non_blocking_config();
    ncclComm_t child = nullptr;
    check(ncclCommSplit(parent, 0, rank(), &child, &config), "ncclCommSplit");
    while (state_of(parent) == ncclInProgress) std::this_thread::sleep_for(poll_interval);
    check(state_of(parent), "ncclCommSplit");
    return child;
  }

  [[nodiscard]] std::int64_t capacity() const {
    return std::max<std::int64_t>(std::int64_t{256} << 10U, size() * std::int64_t{sizeof(Record)});
  }

  /// Takes the staging buffer's first bytes to the device, through `call` and back.
  template <class NcclCall>
  void round_trip(std::size_t bytes, const NcclCall& call) {
    const OnDevice current(device_.index());
    check(
        cudaMemcpyAsync(on_device_.get(), on_host_.get(), bytes, cudaMemcpyDefault, stream_.get()),
        "cudaMemcpyAsync");
    nccl_->enqueue(stream_.get(), call);
    check(
        cudaMemcpyAsync(on_host_.get(), on_device_.get(), bytes, cudaMemcpyDefault, stream_.get()),
        "cudaMemcpyAsync");
    check(cudaEventRecord(native(done_), stream_.get()), "cudaEventRecord");
    nccl_->synchronize(done_);
  }

  void gather(std::span<const std::byte> mine, std::span<std::byte> all) {
    Extent{0, std::ssize(mine)}.in_chunks(capacity() / size(), [&](Extent part) {
      const auto count = static_cast<std::size_t>(part.size());
      const std::int64_t own = rank() * part.size();
      std::memcpy(on_host_.get() + own, mine.data() + part.begin, count);
      round_trip(count * records_.size(), [&](ncclComm_t comm) {
        check(ncclAllGather(on_device_.get() + own, on_device_.get(), count, ncclUint8, comm,
                            stream_.get()),
              "ncclAllGather");
      });
      for (int from = 0; from < size(); ++from) {
        std::memcpy(all.data() + (from * std::ssize(mine)) + part.begin,
                    on_host_.get() + (from * part.size()), count);
      }
    });
  }

  void post(const Call& call) override {
    digest_ = (digest_ * 1099511628211U) ^ std::hash<std::string_view>()(call.identity());
  }

  std::uint64_t wakeups() override { return 0; }
  void sleep(std::uint64_t /*seen*/, Clock::time_point deadline) override {
    std::this_thread::sleep_until(deadline);
  }
  std::string describe_laggards() override {
    return "NCCL. Another rank has stopped, failed or made a different call";
  }
  std::string report_failure() override { return failure_.get(); }

  Device device_;
  int gpus_ = 1;
  int exceptions_ = std::uncaught_exceptions();
  std::size_t digest_ = 0;
  std::uint64_t agreed_ = 0;
  bool failed_ = false;
  FailureText failure_;
  std::vector<Record> records_;
  OwnedStream stream_;
  Event done_;
  Allocation on_host_;
  Allocation on_device_;
  /// Last, so that it aborts before the buffers are freed: cudaFree waits for the GPU.
  std::optional<Communicator> nccl_;
};

}  // namespace shardopt::detail::gpu
