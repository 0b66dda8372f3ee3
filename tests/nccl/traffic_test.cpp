// One rank's transfers of Llama 2 on thousands of GPUs.

#include <map>
#include <shardopt/detail/comm/nccl/nccl_collectives.hpp>
#include <shardopt/detail/comm/staging.hpp>
#include <shardopt/detail/engine/state_dict.hpp>
#include <shardopt/shardopt.hpp>

#include "support/checks.hpp"
#include "support/files.hpp"
#include "support/mirror_transport.hpp"
#include "support/simulator.hpp"
#include "support/timeline_device.hpp"

namespace test {
namespace {

using namespace so::detail;

/// The backward pass of stage 2, with no work of the trainer's between the units.
struct Reductions final : GradientSink {
  Reductions(const so::Model& model, int ranks)
      : layout(model, ranks),
        staging(nccl_staging(ranks, so::DType::bf16, layout.largest_trainable_shard,
                             layout.trainable_shards)) {
    staging.offset = layout.largest_trainable_shard * 2 * ranks;
  }

  [[nodiscard]] std::int64_t staging_bytes() const {
    return ReducePipeline::bytes(layout.shards, staging);
  }

  template <class Start>
  void run(DeviceContext& on, std::byte* memory, const Start& start) {
    device = &on;
    for (std::size_t unit = layout.segments.size(); unit-- > 0;) {
      start(ReduceScatter{memory, so::DType::bf16, layout.segments[unit].trainable_shard, unit,
                          this});
    }
  }

  void receive(std::size_t, Range part, const Sources& sources) override {
    delivered += part.size();
    device->reduce({TileList::over(part.size()), sources}, Stream::transfer);
  }

  Layout layout;
  Staging staging;
  DeviceContext* device = nullptr;
  std::int64_t delivered = 0;
};

gpusim::Counts count_on_simulator(const so::Model& model, int ranks) {
  Reductions reductions(model, ranks);
  ProcessGroup group(std::make_unique<MirrorTransport>(ranks));
  ncclUniqueId id{};
  gpu::check(ncclGetUniqueId(&id), "ncclGetUniqueId");
  gpu::Communicator nccl(id, 0, group);
  gpu::CudaContext device(so::cuda::device(0));
  gpu::NcclCollectives collectives(
      group, nccl, device,
      {.shared_bytes = reductions.staging.offset + reductions.staging_bytes(),
       .max_transfers = 4,
       .staging = reductions.staging});
  take_counts();
  reductions.run(device, collectives.memory(), [&](const ReduceScatter& transfer) {
    collectives.start(transfer, Stream::trainer);
  });
  collectives.drain();
  CHECK(reductions.delivered == reductions.layout.trainable_shards);
  return take_counts();
}

TEST_CASE("Llama-2-7B is reduced in few calls, and within 15% of the time of its bytes" *
          doctest::skip(!simulates("GPUSIM_MODE", "count"))) {
  const so::Model model = read_shapes("llama2-7b");
  for (const int ranks : {8, 64, 512}) {
    CAPTURE(ranks);
    const gpusim::Counts counts = count_on_simulator(model, ranks);
    Reductions reductions(model, ranks);
    const std::int64_t shard = reductions.layout.trainable_shards;
    const std::int64_t machines = ranks / 8;
    CHECK(counts.bytes_within_machine == 2 * shard * ranks * 7 / 8);
    CHECK(counts.bytes_between_machines == 4 * shard * (machines - 1));
    CHECK(counts.nccl_groups <= 4 * std::ssize(model.units()));
    // A send and a receive for each other GPU of the machine, and for each machine.
    CHECK(counts.nccl_calls <= counts.nccl_groups * 2 * (7 + machines));

    TimelineDevice device;
    const Allocation memory =
        allocate_untouched(reductions.staging.offset + reductions.staging_bytes());
    ReducePipeline pipeline(0, ranks, reductions.staging, memory.get(), device,
                            [&](std::span<const Message> messages) { device.exchange(messages); });
    const Event ready = device.make_event();
    reductions.run(device, memory.get(),
                   [&](const ReduceScatter& transfer) { pipeline.start(transfer, ready); });
    pipeline.flush();
    CHECK(device.groups == counts.nccl_groups);
    CHECK(device.calls == counts.nccl_calls);
    const double least =
        std::max(static_cast<double>(counts.bytes_within_machine) / Rates::within_machine,
                 static_cast<double>(counts.bytes_between_machines) / Rates::between_machines);
    CHECK(device.end() >= least);
    CHECK(device.end() < 1.15 * least);
    fmt::print(
        "{} GPUs: staging {}, {} groups, {} calls, {} bytes within the machine and {} out of it, "
        "{:.1f} ms by the model and {:.1f} by the bytes\n",
        ranks, so::format_bytes(reductions.staging_bytes()), counts.nccl_groups, counts.nccl_calls,
        counts.bytes_within_machine, counts.bytes_between_machines, 1e3 * device.end(),
        1e3 * least);
  }
}

/// Connects rank 0 alone, and so does not try the links.
class LoneConnector final : public Connector {
 public:
  explicit LoneConnector(ProcessGroup& group)
      : group_(group), nccl_(gpu::share_id(group, Call("test"), 0, 0), 0, group) {}

  [[nodiscard]] so::Topology topology(const so::Options&) const override {
    return {so::DeviceKind::cuda, so::TransportKind::nccl};
  }

  std::shared_ptr<Collectives> connect(const Call& call, DeviceContext& device,
                                       const CollectivesSpec& spec) override {
    for (const Scope scope : {Scope::shard_group, Scope::replicas})
      nccl_.add(call, Coordinates(0, group_.size(), spec.shard_size).team(scope));
    return std::make_shared<gpu::NcclCollectives>(group_, nccl_,
                                                  dynamic_cast<gpu::CudaContext&>(device), spec);
  }

  GroupParts split(const Call&, const std::vector<int>&) override { return {}; }

 private:
  ProcessGroup& group_;
  gpu::Communicator nccl_;
};

/// An optimizer's second step at stage 3.
struct HybridStep {
  static constexpr int micro_batches = 4;

  HybridStep(const so::Model& model, int ranks, int shard_size) {
    const auto lone = std::make_shared<ProcessGroup>(std::make_unique<MirrorTransport>(ranks));
    so::Group group(lone, std::make_shared<LoneConnector>(*lone));
    so::Optimizer<so::Stage3, so::Bf16> opt(group, model,
                                            {.accumulation_steps = micro_batches,
                                             .device = so::cuda::device(0),
                                             .shard_size = shard_size});
    StateDict& state = opt.untyped_engine()->state_dict();
    for (const so::ParamId param : model.params()) state.mark_set(param.index());
    shard = state.context.layout.trainable_shards;
    for (int step = 0; step < 2; ++step) {
      take_counts();
      for (int pass = 0; pass < micro_batches; ++pass) {
        for (const so::UnitId unit : model.units()) opt.forward(unit).end();
        for (auto unit = model.units().rbegin(); unit != model.units().rend(); ++unit) {
          const auto lease = opt.backward(*unit);
          for (const so::ParamId param : model.params(*unit))
            (void)lease.grad(param, so::overwrite);
        }
      }
      CHECK(opt.step().applied);
    }
    counts = take_counts();
  }

  std::int64_t shard = 0;
  gpusim::Counts counts{};
};

TEST_CASE("a hybrid step sends its gradients out of the group once, in few launches" *
          doctest::skip(!simulates("GPUSIM_MODE", "count"))) {
  struct Job {
    std::string model;
    int ranks;
    int shard_size;
  };
  for (const auto& [name, ranks, shard_size] : std::vector<Job>{{"llama2-7b", 8, 8},
                                                                {"llama2-7b", 64, 64},
                                                                {"llama2-7b", 64, 8},
                                                                {"llama2-7b", 512, 512},
                                                                {"llama2-7b", 512, 8},
                                                                {"llama2-7b", 4096, 8},
                                                                {"llama2-70b", 8, 8},
                                                                {"llama2-70b", 64, 64},
                                                                {"llama2-70b", 64, 8},
                                                                {"llama2-70b", 512, 512},
                                                                {"llama2-70b", 512, 8},
                                                                {"llama2-70b", 512, 64},
                                                                {"llama2-70b", 4096, 8},
                                                                {"llama2-70b", 4096, 64}}) {
    const so::Model model = read_shapes(name);
    const HybridStep step(model, ranks, shard_size);
    const std::int64_t replicas = ranks / shard_size;
    // The simulator takes each 8 members of a communicator for a machine.
    const std::int64_t within_groups =
        replicas * HybridStep::micro_batches * ((shard_size / 8) - 1);
    const std::int64_t across_groups = std::max<std::int64_t>(0, (replicas / 8) - 1);
    CHECK(step.counts.bytes_between_machines == 4 * step.shard * (within_groups + across_groups));
    const std::int64_t launches = step.counts.nccl_groups;
    CHECK(launches < 100 * std::ssize(model.units()));
    fmt::print("{} on {} GPUs, shard size {}: {} launches, {} calls\n", name, ranks, shard_size,
               launches, step.counts.nccl_calls);
  }
}

}  // namespace
}  // namespace test
