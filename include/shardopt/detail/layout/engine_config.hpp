#pragma once

#include <algorithm>
#include <cstddef>
#include <cstdint>
#include <string>
#include <string_view>
#include <utility>
#include <vector>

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
        groups(model, options, policies.rule, layout) {
    require_effect();
    double room = (1 - options.offload_ratio) * static_cast<double>(layout.trainable_shards);
    for (const SegmentLayout& segment : layout.segments) {
      const auto size = static_cast<double>(segment.trainable_shard);
      const bool stays = !policies.offloads_state || (size > 0 && size <= room);
      room -= stays ? size : 0;
      is_offloaded_.push_back(!stays);
    }
  }

  /// False on the CPU device, where offloading has nothing to move.
  [[nodiscard]] bool separate_memories() const {
    return topology.device.value_or(options.device.kind()) != DeviceKind::cpu;
  }

  // Where a segment's gradient sums and slots lie. The sums never go further than the host.
  [[nodiscard]] bool is_offloaded(std::size_t segment) const { return is_offloaded_[segment]; }
  [[nodiscard]] bool is_on_disk(std::size_t segment) const {
    return is_offloaded(segment) && policies.uses_disk;
  }
  /// Whether they are out of the reach of the device's kernels.
  [[nodiscard]] bool is_updated_on_host(std::size_t segment) const {
    return is_offloaded(segment) && separate_memories();
  }

  [[nodiscard]] bool is_quantized(const SegmentLayout& segment) const {
    return options.gather == Gather::int8 && size_of(segment.type) == 2;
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

  void require_effect() const {
    if (!options.offload_path.empty() && !policies.uses_disk)
      fail("offload_path is given, but the offload is {}, which uses no disk", policies.offload);
    if (options.offload_ratio < 1 && (!policies.offloads_state || policies.offloads_weights)) {
      fail("offload_ratio is {}, which needs CpuOffload or DiskOffload, but the offload is {}",
           options.offload_ratio, policies.offload);
    }
    const auto is_narrow = [&](const SegmentLayout& segment) { return is_quantized(segment); };
    if (options.gather == Gather::int8 && policies.compute == DType::fp32 &&
        std::ranges::none_of(layout.segments, is_narrow))
      fail("gather is int8, but fp32 weights travel as they are. Use a precision of 16 bits");
  }

  std::vector<bool> is_offloaded_;
};

}  // namespace shardopt::detail
