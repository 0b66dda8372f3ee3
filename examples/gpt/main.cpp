#include <fmt/core.h>

#include <exception>
#include <shardopt/shardopt.hpp>

#include "flags.hpp"
#include "gradient_check.hpp"
#include "train.hpp"

namespace gpt {
namespace {

using Trainer = void (*)(const Job&, so::Group&);

template <class Stage, class Offload>
Trainer with_precision(const Flags& flags) {
  if (flags.precision == "fp32") return train<so::Optimizer<Stage, so::Fp32, Offload>>;
  if (flags.precision == "fp16") return train<so::Optimizer<Stage, so::Fp16, Offload>>;
  return train<so::Optimizer<Stage, so::Bf16, Offload>>;
}

template <class Offload>
Trainer with_stage(const Flags& flags) {
  if (flags.stage == 0) return with_precision<so::Stage0, Offload>(flags);
  if (flags.stage == 1) return with_precision<so::Stage1, Offload>(flags);
  if (flags.stage == 2) return with_precision<so::Stage2, Offload>(flags);
  return with_precision<so::Stage3, Offload>(flags);
}

Trainer choose_trainer(const Flags& flags) {
  if (flags.offload == "none") return with_stage<so::NoOffload>(flags);
  if (flags.offload == "cpu") return with_stage<so::CpuOffload>(flags);
  return with_precision<so::Stage3, so::CpuOffloadAll>(flags);
}

int run(const Flags& flags) {
  if (flags.check_gradients) return check_gradients(flags) ? 0 : 1;
  const Job job{flags, Parameters(flags.dimensions), Corpus(flags.data, flags.dimensions.context)};
  launch::run(flags.ranks,
              [&](so::Group& group, int /*local_rank*/) { choose_trainer(flags)(job, group); });
  return 0;
}

}  // namespace
}  // namespace gpt

int main(int argc, char** argv) try {
  const auto parsed = gpt::parse_flags(argc, argv);
  const auto* flags = std::get_if<gpt::Flags>(&parsed);
  return flags != nullptr ? gpt::run(*flags) : std::get<int>(parsed);
} catch (const std::exception& error) {
  fmt::print(stderr, "train_gpt: {}\n", error.what());
  return 1;
}
