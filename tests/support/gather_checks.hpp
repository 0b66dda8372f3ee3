#pragma once

#include <algorithm>
#include <cmath>
#include <limits>

#include "support/checks.hpp"
#include "support/script.hpp"

namespace test {

/// What a lease should show of these masters, by the formula in the docs.
inline Values in_8_bits(const Values& masters, so::DType type) {
  Values values = to_values(to_bytes(masters, type), type);
  for (std::size_t first = 0; first < values.size(); first += 64) {
    const std::span run =
        std::span(values).subspan(first, std::min<std::size_t>(64, values.size() - first));
    float peak = 0;
    for (const float value : run) peak = std::isinf(value) ? peak : std::max(peak, std::abs(value));
    for (float& value : run) {
      if (peak > 0 && !std::isinf(value))
        value = std::nearbyint(value / (peak / 126)) * (peak / 126);
    }
  }
  return to_values(to_bytes(values, type), type);
}

/// Before and after steps, and for a write under an open lease.
inline void check_int8_gather(Job job) {
  so::Model model;
  const so::UnitId unit = model.add_unit("unit");
  const so::ParamId loud = model.add_param(model.add_unit("first"), "loud", {32, 64});
  const so::ParamId odd = model.add_param(unit, "odd", {7, 143});
  const so::ParamId gain = model.add_param(unit, "gain", {1500});
  const so::ParamId tiny = model.add_param(unit, "tiny", {1, 5});
  const so::ParamId bias = model.add_param(unit, "bias", {3});
  const so::ParamId fixed = model.add_param(unit, "fixed", {600}, {.frozen = true});
  const so::ParamId norm = model.add_param(unit, "norm", {300}, {.type = so::DType::fp32});
  const so::ParamId mask = model.add_param(unit, "mask", {7, 100}, {.frozen = true});
  job.options.gather = so::Gather::int8;
  job.options.loss_scale = {.initial = 1, .dynamic = false};
  train(job, model, [&](TestOptimizer& opt, so::Group&) {
    const auto expected = [&](so::ParamId param) {
      const Values masters = opt.master_weight(param);
      const so::DType type = job.policies.precision;
      if (param == gain || param == bias || param == fixed)
        return to_values(to_bytes(masters, type), type);
      return param == norm ? masters : in_8_bits(masters, type);
    };
    for (const so::ParamId param : model.params()) {
      Values values = noise(param.index(), model.shape(param).elements(), param == loud ? 100 : 1);
      if (param == mask) {
        std::fill_n(values.begin(), 100, 0);
        values[70] = -(values[150] = std::numeric_limits<float>::infinity());
      }
      opt.set_weight(param, values);
    }
    for (int step = 0; step < 3; ++step) {
      for (const so::ParamId param : model.params()) CHECK(opt.weight(param) == expected(param));
      for (const so::ParamId param : {loud, odd, gain, tiny, norm}) opt.contribute(param, 1);
      opt.step();
    }
    const auto lease = opt.forward(unit);
    opt.synchronize();
    const so::Shard own = opt.engine().shard(odd, so::slot::master);
    const Values written = noise(9, 1001, 1);
    opt.engine().write_shard(odd, so::slot::master,
                             std::span(written).subspan(static_cast<std::size_t>(own.first),
                                                        static_cast<std::size_t>(own.size)));
    opt.engine().publish(std::array{odd});
    const Readback shown = lease->read_weight(odd);
    opt.device().finish();
    CHECK(shown.values() == in_8_bits(written, job.policies.precision));
  });
}

}  // namespace test
