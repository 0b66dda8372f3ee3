#pragma once

#include <cstddef>
#include <cstdint>
#include <utility>
#include <vector>

#include "shardopt/detail/blueprint.hpp"
#include "shardopt/detail/runtime.hpp"
#include "shardopt/detail/stage/parts.hpp"

namespace shardopt::detail {

/// Stages 0 to 2: every rank holds all weights. A rank updates its shard of a unit in place, and an
/// all-gather brings in the other shards. A lease waits for its own unit alone, so the forward pass
/// overlaps the updates and gathers of later units.
class ReplicatedWeights {
 public:
  static constexpr bool collective = false;

  struct Plan {
    explicit Plan(Blueprint& blueprint) {
      const Layout& layout = blueprint.layout;
      const std::int64_t elements = layout.ranks * (layout.trainable_shards + layout.frozen_shards);
      weights =
          blueprint.reserve(Arena::shared, &MemoryUse::weights, blueprint.compute_bytes(elements));
    }

    Region weights;
  };

  ReplicatedWeights(const Plan& plan, Runtime& runtime)
      : runtime_(runtime),
        weights_(runtime.at(plan.weights)),
        units_(runtime.layout().units.size()) {
    for (Unit& unit : units_) unit.updated = runtime.backend().make_event();
  }

  void require_room(std::size_t /*unit*/) const {}

  const std::byte* open(std::size_t unit) {
    runtime_.backend().wait(Stream::trainer, units_[unit].updated);
    runtime_.transport().await_result(units_[unit].gather, Stream::trainer);
    units_[unit].gather = {};
    return whole(unit);
  }

  void close(std::size_t /*unit*/) {}

  [[nodiscard]] WeightTarget target(std::size_t unit) const {
    return {whole(unit) + runtime_.bytes(runtime_.updated_part(unit).begin), Space::device};
  }

  void publish(std::size_t unit) {
    if (runtime_.blueprint().policies.shards_state) {
      const std::int64_t shard_bytes = runtime_.bytes(runtime_.updated_part(unit).size());
      units_[unit].gather = runtime_.transport().start(
          AllGather{target(unit).data, whole(unit), shard_bytes}, Stream::update);
    } else {
      runtime_.backend().record(units_[unit].updated, Stream::update);
    }
  }

  /// The step has waited for all earlier gathers.
  void next_step() {
    for (Unit& unit : units_) unit.gather = {};
  }

  [[nodiscard]] Held held(std::size_t param) const {
    const Layout& layout = runtime_.layout();
    return {whole(layout.params[param].unit) + runtime_.bytes(layout.offset_in_unit(param)),
            {0, layout.params[param].extent.size()},
            runtime_.compute()};
  }

  void invalidate(std::size_t /*unit*/) {}

 private:
  /// A lease waits for the gather; at stage 0, which has none, for the update.
  struct Unit {
    Ticket gather;
    Event updated;
  };

  [[nodiscard]] std::byte* whole(std::size_t unit) const {
    return weights_ + runtime_.bytes(runtime_.ranks() * runtime_.layout().units[unit].before());
  }

  Runtime& runtime_;
  std::byte* weights_;
  std::vector<Unit> units_;
};

static_assert(WeightHolder<ReplicatedWeights>);

}  // namespace shardopt::detail
