#include <shardopt/cuda/device.hpp>
#include <shardopt/shardopt.hpp>

#include "support/checks.hpp"
#include "support/cuda_device.hpp"
#include "support/reference.hpp"
#include "support/simulator.hpp"

namespace test {
namespace {

namespace gpu = so::detail::gpu;

TEST_CASE("a GPU that is not there is an error") {
  check_error<so::DeviceError>([] { so::cuda::device(999); }, {"no GPU 999"});
  check_error<so::DeviceError>([] { so::cuda::device(-1); }, {"no GPU -1"});
}

TEST_CASE("running out of GPU memory is an error that leaves CUDA usable") {
  so::Model model;
  model.add_param(model.add_unit("vast"), "vast", {1 << 20, 1 << 20});
  check_error<so::MemoryError>(
      [&] { train({1, {}, {}, cuda_machine("GPU", 1)}, model, [](TestOptimizer&, so::Group&) {}); },
      {"cannot allocate", "on the GPU", "are free"});
  CHECK(cudaGetLastError() == cudaSuccess);
}

TEST_CASE("a rule of the trainer's own is refused, even under the name that it got from Adam") {
  struct Derived : so::Adam {};
  run_ranks(1, [](so::Group& group) {
    using Optimizer = so::Optimizer<so::Stage1, so::Fp32, so::NoOffload, Derived>;
    check_error([&] { Optimizer(group, TwoUnits().model, {.device = so::cuda::device(0)}); },
                {"no CUDA kernel", "CpuOffload"});
  });
}

TEST_CASE("device bytes are the plan's") {
  so::Model model;
  for (const char* name : {"a", "b", "c", "d", "e"})
    model.add_param(model.add_unit(name), name, {300'000});
  for (const Policies& policies : all_policies(so::DType::bf16)) {
    const auto device = cuda_machine("GPU", 1).devices(1).front();
    run_ranks(1, [&](so::Group& group) {
      const so::MemoryPlan planned = plan(policies, model, {}, 1, {.device = so::DeviceKind::cuda});
      const std::int64_t before = gpu::free_memory();
      const auto opt = make_optimizer(policies, group, model, {}, device);
      CHECK(opt->memory() == planned);
      // A driver hands out pages of 2 MiB, and needs some for streams and kernels.
      CHECK(std::abs(before - gpu::free_memory() - planned.device_bytes()) <=
            (simulated() ? 0 : 16 << 20));
    });
  }
}

TEST_CASE("the trainer may move to another stream, even with a lease open") {
  const TwoUnits m;
  const gpu::OnDevice current(0);
  const std::array streams = {gpu::make_stream(false), gpu::make_stream(false)};
  run_ranks(1, [&](so::Group& group) {
    so::Options options = revealing_options();
    options.device = so::cuda::device(0, streams[0].get());
    options.adam = {.lr = 0.25, .weight_decay = 0};
    options.groups[""].rule = so::Sgd{0};
    so::Optimizer<so::Stage3, so::Fp32> opt(group, m.model, options);
    for (const so::ParamId param : m.model.params())
      opt.initialize(param, [](std::int64_t, std::span<float> all) { std::ranges::fill(all, 1); });
    for (std::size_t step = 0; step < 2; ++step) {
      {
        // The gradient is the weight, and is written on the stream that the trainer then leaves.
        const auto lease = opt.backward(m.first);
        REQUIRE(cudaMemcpyAsync(lease.grad(m.a).data(), lease.weight(m.a).data(),
                                4 * TwoUnits::size, cudaMemcpyDefault,
                                streams.at(step).get()) == cudaSuccess);
        opt.set_stream(streams.at(1 - step).get());
      }
      opt.step();
    }
    CHECK(opt.master_weight(m.a) == TwoUnits::all(0.75F * 0.75F));
  });
}

TEST_CASE("weights may come from the GPU, and a host pointer may not pass for one") {
  const TwoUnits m;
  const int index = so::cuda::device_count() - 1;
  const so::Device device = so::cuda::device(index);
  REQUIRE(cudaSetDevice(0) == cudaSuccess);
  run_ranks(1, [&](so::Group& group) {
    so::Optimizer<so::Stage3, so::Fp16> opt(group, m.model, {.device = device});
    const Values values = TwoUnits::all(3);
    check_error([&] { opt.set_weight(m.a, {values.data(), {700}, device}); },
                {"'a'", "host pointer"});
    opt.set_weight(m.a, GpuArray<float>(values, device).view);
    CHECK(opt.master_weight(m.a) == values);
    const auto lease = opt.forward(m.first);
    CHECK(lease.weight(m.a).device() == device);
    int current = -1;
    CHECK(cudaGetDevice(&current) == cudaSuccess);
    CHECK(current == 0);
  });
}

TEST_CASE("another GPU's stream is refused" * doctest::skip(so::cuda::device_count() < 2)) {
  const gpu::OwnedStream stream = gpu::make_stream(false);
  run_ranks(1, [&](so::Group& group) {
    check_error<so::DeviceError>(
        [&] {
          so::Optimizer<so::Stage3, so::Fp16>(group, TwoUnits().model,
                                              {.device = so::cuda::device(1, stream.get())});
        },
        {"trainer's stream", "cuda:1"});
  });
}

TEST_CASE("GPUs that cannot read each other are told to use a cuda::Group" *
          doctest::skip(!has_gpus_out_of_reach())) {
  check_error<so::DeviceError>(
      [] {
        train({2, {}, {}, cuda_machine("GPUs", 2)}, TwoUnits().model,
              [](TestOptimizer&, so::Group&) {});
      },
      {"cannot read the memory", "cuda::Group"});
}

TEST_CASE("a rank on another GPU makes no context on the first, in a process of its own" *
          doctest::skip()) {
  const TwoUnits m;
  const auto device = cuda_machine("GPU", 1, {}, 1).devices(1).front();
  run_ranks(1, [&](so::Group& group) {
    const auto opt = make_optimizer({3}, group, m.model, {}, device);
    opt->set_all(1);
    opt->contribute(m.a, 1);
    CHECK(opt->step().applied);
  });
  CHECK(SIMULATOR_CALL(gpusim_has_context)(1));
  CHECK_FALSE(SIMULATOR_CALL(gpusim_has_context)(0));
}

TEST_CASE("offload pins the sums and the buffers, but not the optimizer state" *
          doctest::skip(!simulated())) {
  const auto device = cuda_machine("GPU", 1).devices(1).front();
  run_ranks(1, [&](so::Group& group) {
    take_counts();
    const so::MemoryUse host = make_optimizer({2, so::DType::bf16, Offload::cpu}, group,
                                              TwoUnits().model, {.ema = {.decay = 0.9}}, device)
                                   ->memory()
                                   .host;
    CHECK(take_counts().pinned_bytes == host.gradients + host.buffers);
  });
}

TEST_CASE("with peer reads, a kernel that never ends is an error at the timeout" *
          doctest::skip(!simulated())) {
  const TwoUnits m;
  static std::atomic<bool> released = false;
  train({2, {2}, {}, cuda_machine("GPUs", 2)}, m.model, [&](TestOptimizer& opt, so::Group& group) {
    opt.set_all(1);
    group.set_timeout(std::chrono::milliseconds(200));
    if (group.rank() == 1) SIMULATOR_CALL(gpusim_hold)(opt.device().device().stream(), &released);
    opt.contribute(m.a, 1);
    check_error<so::GroupError>([&] { opt.step(); }, {"timeout", "called step()"});
  });
  CHECK_FALSE(released);  // So the optimizers have ended without the GPU too.
}

TEST_CASE("summing takes no more multiprocessors than it is given, and has the same bits") {
  Script script = standard_script(2, 2);
  script.model.add_param(script.model.units().front(), "large", {23 * 8192});
  script.options.communication_sms = 2;
  check_conformance(script, 2, {{2, so::DType::fp16}}, {cpu_machine(), cuda_machine("one GPU", 1)});

  so::Model model;
  const so::ParamId large = model.add_param(model.add_unit("unit"), "large", {2 * 11 * 8192});
  for (const int limit : {0, 2}) {
    const so::Options options{.max_consecutive_skips = 1, .communication_sms = limit};
    train({2, {2}, options, cuda_machine("one GPU", 1)}, model,
          [&](TestOptimizer& opt, so::Group& group) {
            opt.set_all(1);
            if (simulated() && group.rank() == 0) take_counts();
            group.barrier();
            Values gradient(static_cast<std::size_t>(model.elements()), 1);
            gradient[std::size_t{9} * 8192] = group.rank() == 1 ? NAN : 1;
            opt.backward(model.unit(large))->write_grad(large, gradient);
            check_error<so::DivergenceError>([&] { opt.step(); }, {"not finite on rank 1"});
            if (simulated() && group.rank() == 0)
              CHECK(take_counts().most_blocks == (limit > 0 ? limit : 11));
          });
  }
}

}  // namespace
}  // namespace test
