#pragma once

#include <concepts>
#include <string_view>

#include "shardopt/stage/gathered_weights.hpp"
#include "shardopt/stage/parts.hpp"
#include "shardopt/stage/reduced_gradients.hpp"
#include "shardopt/stage/replicated_weights.hpp"
#include "shardopt/stage/whole_gradients.hpp"

namespace shardopt {

/// A stage of ZeRO (Rajbhandari et al., 2020) says how weights are held, how gradients are held,
/// and whether the master weights and moments are sharded.
template <class S>
concept StagePolicy = requires {
  requires detail::WeightHolder<typename S::Weights>;
  requires detail::GradientHolder<typename S::Gradients>;
  { S::name } -> std::convertible_to<std::string_view>;
  { S::shards_state } -> std::convertible_to<bool>;
  { S::shards_weights } -> std::convertible_to<bool>;
};

/// Nothing is sharded: plain data parallelism, as the baseline.
struct Stage0 {
  using Weights = detail::ReplicatedWeights;
  using Gradients = detail::WholeGradients;
  static constexpr std::string_view name = "Stage0";
  static constexpr bool shards_state = false;
  static constexpr bool shards_weights = false;
};

/// Shards the master weights and the moments.
struct Stage1 {
  using Weights = detail::ReplicatedWeights;
  using Gradients = detail::WholeGradients;
  static constexpr std::string_view name = "Stage1";
  static constexpr bool shards_state = true;
  static constexpr bool shards_weights = false;
};

/// Shards the gradients too. Backward leases become collective.
struct Stage2 {
  using Weights = detail::ReplicatedWeights;
  using Gradients = detail::ReducedGradients;
  static constexpr std::string_view name = "Stage2";
  static constexpr bool shards_state = true;
  static constexpr bool shards_weights = false;
};

/// Shards the weights too, frozen ones included. All leases become collective.
struct Stage3 {
  using Weights = detail::GatheredWeights;
  using Gradients = detail::ReducedGradients;
  static constexpr std::string_view name = "Stage3";
  static constexpr bool shards_state = true;
  static constexpr bool shards_weights = true;
};

static_assert(StagePolicy<Stage0> && StagePolicy<Stage1> && StagePolicy<Stage2> &&
              StagePolicy<Stage3>);

}  // namespace shardopt
