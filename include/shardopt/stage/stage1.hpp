#pragma once

#include <string_view>

#include "shardopt/stage/stage.hpp"

namespace shardopt {

/// Shards the master weights and the moments.
///
///     a rank holds   all weights and gradients, and 1/N of the master weights and moments
///     forward        waits until its own unit's new weights have arrived
///     backward       adds into the rank's own gradient
///     step           reduce-scatter the gradients, update one shard, all-gather the weights
///
/// An all-reduce is a reduce-scatter and an all-gather. Making the update between the two costs no
/// more traffic, and spares each rank the state of the other shards. Leases involve no other rank,
/// so the ranks may take different paths.
struct Stage1 {
  using Weights = detail::ReplicatedWeights;
  using Gradients = detail::WholeGradients;
  static constexpr std::string_view name = "Stage1";
  static constexpr bool shards_state = true;
  static constexpr bool shards_weights = false;
};

static_assert(StagePolicy<Stage1>);

}  // namespace shardopt
