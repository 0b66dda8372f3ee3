#pragma once

#include <shardopt/policy_choice.hpp>
#include <variant>

#include "launch/launch.hpp"

namespace spirals {

struct Flags {
  launch::Ranks ranks;
  int stage = 3;
  shardopt::OffloadKind offload = shardopt::OffloadKind::none;
  int steps = 200;
  bool nccl = false;
};

/// The flags or, after printing the help or an error, the exit status.
std::variant<Flags, int> parse_flags(int argc, const char* const* argv);

}  // namespace spirals
