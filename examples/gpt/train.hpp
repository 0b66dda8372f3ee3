#pragma once

#include <fmt/core.h>

#include <algorithm>
#include <optional>
#include <shardopt/shardopt.hpp>

#include "corpus.hpp"
#include "flags.hpp"
#include "lenders.hpp"
#include "network.hpp"
#include "progress.hpp"
#include "sample.hpp"

namespace gpt {

/// What the ranks of a process share.
struct Job {
  Flags flags;
  Parameters parameters;
  Corpus corpus;
};

inline so::Options options_for(const Flags& flags) {
  so::Options options;
  options.adam = {.lr = flags.lr, .beta2 = 0.95, .weight_decay = 0.1};
  options.schedule = so::schedule::cosine(std::min(flags.steps / 10, 100), flags.steps);
  options.max_grad_norm = 1;
  options.accumulation_steps = flags.accumulation;
  options.loss_scale.initial = 1024;
  return options;
}

/// One rank's whole run.
template <class Optimizer>
void train(const Job& job, so::Group& group) {
  const Flags& flags = job.flags;
  const Parameters& parameters = job.parameters;
  Optimizer opt(group, parameters.model, options_for(flags));
  std::optional<Progress> progress;
  if (group.rank() == 0) {
    fmt::print("{} parameters, {} tokens of text\nranks {}, stage {}, {}, offload {}\n\n{}\n",
               parameters.model.elements(), job.corpus.size(), group.size(), flags.stage,
               flags.precision, flags.offload, to_string(opt.memory()));
    progress.emplace(flags);
  }
  for (const so::ParamId param : parameters.model.params()) {
    opt.initialize(param, [&](std::int64_t first, std::span<float> values) {
      parameters.initial_values(param, flags.seed, first, values);
    });
  }

  OptimizerLender lender(opt);
  const std::int64_t parts = std::int64_t{group.size()} * flags.accumulation;
  for (int step = 1; step <= flags.steps; ++step) {
    const auto start_of = [&](std::int64_t part) {
      return (std::int64_t{step - 1} * flags.batch) + (part * flags.batch / parts);
    };
    double loss = 0;
    int sequences = 0;
    for (std::int64_t part = group.rank(); part < parts; part += group.size()) {
      const Batch batch = job.corpus.batch(flags.seed, start_of(part), start_of(part + 1));
      loss += forward_backward(parameters, lender, batch, static_cast<float>(opt.loss_scale()),
                               flags.recompute);
      sequences += batch.sequences();
    }
    // The batch need not divide evenly: the weight makes every sequence count the same.
    const so::StepResult result = opt.step({.weight = sequences});
    loss = group.sum(loss) / flags.batch;
    if (progress) progress->report(step, loss, result);
  }

  if (flags.sample == 0) return;
  if (const auto snapshot = opt.snapshot()) {
    SnapshotLender alone(snapshot);
    fmt::print("\nsample:\n{}\n", sample(parameters, alone, flags.sample, flags.seed));
  }
}

}  // namespace gpt
