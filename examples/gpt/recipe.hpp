#pragma once

#include <cstdint>
#include <shardopt/options.hpp>
#include <shardopt/policy_choice.hpp>
#include <string>

#include "flags.hpp"

namespace gpt {

/// How to train: the flags, then the config file if there is one, then this program's defaults.
struct Recipe {
  so::PolicyChoice policies;
  so::Options options;
  /// Sequences per step.
  std::int64_t batch = 0;
  /// What the config said, for the user.
  std::string explanation{};
};

Recipe make_recipe(const Flags& flags, int ranks);

}  // namespace gpt
