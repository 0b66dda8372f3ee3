#pragma once

#include <shardopt/shardopt.hpp>

/// A main function's result: 0 if a step with no gradient is applied, and keeps the weight.
inline int one_step(shardopt::Group& group, const shardopt::Options& options = {}) {
  namespace so = shardopt;
  so::Model model;
  const so::ParamId param = model.add_param(model.add_unit("unit"), "scalar", {});
  so::Optimizer<so::Stage3> opt(group, model, options);
  const float value = 7;
  opt.set_weight(param, {&value, {}});
  return opt.step().applied && opt.master_weight(param).front() == value ? 0 : 1;
}
