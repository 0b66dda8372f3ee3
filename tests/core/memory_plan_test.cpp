#include <shardopt/detail/comm/process_group.hpp>
#include <shardopt/detail/layout/layout.hpp>

#include "support/checks.hpp"
#include "support/deferred_device.hpp"
#include "support/files.hpp"
#include "support/script.hpp"

namespace test {
namespace {

constexpr so::DType bf16 = so::DType::bf16;

so::Model model_of(const std::vector<std::int64_t>& unit_sizes) {
  so::Model model;
  for (const std::int64_t size : unit_sizes) {
    const std::string name = fmt::format("unit{}", model.units().size());
    model.add_param(model.add_unit(name), name, {size});
  }
  return model;
}

TEST_CASE("state takes the documented bytes per parameter") {
  constexpr std::int64_t ranks = 4;
  constexpr std::int64_t count = 1 << 20;
  const so::Model model = model_of({count / 2, count / 2});
  const auto state = [&](int stage, int accumulation) {
    return plan({stage, bf16}, model, {.accumulation_steps = accumulation}, ranks).device.state();
  };
  CHECK(state(0, 1) == 20 * count);
  CHECK(plan({1, bf16}, model, {}, ranks, {.device = so::DeviceKind::cuda}).device.state() ==
        (4 * count) + (16 * count / ranks));
  CHECK(state(1, 1) == (4 * count) + (12 * count / ranks));  // So few CPU ranks store no sum.
  CHECK(state(1, 2) == (6 * count) + (16 * count / ranks));
  CHECK(state(2, 2) == (2 * count) + (16 * count / ranks));
  CHECK(state(3, 2) == 18 * count / ranks);

  const so::MemoryPlan offloaded = plan({2, bf16, Offload::cpu}, model, {}, ranks);
  CHECK(offloaded.device.state() == 2 * count);
  CHECK(offloaded.host.state() == 16 * count / ranks);
  const so::MemoryPlan all = plan({3, bf16, Offload::cpu_all}, model, {}, ranks);
  CHECK(all.device.state() == 0);
  CHECK(all.host.state() == 18 * count / ranks);
}

TEST_CASE("the planned bytes are those that a device with its own memory is asked for") {
  for (std::uint64_t seed = 0; seed < 6; ++seed) {
    const Script script = random_script(seed, false);
    for (const Policies& policies : all_policies(seed % 2 == 0 ? bf16 : so::DType::fp32)) {
      const so::MemoryPlan planned =
          plan(policies, script.model, script.options, 3, {.device = so::DeviceKind::cuda});
      train({3, policies, script.options, deferred_machine(WorkOrder::lazy)}, script.model,
            [&](TestOptimizer& opt, so::Group&) {
              opt.set_all(1);
              opt.step();
              CHECK(opt.memory() == planned);
              CHECK(counts_of(opt.device()).device_bytes == planned.device_bytes());
              CHECK(counts_of(opt.device()).host_bytes == planned.host_bytes());
            });
    }
  }
}

TEST_CASE("in fp32 the weights are the master weights, unless those are offloaded") {
  so::Model model;
  const std::int64_t count = 1 << 20;
  model.add_param(model.add_unit("unit"), "weight", {count});
  CHECK(plan({3, so::DType::fp32}, model, {}, 8).device.state() == 16 * count / 8);
  CHECK(plan({2, so::DType::fp32}, model, {}, 8).device.state() == (4 * count) + (12 * count / 8));
  CHECK(plan({3, so::DType::fp32, Offload::cpu}, model, {}, 8).host.master == 4 * count / 8);
}

TEST_CASE("state never grows with the stage") {
  for (std::uint64_t seed = 0; seed < 50; ++seed) {
    const Script script = random_script(seed, false);
    const auto state = [&](int stage) {
      return plan({stage, bf16}, script.model, script.options, static_cast<int>(1 + (seed % 9)))
          .device.state();
    };
    for (int stage = 1; stage <= 3; ++stage) CHECK(state(stage) <= state(stage - 1));
  }
}

TEST_CASE("for the Stable Diffusion 1.5 UNet on 6 ranks, bytes fall with each stage") {
  const so::Model model = read_shapes("sd15-unet");
  const auto bytes = [&](int stage) { return plan({stage, bf16}, model, {}, 6).device_bytes(); };
  CHECK(bytes(2) < bytes(1));
  CHECK(bytes(3) < bytes(2));
  CHECK(bytes(3) < model.elements() * 3 * 5 / 4);
  CHECK(plan({3, bf16}, model, {}, 6).notes.empty());
}

TEST_CASE("on real shapes, stage 3 plans less than stage 2 from two ranks up, whatever it keeps") {
  for (const char* name :
       {"gpt2-small", "llama2-7b", "sd15-text-encoder", "sd15-unet", "sd15-vae"}) {
    const so::Model model = read_shapes(name);
    for (const so::Topology topology :
         {so::Topology{}, {so::DeviceKind::cuda, so::TransportKind::nccl}}) {
      for (const int ranks : {2, 3, 8, 64}) {
        INFO(std::string(name), " on ", ranks);
        const auto bytes = [&](int stage, std::int64_t kept) {
          return plan({stage, bf16}, model, {.keep_gathered = kept}, ranks, topology)
              .device_bytes();
        };
        CHECK(bytes(3, 0) < bytes(2, 0));
        CHECK(bytes(3, model.elements()) < bytes(2, 0));
      }
    }
  }
}

TEST_CASE("at stage 3, CPU ranks of one machine read one copy of the weights") {
  const so::Model model = model_of({4096, 4096});
  CHECK(plan({3}, model, {}, 4).device.buffers == plan({2}, model, {}, 4).device.buffers);
  train({4, {3}}, model, [&](TestOptimizer& opt, so::Group& group) {
    opt.set_all(1);
    so::detail::Engine& engine = opt.engine();
    const so::detail::OpenLease lease = engine.open(model.units().back(), {});
    const std::array own = {engine.weight(lease, model.params().back())};
    std::array first = own;
    group.process_group()->broadcast(so::detail::Call("test"),
                                     std::as_writable_bytes(std::span(first)), 0);
    CHECK(own == first);
    engine.close(lease, false);
  });
}

TEST_CASE("one huge unit costs its size once, and the plan names it") {
  constexpr std::int64_t huge = 1 << 24;
  constexpr std::int64_t small = 1 << 16;
  const so::MemoryPlan planned =
      plan({3, bf16}, model_of({small, small, huge, small, small}), {}, 4, {so::DeviceKind::cuda});
  const std::int64_t pools = (huge + (3 * small)) * 2 * 2;
  CHECK(planned.device.buffers >= pools);
  CHECK(planned.device.buffers < pools + (pools / 100));
  REQUIRE(planned.notes.size() == 2);
  CHECK(planned.notes[0].find("'unit2'") != std::string::npos);
  CHECK(to_string(planned).find("note: sharding the weights saves") != std::string::npos);
}

TEST_CASE("a limit below the plan fails before anything is allocated, and states the need") {
  const TwoUnits m;
  const Policies policies{2, bf16, Offload::cpu};
  const so::MemoryPlan planned = plan(policies, m.model, {}, 1, {.device = so::DeviceKind::cuda});
  const auto device = deferred_machine(WorkOrder::lazy).devices(1).front();
  run_ranks(1, [&](so::Group& group) {
    const auto make = [&](std::int64_t less_device, std::int64_t less_host) {
      make_optimizer(policies, group, m.model,
                     {.device_memory_limit = planned.device_bytes() - less_device,
                      .host_memory_limit = planned.host_bytes() - less_host},
                     device);
    };
    check_error<so::MemoryError>(
        [&] { make(0, 1); },
        {"host_memory_limit", fmt::format("needs {} bytes", planned.host_bytes())});
    check_error<so::MemoryError>(
        [&] { make(1, 0); },
        {"device_memory_limit", fmt::format("needs {} bytes", planned.device_bytes())});
    CHECK(counts_of(*device).device_bytes + counts_of(*device).host_bytes == 0);
    CHECK_NOTHROW(make(0, 0));
  });
}

TEST_CASE("a limit on one rank alone is every rank's error, and they can try again") {
  const TwoUnits m;
  run_ranks(3, [&](so::Group& group) {
    const so::Options tight{.device_memory_limit = group.rank() == 1 ? 100 : 1 << 20};
    check_error<so::MemoryError>([&] { make_optimizer({}, group, m.model, tight); },
                                 {"rank 1 needs", "device_memory_limit is 100"});
    CHECK(make_optimizer({}, group, m.model)->step().applied);
  });
}

TEST_CASE("one rank's lack of memory is every rank's error, and they can try again") {
  const TwoUnits m;
  const auto devices = deferred_machine(WorkOrder::lazy).devices(2);
  run_ranks(2, [&](so::Group& group) {
    const auto& device = devices[static_cast<std::size_t>(group.rank())];
    DeviceCounts& counts = counts_of(*device);
    const auto leave = [&](std::int64_t bytes) {
      counts.capacity = group.rank() == 1 ? counts.device_bytes + bytes : INT64_MAX;
    };
    // Too little for the first allocation, and then for the last.
    for (const std::int64_t room : {std::int64_t{0}, plan({}, m.model, {}, 2).device_bytes() - 1}) {
      leave(room);
      check_error<so::MemoryError>([&] { make_optimizer({}, group, m.model, {}, device); },
                                   {"rank 1 has no room"});
    }
    leave(1 << 20);
    const auto opt = make_optimizer({}, group, m.model, {}, device);
    opt->set_all(1);
    leave(0);
    check_error<so::MemoryError>([&] { opt->snapshot(1); }, {"rank 1 has no room"});
    CHECK(opt->step().applied);
  });
}

TEST_CASE("Llama 2 7B is laid out past 2^31 elements per rank") {
  const so::Model model = read_shapes("llama2-7b");
  constexpr std::int64_t count = 6'738'415'616;
  REQUIRE(model.elements() == count);
  for (const int ranks : {1, 2, 3}) {
    const so::detail::Layout layout(model, ranks);
    std::int64_t offset = 0;
    for (const so::UnitId unit : model.units()) {
      CHECK(layout.segments[unit.index()].trainable_before == offset);
      std::int64_t elements = 0;
      for (const so::ParamId param : model.params(unit)) elements += model.shape(param).elements();
      const std::int64_t block_per_rank = std::int64_t{256} * ranks;
      offset += (elements + block_per_rank - 1) / block_per_rank * 256;
    }
    CHECK(offset > std::int64_t{1} << 31U);
    CHECK(plan({3, bf16}, model, {}, ranks).device.master == 4 * offset);
  }
}

TEST_CASE("offloaded gradients and weights cross to and from the host once per step") {
  const so::Model model = model_of({1 << 20});
  constexpr std::int64_t shard = 1 << 19;
  train({2, {2, bf16, Offload::cpu}, {}, deferred_machine(WorkOrder::lazy)}, model,
        [&](TestOptimizer& opt, so::Group&) {
          opt.set_all(1);
          DeviceCounts& counts = counts_of(opt.device());
          counts = {};
          opt.contribute(model.params()[0], 1);
          opt.step();
          // The rest is the kernels' tables.
          CHECK(counts.bytes_to_host / 4096 == 4 * shard / 4096);
          CHECK(counts.bytes_to_device / 4096 == 2 * shard / 4096);
        });
}

}  // namespace
}  // namespace test
