#pragma once

#include <fmt/format.h>
#include <fmt/ranges.h>

#include <algorithm>
#include <cstdio>
#include <mutex>
#include <shardopt/checkpoint.hpp>
#include <shardopt/interop/libtorch.hpp>
#include <shardopt/shardopt.hpp>
#include <stdexcept>
#include <string>

#include "flags.hpp"
#include "picture.hpp"
#include "process.hpp"

namespace diffusion {

namespace so = shardopt;

inline bool is_adapter(const std::string& name) { return name.find(".lora_") != std::string::npos; }

inline std::shared_ptr<TextToImage> make_model(const Flags& flags) {
  static std::mutex mutex;  // Ranks that are threads share LibTorch's generator.
  const std::scoped_lock lock(mutex);
  at::manual_seed(flags.seed);
  auto model = std::make_shared<TextToImage>(flags.lora_rank);
  for (const Tensor& param : model->encoder->parameters())
    param.set_requires_grad(flags.train_encoder);
  for (const auto& param : model->denoiser->named_parameters())
    param->set_requires_grad(flags.lora_rank == 0 || is_adapter(param.key()));
  return model;
}

/// Returns the steps that an earlier run took, skipped ones included.
template <class Optimizer>
int start(const Flags& flags, Optimizer& opt) {
  if (!flags.checkpoint.empty()) {
    if (const auto resumed = so::resume(opt, flags.checkpoint))
      return std::stoi(resumed->state.front());
  }
  if (flags.init.empty()) return 0;
  const so::LoadedWeights loaded = so::load_weights(opt, flags.init, {.allow_missing = true});
  for (const std::string& name : loaded.missing) {
    if (!is_adapter(name))
      throw std::runtime_error(fmt::format("'{}' has no {}", flags.init, name));
  }
  return 0;
}

struct Work {
  double loss = 0;
  double samples = 0;
};

/// This rank's micro-batches of a step. An empty one still goes through the units.
inline Work forward_backward(const TextToImage& model, so::libtorch::ShardedModule& sharded,
                             const Flags& flags,
                             const std::vector<launch::Samples>& micro_batches) {
  Work work;
  for (const launch::Samples& samples : micro_batches) {
    const bool idle = samples.first == samples.end;
    const Tensor loss = loss_of(model, flags, idle ? launch::Samples{0, 1} : samples);
    sharded.backward(idle ? Tensor() : loss);
    work.loss += idle ? 0 : loss.item<double>();
    work.samples += static_cast<double>(samples.end - samples.first);
  }
  return work;
}

inline void write_samples(const TextToImage& model, const Flags& flags) {
  const Tensor grid = sample_grid(model, flags);
  write_png(flags.samples, grid.const_data_ptr<std::uint8_t>(), grid.size(0), grid.size(1));
  fmt::print("wrote {}\n  rows: {}\n  columns, {} of each: {}\n", flags.samples,
             fmt::join(colours, ", "), samples_per_caption, fmt::join(shapes, ", "));
}

/// One rank's whole run.
template <class Optimizer>
void train(const Flags& flags, const launch::Recipe& recipe, so::Group& group) {
  const auto model = make_model(flags);
  Optimizer opt(
      group,
      so::libtorch::describe(*model, {.units = {"encoder", "denoiser", "denoiser.blocks.*"}}),
      recipe.options, recipe.policies.stage, recipe.policies.offload);
  so::libtorch::ShardedModule sharded(opt, *model);
  const int done = start(flags, opt);
  const bool leads = group.rank() == 0;
  if (leads) {
    fmt::print("{}{}\n{}\n", recipe.explanation, recipe.summary(group.size()),
               to_string(opt.memory()));
  }
  if (leads && done > 0) fmt::print("resumed after step {}\n", done);

  const int steps = flags.wishes.steps;
  for (int step = done + 1; step <= steps; ++step) {
    const Work work = forward_backward(*model, sharded, flags, recipe.micro_batches(group, step));
    const so::StepResult result = opt.step({.weight = work.samples});
    const double loss = group.sum(work.loss) / static_cast<double>(recipe.batch);
    if (leads && (step == 1 || step == steps || step % std::max(1, steps / 30) == 0)) {
      fmt::print("step {:5}  loss {:.5f}  norm {:.3f}{}\n", step, loss, result.grad_norm,
                 result.applied ? "" : "  skipped");
      std::fflush(stdout);
    }
    if (!flags.checkpoint.empty() && (step == steps || step % flags.save_every == 0))
      so::save(opt, flags.checkpoint, {.state = std::to_string(step), .keep = 2});
  }

  const bool ema = recipe.options.ema.decay > 0;
  if (!flags.export_to.empty())
    so::export_weights(opt, flags.export_to, {.trainable_only = flags.lora_rank > 0, .ema = ema});
  if (const auto snapshot = opt.snapshot({.ema = ema}))
    sharded.with_snapshot(snapshot, [&] { write_samples(*model, flags); });
}

}  // namespace diffusion
