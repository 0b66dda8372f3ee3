#pragma once

#include <algorithm>
#include <array>
#include <cstdint>
#include <cstdlib>
#include <cstring>
#include <exception>
#include <functional>
#include <memory>
#include <span>
#include <string_view>
#include <utility>
#include <vector>

#include "shardopt/detail/base/leak.hpp"
#include "shardopt/detail/device/cuda/peer_access.hpp"
#include "shardopt/detail/device/cuda/runtime_calls.hpp"
#include "shardopt/group.hpp"

#ifdef SHARDOPT_WITH_NCCL
#include "shardopt/detail/comm/nccl/nccl_collectives.hpp"
#include "shardopt/detail/comm/nccl/nccl_transport.hpp"
#endif

namespace shardopt::detail::gpu {

#ifdef SHARDOPT_WITH_NCCL
constexpr bool has_nccl = true;
#else
constexpr bool has_nccl = false;
#endif

inline void require_group_device(const Device& of_group, const Options& options) {
  if (options.device == of_group) return;
  fail("Options::device is {}, but this rank's cuda::Group is on {}", to_string(options.device),
       to_string(of_group));
}

/// Chooses between peer reads and NCCL for GPUs whose ranks meet in a host group.
class GpuConnector final : public Connector {
 public:
  /// Collective.
  GpuConnector(Group host, const Device& device, bool allow_peer_reads)
      : host_(std::move(host)), device_(device), allow_peer_reads_(allow_peer_reads) {
    if (device.kind() != DeviceKind::cuda)
      fail("cuda::Group: the device is the CPU. Use cuda::device");
    const std::vector<int> gpus = from_all_ranks(device.index());
    const bool threads = host_topology().transport == TransportKind::threads;
    bool can_read = false;
    host_.process_group()->failing_together([&] {
      const auto reads = [&](int peer) { return reads_faithfully(device.index(), peer); };
      can_read = threads && allow_peer_reads && std::ranges::all_of(gpus, reads);
    });
    peer_reads_ = std::ranges::count(from_all_ranks(can_read ? 1 : 0), 0) == 0;
    const bool shares = threads && std::ranges::count(gpus, device.index()) > 1;
    gpu_is_shared_ = std::ranges::count(from_all_ranks(shares ? 1 : 0), 1) > 0;
    if (gpu_is_shared_ && !peer_reads_) {
      fail(
          "cuda::Group: ranks that share a GPU cannot use NCCL, and peer reads are off or "
          "impossible");
    }
    if (!threads && host_topology().transport != TransportKind::nccl) require_own_gpus();
  }

  /// Collective if NCCL was started, unless an exception is passing or the group has failed.
  ~GpuConnector() override {
#ifdef SHARDOPT_WITH_NCCL
    if (host_.process_group()->fork_guard.is_forked()) leak(std::move(nccl_));
    if (!nccl_ || std::uncaught_exceptions() > exceptions_) return;
    try {
      if (host_.process_group()->failed()) return;
      host_.process_group()->barrier(Call("~Group"));
      nccl_->finalize();
    } catch (...) {
      host_.process_group()->fail_with_current_exception();
    }
#endif
  }

  [[nodiscard]] Topology topology(const Options& options) const override {
    require_group_device(device_, options);
    const bool wants_nccl = has_nccl && options.reduction == Reduction::native && !gpu_is_shared_;
    return {DeviceKind::cuda,
            peer_reads_ && !wants_nccl ? TransportKind::threads : TransportKind::nccl,
            host_topology().ranks_per_machine};
  }

  std::shared_ptr<Collectives> connect(const Call& call, DeviceContext& device,
                                       const CollectivesSpec& spec) override {
    if (spec.kind == TransportKind::threads) return host_.connector()->connect(call, device, spec);
#ifdef SHARDOPT_WITH_NCCL
    ProcessGroup& group = *host_.process_group();
    const int gpu = device_.index();
    if (!nccl_) {
      group.failing_together([&] {
        nccl_ = std::make_unique<Communicator>(share_id(group, call, gpu, 0), gpu, group);
      });
    }
    return NcclCollectives::connect(call, group, *nccl_, device, spec);
#else
    fail<DeviceError>(
        "these GPUs need NCCL, and shardopt was built without it. Build it with SHARDOPT_NCCL=ON");
#endif
  }

  GroupParts split(const Call& call, const std::vector<int>& members) override {
    const Group host = host_.subgroup(call, members);
    return {host.process_group(), std::make_shared<GpuConnector>(host, device_, allow_peer_reads_)};
  }

#ifdef SHARDOPT_WITH_NCCL
  Allocation adopt(Allocation memory) override {
    return nccl_ ? nccl_->adopt(std::move(memory)) : memory;
  }
  [[nodiscard]] std::int64_t nccl_bytes() const {
    const auto* own = dynamic_cast<NcclTransport*>(&host_.process_group()->transport());
    return (nccl_ ? nccl_->bytes() : 0) + (own != nullptr ? own->nccl_bytes() : 0);
  }
#else
  [[nodiscard]] std::int64_t nccl_bytes() const { return 0; }
#endif

 private:
  [[nodiscard]] Topology host_topology() const { return host_.connector()->topology({}); }

  /// Collective. NCCL would refuse them too, but with no remedy. It allows one GPU for ranks that
  /// it takes for different hosts, or if it is told to.
  void require_own_gpus() {
    const auto variable = [](const char* name) {
      const char* value = std::getenv(name);  // NOLINT(concurrency-mt-unsafe)
      return std::string_view(value != nullptr ? value : "");
    };
    ProcessGroup& group = *host_.process_group();
    std::array<std::uint64_t, 4> own{};  // The GPU, the host, and the rank.
    group.failing_together(
        [&] { std::memcpy(own.data(), properties_of(device_.index()).uuid.bytes, 16); });
    own[2] = std::hash<std::string_view>()(variable("NCCL_HOSTID"));
    own[3] = static_cast<std::uint64_t>(group.world_rank());
    auto all = group.all_values(Call("cuda::Group"), own);
    std::ranges::sort(all);
    const auto first = std::ranges::adjacent_find(all, [](const auto& one, const auto& next) {
      return std::equal(one.begin(), one.end() - 1, next.begin()) && one != next;
    });
    if (first == all.end() || variable("NCCL_MULTI_RANK_GPU_ENABLE") == "1") return;
    fail(
        "ranks {} and {} are on the same GPU, and NCCL needs one for each. Start no more ranks on "
        "a machine than it has GPUs, and put each on the GPU of its local rank",
        first->back(), (first + 1)->back());
  }

  std::vector<int> from_all_ranks(int value) {
    return host_.process_group()->all_values(Call("cuda::Group"), value);
  }

  Group host_;
  Device device_;
  bool allow_peer_reads_;
  bool peer_reads_ = false;
  bool gpu_is_shared_ = false;
#ifdef SHARDOPT_WITH_NCCL
  int exceptions_ = std::uncaught_exceptions();
  std::unique_ptr<Communicator> nccl_;
#endif
};

}  // namespace shardopt::detail::gpu
