#pragma once

#include <cstdint>
#include <shardopt/config_values.hpp>
#include <string>
#include <variant>

#include "launch/launch.hpp"
#include "parameters.hpp"

namespace gpt {

struct Flags {
  std::string data;
  std::string metrics;
  std::string config;
  std::string checkpoint;
  std::string init;
  std::string export_to;
  launch::Ranks ranks;
  /// The flags that a config could also set, as far as they were given.
  so::ConfigValues given;
  bool adam8bit = false;
  int steps = 100;
  int save_every = 100;
  std::uint64_t seed = 0;
  /// Tokens per sequence.
  int context = 64;
  /// Those that `init` does not decide.
  Dimensions dimensions;
  bool heads_given = false;
  bool recompute = false;
  int sample = 240;
  bool check_gradients = false;
};

/// The flags or, after printing the help or an error, the exit status.
std::variant<Flags, int> parse_flags(int argc, const char* const* argv);

}  // namespace gpt
