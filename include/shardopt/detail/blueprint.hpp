#pragma once

#include <array>
#include <cstddef>
#include <cstdint>
#include <string>
#include <string_view>
#include <utility>

#include "shardopt/detail/backend.hpp"
#include "shardopt/detail/layout.hpp"
#include "shardopt/detail/policy_facts.hpp"
#include "shardopt/detail/require.hpp"
#include "shardopt/memory_plan.hpp"
#include "shardopt/model.hpp"
#include "shardopt/numbers.hpp"
#include "shardopt/options.hpp"
#include "shardopt/topology.hpp"

namespace shardopt::detail {

/// An optimizer makes three allocations, and every buffer is a region of one of them.
enum class Arena : std::uint8_t {
  device,
  shared,  ///< Device memory that other ranks read. The transport owns it.
  host,
};

struct Region {
  Arena arena = Arena::device;
  std::int64_t offset = 0;
};

/// Everything that is known before any memory is touched. Each part's Plan reserves its regions
/// here, and the part later runs on exactly those, so the plan cannot drift from the allocation.
class Blueprint {
 public:
  using Item = std::int64_t MemoryUse::*;

  Blueprint(Model the_model, Options the_options, int ranks, const Topology& the_topology,
            const PolicyFacts& facts)
      : model(std::move(the_model)),
        options(std::move(the_options)),
        topology(the_topology),
        policies(facts),
        layout(model, ranks) {}

  /// False on the CPU device, where offloading has nothing to move.
  [[nodiscard]] bool separate_memories() const {
    return topology.device.value_or(options.device.kind()) != DeviceKind::cpu;
  }

  [[nodiscard]] bool has_ema() const { return options.ema.decay > 0; }
  void require_ema(std::string_view call) const {
    if (!has_ema()) fail("{}: there is no moving average. Set Options::ema.decay", call);
  }

  [[nodiscard]] std::int64_t compute_bytes(std::int64_t elements) const {
    return elements * size_of(policies.compute);
  }

  /// `item` is the line of the plan that the bytes count towards.
  Region reserve(Arena arena, Item item, std::int64_t bytes) {
    return reserve(arena, arena == Arena::host ? Space::host : Space::device, item, bytes);
  }

  Region reserve(Arena arena, Space counted_as, Item item, std::int64_t bytes) {
    const std::int64_t padded = round_up(bytes, Backend::alignment);
    MemoryUse& use = counted_as == Space::host ? memory_.host : memory_.device;
    use.*item += padded;
    std::int64_t& end = arena_bytes_[static_cast<std::size_t>(arena)];
    // Arrays that lie a power of two apart fight over the same cache lines. On a Zen 3, that made
    // the update of 64 Mi parameters five times as slow.
    const std::int64_t gap = padded >= (1 << 20) && padded % 4096 == 0 ? 5 * Backend::alignment : 0;
    use.buffers += gap;
    return {arena, std::exchange(end, end + padded + gap)};
  }

  void add_note(std::string note) { memory_.notes.push_back(std::move(note)); }

  [[nodiscard]] const MemoryPlan& memory() const { return memory_; }
  [[nodiscard]] std::int64_t bytes(Arena arena) const {
    return arena_bytes_[static_cast<std::size_t>(arena)];
  }

  Model model;
  Options options;
  Topology topology;
  PolicyFacts policies;
  Layout layout;
  /// No sum of the gradients is stored: the update adds them up again. WholeGradients decides.
  bool sums_twice = false;

 private:
  MemoryPlan memory_;
  std::array<std::int64_t, 3> arena_bytes_{};
};

}  // namespace shardopt::detail
