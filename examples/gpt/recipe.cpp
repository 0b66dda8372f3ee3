#include "recipe.hpp"

#include <algorithm>
#include <shardopt/config.hpp>

namespace gpt {
namespace {

constexpr std::int64_t default_batch = 16;

Recipe from_flags(const Flags& flags, int warmup_steps) {
  const so::ConfigValues& given = flags.given;
  so::Options options;
  options.adam = {.lr = given.lr.value_or(2e-3), .beta2 = 0.95, .weight_decay = 0.1};
  options.schedule = so::schedule::cosine(warmup_steps, flags.steps);
  options.max_grad_norm = 1;
  options.accumulation_steps = given.accumulation_steps.value_or(1);
  options.loss_scale.initial = 1024;
  return {{given.stage.value_or(3), given.precision.value_or(so::DType::bf16),
           given.offload.value_or(so::OffloadKind::none)},
          options,
          given.batch_size.value_or(default_batch)};
}

}  // namespace

Recipe make_recipe(const Flags& flags, int ranks) {
  const int warmup_steps = std::min(flags.steps / 10, 100);
  Recipe own = from_flags(flags, warmup_steps);
  if (flags.config.empty()) return own;

  so::ConfigValues overrides = flags.given;
  overrides.ranks = ranks;
  const so::AdamOptions& adam = own.options.adam;
  const so::Config config = so::read_config(flags.config, overrides,
                                            {.stage = own.policies.stage,
                                             .precision = own.policies.precision,
                                             .offload = own.policies.offload,
                                             .max_grad_norm = own.options.max_grad_norm,
                                             .accumulation_steps = 1,
                                             .lr = adam.lr,
                                             .beta1 = adam.beta1,
                                             .beta2 = adam.beta2,
                                             .eps = adam.eps,
                                             .weight_decay = adam.weight_decay,
                                             .warmup_steps = warmup_steps,
                                             .total_steps = std::max(1, flags.steps)});
  return {so::policies_of(config),
          so::options_of(
              config, {.schedule = config.schedule.value ? so::Schedule() : own.options.schedule}),
          config.batch_size.value.value_or(default_batch), to_string(config) + "\n"};
}

}  // namespace gpt
