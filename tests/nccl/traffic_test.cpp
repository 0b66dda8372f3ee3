// One rank's transfers of Llama 2 on thousands of GPUs. docs/launching.md and topologies.md have
// the figures.

#include <map>
#include <shardopt/detail/comm/nccl/nccl_collectives.hpp>
#include <shardopt/detail/comm/staging.hpp>
#include <shardopt/detail/engine/policies.hpp>

#include "support/checks.hpp"
#include "support/files.hpp"
#include "support/simulator.hpp"
#include "support/timeline_device.hpp"

namespace test {
namespace {

using namespace so::detail;

/// Rank 0 of a group whose other ranks are not there.
class LoneRank final : public ProcessGroup {
 public:
  explicit LoneRank(int ranks) : ProcessGroup(0, ranks) {}

  [[nodiscard]] int cores() const override { return 1; }
  std::uint64_t agreed() override { return announced(); }
  void gather(const Call&, std::span<std::byte>, Range) override {}
  void wake() override {}

 private:
  void fail_alone(std::string_view message) override { FAIL_CHECK(std::string(message)); }
  bool has_failed_alone() override { return false; }
  void post(const Call&) override {}
  void sleep(std::uint64_t, Clock::time_point) override {}
  std::string describe_stragglers() override { return {}; }
  std::string report_failure() override { return {}; }
};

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
    for (std::size_t unit = layout.segments.size(); unit-- > 0;)
      start(ReduceScatter{memory, so::DType::bf16, layout.segments[unit].trainable_shard, unit,
                          this});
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
  LoneRank group(ranks);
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

/// The transfers of a step at stage 3, as ShardedParams and GradReducer start them if no gather is
/// saved.
struct HybridStep final : GradientSink {
  static constexpr int micro_batches = 4;

  HybridStep(const so::Model& model, int ranks, int shard_size)
      : config(values_of<so::Stage3, so::Bf16, so::NoOffload>(so::Adam()), model, {},
               {0, ranks, shard_size}, {so::DeviceKind::cuda, so::TransportKind::nccl}) {
    MemoryPlanner planner;
    planner.reserve(Arena::shared, &so::MemoryUse::buffers,
                    4 * config.layout.largest_trainable_shard * ranks);
    CollectivesSpec spec{.max_transfers = 4, .shard_size = shard_size};
    reserve_staging(config, planner, so::DType::bf16, spec);
    spec.shared_bytes = planner.bytes(Arena::shared);
    LoneRank group(ranks);
    ncclUniqueId id{};
    gpu::check(ncclGetUniqueId(&id), "ncclGetUniqueId");
    gpu::Communicator nccl(id, 0, group);
    gpu::CudaContext device(so::cuda::device(0));
    gpu::NcclCollectives collectives(group, nccl, device, spec);
    for (const Scope scope : {Scope::shard_group, Scope::replicas})
      nccl.add(Call("test"), config.team(scope));
    in_group = count(collectives, Scope::shard_group, micro_batches, 2);
    if (config.is_hybrid()) across = count(collectives, Scope::replicas, 1, 1);
  }

  gpusim::Counts count(Collectives& collectives, Scope scope, int passes, int gathers) {
    const bool is_group = scope == Scope::shard_group;
    std::byte* memory = collectives.memory();
    take_counts();
    for (int pass = 0; pass < passes; ++pass) {
      for (std::size_t unit = 0; unit < config.layout.segments.size(); ++unit) {
        const std::int64_t elements =
            (is_group ? config.replicas : 1) * config.layout.segments[unit].trainable_shard;
        for (int gather = 0; gather < gathers; ++gather)
          collectives.start(AllGather{memory, memory, 2 * elements, scope}, Stream::trainer);
        collectives.start(ReduceScatter{memory, is_group ? so::DType::bf16 : so::DType::fp32,
                                        elements, unit, this, scope},
                          Stream::trainer);
      }
    }
    collectives.drain();
    return take_counts();
  }

  void receive(std::size_t, Range, const Sources&) override {}

  EngineConfig config;
  gpusim::Counts in_group{};
  gpusim::Counts across{};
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
    const std::int64_t shard = step.config.layout.trainable_shards;
    // The simulator takes each 8 members of a communicator for a machine.
    CHECK(step.across.bytes_within_machine == 4 * shard * (replicas > 1 ? replicas * 7 / 8 : 0));
    CHECK(step.across.bytes_between_machines ==
          4 * shard * std::max<std::int64_t>(0, (replicas / 8) - 1));
    CHECK(step.in_group.bytes_between_machines ==
          4 * shard * replicas * HybridStep::micro_batches * ((shard_size / 8) - 1));
    const std::int64_t launches = step.in_group.nccl_groups + step.across.nccl_groups;
    CHECK(launches < 100 * std::ssize(model.units()));
    fmt::print("{} on {} GPUs, shard size {}: {} launches, {} calls\n", name, ranks, shard_size,
               launches, step.in_group.nccl_calls + step.across.nccl_calls);
  }
}

}  // namespace
}  // namespace test
