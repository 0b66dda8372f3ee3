#pragma once

#include <concepts>
#include <string_view>

namespace shardopt {

// The halves of the stages. Each has a file in detail/stage/.
namespace detail {
class ReplicatedWeights;
class GatheredWeights;
class WholeGradients;
class ReducedGradients;
}  // namespace detail

/// A stage of ZeRO (Rajbhandari et al., 2020) says how weights are held, how gradients are held,
/// and whether the master weights and moments are sharded. Trainers pick one of the four, and may
/// read its constants. Its two halves are the library's own.
template <class S>
concept StagePolicy = requires {
  typename S::Weights;
  typename S::Gradients;
  { S::name } -> std::convertible_to<std::string_view>;
  { S::shards_state } -> std::convertible_to<bool>;
  { S::shards_weights } -> std::convertible_to<bool>;
};

}  // namespace shardopt
