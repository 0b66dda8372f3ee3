#pragma once

#include <malloc.h>

// A job whose own code allocates nothing, for tests of what the library does with the heap.

#include <algorithm>
#include <shardopt/shardopt.hpp>

#include "support/checks.hpp"
#include "support/counted_heap.hpp"

namespace test {

inline constexpr double little_rate = 0x1p-10;

inline so::Options little_options(int threads) {
  return {
      .adam = {.lr = little_rate, .weight_decay = 0}, .ema = {.decay = 0.9}, .threads = threads};
}

template <class Optimizer>
void set_zeros(Optimizer& opt, const TwoUnits& m) {
  static constexpr std::array<float, TwoUnits::size> zeros{};
  opt.set_weight(m.a, {zeros.data(), {zeros.size()}});
  opt.initialize(m.b, [](std::int64_t, std::span<float>) {});
}

/// The gradient is always the same, so each applied step moves every weight by the rate.
template <class Optimizer>
so::StepResult take_little_step(Optimizer& opt) {
  const so::Model& model = opt.model();
  for (const so::UnitId unit : model.units()) opt.forward(unit).end();
  const auto gradient = typename Optimizer::compute_type(static_cast<float>(opt.loss_scale() / 64));
  for (const so::ParamId param : model.params()) {
    const auto lease = opt.backward(model.unit(param));
    std::ranges::fill(lease.grad(param), gradient);
  }
  return opt.step();
}

/// Collective. In fp16, so that the loss scale keeps rising and overflowing. `now_and_then` runs
/// every 10,000 steps.
template <class Stage>
void check_long_run(so::Group& group, const TwoUnits& m, const auto& now_and_then) {
  so::Optimizer<Stage, so::Fp16> opt(group, m.model, little_options(1));
  set_zeros(opt, m);
  std::array<std::int64_t, 10> live{};
  std::array<std::int64_t, 10> resident{};
  for (std::size_t round = 0; round < live.size(); ++round) {
    for (int step = 0; step < 10'000; ++step) take_little_step(opt);
    now_and_then(opt);
    group.barrier();
    live.at(round) = live_allocations;
    group.barrier();
    malloc_trim(0);
    resident.at(round) = process_bytes("RssAnon:");
    group.barrier();
  }
  CHECK(live.back() == live[1]);
  CHECK(resident.back() - resident[1] < 256 << 10);  // 3 bytes a step.
  CHECK((99'000 < opt.step_count() && opt.step_count() < 100'000));
  // Rounding to fp32 takes up to 0.4% of a step, once a weight has got to 64.
  CHECK(opt.master_weight(m.b).back() ==
        doctest::Approx(-little_rate * static_cast<double>(opt.step_count())).epsilon(0.004));
}

}  // namespace test
