#pragma once

#include <cstddef>
#include <cstdint>
#include <vector>

#include "shardopt/detail/state/disk_state.hpp"
#include "shardopt/detail/state/grad_shard.hpp"
#include "shardopt/detail/state/mirrored.hpp"
#include "shardopt/detail/state/stage_parts.hpp"
#include "shardopt/detail/state/tile_table.hpp"

namespace shardopt::detail {

/// Runs the rules' kernels over the slots. The offload policy decides on which processor.
class Updater {
 public:
  /// What a kernel works on.
  struct Operands {
    const StatePartition& state;
    const TileTable& tiles;
    const GradShard& sums;
    const OptimizerState& slots;
  };

  /// What is the same for all parameters in a step.
  struct Step {
    /// Averages, unscales and clips.
    float gradient_scale = 1;
    /// One minus the EMA's decay.
    float ema_rate = 0;
    bool takes_norms = false;
  };

  virtual ~Updater() = default;

  /// Once, when the memory has been allocated. Throws UsageError if a rule cannot run.
  virtual void start() { disk_.start(); }

  /// A trainable parameter's ParamSetting, which the caller writes before `begin_step`.
  [[nodiscard]] std::byte* setting(std::size_t param) const {
    const std::size_t rule = context_.groups.rule_of(param);
    return settings_[rule].in(Space::host) +
           (static_cast<std::int64_t>(param) * context_.groups.rules()[rule].setting_bytes);
  }

  void begin_step(const Step& step) {
    for (const Mirrored<std::byte>& settings : settings_) settings.upload(Stream::update);
    step_ = step;
  }

  // The results of these are there once Stream::update gets to this point.

  /// For the rules that work on matrices: moves the moments, and turns the sums into directions.
  virtual void make_directions() = 0;
  virtual void update(std::size_t segment, WeightTarget target) = 0;
  /// This rank's shard of the EMA, to the device and in the segment's type.
  virtual void cast_ema(std::size_t segment, std::byte* target) = 0;
  /// After the last update of a step.
  virtual void end_step() { disk_.finish(); }

  /// After that, if the step takes norms.
  void request_norms() const {
    for (std::size_t segment = 0; segment < context_.layout.segments.size(); ++segment) {
      if (!context_.is_offloaded(segment)) {
        norms_.download(operands_.tiles.find(segment, operands_.state.range(segment)),
                        Stream::update);
      }
    }
  }

  [[nodiscard]] const TileNorms& norms(std::int64_t tile) const {
    return norms_.in(Space::host)[tile];
  }

 protected:
  Updater(RankContext& context, const Operands& operands)
      : context_(context),
        operands_(operands),
        disk_(context, operands.state, operands.slots),
        norms_(context, operands.tiles.capacity()) {
    for (const RuleInfo& rule : context.groups.rules())
      settings_.emplace_back(context, std::ssize(context.layout.params) * rule.setting_bytes);
  }

  /// Updates `part` of a segment's range with kernels that run in `space`.
  void launch_update(DeviceContext& device, Space space, std::size_t segment, Range part,
                     std::byte* weights) {
    for (const RuleRun& run : context_.groups.runs(segment)) {
      const RuleInfo& rule = context_.groups.rules()[run.rule];
      for_each_job(space, segment, run, part, true, [&](UpdateJob& job, Range own) {
        job.weights = weights + context_.bytes(segment, own.begin - part.begin);
        if (rule.needs_matrices()) job.gradient_scale = 1;  // The direction has had it.
        device.update(rule.kernels, job, Stream::update);
      });
    }
  }

  /// For the segments that are updated in `space`. It is an update in which the sums stand in for
  /// the weights.
  void launch_directions(DeviceContext& device, Space space) {
    for (std::size_t segment = 0; segment < context_.layout.segments.size(); ++segment) {
      if (context_.is_updated_on_host(segment) != (space == Space::host)) continue;
      for (const RuleRun& run : context_.groups.runs(segment)) {
        const RuleInfo& rule = context_.groups.rules()[run.rule];
        if (!rule.needs_matrices()) continue;
        for_each_job(space, segment, run, operands_.state.range(segment), true,
                     [&](UpdateJob& job, Range own) {
                       job.weights = job.master =
                           reinterpret_cast<float*>(operands_.sums.sum_at(segment, own.begin));
                       job.uppers = job.remainders = nullptr;
                       job.weight_type = DType::fp32;
                       job.ema = nullptr;
                       job.norms = nullptr;
                       device.update(rule.direction, job, Stream::update);
                     });
      }
    }
  }

  void launch_cast(DeviceContext& device, std::size_t segment, Range part, std::byte* target) {
    for (const RuleRun& run : context_.groups.runs(segment)) {
      for_each_job(Space::host, segment, run, part, false, [&](const UpdateJob& job, Range own) {
        device.add({target + context_.bytes(segment, own.begin - part.begin),
                    context_.type(segment), job.ema, DType::fp32, own.size()},
                   Stream::update);
      });
    }
    if (context_.is_on_disk(segment)) disk_.finish();
  }

  const RankContext& context_;
  Operands operands_;
  DiskState disk_;

 private:
  /// Calls `visit(job, elements)` for what a run has of `part`: once, or for each record on a disk.
  /// A job lacks its `weights`, and its gradient unless it `writes`: the sums may have been freed.
  template <class Visitor>
  void for_each_job(Space space, std::size_t segment, const RuleRun& run, Range part, bool writes,
                    const Visitor& visit) {
    const auto launch = [&](Range own, std::byte* record) {
      const Range tiles = operands_.tiles.find(segment, own);
      UpdateJob job{.tiles = operands_.tiles.list(tiles, own.begin, space),
                    .gradient_scale = step_.gradient_scale,
                    .weight_type = context_.type(segment),
                    .settings = settings_[run.rule].in(space),
                    .ema_rate = step_.ema_rate,
                    .norms = step_.takes_norms ? norms_.in(space) + tiles.begin : nullptr};
      const void* gradient = nullptr;
      if (writes) operands_.sums.bind(job, segment, own.begin, gradient);
      operands_.slots.of(run.first_param).bind(job, run, own, record);
      visit(job, own);
    };
    const Range own = run.range.within(part);
    if (own.empty()) return;
    disk_.holds(segment, run) ? disk_.stream(segment, own, writes, launch) : launch(own, nullptr);
  }

  Mirrored<TileNorms> norms_;
  /// By rule, and in each by parameter.
  std::vector<Mirrored<std::byte>> settings_;
  Step step_;
};

/// For state that the device's kernels can reach, and update in place.
class DeviceUpdater : public Updater {
 public:
  DeviceUpdater(RankContext& context, const Operands& operands) : Updater(context, operands) {}

  void start() override {
    Updater::start();
    if (context_.policies.offloads_state && context_.options.offload_ratio == 1) return;
    for (const RuleInfo& rule : context_.groups.rules()) context_.device().require_kernel(rule);
  }

  void make_directions() override { launch_directions(context_.device(), Space::device); }

  void update(std::size_t segment, WeightTarget target) override {
    launch_update(context_.device(), Space::device, segment, operands_.state.range(segment),
                  target.data);
  }

  void cast_ema(std::size_t segment, std::byte* target) override {
    launch_cast(context_.device(), segment, context_.own_shard(segment), target);
  }
};

}  // namespace shardopt::detail
