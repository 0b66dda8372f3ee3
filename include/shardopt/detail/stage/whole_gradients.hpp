#pragma once

#include <algorithm>
#include <cstddef>
#include <cstdint>
#include <vector>

#include "shardopt/detail/blueprint.hpp"
#include "shardopt/detail/buffer_pool.hpp"
#include "shardopt/detail/require.hpp"
#include "shardopt/detail/runtime.hpp"
#include "shardopt/detail/stage/parts.hpp"
#include "shardopt/detail/transport/exchange.hpp"

namespace shardopt::detail {

/// Stages 0 and 1: a rank sums its own contributions in a whole gradient, and each unit is reduced
/// once per step. Until then the ranks do not communicate, so they may take different paths.
///
/// The whole gradient is fp32 when accumulating, and otherwise of the compute type. In the compute
/// type a unit's first contribution is written straight into it. Any other goes through a pooled
/// buffer, and is added when its lease closes.
///
/// With a few CPU ranks in one memory, reading their gradients twice moves no more bytes than
/// writing and reading a sum. Stage 1 then reduces for the norm alone, and the update sums again.
class WholeGradients {
 public:
  static constexpr bool collective = false;

  struct Plan {
    explicit Plan(Blueprint& blueprint)
        : type(blueprint.options.accumulation_steps > 1 ? DType::fp32 : blueprint.policies.compute),
          whole(blueprint.reserve(
              Arena::shared, &MemoryUse::gradients,
              blueprint.layout.ranks * blueprint.layout.trainable_shards * size_of(type))),
          pool(blueprint, Arena::device, [](const UnitLayout& u) { return u.trainable_shard; }) {
      const int ranks = blueprint.layout.ranks;
      blueprint.sums_twice = blueprint.policies.shards_state && !blueprint.separate_memories() &&
                             Exchange::all_in_reach(blueprint.topology, ranks) &&
                             ranks * size_of(type) <= 2 * size_of(DType::fp32);
    }

    DType type;
    Region whole;
    BufferPool::Plan pool;
  };

  WholeGradients(const Plan& plan, Runtime& runtime, GradientSink& sink)
      : runtime_(runtime),
        sink_(sink),
        type_(plan.type),
        whole_(runtime.at(plan.whole)),
        pool_(plan.pool, runtime),
        phases_(runtime.layout().units.size(), Phase::empty) {}

  void require_room(std::size_t unit) const {
    if (phases_[unit] == Phase::sent) {
      fail("backward({}): an earlier lease in this step was marked last", runtime_.unit_name(unit));
    }
    if (needs_buffer(unit)) pool_.require_room(unit);
  }

  std::byte* open(std::size_t unit) {
    if (!needs_buffer(unit)) return whole(unit);
    BufferPool::Buffer& buffer = *pool_.claim(unit, Stream::trainer);
    pool_.open(buffer);
    return buffer.data;
  }

  void close(std::size_t unit, bool last) {
    if (needs_buffer(unit)) {
      runtime_.backend().add({whole(unit), type_, pool_.find(unit)->data, runtime_.compute(),
                              elements(unit), phases_[unit] == Phase::summing},
                             Stream::trainer);
      pool_.close(unit);
    }
    phases_[unit] = Phase::summing;
    if (last) send(unit);
  }

  void flush() {
    // A rank has done reading this one's gradients of a unit once its new weights are here.
    const bool sums_twice = runtime_.blueprint().sums_twice;
    if (sums_twice) runtime_.transport().drain();
    for (std::size_t unit = 0; unit < phases_.size(); ++unit) {
      if (phases_[unit] == Phase::empty) {
        runtime_.backend().fill(whole(unit), std::byte{0}, elements(unit) * size_of(type_),
                                Stream::trainer);
      }
      if (phases_[unit] != Phase::sent) send(unit);
    }
    // A step that is refused and tried again must count it all once, whether or not the sink keeps
    // it.
    std::ranges::fill(phases_, sums_twice ? Phase::summing : Phase::empty);
  }

  void clear() { std::ranges::fill(phases_, Phase::empty); }

 private:
  enum class Phase : std::uint8_t { empty, summing, sent };

  [[nodiscard]] bool needs_buffer(std::size_t unit) const {
    return pool_.serves(unit) && (phases_[unit] != Phase::empty || type_ != runtime_.compute());
  }

  [[nodiscard]] std::int64_t elements(std::size_t unit) const {
    return runtime_.ranks() * runtime_.layout().units[unit].trainable_shard;
  }

  [[nodiscard]] std::byte* whole(std::size_t unit) const {
    const std::int64_t before = runtime_.ranks() * runtime_.layout().units[unit].trainable_before;
    return whole_ + (before * size_of(type_));
  }

  /// Needs no ticket: the step waits for all ranks' transfers before the next contribution.
  void send(std::size_t unit) {
    const std::int64_t shard = runtime_.layout().units[unit].trainable_shard;
    if (shard > 0) {
      runtime_.transport().start(ReduceScatter{whole(unit), type_, shard, unit, &sink_},
                                 Stream::trainer);
    }
    phases_[unit] = Phase::sent;
  }

  Runtime& runtime_;
  GradientSink& sink_;
  DType type_;
  std::byte* whole_;
  BufferPool pool_;
  std::vector<Phase> phases_;
};

static_assert(GradientHolder<WholeGradients>);

}  // namespace shardopt::detail
