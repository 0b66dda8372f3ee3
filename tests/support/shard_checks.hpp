#pragma once

#include <algorithm>
#include <cmath>
#include <shardopt/rule/sgd.hpp>

#include "support/checks.hpp"

namespace test {

/// Collective. Replaces each of this rank's values by `change(flat index, value)`.
inline void change_shard(TestOptimizer& opt, so::ParamId param, std::string_view slot,
                         const std::function<float(std::int64_t, float)>& change) {
  const so::Shard shard = opt.engine().shard(param, slot);
  Values values(static_cast<std::size_t>(shard.size));
  opt.engine().read_shard(param, slot, values);
  for (std::int64_t index = shard.first; float& value : values) value = change(index++, value);
  opt.engine().write_shard(param, slot, values);
}

/// Edits gradients and masters through their shards. All numbers are exact in every type.
inline void check_shards(Job job) {
  constexpr std::size_t size = 700;
  so::Model model;
  const so::UnitId unit = model.add_unit("unit");
  const so::ParamId a = model.add_param(unit, "a", {size});
  const so::ParamId dropped = model.add_param(unit, "dropped", {size}, {.type = so::DType::fp32});
  const so::ParamId base =
      model.add_param(unit, "base", {size}, {.frozen = true, .keeps_master = true});
  const so::ParamId table = model.add_param(unit, "table", {size}, {.frozen = true});
  const so::ParamId added = model.add_param(model.add_unit("other"), "added", {size});
  job.options.groups[""] = {.rule = so::Sgd(), .lr = 1, .weight_decay = 0};
  job.options.loss_scale = {.initial = 1, .dynamic = false};
  job.options.keeps_gradient_sums = true;
  INFO(to_string(job.policies), " on ", job.ranks, " ranks of ", job.machine.name);

  train(job, model, [&](TestOptimizer& opt, so::Group& group) {
    so::detail::Engine& engine = opt.engine();
    const auto ranks = static_cast<float>(group.size());
    opt.set_all(8);
    opt.contribute(a, 1);
    opt.contribute(dropped, 1);
    CHECK(engine.reduce_gradients() == doctest::Approx(group.size() * std::sqrt(2 * size)));
    change_shard(opt, a, so::slot::gradient, [](std::int64_t, float sum) { return 2 * sum; });
    engine.set_has_gradient(dropped, false);
    opt.contribute(a, 1);
    engine.reduce_gradients();
    change_shard(opt, added, so::slot::gradient,
                 [&](std::int64_t, float sum) { return sum + (4 * ranks); });
    engine.set_has_gradient(added, true);
    CHECK(opt.step().grad_norm == doctest::Approx(5 * std::sqrt(size)));
    CHECK(opt.master_weight(a) == Values(size, 5));
    CHECK(opt.master_weight(added) == Values(size, 4));
    CHECK(opt.master_weight(dropped) == Values(size, 8));
    CHECK(engine.update_count(dropped) == 0);

    Values ramp(size);
    for (std::size_t i = 0; i < size; ++i) ramp[i] = static_cast<float>(i % 100);
    const std::array written = {a, dropped, base, table};
    const auto lease = opt.forward(unit);
    opt.synchronize();
    for (const so::ParamId param : written) {
      change_shard(opt, param, so::slot::master, [&](std::int64_t index, float) {
        return ramp[static_cast<std::size_t>(index)];
      });
    }
    engine.publish(written);
    for (const so::ParamId param : written) {
      const Readback shown = lease->read_weight(param);
      opt.device().finish();
      CHECK(shown.values() == ramp);
      CHECK(opt.master_weight(param) == ramp);
    }
  });
}

}  // namespace test
