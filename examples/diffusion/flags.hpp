#pragma once

#include <cstdint>
#include <string>
#include <variant>

#include "launch/launch.hpp"
#include "launch/recipe.hpp"

namespace diffusion {

struct Flags {
  launch::Ranks ranks;
  launch::Wishes wishes{
      .usual = {.policies = {3, shardopt::DType::fp32, shardopt::OffloadKind::none},
                .options = {.adam = {.lr = 2e-3, .beta2 = 0.99}},
                .batch = 32},
      .steps = 2500};
  bool train_encoder = false;
  /// 0 trains the denoiser's own weights.
  int lora_rank = 0;
  bool outlines = false;
  std::string checkpoint;
  int save_every = 100;
  std::string init;
  std::string export_to;
  std::string samples = "samples.png";
  int sample_steps = 20;
  std::uint64_t seed = 0;
};

/// The flags or, after printing the help or an error, the exit status.
std::variant<Flags, int> parse_flags(int argc, const char* const* argv);

}  // namespace diffusion
