#pragma once

// One rank acts alone, for any kind of group and device.

#include <functional>

#include "support/checkpoints.hpp"

namespace test {

/// Two steps, with a gradient for each parameter that differs by element.
inline void train_unevenly(TestOptimizer& opt, int rank, int steps = 2) {
  for (int step = 0; step < steps; ++step) {
    for (const so::ParamId param : opt.model().params()) {
      if (opt.model().options(param).frozen) continue;
      Values gradient(static_cast<std::size_t>(opt.model().shape(param).elements()));
      for (int index = rank + step; float& each : gradient)
        each = static_cast<float>(index++ % 7) / 8;
      opt.backward(opt.model().unit(param))->write_grad(param, gradient);
    }
    opt.step();
  }
}

inline so::Model model_for_one_rank(std::int64_t large = 3000) {
  so::Model model;
  const so::UnitId first = model.add_unit("first");
  model.add_param(first, "large", {large});
  model.add_param(first, "tiny", {3});
  model.add_param(first, "frozen", {900}, {.frozen = true, .keeps_master = true});
  model.add_param(model.add_unit("second"), "other", {700});
  return model;
}

/// Collective. `loner` reads, exports and saves while the others are in `elsewhere`, which it joins
/// afterwards. All must be what the ranks get together, once they have resumed from that save.
inline void check_acts_alone(TestOptimizer& opt, so::Group& group, int loner,
                             const fs::path& folder, const std::function<void()>& elsewhere) {
  const bool ema = opt.engine().options().ema.decay > 0;
  const auto read_all = [&] {
    std::vector<Values> all = opt.snapshot(loner);
    for (const so::ParamId param : opt.model().params()) {
      all.push_back(opt.master_weight(param));
      if (ema) all.push_back(opt.ema_weight(param));
      if (!opt.model().options(param).frozen) all.push_back(opt.moment(param, "exp_avg_sq"));
    }
    return all;
  };
  for (const so::ParamId param : opt.model().params()) {
    opt.initialize(param, [](std::int64_t first, std::span<float> values) {
      for (float& each : values) each = static_cast<float>(first++ % 1000) / 999;
    });
  }
  train_unevenly(opt, group.rank());
  std::vector<Values> alone;
  if (group.rank() == loner) {
    alone = read_all();
    export_weights(opt, folder / "alone.safetensors");
    save(opt, folder / "run", {.state = "the loner's"});
  }
  elsewhere();
  opt.discard_gradients();
  const std::vector<Values> before = whole_state(opt, ema);
  const std::vector<Values> together = read_all();
  export_weights(opt, folder / "together.safetensors");
  if (group.rank() == loner) {
    CHECK(alone == together);
    CHECK(read_safetensors(folder / "alone.safetensors") ==
          read_safetensors(folder / "together.safetensors"));
  }
  train_unevenly(opt, group.rank(), 1);
  const std::optional<so::Resumed> resumed = resume(opt, folder / "run");
  CHECK(resumed.value().state == Names(static_cast<std::size_t>(group.size()), "the loner's"));
  CHECK(whole_state(opt, ema) == before);
}

}  // namespace test
