// The fused update: unscale, clip, AdamW and cast. It reads 16 bytes per parameter, and writes 12
// and the new weight.

#include <shardopt/rule/adam8bit.hpp>

#include "beside_probe.hpp"
#include "probes.hpp"

namespace bench {
namespace {

using namespace so::detail;

/// The EMA adds 8 bytes to both sides. Adam8bit is timed beside Adam, as if it moved Adam's bytes.
enum class Variant : std::uint8_t { plain, ema, adam8bit };

template <class T, Variant variant = Variant::plain>
void update(benchmark::State& state) {
  const std::int64_t size = state.range(0);
  const auto threads = static_cast<int>(state.range(1));
  CpuContext cpu(threads);
  ThreadPool workers(threads);
  const Array<float> gradient(cpu, size, 4);
  const Array<float> master(cpu, size, 1);
  const Array<float> m(cpu, size, 0);
  const Array<float> v(cpu, size, 0);
  const Array<T> weights(cpu, size, 0);
  const Array<float> ema(cpu, variant == Variant::ema ? size : 0, 1);
  const ParamSetting<so::Adam> setting{so::Adam::coefficients({}, {0.125, 0.5, 1}), true};
  UpdateJob job{TileList::over(size), gradient.data(), 0.25F,           master.data(),
                {m.data(), v.data()}, weights.data(),  so::dtype_of<T>, &setting};
  if (variant == Variant::ema) job.ema = ema.data(), job.ema_rate = 0.5F;
  const ParamSetting<so::Adam8bit> coded_setting{
      setting.coefficients, true, {}, {so::Adam8bit::bounds(setting.coefficients, 1)}};
  UpdateJob coded = job;
  coded.settings = &coded_setting;
  const Allocation codes = cpu.allocate(Space::device, variant == Variant::adam8bit ? 3 * size : 0);
  for (int k = 0; k < 2 && variant == Variant::adam8bit; ++k) {
    coded.moments[k] = codes.get() + (k * size);
    coded.peaks[k] =
        reinterpret_cast<float*>(codes.get() + (2 * size)) + (k * size / block_elements);
  }
  const auto adam = [&] { cpu.update(kernels_of<so::Adam>(), job, Stream::update); };
  const auto kernel = [&] {
    variant == Variant::adam8bit ? cpu.update(kernels_of<so::Adam8bit>(), coded, Stream::update)
                                 : adam();
  };
  const auto probe = [&] {
    if (variant == Variant::adam8bit) return adam();
    workers.run(size, probe_batch, [&](Range part) { probe_update(job, part); });
  };

  kernel();  // Adam's first step moves a weight by the rate.
  // NOLINTNEXTLINE(clang-analyzer-security.ArrayBound): size is never 0
  require_answer("the weight", static_cast<float>(weights.data()[size - 1]),
                 1 - (0.125 * 0.5) - 0.125);
  BesideProbe timer;
  for ([[maybe_unused]] const auto iteration : state)
    state.SetIterationTime(timer.round(kernel, probe));
  timer.report(state, size * ((variant == Variant::ema ? 36 : 28) + so::size_of(so::dtype_of<T>)));
}

void configure(benchmark::internal::Benchmark* cases) {
  cases->ArgNames({"parameters", "threads"})->ArgsProduct({{64 << 20}, {1, 2}});
  cases->UseManualTime()->Unit(benchmark::kMillisecond)->Iterations(15);
}

BENCHMARK_TEMPLATE(update, so::bfloat16)->Apply(configure);
BENCHMARK_TEMPLATE(update, so::float16)->Apply(configure);
BENCHMARK_TEMPLATE(update, float)->Apply(configure);
BENCHMARK_TEMPLATE(update, so::bfloat16, Variant::ema)->Apply(configure);
BENCHMARK_TEMPLATE(update, so::bfloat16, Variant::adam8bit)->Apply(configure);

}  // namespace
}  // namespace bench
