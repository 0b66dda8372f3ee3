#pragma once

// What the engine asks of the two halves of a stage. Both work on bytes, and on unit indices.

#include <concepts>
#include <cstddef>

#include "shardopt/detail/backend.hpp"
#include "shardopt/detail/blueprint.hpp"
#include "shardopt/detail/runtime.hpp"

namespace shardopt::detail {

/// Where an update puts a unit's new weights: the compute-type copy of `Runtime::updated_part`.
struct WeightTarget {
  std::byte* data = nullptr;
  Space space = Space::device;
};

template <class W>
concept WeightHolder = requires(W weights, std::size_t unit, std::size_t param) {
  requires std::constructible_from<typename W::Plan, Blueprint&>;
  requires std::constructible_from<W, const typename W::Plan&, Runtime&>;
  // Whether opening and closing involve the other ranks.
  { W::collective } -> std::convertible_to<bool>;
  // Throws UsageError if `open` must not be called.
  weights.require_room(unit);
  // The whole unit, readable on the trainer's stream until `close`.
  { weights.open(unit) } -> std::same_as<const std::byte*>;
  weights.close(unit);
  // After an update has been put on Stream::update, `publish` shows it to later leases.
  { weights.target(unit) } -> std::same_as<WeightTarget>;
  weights.publish(unit);
  weights.next_step();
  // This rank's own copy. Whoever writes to it settles first, and calls `invalidate`.
  { weights.held(param) } -> std::same_as<Held>;
  weights.invalidate(unit);
};

template <class G>
concept GradientHolder = requires(G gradients, std::size_t unit, bool last) {
  requires std::constructible_from<typename G::Plan, Blueprint&>;
  requires std::constructible_from<G, const typename G::Plan&, Runtime&, GradientSink&>;
  // What goes on the wire.
  requires std::same_as<decltype(G::Plan::type), DType>;
  { G::collective } -> std::convertible_to<bool>;
  gradients.require_room(unit);
  // A buffer for one contribution to the trainable range. The caller fills all its tensors.
  { gradients.open(unit) } -> std::same_as<std::byte*>;
  gradients.close(unit, last);
  // Starts every reduction that is still owed to the sink.
  gradients.flush();
  // Drops what is held. The ranks must have settled.
  gradients.clear();
};

}  // namespace shardopt::detail
