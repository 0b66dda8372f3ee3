#include "support/checks.hpp"
#include "support/deferred_device.hpp"
#include "support/reference.hpp"

namespace test {
namespace {

std::vector<Machine> all_machines() {
  return {cpu_machine(), deferred_machine(WorkOrder::lazy),
          deferred_machine(WorkOrder::newest_first)};
}

constexpr std::array precisions = {so::DType::fp32, so::DType::fp16, so::DType::bf16};

TEST_CASE("every policy combination matches the reference, and the others bit for bit") {
  for (const int ranks : {1, 2, 3, 6, 11}) {
    for (const so::DType precision : precisions) {
      check_conformance(standard_script(1, 5), ranks, all_policies(precision), all_machines());
    }
  }
}

TEST_CASE("and does so when accumulating") {
  std::size_t turn = 0;
  for (const int ranks : {1, 2, 3, 6, 11}) {
    ++turn;
    for (const so::DType precision : precisions) {
      if (!full_run() && precision != precisions.at(turn % precisions.size())) continue;
      check_conformance(standard_script(3, 5), ranks, all_policies(precision), all_machines());
    }
  }
}

TEST_CASE("and on 64 ranks, most of which hold nothing of most tensors") {
  check_conformance(standard_script(2, 2), 64, all_stages(so::DType::bf16), {cpu_machine()});
  check_conformance(standard_script(1, 2), 64, {{3, so::DType::fp16, Offload::cpu_all}},
                    {deferred_machine(WorkOrder::lazy)});
}

TEST_CASE("the stages agree over 20 steps, with accumulation 1 and 4") {
  for (const int micro_batches : {1, 4}) {
    check_conformance(standard_script(micro_batches, 20), 2, all_stages(so::DType::bf16),
                      {cpu_machine()});
  }
}

TEST_CASE("ranks that are delayed at random get the bits of a run with no overlap") {
  for (const Policies& policies : all_stages(so::DType::bf16)) {
    Script script = standard_script(3, 3);
    script.in_lockstep = true;
    const Outcome in_lockstep = play(script, 3, policies, cpu_machine());
    script.in_lockstep = false;
    script.delays = true;
    for (const Machine& machine : all_machines()) {
      for (const bool overwrite_early : {false, true}) {
        script.options.poison_leases = overwrite_early;
        check_same_bits(play(script, 3, policies, machine), in_lockstep);
      }
    }
  }
}

TEST_CASE("the thread count changes no bit") {
  Script script = standard_script(2, 2);
  script.model.add_param(script.model.units().front(), "large", {1'200'001});
  for (const int stage : {1, 3}) {
    script.options.threads = 1;
    const Outcome single = play(script, 2, {stage, so::DType::bf16}, cpu_machine());
    check_close(single, reference(script, 2, {stage, so::DType::bf16}), so::DType::bf16);
    script.options.threads = 3;
    check_same_bits(play(script, 2, {stage, so::DType::bf16}, cpu_machine()), single);
  }
}

TEST_CASE("random models, options, world sizes and call orders conform") {
  const std::uint64_t seeds = full_run() ? 1000 : 60;
  for (std::uint64_t seed = 0; seed < seeds; ++seed) {
    const int ranks = static_cast<int>(1 + (mix(seed) % (seed % 10 == 0 ? 18 : 5)));
    check_conformance(random_script(seed, seed % 2 == 0), ranks,
                      all_policies(precisions.at(seed % 3)), all_machines());
  }
}

}  // namespace
}  // namespace test
