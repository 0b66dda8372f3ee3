#pragma once

#include <cstddef>
#include <cstdint>
#include <string>
#include <string_view>
#include <utility>

#include "shardopt/detail/base/require.hpp"
#include "shardopt/detail/layout/coordinates.hpp"
#include "shardopt/detail/layout/group_table.hpp"
#include "shardopt/detail/layout/layout.hpp"
#include "shardopt/detail/layout/memory_planner.hpp"
#include "shardopt/detail/layout/option_table.hpp"
#include "shardopt/detail/layout/policies.hpp"
#include "shardopt/model.hpp"
#include "shardopt/options.hpp"
#include "shardopt/topology.hpp"

namespace shardopt::detail {

/// All that is known of one rank's optimizer before any memory is touched.
struct EngineConfig : Coordinates {
  /// Throws UsageError for an option out of range.
  EngineConfig(Policies chosen, Model the_model, Options the_options,
               const Coordinates& coordinates, const Topology& the_topology)
      : Coordinates(coordinates),
        policies(std::move(chosen)),
        model(std::move(the_model)),
        options(std::move(the_options)),
        topology(the_topology),
        layout(model, checked_shards(), policies.compute),
        groups(model, options, policies.rule, layout) {}

  /// False on the CPU device, where offloading has nothing to move.
  [[nodiscard]] bool separate_memories() const {
    return topology.device.value_or(options.device.kind()) != DeviceKind::cpu;
  }

  /// Where the offload policy puts the gradient sums and the slots.
  [[nodiscard]] Space state_space() const {
    return policies.offloads_state ? Space::host : Space::device;
  }
  [[nodiscard]] Arena state_arena() const {
    return policies.offloads_state ? Arena::pageable : Arena::device;
  }

  /// Whether weights of this type are the upper halves of their masters.
  [[nodiscard]] bool is_lean(DType type) const { return policies.lean && type == DType::bf16; }

  /// In which the sum of the ranks' gradients is kept. Muon works on it in place, in fp32.
  [[nodiscard]] DType sum_type(const SegmentLayout& segment) const {
    const bool narrows =
        is_lean(segment.type) && options.accumulation_steps == 1 && !groups.needs_matrices();
    return narrows ? DType::bf16 : DType::fp32;
  }

  [[nodiscard]] bool has_ema() const { return options.ema.decay > 0; }
  void require_ema(std::string_view call) const {
    if (!has_ema()) fail("{}: there is no moving average. Set Options::ema.decay", call);
  }

  [[nodiscard]] DType type(std::size_t segment) const { return layout.segments[segment].type; }

  /// Of so many of a segment's weights.
  [[nodiscard]] std::int64_t bytes(std::size_t segment, std::int64_t elements) const {
    return layout.segments[segment].bytes(elements);
  }

  /// This rank's shard of a segment's trainable range.
  [[nodiscard]] Range own_shard(std::size_t segment) const {
    const std::int64_t size = layout.segments[segment].trainable_shard;
    return {shard * size, (shard + 1) * size};
  }

  /// The shards of this rank and its replicas, which lie side by side.
  [[nodiscard]] Range replicated_shards(std::size_t segment) const {
    const std::int64_t size = replicas * layout.segments[segment].trainable_shard;
    return Range{0, size}.shifted(size * (shard / replicas));
  }

  /// That of the segment's unit.
  [[nodiscard]] const std::string& segment_name(std::size_t segment) const {
    return unit_name(layout.segments[segment].unit);
  }

  [[nodiscard]] const std::string& unit_name(std::size_t unit) const {
    return model.name(model.units()[unit]);
  }

  const Policies policies;
  const Model model;
  /// Only `set_group` changes these, and `groups`.
  Options options;
  const Topology topology;
  const Layout layout;
  GroupTable groups;

 private:
  [[nodiscard]] int checked_shards() const {
    require_valid(options);
    require_at_least("ranks_per_machine", topology.ranks_per_machine, 0);
    return shards;
  }
};

}  // namespace shardopt::detail
