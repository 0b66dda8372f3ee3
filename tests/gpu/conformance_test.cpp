#include "support/checks.hpp"
#include "support/cuda_device.hpp"
#include "support/reference.hpp"
#include "support/rule_checks.hpp"
#include "support/shard_checks.hpp"

namespace test {
namespace {

TEST_CASE("GPUs that read each other's memory give the CPU's bits") {
  check_against_cpu(cuda_machine("GPUs", gpus_in_reach()), 4);
}

TEST_CASE("ranks that share one GPU give the CPU's bits, also past 8") {
  const std::vector<Machine> machines = {cpu_machine(), cuda_machine("one GPU", 1)};
  check_conformance(standard_script(1, 2), 3, all_stages(so::DType::fp16), machines);
  check_conformance(standard_script(1, 2), 11, {{2, so::DType::bf16}}, machines);
}

TEST_CASE("Muon on cuBLAS matches the reference, with the same bits at every stage" *
          doctest::skip(!has_cublas())) {
  check_groups(cuda_machine("GPUs", gpus_in_reach()), 3);
}

TEST_CASE("Muon iterates in bf16 where there are tensor cores for it" *
          doctest::skip(!has_cublas())) {
  for (const so::Shape& shape : {so::Shape(40, 70), so::Shape(70, 40)}) {
    so::Model model;
    const so::ParamId param = model.add_param(model.add_unit("unit"), "matrix", shape);
    const auto update_on = [&](const Machine& machine, int steps) {
      so::Options options{.adam = {.lr = 1}};
      options.groups[""].rule = so::Muon{.steps = steps, .scale = so::MuonScale::match_rms_adamw};
      Values update;
      train({1, {2}, options, machine}, model, [&](TestOptimizer& opt, so::Group&) {
        opt.set_all(0);
        opt.backward(model.unit(param))->write_grad(param, noise(1, shape.elements(), 1));
        opt.step();
        update = opt.master_weight(param);
      });
      return update;
    };
    for (const int steps : {4, 5}) {
      const Values wanted = update_on(cpu_machine(), steps);
      const Values got = update_on(cuda_machine("GPU", 1), steps);
      const bool has_bf16 = so::detail::gpu::properties_of(0).major >= 8;
      // Each step rounds three times to 8 bits, and may triple the errors before it.
      CHECK(norm_of(got, wanted) < (has_bf16 ? 0.03 : 1e-5) * norm_of(wanted));
      const auto is_bf16 = [](float x) { return static_cast<float>(so::bfloat16(x)) == x; };
      CHECK(std::ranges::all_of(got, is_bf16) == has_bf16);
    }
  }
}

TEST_CASE("a user's rule runs on the kernel that CMake made for it") {
  check_own_rule(cuda_machine("one GPU", 1));
}

TEST_CASE("a trainer may work on its shards on a GPU") {
  for (const Policies& policies :
       {Policies{1, so::DType::bf16}, Policies{3, so::DType::bf16, Offload::cpu_all}})
    check_shards({2, policies, {}, cuda_machine("one GPU", 1)});
}

TEST_CASE("a GPU takes each tensor's norms") {
  check_tensor_norms({2, {3, so::DType::bf16}, {}, cuda_machine("one GPU", 1)});
  check_tensor_norms({1, {1}, {.ema = {.decay = 0.5}}, cuda_machine("one GPU", 1)});
}

TEST_CASE("a GPU's timings come from its streams") {
  const TwoUnits m;
  train({2, {3}, {}, cuda_machine("one GPU", 1)}, m.model, [&](TestOptimizer& opt, so::Group&) {
    opt.set_all(1);
    CHECK(opt.engine().timings().update == 0);
    opt.contribute(m.a, 1);
    opt.step();
    const so::StepTimings timings = opt.engine().timings();
    CHECK(std::min({timings.gathers, timings.reductions, timings.other_ranks, timings.update}) > 0);
    CHECK(opt.engine().timings().update == timings.update);
  });
}

TEST_CASE("a non-finite gradient on a GPU is traced to its tensor and rank") {
  const TwoUnits m;
  train({3, {2, so::DType::bf16}, {.max_consecutive_skips = 1}, cuda_machine("one GPU", 1)},
        m.model, [&](TestOptimizer& opt, so::Group& group) {
          opt.set_all(1);
          Values gradient = TwoUnits::all(1);
          if (group.rank() > 0) gradient[299] = NAN;
          opt.backward(m.second)->write_grad(m.b, gradient);
          opt.contribute(m.b, 1);
          check_error<so::DivergenceError>([&] { opt.step(); }, {"'b' was not finite on rank 1"});
        });
}

}  // namespace
}  // namespace test
