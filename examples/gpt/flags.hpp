#pragma once

#include <cstdint>
#include <string>
#include <variant>

#include "launch/launch.hpp"
#include "parameters.hpp"

namespace gpt {

struct Flags {
  std::string data;
  std::string metrics;
  launch::Ranks ranks;
  int stage = 3;
  std::string precision = "bf16";
  std::string offload = "none";
  int accumulation = 1;
  int steps = 100;
  std::uint64_t seed = 0;
  int batch = 16;
  double lr = 2e-3;
  Dimensions dimensions;
  bool recompute = false;
  int sample = 240;
  bool check_gradients = false;
};

/// The flags or, after printing the help or an error, the exit status.
std::variant<Flags, int> parse_flags(int argc, const char* const* argv);

}  // namespace gpt
