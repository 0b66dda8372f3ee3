#include <shardopt/detail/engine/state_dict.hpp>

#include "support/checks.hpp"
#include "support/deferred_device.hpp"
#include "support/script.hpp"

namespace test {
namespace {

TEST_CASE("micro-gradients 1, 2, 3 and 4 have the mean 2.5 in every step, offloaded or not") {
  const TwoUnits m;
  so::Options options = revealing_options();
  options.accumulation_steps = 4;
  for (const Policies& policies : all_policies(so::DType::fp16)) {
    train({2, policies, options, deferred_machine(WorkOrder::newest_first)}, m.model,
          [&](TestOptimizer& opt, so::Group&) {
            opt.set_all(0);
            for (int step = 0; step < 3; ++step) {
              for (const float gradient : {1.0F, 2.0F, 3.0F, 4.0F}) opt.contribute(m.a, gradient);
              CHECK(opt.step().grad_norm == doctest::Approx(2.5 * std::sqrt(700.0)).epsilon(1e-12));
              CHECK(last_gradient(opt, m.a) == TwoUnits::all(2.5));
            }
          });
  }
}

TEST_CASE("more contributions than accumulation_steps all count") {
  const TwoUnits m;
  for (const Policies& policies : all_stages(so::DType::bf16)) {
    train({2, policies, revealing_options()}, m.model, [&](TestOptimizer& opt, so::Group&) {
      opt.set_all(0);
      for (const float gradient : {1.0F, 2.0F, 4.0F}) opt.contribute(m.a, gradient);
      opt.step();
      CHECK(last_gradient(opt, m.a) == TwoUnits::all(7));
    });
  }
}

TEST_CASE("small bf16 terms are not lost beside a large one") {
  const TwoUnits m;
  so::Options options = revealing_options();
  options.accumulation_steps = 257;
  for (const Policies& policies : all_stages(so::DType::bf16)) {
    train({2, policies, options}, m.model, [&](TestOptimizer& opt, so::Group&) {
      opt.set_all(0);
      opt.contribute(m.a, 1);
      for (int term = 0; term < 256; ++term) opt.contribute(m.a, 0x1p-9F);
      opt.step({.weight = 1});
      CHECK(last_gradient(opt, m.a) == TwoUnits::all(1.5));
    });
  }
}

TEST_CASE("sums run in rank order within each 8 ranks, then run by run, then into the total") {
  constexpr int ranks = 19;
  const TwoUnits m;
  const auto gradient = [](int micro, int rank) { return noise(mix(micro, rank), TwoUnits::size); };
  Values expected(TwoUnits::size);
  for (int micro = 0; micro < 2; ++micro) {
    std::array<Values, 3> runs = {TwoUnits::all(0), TwoUnits::all(0), TwoUnits::all(0)};
    for (int rank = 0; rank < ranks; ++rank) {
      Values& run = runs.at(static_cast<std::size_t>(rank / 8));
      std::ranges::transform(run, gradient(micro, rank), run.begin(), std::plus());
    }
    for (std::size_t i = 0; i < expected.size(); ++i)
      expected[i] += (runs[0][i] + runs[1][i]) + runs[2][i];
  }
  train({ranks, {.stage = 2}, revealing_options()}, m.model,
        [&](TestOptimizer& opt, so::Group& group) {
          opt.set_all(0);
          for (int micro = 0; micro < 2; ++micro)
            opt.backward(m.first)->write_grad(m.a, gradient(micro, group.rank()));
          opt.step({.weight = group.rank() == 0 ? 1 : 0});
          CHECK(last_gradient(opt, m.a) == expected);
        });
}

TEST_CASE("the two uses of a tied weight make one update, counted once in the norm") {
  TwoUnits m;
  m.model.add_alias(m.a, "head");
  const so::ParamId head = m.model.param("head");
  for (const Policies& policies : all_stages()) {
    train({3, policies, revealing_options()}, m.model, [&](TestOptimizer& opt, so::Group&) {
      opt.set_all(0);
      opt.contribute(head, 1);
      opt.contribute(m.a, 2);
      CHECK(opt.step({.weight = 4.0 / 3}).grad_norm == doctest::Approx(2.25 * std::sqrt(700.0)));
      CHECK(last_gradient(opt, m.a) == TwoUnits::all(2.25));
      CHECK(opt.master_weight(head)[0] == doctest::Approx(-1e-3));
    });
  }
}

TEST_CASE("discarded gradients leave no trace") {
  const TwoUnits m;
  for (const Policies& policies : all_stages()) {
    train({2, policies, revealing_options()}, m.model, [&](TestOptimizer& opt, so::Group&) {
      opt.set_all(1);
      opt.contribute(m.a, NAN);
      opt.backward(m.second, true)->write_grad(m.b, TwoUnits::all(5));
      opt.discard_gradients();
      opt.contribute(m.a, 2);
      CHECK(opt.step().step == 1);
      CHECK(last_gradient(opt, m.a) == TwoUnits::all(2));
      CHECK(opt.master_weight(m.b) == TwoUnits::all(1));
    });
  }
}

TEST_CASE("release_gradient_memory frees the sums only while there are no gradients") {
  const TwoUnits m;
  for (const int stage : {2, 3}) {
    train({2, {stage, so::DType::fp32}, revealing_options()}, m.model,
          [&](TestOptimizer& opt, so::Group& group) {
            const auto is_freed = [&] {
              const std::weak_ptr sums = opt.engine().state_dict().context.sums_memory();
              opt.engine().release_gradient_memory();
              return sums.expired();
            };
            opt.set_all(1);
            for (const float gradient : {2.0F, 3.0F}) {
              opt.contribute(m.a, gradient);
              CHECK(!is_freed());
              opt.step();
              CHECK(last_gradient(opt, m.a) == TwoUnits::all(gradient));
              if (group.rank() == 0) CHECK(is_freed());
            }
            CHECK(opt.step().grad_norm == 0);
          });
  }
}

TEST_CASE("a shard larger than the offload's staging buffers passes through them whole") {
  so::Model model;
  constexpr std::int64_t size = (std::int64_t{8} << 20U) + 8'500;
  const so::UnitId unit = model.add_unit("large");
  const so::ParamId param = model.add_param(unit, "large", {size});
  const Values gradient = noise(1, size);
  Values twice = gradient;
  for (float& value : twice) value *= 2;
  train({1,
         {2, so::DType::fp32, Offload::cpu},
         revealing_options(),
         deferred_machine(WorkOrder::lazy)},
        model, [&](TestOptimizer& opt, so::Group&) {
          opt.set_all(0);
          for (int micro = 0; micro < 2; ++micro) opt.backward(unit)->write_grad(param, gradient);
          opt.step();
          CHECK((opt.weight(param) == opt.master_weight(param)));
          CHECK((last_gradient(opt, param) == twice));
        });
}

}  // namespace
}  // namespace test
