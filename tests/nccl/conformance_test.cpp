#include "nccl/machines.hpp"
#include "support/alone_checks.hpp"
#include "support/model_parts.hpp"
#include "support/reference.hpp"
#include "support/rule_checks.hpp"

namespace test {
namespace {

TEST_CASE("NCCL gives the CPU's bits") { check_against_cpu(nccl_machine(), nccl_ranks()); }

TEST_CASE("a rank acts alone while the others' NCCL calls of the next step wait for it" *
          doctest::skip(so::cuda::device_count() < 2)) {
  const so::Model model = model_for_one_rank();
  for (const int stage : {2, 3}) {
    const ScratchFolder folder;
    train({nccl_ranks(), {stage, so::DType::bf16}, {}, nccl_machine()}, model,
          [&](TestOptimizer& opt, so::Group& group) {
            check_acts_alone(opt, group, 0, folder, [&] { opt.contribute(model.params()[0], 1); });
          });
  }
}

TEST_CASE("Muon's matrices travel by NCCL" * doctest::skip(!has_cublas())) {
  check_groups(nccl_machine(), nccl_ranks());
}

TEST_CASE("the trainer's own communicator gives the CPU's bits") {
  for (const bool blocking : {true, false}) {
    const Policies policies =
        blocking ? Policies{3, so::DType::bf16, Offload::cpu_all} : Policies{1, so::DType::fp16};
    check_conformance(standard_script(1, 4), nccl_ranks(), {policies},
                      {cpu_machine(), borrowed_machine(blocking)});
  }
}

TEST_CASE("past 8 GPUs, the sum in two levels gives the CPU's bits" *
          doctest::skip(so::cuda::device_count() < 19)) {
  for (const int ranks : {9, 16, 19}) {
    check_conformance(standard_script(2, 2), ranks,
                      {{1, so::DType::fp16}, {3, so::DType::fp16, Offload::cpu}},
                      {cpu_machine(), nccl_machine()});
  }
  for (const int size : {2, 9}) {
    Script hybrid = standard_script(1, 2);
    hybrid.options.shard_size = size;
    check_conformance(hybrid, 18, {{3, so::DType::fp16}}, {cpu_machine(), nccl_machine()});
  }
  const TwoUnits m;
  train({11, {.stage = 2}, {.max_consecutive_skips = 1}, nccl_machine()}, m.model,
        [&](TestOptimizer& opt, so::Group& group) {
          opt.set_all(1);
          opt.contribute(m.a, group.rank() == 9 ? NAN : 1);
          check_error<so::DivergenceError>([&] { opt.step(); }, {"'a'", "ranks 8 to 10"});
        });
}

TEST_CASE("groups on NCCL split, and train a model in two parts" *
          doctest::skip(nccl_ranks() < 4)) {
  for (const Machine& machine : {nccl_machine(), borrowed_machine(false)}) {
    const auto devices = machine.devices(4);
    run_ranks(4, [&](so::Group& threads) {
      const auto& device = devices[static_cast<std::size_t>(threads.rank())];
      so::Group world = device->join(threads);
      check_splits(world, device);
    });
  }
}

TEST_CASE("GPUs that cannot read each other use NCCL by themselves" *
          doctest::skip(!has_gpus_out_of_reach())) {
  const Joiner join = [](so::Group& threads, const so::Device& device) {
    return so::cuda::Group(threads, device);
  };
  check_conformance(standard_script(1, 2), 2, {{.stage = 3}},
                    {cpu_machine(), cuda_machine("GPUs", 2, join)});
}

TEST_CASE("Reduction::native is close to the reference") {
  Script script = standard_script(2, 4);
  script.options.reduction = so::Reduction::native;
  for (const Policies& policies : all_stages()) {
    script.options.shard_size = nccl_ranks() == 4 && policies.stage > 1 ? policies.stage - 1 : 0;
    check_close(play(script, nccl_ranks(), policies, nccl_machine()),
                reference(script, nccl_ranks(), policies), so::DType::fp32);
  }
}

TEST_CASE("Reduction::native sums in bf16, and Reduction::exact does not" *
          doctest::skip(so::cuda::device_count() < 2)) {
  const TwoUnits m;
  const Joiner join = [](so::Group& threads, const so::Device& device) {
    return so::cuda::Group(threads, device);
  };
  for (const so::Reduction reduction : {so::Reduction::exact, so::Reduction::native}) {
    so::Options options = revealing_options();
    options.reduction = reduction;
    train({2, {2, so::DType::bf16}, options, cuda_machine("GPUs", 2, join)}, m.model,
          [&](TestOptimizer& opt, so::Group& group) {
            opt.set_all(0);
            opt.contribute(m.a, group.rank() == 0 ? 1 : 0x1p-10F);
            opt.step({.weight = 0.5});
            CHECK(last_gradient(opt, m.a) ==
                  TwoUnits::all(reduction == so::Reduction::exact ? 1 + 0x1p-10F : 1));
          });
  }
}

TEST_CASE("the plan for NCCL counts its two staging buffers") {
  const TwoUnits m;
  const int ranks = nccl_ranks();
  const so::MemoryPlan direct = plan({}, m.model, {}, ranks, {so::DeviceKind::cuda});
  const so::MemoryPlan staged =
      plan({}, m.model, {}, ranks, {so::DeviceKind::cuda, so::TransportKind::nccl});
  CHECK(staged.device_bytes() - direct.device_bytes() ==
        direct.device.moments / 2 * 2 * (ranks - 1) / 2);
  train({ranks, {}, {}, nccl_machine()}, m.model,
        [&](TestOptimizer& opt, so::Group&) { CHECK(opt.memory() == staged); });
}

TEST_CASE("a cuda::Group checks its device") {
  run_ranks(2, [](so::Group& threads) {
    const so::Device first = so::cuda::device(0);
    check_error([&] { so::cuda::Group(threads, so::Device()); }, {"the device is the CPU"});
    check_error([&] { so::cuda::Group(threads, first, {.peer_reads = false}); }, {"share a GPU"});
    check_error([] { so::cuda::Group(ncclComm_t{}); }, {"null"});
    so::cuda::Group shared(threads, first);
    check_error([&] { make_optimizer({}, shared, TwoUnits().model); },
                {"Options::device is cpu", "on cuda:0"});
  });
}

}  // namespace
}  // namespace test
