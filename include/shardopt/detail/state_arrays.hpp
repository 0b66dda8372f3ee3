#pragma once

#include <algorithm>
#include <cstddef>
#include <cstdint>
#include <string>
#include <utility>
#include <vector>

#include "shardopt/detail/blueprint.hpp"
#include "shardopt/detail/kernels/jobs.hpp"
#include "shardopt/detail/mirrored.hpp"
#include "shardopt/detail/runtime.hpp"
#include "shardopt/detail/state_slot.hpp"
#include "shardopt/detail/tile_table.hpp"
#include "shardopt/detail/verdict.hpp"

namespace shardopt::detail {

/// What all of a step's update jobs share.
struct Update {
  UpdateKernel kernel;
  float gradient_scale = 1;
  float ema_rate = 0;
};

/// This rank's fp32 gradient sums and its slots of state, and the kernel jobs over them.
/// The offload policies decide where they lie and where the jobs run.
/// A `part` is an extent of a unit's trainable range.
class StateArrays {
 public:
  struct Plan {
    Plan(Blueprint& blueprint, Space space)
        : tiles(blueprint),
          reports(blueprint, tiles.capacity),
          settings(blueprint,
                   std::ssize(blueprint.layout.params) * blueprint.policies.setting_bytes) {
      const bool sharded = blueprint.policies.shards_state;
      const std::int64_t elements =
          (sharded ? 1 : blueprint.layout.ranks) * blueprint.layout.trainable_shards;
      const Arena arena = space == Space::host ? Arena::host : Arena::device;
      // At stage 0 the ranks gather each other's sums.
      const bool in_reach = space == Space::device || !blueprint.separate_memories();
      // A lone rank keeps the room in any case, or its state would grow from stage 1 to stage 2.
      const bool has_sums = !blueprint.sums_twice || blueprint.layout.ranks == 1;
      sums =
          blueprint.reserve(!sharded && in_reach ? Arena::shared : arena, space,
                            &MemoryUse::gradients, has_sums ? elements * size_of(DType::fp32) : 0);
      const auto add = [&](Blueprint::Item item, StateSlot slot) {
        regions.push_back(blueprint.reserve(arena, item, slot.bytes(elements)));
        slots.push_back(std::move(slot));
      };
      add(&MemoryUse::master, {std::string(master_slot)});
      const bool coded = !blueprint.policies.codings.empty();
      for (const std::string_view moment : blueprint.policies.moments) {
        add(&MemoryUse::moments, {std::string(moment), coded ? 1 : 4});
        if (coded) add(&MemoryUse::moments, {std::string(moment) + "_peak", 4, block_elements});
      }
      if (blueprint.has_ema()) add(&MemoryUse::ema, {std::string(ema_slot)});
    }

    TileTable::Plan tiles;
    Mirrored<TileReport>::Plan reports;
    Mirrored<std::byte>::Plan settings;
    Region sums;
    /// The master, each moment followed by its peaks if it has any, and the EMA if there is one.
    std::vector<StateSlot> slots;
    std::vector<Region> regions;
  };

  StateArrays(const Plan& plan, Runtime& runtime)
      : runtime_(runtime),
        tiles_(plan.tiles, runtime),
        reports_(plan.reports, runtime),
        settings_(plan.settings, runtime),
        sums_(runtime.at<float>(plan.sums)),
        slots_(plan.slots),
        has_sum_(runtime.layout().units.size()),
        terms_(runtime.blueprint().sums_twice
                   ? has_sum_.size() * static_cast<std::size_t>(runtime.ranks())
                   : 0) {
    for (const Region region : plan.regions) slot_data_.push_back(runtime.at(region));
  }

  /// The shard that this rank reduces.
  [[nodiscard]] Extent own_shard(std::size_t unit) const {
    const std::int64_t size = runtime_.layout().units[unit].trainable_shard;
    return {runtime_.rank() * size, (runtime_.rank() + 1) * size};
  }

  [[nodiscard]] float* sum_at(std::size_t unit, std::int64_t offset) const {
    return sums_ + index_of(unit, offset);
  }

  /// Sums `sources`, which start at `part.begin`, into the unit's sum. The first contribution of a
  /// step overwrites it, so nothing is ever zeroed.
  ReduceJob next_reduction(std::size_t unit, Extent part, const Sources& sources) {
    const Extent indices = tiles_.find(unit, part);
    const bool stores = !sums_twice();
    const bool accumulate = stores && has_sum_[unit];
    if (!stores) {
      term_type_ = sources.type;
      std::copy_n(sources.arrays, sources.count, &terms_[first_term(unit)]);
    }
    if (part.end == own_shard(unit).end) has_sum_[unit] = true;
    return {.tiles = tiles_.list(indices, part.begin, Space::device),
            .sources = sources,
            .sum = stores ? sum_at(unit, part.begin) : nullptr,
            .accumulate = accumulate,
            .reports = reports_.in(Space::device) + indices.begin};
  }

  [[nodiscard]] bool has_sum(std::size_t unit) const { return has_sum_[unit]; }
  void clear_sums() { has_sum_.assign(has_sum_.size(), false); }

  /// Call it after the last reduction, and synchronize before `norm`.
  void request_norm() const { reports_.download(Stream::transfer); }

  [[nodiscard]] ShardNorm norm() const {
    ShardNorm norm;
    for (std::size_t unit = 0; unit < has_sum_.size(); ++unit) {
      if (!has_sum_[unit]) continue;
      const Extent indices = tiles_.find(unit, own_shard(unit));
      for (std::int64_t index = indices.begin; index < indices.end; ++index) {
        const TileReport& report = reports_.in(Space::host)[index];
        norm.sum_of_squares = opaque(norm.sum_of_squares + report.sum_of_squares);
        if (norm.bad_param == ShardNorm::none && !is_finite(report.sum_of_squares)) {
          norm.bad_param = tiles_[index].param;
          norm.bad_source = report.bad_source;
        }
      }
    }
    return norm;
  }

  /// A ParamSetting per parameter, which the optimizer fills on the host in each step.
  [[nodiscard]] const Mirrored<std::byte>& settings() const { return settings_; }

  /// Updates `part`, for a kernel that runs in `space`, and writes its new weights to `weights`.
  [[nodiscard]] UpdateJob update_job(std::size_t unit, Extent part, const Update& update,
                                     std::byte* weights, Space space) const {
    const auto floats = [&](std::size_t slot) {
      return reinterpret_cast<float*>(at(slot, unit, part.begin));
    };
    UpdateJob job{.tiles = tiles_.list(tiles_.find(unit, part), part.begin, space),
                  .gradient = sums_twice() ? nullptr : sum_at(unit, part.begin),
                  .gradient_scale = update.gradient_scale,
                  .master = floats(0),
                  .weights = weights,
                  .weight_type = runtime_.compute(),
                  .settings = settings_.in(space),
                  .ema = runtime_.blueprint().has_ema() ? floats(slots_.size() - 1) : nullptr,
                  .ema_rate = update.ema_rate};
    for (std::size_t i = 0; i < runtime_.blueprint().policies.moments.size(); ++i) {
      job.moments[i] = at(slot_of_moment(i), unit, part.begin);
      if (is_coded()) job.peaks[i] = floats(slot_of_moment(i) + 1);
    }
    if (sums_twice()) job.sources = {&terms_[first_term(unit)], runtime_.ranks(), term_type_};
    return job;
  }

  /// Rounds `part` of the EMA to the compute type.
  [[nodiscard]] AddJob ema_job(std::size_t unit, Extent part, std::byte* target) const {
    return {target, runtime_.compute(), at(slots_.size() - 1, unit, part.begin), DType::fp32,
            part.size()};
  }

  [[nodiscard]] const std::vector<StateSlot>& slots() const { return slots_; }
  [[nodiscard]] bool is_coded() const { return !runtime_.blueprint().policies.codings.empty(); }
  [[nodiscard]] std::size_t slot_of_moment(std::size_t which) const {
    return 1 + (which * (is_coded() ? 2 : 1));
  }

  /// The elements of a trainable parameter whose state this rank holds.
  [[nodiscard]] Extent held_elements(std::size_t param) const {
    return runtime_.layout().piece(param,
                                   runtime_.updated_part(runtime_.layout().params[param].unit));
  }
  /// Where a slot has its value for one of those elements.
  [[nodiscard]] std::byte* address(std::size_t slot, std::size_t param,
                                   std::int64_t element) const {
    const ParamLayout& layout = runtime_.layout().params[param];
    return at(slot, layout.unit, layout.extent.begin + element);
  }

  /// For a slot with an fp32 value per element.
  [[nodiscard]] Held held(std::size_t slot, std::size_t param) const {
    const Extent elements = held_elements(param);
    return {elements.empty() ? nullptr : address(slot, param, elements.begin), elements};
  }
  [[nodiscard]] Held master(std::size_t param) const { return held(0, param); }
  /// Holds nothing if there is no EMA.
  [[nodiscard]] Held ema(std::size_t param) const {
    return runtime_.blueprint().has_ema() ? held(slots_.size() - 1, param) : Held{};
  }

 private:
  [[nodiscard]] bool sums_twice() const { return runtime_.blueprint().sums_twice; }

  [[nodiscard]] std::size_t first_term(std::size_t unit) const {
    return unit * static_cast<std::size_t>(runtime_.ranks());
  }

  [[nodiscard]] std::int64_t index_of(std::size_t unit, std::int64_t offset) const {
    const int shards = runtime_.blueprint().policies.shards_state ? 1 : runtime_.ranks();
    return (shards * runtime_.layout().units[unit].trainable_before) + offset -
           runtime_.updated_part(unit).begin;
  }

  [[nodiscard]] std::byte* at(std::size_t slot, std::size_t unit, std::int64_t offset) const {
    return slot_data_[slot] + slots_[slot].bytes(index_of(unit, offset));
  }

  Runtime& runtime_;
  TileTable tiles_;
  Mirrored<TileReport> reports_;
  Mirrored<std::byte> settings_;
  float* sums_;
  std::vector<StateSlot> slots_;
  std::vector<std::byte*> slot_data_;
  std::vector<bool> has_sum_;
  /// If the update sums again: for each unit, where each rank has its gradient for this shard.
  std::vector<const void*> terms_;
  DType term_type_ = DType::fp32;
};

}  // namespace shardopt::detail
