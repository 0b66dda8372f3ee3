#include <cmath>

#include "support/checks.hpp"
#include "support/deferred_device.hpp"
#include "support/files.hpp"
#include "support/queue_transport.hpp"
#include "support/reference.hpp"

namespace test {
namespace {

Script with_shard_size(Script script, int size) {
  script.options.shard_size = size;
  return script;
}

std::vector<Policies> sharding(std::vector<Policies> all) {
  std::erase_if(all, [](const Policies& policies) { return policies.stage == 0; });
  return all;
}

TEST_CASE("hybrid sharding matches the reference, with the same bits at every stage and offload") {
  const std::vector<Machine> machines = {cpu_machine(), deferred_machine(WorkOrder::lazy),
                                         deferred_machine(WorkOrder::newest_first)};
  for (std::size_t turn = 0;
       const auto& [ranks, size] : {std::pair(2, 1), {4, 2}, {6, 2}, {6, 3}}) {
    const auto all = sharding(++turn == 2 ? all_lean_policies()
                                          : all_policies(static_cast<so::DType>(turn % 3)));
    for (const int micro_batches : {1, 2}) {
      check_conformance(with_shard_size(standard_script(micro_batches, 5), size), ranks, all,
                        machines);
    }
  }
  check_conformance(with_shard_size(grouped_script(1, 3), 2), 4,
                    sharding(all_policies(so::DType::fp16)), machines);
  check_conformance(with_shard_size(standard_script(4, 20), 2), 4, {{3, so::DType::bf16}},
                    {cpu_machine()});
  for (std::uint64_t seed = 0; seed < (full_run() ? 300U : 12U); ++seed) {
    check_conformance(
        with_shard_size(random_script(seed, seed % 2 == 0), 1 + static_cast<int>(seed % 3)), 6,
        sharding(all_policies(so::DType::bf16)), machines);
  }
}

TEST_CASE("messages give the bits of threads, whichever ranks share a machine") {
  for (const auto& [ranks, size, local, stage] : {std::tuple(4, 2, 2, 3),
                                                  {4, 2, 3, 1},
                                                  {6, 2, 4, 2},
                                                  {4, 0, 3, 1},
                                                  {18, 2, 5, 3},
                                                  {18, 9, 4, 1}}) {
    const Policies policies{stage, so::DType::bf16};
    const Script script = with_shard_size(
        ranks == 6 ? grouped_script(1, 2) : standard_script(ranks > 8 ? 1 : 2, 2), size);
    const Outcome expected = play(script, ranks, policies, cpu_machine());
    run_over_queues(ranks, local, [&](so::Group& group) {
      check_same_bits(
          play(script, *make_optimizer(policies, group, script.model, script.options), group),
          expected);
    });
  }
}

TEST_CASE("the optimizer state is sharded over all ranks, and the rest over a shard group") {
  constexpr std::int64_t count = 1 << 20;
  so::Model model;
  model.add_param(model.add_unit("unit"), "weight", {count});
  const so::MemoryUse use = plan({3, so::DType::bf16}, model, {.shard_size = 4}, 32).device;
  CHECK(use.weights == 2 * count / 4);
  CHECK(use.gradients == (4 * count / 4) + (4 * count / 32));
  CHECK(use.master + use.moments == 12 * count / 32);

  for (const Policies& policies : sharding(all_policies(so::DType::bf16))) {
    const so::MemoryPlan planned =
        plan(policies, model, {.shard_size = 2}, 4, {so::DeviceKind::cuda});
    train({4, policies, {.shard_size = 2}, deferred_machine(WorkOrder::lazy)}, model,
          [&](TestOptimizer& opt, so::Group&) {
            CHECK(counts_of(opt.device()).device_bytes == planned.device_bytes());
            CHECK(counts_of(opt.device()).host_bytes == planned.host_bytes());
          });
  }
}

TEST_CASE("a shard size that cannot work is refused, with those that would") {
  const TwoUnits m;
  for (const int size : {5, 24}) {
    check_error([&] { plan({3}, m.model, {.shard_size = size}, 12); },
                {"does not divide", "1, 2, 3, 4, 6, 12"});
  }
  check_error([&] { plan({3}, m.model, {.shard_size = -2}, 12); }, {"shard_size"});
  check_error([&] { plan({0}, m.model, {.shard_size = 2}, 4); }, {"stage 0 shards nothing"});
  CHECK(plan({0}, m.model, {.shard_size = 4}, 4) == plan({0}, m.model, {}, 4));
  run_ranks(4, [&](so::Group& group) {
    check_error(
        [&] { make_optimizer({}, group, m.model, {.shard_size = group.rank() == 3 ? 1 : 2}); },
        {"shard_size = 2", "rank 3"});
  });
}

TEST_CASE("replicas agree even if a fill does not, and a bad gradient names its shard group") {
  const TwoUnits m;
  train({6, {3}, {.max_consecutive_skips = 1, .shard_size = 2}}, m.model,
        [&](TestOptimizer& opt, so::Group& group) {
          opt.set_all(1);
          opt.initialize(m.a, [&](std::int64_t, std::span<float> all) {
            std::ranges::fill(all, group.rank());
          });
          CHECK(opt.weight(m.a) == opt.master_weight(m.a));
          opt.contribute(m.b, group.rank() == 3 ? NAN : 1);
          check_error<so::DivergenceError>([&] { opt.step(); }, {"'b'", "ranks 2 to 3"});
        });
}

TEST_CASE(
    "a unit's sum crosses between the groups during the backward pass, if its lease is last") {
  const TwoUnits m;
  so::Options options = revealing_options();
  options.shard_size = 2;
  for (const int stage : {1, 2, 3}) {
    for (const bool last : {false, true}) {
      train({4, {stage, so::DType::fp32, Offload::cpu}, options, deferred_machine(WorkOrder::lazy)},
            m.model, [&](TestOptimizer& opt, so::Group& group) {
              opt.set_all(0);
              const std::int64_t before = counts_of(opt.device()).bytes_to_host;
              for (const so::ParamId param : {m.b, m.a})
                opt.backward(m.model.unit(param), last)->write_grad(param, TwoUnits::all(1));
              group.barrier();
              group.barrier();
              // Only a finished sum goes to the host.
              CHECK((counts_of(opt.device()).bytes_to_host > before) == last);
              if (stage > 1) opt.contribute(m.b, 2);  // There, a wrong `last` only costs traffic.
              opt.step();
              CHECK(last_gradient(opt, m.b) == TwoUnits::all(stage > 1 ? 3 : 1));
            });
    }
  }
}

TEST_CASE("a step that is refused and tried again counts each contribution once") {
  const TwoUnits m;
  so::Options options = revealing_options();
  options.shard_size = 2;
  for (const int stage : {1, 2}) {
    train({4, {stage}, options}, m.model, [&](TestOptimizer& opt, so::Group& group) {
      opt.set_all(0);
      opt.contribute(m.a, 1);
      check_error([&] { opt.step({.lr = 1 + group.rank()}); }, {"lr"});
      opt.contribute(m.a, 2);
      opt.step();
      CHECK(last_gradient(opt, m.a) == TwoUnits::all(3));
    });
  }
}

}  // namespace
}  // namespace test
