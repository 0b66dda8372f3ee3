// The two kernels and whole steps on one GPU, each beside a device copy.

#include <shardopt/cuda/kernels.hpp>
#include <shardopt/shardopt.hpp>

#include "gpu.hpp"

namespace bench {
namespace {

using Half = so::bfloat16;

constexpr so::AdamOptions adam{.lr = 0.125, .weight_decay = 0.5};
/// Adam's first step moves a weight of 1 by the rate, after its decay.
constexpr double first_result = 1 - (0.125 * 0.5) - 0.125;

template <class Work>
void measure_beside_copy(benchmark::State& state, Gpu& gpu, const Work& work, std::int64_t bytes) {
  const std::int64_t copied = std::min(bytes, std::int64_t{4} << 30U);
  const auto probe = gpu.copy_probe(copied);
  BesideProbe timer;
  for ([[maybe_unused]] const auto iteration : state)
    state.SetIterationTime(timer.round(work, probe));
  timer.report(state, bytes, copied);
}

/// The largest of 10^9 parameters, a tenth of that and so on, that leaves the GPU some room.
std::int64_t that_fit(std::int64_t parameters, std::int64_t bytes_each) {
  std::size_t free = 0;
  std::size_t total = 0;
  so::detail::gpu::check(cudaMemGetInfo(&free, &total), "cudaMemGetInfo");
  while (2 * parameters * bytes_each > static_cast<std::int64_t>(free)) parameters /= 10;
  return parameters;
}

void update(benchmark::State& state) {
  Gpu gpu(0);
  const std::int64_t size = that_fit(state.range(0), 18);
  const so::cuda::AdamTensors<Half> tensors{
      gpu.fill(gpu.array<float>(size), 4), gpu.fill(gpu.array<float>(size), 1),
      gpu.array<float>(size), gpu.array<float>(size), gpu.array<Half>(size)};
  const auto work = [&] {
    so::cuda::adam_update(tensors, adam, 1, 0.25F);
    gpu.context.synchronize();
  };
  work();
  require_answer("the weight", gpu.last(tensors.weights), first_result);
  measure_beside_copy(state, gpu, work, 30 * size);
  state.counters["parameters"] = static_cast<double>(size);
}

void reduce_8_sources(benchmark::State& state) {
  Gpu gpu(0);
  const std::int64_t size = state.range(0);
  std::array<so::TensorView<const Half>, 8> sources;
  for (auto& source : sources) source = gpu.fill(gpu.array<Half>(size), 0.5F);
  const auto sum = gpu.array<float>(size);
  const auto squares = gpu.array<double>(so::cuda::tile_count(size));
  const auto work = [&] {
    so::cuda::reduce_scatter<Half>(sources, sum, squares);
    gpu.context.synchronize();
  };
  work();
  require_answer("the sum", gpu.last(sum), 4);
  require_answer("the sum of squares", gpu.last(squares), 16.0 * so::detail::tile_elements);
  measure_beside_copy(state, gpu, work, 20 * size);
}

/// The step of one rank's GPT-2 small, with `rule` for the matrices of its blocks. With a gradient
/// that is the same everywhere, each rule moves all of a matrix by `moved`.
void rule_step(benchmark::State& state, const so::AnyRule& rule, double moved, bool tensor_norms) {
  if (rule.name() == "Muon" && dlopen(so::detail::gpu::Cublas::file().c_str(), RTLD_NOW) == nullptr)
    return state.SkipWithError("there is no cuBLAS");
  const std::int64_t width = state.range(0) < 1 << 24 ? 16 : 768;
  so::Model model;
  for (int block = 0; block < 12; ++block) {
    const so::UnitId unit = model.add_unit(std::to_string(block));
    for (const std::int64_t ratio : {3, 1, 4, 4})
      model.add_param(unit, std::to_string(model.params().size()), {width, ratio * width});
  }
  Gpu gpu(0);
  so::run_ranks(1, [&](so::Group& group) {
    so::Optimizer<so::Stage1, so::Bf16> opt(
        group, model,
        {.adam = {.lr = 1, .weight_decay = 0}, .device = gpu.device, .groups = {{"", {rule}}}});
    for (const so::ParamId param : model.params())
      opt.initialize(param, [](std::int64_t, std::span<float>) {});
    const auto work = [&](bool writes_gradients) {
      for (const so::UnitId unit : model.units()) {
        const auto lease = opt.backward(unit);
        for (const so::ParamId param : model.params(unit)) {
          const auto gradient = lease.grad(param, so::overwrite);
          if (writes_gradients) {
            gpu.context.fill(gradient.data(), std::byte{0x3F}, 2 * gradient.size(),
                             so::detail::Stream::trainer);
          }
        }
      }
      opt.step({.tensor_norms = tensor_norms});
      opt.synchronize();
    };
    work(true);
    const double per_element = rule.name() == "Muon" ? 2.0 * static_cast<double>(width) : 1;
    require_answer("a weight", opt.master_weight(model.params().back()).back(),
                   -moved / per_element,
                   rule.name() == "Muon" ? 5e-2 : 1e-2);  // It iterates in bf16.
    measure_beside_copy(
        state, gpu, [&] { work(false); },
        model.elements() * (14 + (8 * std::ssize(rule.info().moments))));
  });
}

/// A step on one rank, with clipping, from the end of backward to weights that can be read. It
/// counts the 30 bytes per parameter that the update alone needs. `with_passes` is the job of
/// peers/sharded_step.py, which also reads every unit and writes every gradient.
void step(benchmark::State& state, int stage, so::OffloadKind offload, bool with_passes) {
  constexpr int units = 8;
  const std::int64_t size = state.range(0);
  so::Model model;
  for (int unit = 0; unit < units; ++unit) {
    model.add_param(model.add_unit(std::to_string(unit)), std::to_string(unit), {size / units});
  }
  Gpu gpu(0);
  so::run_ranks(1, [&](so::Group& group) {
    so::DynamicOptimizer<so::Bf16> opt(
        group, model, {.adam = adam, .max_grad_norm = 1, .device = gpu.device}, stage, offload);
    for (const so::ParamId param : model.params()) {
      opt.initialize(
          param, [](std::int64_t, std::span<float> values) { std::ranges::fill(values, 1.0F); });
    }
    const auto work = [&](bool writes_gradients) {
      for (const so::UnitId unit : model.units()) {
        if (with_passes) opt.forward(unit).end();
      }
      for (auto param = model.params().rbegin(); param != model.params().rend(); ++param) {
        const auto lease = opt.backward(model.unit(*param));
        const auto gradient = lease.grad(*param, so::overwrite);
        if (!writes_gradients) continue;
        constexpr int byte = 0x3F;  // Two of them are about 0.75.
        so::detail::gpu::check(
            cudaMemsetAsync(gradient.data(), byte, static_cast<std::size_t>(2 * gradient.size())),
            "cudaMemsetAsync");
      }
      if (!opt.step().applied) so::detail::fail<so::Error>("the step was skipped");
      const auto lease = opt.forward(model.units().back());
      return gpu.last(lease.weight(model.params().back()));
    };
    require_answer("the weight", work(true), first_result);
    // The buffers still hold those gradients, and fused AdamW is not timed writing its own either.
    measure_beside_copy(state, gpu, [&] { work(with_passes); }, 30 * size);
    state.counters["parameters"] = static_cast<double>(size);
  });
}

BENCHMARK(update)->Apply([](auto* cases) { on_gpu(cases, 1'000'000'000); });
BENCHMARK(reduce_8_sources)->Apply([](auto* cases) { on_gpu(cases, 128 << 20); });

void configure_step(benchmark::internal::Benchmark* cases) { on_gpu(cases, 256 << 20); }

using enum so::OffloadKind;
BENCHMARK_CAPTURE(step, step, 1, none, false)->Name("step")->Apply(configure_step);
BENCHMARK_CAPTURE(step, cpu, 2, cpu, false)->Name("offloaded_step")->Apply(configure_step);
BENCHMARK_CAPTURE(step, 2, 2, none, true)->Name("stage_2_job")->Apply(configure_step);
BENCHMARK_CAPTURE(step, 3, 3, none, true)->Name("stage_3_job")->Apply(configure_step);
BENCHMARK_CAPTURE(rule_step, 0, so::Lion(), 1, false)->Name("lion_step")->Apply(configure_step);
BENCHMARK_CAPTURE(rule_step, 1, so::Lion(), 1, true)
    ->Name("lion_step_with_norms")
    ->Apply(configure_step);
BENCHMARK_CAPTURE(rule_step, 2, so::Muon(), 0.69644, false)
    ->Name("muon_step")
    ->Apply(configure_step);

}  // namespace
}  // namespace bench
