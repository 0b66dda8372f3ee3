#include "support/checks.hpp"
#include "support/deferred_device.hpp"
#include "support/files.hpp"
#include "support/reference.hpp"

namespace test {
namespace {

constexpr Policies adam8bit{2, so::DType::fp16, Offload::none, true};
constexpr so::LossScaleOptions unscaled{.initial = 1, .dynamic = false};

TEST_CASE("Adam8bit has the same bits at every stage and offload") {
  for (const int ranks : {1, 3}) {
    check_conformance(standard_script(ranks, 5), ranks, all_8bit_policies(),
                      {cpu_machine(), deferred_machine(WorkOrder::newest_first)});
  }
}

/// The master weight and both moments after `steps`, with all gradients from rank 0.
std::array<Values, 3> state_after(int steps, int ranks, const Policies& policies) {
  so::Model model;
  const so::UnitId unit = model.add_unit("unit");
  model.add_param(unit, "before", {77});
  const so::ParamId param = model.add_param(unit, "param", {3001});
  std::array<Values, 3> state;
  train({ranks, policies, {.loss_scale = unscaled}}, model,
        [&](AnyOptimizer& opt, so::Group& group) {
          opt.set_all(1);
          for (int step = 0; step < steps; ++step) {
            const auto lease = opt.backward(unit);
            if (group.rank() == 0) lease->write_grad(param, noise(mix(step), 3001));
            lease->end();
            opt.step({.weight = group.rank() == 0 ? 1 : 0});
          }
          const std::array mine = {opt.master_weight(param), opt.moment(param, "exp_avg"),
                                   opt.moment(param, "exp_avg_sq")};
          if (group.rank() == 0) state = mine;
        });
  return state;
}

TEST_CASE("its blocks do not depend on the world size") {
  const auto alone = state_after(5, 1, adam8bit);
  for (const int ranks : {2, 3, 7}) CHECK((state_after(5, ranks, adam8bit) == alone));
}

TEST_CASE("its first step is Adam's, and each moment is then within half a code of Adam's") {
  const auto coded = state_after(1, 2, adam8bit);
  const auto exact = state_after(1, 2, {2, so::DType::fp16});
  CHECK(coded[0] == exact[0]);
  for (const std::size_t moment : {1U, 2U}) {
    for (std::size_t i = 0; i < exact[moment].size(); ++i) {
      double peak = 0;
      for (std::size_t j = i / 256 * 256; j < std::min(((i / 256) + 1) * 256, exact[moment].size());
           ++j) {
        peak = std::max<double>(peak, std::abs(exact[moment][j]));
      }
      const auto code = [&](double value) {
        return moment == 1 ? std::copysign(127 * std::sqrt(std::abs(value) / peak), value)
                           : std::max(1.0, 255 * std::pow(value / peak, 0.25));
      };
      CHECK(std::abs(code(coded[moment][i]) - code(exact[moment][i])) <= 0.501);
    }
  }
}

TEST_CASE(
    "on a noisy quadratic it stays within 2% of exact AdamW, and ends nearer to it than "
    "bitsandbytes") {
  so::Model model;
  const so::UnitId unit = model.add_unit("unit");
  const so::ParamId param = model.add_param(unit, "weight", {4096});
  const auto fixture = read_fixture("adam8bit.txt");
  const std::vector<double>& exact = fixture.at("exact");
  const so::Options options{.adam = {.lr = 0.01, .weight_decay = 0},
                            .loss_scale = {.initial = 1024, .dynamic = false}};
  train({1, adam8bit, options}, model, [&](AnyOptimizer& opt, so::Group&) {
    opt.set_all(0);
    for (std::size_t step = 0; step < 120; ++step) {
      Values values = opt.master_weight(param);
      double loss = 0;
      for (std::size_t i = 0; i < values.size(); ++i) {
        const double curvature = std::pow(10, -3.0 * static_cast<double>(i % 61) / 60);
        const double error = values[i] - std::sin(static_cast<double>(i));
        loss += curvature * error * error;
        values[i] = static_cast<float>(
            1024 * curvature *
            (error + (0.5 * std::sin(static_cast<double>((7 * i) + (step * step))))));
      }
      if (step % 10 == 0)
        CHECK(loss == doctest::Approx(exact.at(step / 10)).epsilon(0.02).scale(0));
      if (step == 110)
        CHECK(std::abs(loss - exact.back()) <
              std::abs(fixture.at("bitsandbytes").back() - exact.back()));
      opt.backward(unit)->write_grad(param, values);
      opt.step();
    }
  });
}

TEST_CASE("both moments take 2.03 bytes per parameter") {
  const so::Model model = read_shapes("sd15-unet");
  const so::MemoryUse use = plan(adam8bit, model, {}, 6).device;
  CHECK(4.0 * static_cast<double>(use.moments) / static_cast<double>(use.master) ==
        doctest::Approx(2 * (1 + (4.0 / 256))));
}

}  // namespace
}  // namespace test
