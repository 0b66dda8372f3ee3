// A whole training step on the shapes of GPT-2 small: bf16, clipping, and one thread per rank.

#include "job.hpp"
#include "memory_use.hpp"
#include "ranks.hpp"

namespace bench {
namespace {

so::Model gpt2_small() {
  constexpr int d = 768;
  so::Model model;
  const auto add = [&](const std::vector<so::Shape>& shapes) {
    const so::UnitId unit = model.add_unit(std::to_string(model.units().size()));
    for (const so::Shape& shape : shapes) {
      model.add_param(
          unit, (unit.index() == 0 ? "embed" : "") + std::to_string(model.params().size()), shape);
    }
  };
  add({{50257, d}, {1024, d}});
  for (int block = 0; block < 12; ++block) {
    add({{d},
         {d},
         {d, 3 * d},
         {3 * d},
         {d, d},
         {d},
         {d},
         {d},
         {d, 4 * d},
         {4 * d},
         {4 * d, d},
         {d}});
  }
  add({{d}, {d}});
  require_answer("the model's size", static_cast<double>(model.elements()), 124'439'808, 0);
  return model;
}

template <class Optimizer>
void time_steps(benchmark::State& state, const so::Options& options) {
  const PeakMemory memory;
  on_ranks([&](const Seat& seat) {
    so::Group& group = seat.group;
    Optimizer opt(group, gpt2_small(), options);
    set_ones(opt);
    check_first_step(opt, group);
    // A step leaves its gathers to the next forward pass, so each round holds one step's work.
    const auto round = [&] {
      forward_backward(opt, group.rank());
      opt.step();
      group.barrier();
    };
    round();
    if (seat.leads_process) {
      for ([[maybe_unused]] const auto iteration : state) round();
    } else {
      for (benchmark::IterationCount i = 0; i < state.max_iterations; ++i) round();
    }
    const double peak = group.sum(seat.leads_process ? memory.mib() : 0) / group.size();
    if (group.rank() != 0) return;
    state.counters["peak MiB"] = peak;
    const std::int64_t planned = opt.memory().device_bytes() + opt.memory().host_bytes();
    state.counters["planned MiB"] = static_cast<double>(planned) / 0x1p20;
  });
}

template <class Stage, class Precision = so::Bf16>
void step(benchmark::State& state) {
  time_steps<so::Optimizer<Stage, Precision>>(state, job_options(1));
}

void int8_step(benchmark::State& state) {
  so::Options options = job_options(1);
  options.gather = so::Gather::int8;
  time_steps<so::Optimizer<so::Stage3, so::Bf16>>(state, options);
}

void disk_step(benchmark::State& state) {
  time_steps<so::Optimizer<so::Stage3, so::Bf16, so::DiskOffload>>(state, disk_options());
}

/// `step()` alone, with Muon for the blocks' matrices.
void muon_step(benchmark::State& state) {
  on_ranks([&](const Seat& seat) {
    so::Options options = job_options(1);
    options.groups["hidden"] = {
        .rule = so::Muon(), .weight_decay = 0, .match = so::is_hidden_matrix};
    so::Optimizer<so::Stage2, so::Bf16> opt(seat.group, gpt2_small(), options);
    set_ones(opt);
    forward_backward(opt, seat.group.rank());
    const auto step = [&] {
      opt.step({.tensor_norms = true});
      seat.group.barrier();
    };
    if (seat.leads_process) {
      for ([[maybe_unused]] const auto iteration : state) step();
    } else {
      step();
    }
    // A constant matrix has one singular value, which five steps take from 1 to 0.69644.
    require_answer("the update's norm", opt.update_norm(opt.model().param("4")), 0.125 * 0.69644,
                   1e-3);
  });
}

BENCHMARK(muon_step)->UseRealTime()->Unit(benchmark::kMillisecond)->Iterations(1);

void configure(benchmark::internal::Benchmark* cases) {
  cases->UseRealTime()->Unit(benchmark::kMillisecond)->Iterations(7);
}

BENCHMARK_TEMPLATE(step, so::Stage1)->Apply(configure);
BENCHMARK_TEMPLATE(step, so::Stage2)->Apply(configure);
BENCHMARK_TEMPLATE(step, so::Stage3)->Apply(configure);
BENCHMARK_TEMPLATE(step, so::Stage1, so::Bf16Lean)->Apply(configure);
BENCHMARK_TEMPLATE(step, so::Stage2, so::Bf16Lean)->Apply(configure);
BENCHMARK_TEMPLATE(step, so::Stage3, so::Bf16Lean)->Apply(configure);
BENCHMARK(int8_step)->Apply(configure);
BENCHMARK(disk_step)->Apply(configure);

}  // namespace
}  // namespace bench
