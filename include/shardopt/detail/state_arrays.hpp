#pragma once

#include <cstddef>
#include <cstdint>
#include <vector>

#include "shardopt/detail/blueprint.hpp"
#include "shardopt/detail/kernels/jobs.hpp"
#include "shardopt/detail/mirrored.hpp"
#include "shardopt/detail/runtime.hpp"
#include "shardopt/detail/tile_table.hpp"

namespace shardopt::detail {

/// What one rank knows of the gradient's norm.
struct ShardNorm {
  static constexpr std::int32_t none = -1;

  double sum_of_squares = 0;
  /// The first parameter with a non-finite sum, and the source that brought the value, if one did.
  std::int32_t bad_param = none;
  std::int32_t bad_source = TileReport::no_source;
};

/// This rank's fp32 gradient sums, master weights and moments, and the kernel jobs over them.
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
      const std::int64_t bytes = (sharded ? 1 : blueprint.layout.ranks) *
                                 blueprint.layout.trainable_shards * size_of(DType::fp32);
      const Arena arena = space == Space::host ? Arena::host : Arena::device;
      // At stage 0 the ranks gather each other's sums.
      const bool in_reach = space == Space::device || !blueprint.separate_memories();
      sums = blueprint.reserve(!sharded && in_reach ? Arena::shared : arena, space,
                               &MemoryUse::gradients, bytes);
      master = blueprint.reserve(arena, &MemoryUse::master, bytes);
      for (std::size_t i = 0; i < blueprint.policies.moments; ++i) {
        moments.push_back(blueprint.reserve(arena, &MemoryUse::moments, bytes));
      }
    }

    TileTable::Plan tiles;
    Mirrored<TileReport>::Plan reports;
    Mirrored<std::byte>::Plan settings;
    Region sums;
    Region master;
    std::vector<Region> moments;
  };

  StateArrays(const Plan& plan, Runtime& runtime)
      : runtime_(runtime),
        tiles_(plan.tiles, runtime),
        reports_(plan.reports, runtime),
        settings_(plan.settings, runtime),
        sums_(runtime.at<float>(plan.sums)),
        master_(runtime.at<float>(plan.master)),
        has_sum_(runtime.layout().units.size()) {
    for (const Region region : plan.moments) moments_.push_back(runtime.at<float>(region));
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
    const bool accumulate = has_sum_[unit];
    if (part.end == own_shard(unit).end) has_sum_[unit] = true;
    return {.tiles = tiles_.list(indices, part.begin, Space::device),
            .sources = sources,
            .sum = sum_at(unit, part.begin),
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
  [[nodiscard]] UpdateJob update_job(std::size_t unit, Extent part, float gradient_scale,
                                     std::byte* weights, Space space) const {
    const std::int64_t first = index_of(unit, part.begin);
    UpdateJob job{.tiles = tiles_.list(tiles_.find(unit, part), part.begin, space),
                  .gradient = sums_ + first,
                  .gradient_scale = gradient_scale,
                  .master = master_ + first,
                  .weights = weights,
                  .weight_type = runtime_.compute(),
                  .settings = settings_.in(space)};
    for (std::size_t i = 0; i < moments_.size(); ++i) job.moments[i] = moments_[i] + first;
    return job;
  }

  [[nodiscard]] Held master(std::size_t param) const { return held(param, master_); }
  [[nodiscard]] Held moment(std::size_t param, std::size_t which) const {
    return held(param, moments_[which]);
  }

 private:
  [[nodiscard]] std::int64_t index_of(std::size_t unit, std::int64_t offset) const {
    const int shards = runtime_.blueprint().policies.shards_state ? 1 : runtime_.ranks();
    return (shards * runtime_.layout().units[unit].trainable_before) + offset -
           runtime_.updated_part(unit).begin;
  }

  [[nodiscard]] Held held(std::size_t param, float* array) const {
    const std::size_t unit = runtime_.layout().params[param].unit;
    const Extent part = runtime_.updated_part(unit);
    return runtime_.held(param, reinterpret_cast<std::byte*>(array + index_of(unit, part.begin)),
                         part, DType::fp32);
  }

  Runtime& runtime_;
  TileTable tiles_;
  Mirrored<TileReport> reports_;
  Mirrored<std::byte> settings_;
  float* sums_;
  float* master_;
  std::vector<float*> moments_;
  std::vector<bool> has_sum_;
};

}  // namespace shardopt::detail
