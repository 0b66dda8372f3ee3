#pragma once

// The Engine's set-up, its leases and its step.

#include <algorithm>
#include <bit>
#include <cstddef>
#include <cstdint>
#include <memory>
#include <span>
#include <string_view>
#include <utility>
#include <vector>

#include "shardopt/detail/base/leak.hpp"
#include "shardopt/detail/comm/staging.hpp"
#include "shardopt/detail/device/cpu/float_mode.hpp"
#include "shardopt/detail/engine/engine.hpp"
#include "shardopt/detail/engine/grad_tracker.hpp"
#include "shardopt/detail/engine/lease_tracker.hpp"
#include "shardopt/detail/engine/param_settings.hpp"
#include "shardopt/detail/engine/replica_check.hpp"
#include "shardopt/detail/engine/state_dict.hpp"
#include "shardopt/detail/engine/step_counter.hpp"
#include "shardopt/detail/engine/step_sync.hpp"
#include "shardopt/detail/engine/step_timer.hpp"
#include "shardopt/detail/engine/tensor_norms.hpp"
#include "shardopt/detail/state/ema_params.hpp"
#include "shardopt/detail/state/offload.hpp"
#include "shardopt/detail/state/orthogonalizer.hpp"
#include "shardopt/detail/state/recomputed_grad_shard.hpp"
#include "shardopt/detail/state/replicated_grads.hpp"
#include "shardopt/detail/state/replicated_params.hpp"
#include "shardopt/detail/state/replicated_state.hpp"
#include "shardopt/detail/state/sharded_grads.hpp"
#include "shardopt/detail/state/sharded_params.hpp"
#include "shardopt/detail/state/sharded_state.hpp"

namespace shardopt::detail {

template <class Interface, class Part, class... Arguments>
std::unique_ptr<Interface> make_part(Arguments... arguments) {
  return std::make_unique<Part>(arguments...);
}

SHARDOPT_FUNC Engine::Engine(const Policies& policies, const StageParts& stage, const Model& model,
                             const Options& options, const Coordinates& coordinates,
                             const Topology& topology)
    : context_(std::make_unique<RankContext>(policies, model, options, coordinates, topology)),
      state_(stage.make_state(*context_)),
      params_(stage.make_params(*context_, *state_)),
      grads_(stage.make_grads(*context_)),
      tiles_(std::make_unique<TileTable>(*context_, *state_)) {
  RankContext& context = *context_;
  // On the CPU device, offloading to the host only changes which column of the plan the state
  // counts in.
  const bool offloaded = policies.offloads_state && context.separate_memories();
  if (offloaded) {
    sums_ = std::make_unique<HostGradShard>(context, *state_, *tiles_);
  } else if (RecomputedGradShard::pays_off(context, *state_, *grads_)) {
    sums_ = std::make_unique<RecomputedGradShard>(context, *state_, *tiles_, *grads_);
  } else {
    sums_ = std::make_unique<DeviceGradShard>(context, *state_, *tiles_);
  }
  reducer_ = std::make_unique<GradReducer>(context, *sums_);
  slots_ = std::make_unique<OptimizerState>(context, *state_, *params_);
  frozen_ = std::make_unique<FrozenMasters>(context);
  const Updater::Operands operands{*state_, *tiles_, *sums_, *slots_};
  if (offloaded) {
    updater_ = std::make_unique<HostUpdater>(context, operands);
  } else {
    updater_ = std::make_unique<DeviceUpdater>(context, operands);
  }
  matrices_ = std::make_unique<Orthogonalizer>(context, *state_, *sums_, *updater_);
  ema_ = std::make_unique<EmaParams>(context, *updater_);
  const DType wire = context.layout.widest_trained(
      [&](const SegmentLayout& segment) { return grads_->type(segment); });
  reserve_staging(context, context.planner, wire, context.transfers);
}

SHARDOPT_FUNC MemoryPlan Engine::plan(const Policies& policies, const StageParts& stage,
                                      const Model& model, const Options& options, int world_size,
                                      const Topology& topology) {
  const Engine engine(policies, stage, model, options, {0, world_size, options.shard_size},
                      topology);
  engine.context_->groups.require_none_empty();
  return engine.memory();
}

SHARDOPT_FUNC Engine::Engine(const Policies& policies, const StageParts& stage, const Group& group,
                             const Model& model, const Options& options)
    : Engine(policies, stage, model, options,
             Coordinates(group.rank(), group.size(), options.shard_size),
             group.connector()->topology(options)) {
  RankContext& context = *context_;
  context.allocate(group);
  tiles_->fill();
  updater_->start();
  matrices_->warm_up(context.call("Optimizer"));
  parts_ = std::make_unique<ModelParts>(context);
  leases_ = std::make_unique<LeaseTracker>(context);
  grad_tracker_ = std::make_unique<GradTracker>(context);
  sync_ = std::make_unique<StepSync>(context, *grad_tracker_, *parts_);
  counter_ = std::make_unique<StepCounter>(context);
  settings_ = std::make_unique<ParamSettings>(context, counter_->counts().by_param, *updater_);
  norms_ = std::make_unique<TensorNorms>(context, *tiles_);
  timer_ = std::make_unique<StepTimer>(context);
  state_dict_ = std::make_unique<StateDict>(context, *parts_, *slots_, *frozen_, counter_->counts(),
                                            *params_, *ema_, *leases_, *grad_tracker_);
  context.group().barrier(context.call("Optimizer"));  // It exists on all ranks, or on none.
}

SHARDOPT_FUNC Engine::~Engine() {
  if (context_->fork_guard.is_forked()) {
    leak(std::move(context_), std::move(state_dict_), std::move(timer_), std::move(updater_));
    return;
  }
  if (context_->close()) return;
  // The device may yet go on, and an offloaded update uses these.
  leak(std::move(context_), std::move(state_), std::move(tiles_), std::move(sums_),
       std::move(slots_), std::move(updater_));
}

// Leases.

SHARDOPT_FUNC void Engine::require_room(const OpenLease& lease) const {
  for (const std::size_t segment : context_->layout.units[lease.unit]) {
    if (needs_weights(lease, segment)) params_->require_room(segment);
    if (lease.ema) ema_->require_room(segment);
    if (lease.backward) grads_->require_room(segment);
  }
}

SHARDOPT_FUNC OpenLease Engine::open(UnitId unit, OpenLease lease) {
  group().throw_if_failed();
  context_->require_intact_state();
  lease.unit = model().index_of(unit);
  const std::string_view function = lease.backward ? "backward" : "forward";
  state_dict_->require_set(function, unit);
  leases_->require_may_open(lease);
  const std::vector<std::size_t>& segments = context_->layout.units[lease.unit];
  require_room(lease);

  const ProfilerRange range(context_->device(),
                            lease.backward ? "shardopt backward" : "shardopt forward");
  group().failing_together([&] {
    log(lease.ema ? "forward with ema" : function, lease, false, false);
    timer_->time(&StepTimings::gathers, Stream::trainer, [&] {
      for (const std::size_t segment : segments) {
        OpenLease::Buffers& buffers = lease[context_->type(segment)];
        if (needs_weights(lease, segment)) buffers.weights = params_->unshard(segment);
        if (lease.ema) buffers.averages = ema_->unshard(segment);
      }
    });
    if (lease.ema) context_->require_intact_state();  // It may have been read from a disk.
    if (!lease.backward) return;
    phase_ = GradPhase::collecting;
    context_->hold_sums(true);
    timer_->time(&StepTimings::reductions, Stream::trainer, [&] {
      for (const std::size_t segment : segments)
        lease[context_->type(segment)].gradients = grads_->open(segment);
    });
  });
  leases_->opened(lease);
  grad_tracker_->note_lease(lease);
  return lease;
}

SHARDOPT_FUNC const std::byte* Engine::weight(const OpenLease& lease, ParamId param) const {
  const std::int64_t start = leases_->offset(lease, param);
  const OpenLease::Buffers& buffers = lease[type(param)];
  const std::byte* whole =
      lease.ema && !model().options(param).frozen ? buffers.averages : buffers.weights;
  return whole == nullptr ? nullptr : whole + start;  // Empty tensors need no buffer.
}

SHARDOPT_FUNC std::byte* Engine::gradient(const OpenLease& lease, ParamId param, bool overwrite) {
  if (model().options(param).frozen)
    fail("grad: '{}' is frozen, and has no gradient", model().name(param));
  std::byte* data = lease[type(param)].gradients + leases_->offset(lease, param);
  grad_tracker_->request(lease, param.index(), overwrite);
  return data;
}

SHARDOPT_FUNC void Engine::close(const OpenLease& lease, bool abandoned) noexcept {
  leases_->closed(lease);
  try {
    if (group().failed()) return;
    const Call user_call = group().last_call();
    const bool starts_early = lease.last && (!grads_->collective() || context_->is_hybrid());
    const std::string_view backward = starts_early ? "end of last backward" : "end of backward";
    log(lease.backward ? backward : "end of forward", lease, starts_early, abandoned);
    const std::vector<std::size_t>& segments = context_->layout.units[lease.unit];
    if (lease.backward) {
      for (const std::size_t segment : segments)
        grad_tracker_->complete(lease, context_->layout.segments[segment], abandoned);
      timer_->time(&StepTimings::reductions, Stream::trainer, [&] {
        for (const std::size_t segment : segments) grads_->close(segment, lease.last, *reducer_);
      });
    }
    for (const std::size_t segment : segments) {
      if (lease.ema) ema_->reshard(segment);
      if (needs_weights(lease, segment)) params_->reshard(segment);
    }
    if (abandoned) group().note(user_call);  // The exception came from there.
  } catch (...) {
    group().fail_with_current_exception();
  }
}

/// Frozen parameters have no average, and show their weights.
SHARDOPT_FUNC bool Engine::needs_weights(const OpenLease& lease, std::size_t segment) const {
  return !lease.ema || context_->layout.segments[segment].frozen_shard > 0;
}

/// The ranks compare the call if it is `collective`, or if the lease as such involves them.
SHARDOPT_FUNC void Engine::log(std::string_view function, const OpenLease& lease, bool collective,
                               bool abandoned) const {
  Call call = context_->call(function, context_->unit_name(lease.unit), lease.unit);
  if (abandoned) call.mark_unwinding();
  collective =
      collective || params_->collective() || lease.ema || (lease.backward && grads_->collective());
  collective ? group().announce(call) : group().note(call);
}

// The step. It is the same for every stage, precision, offload and rule.

SHARDOPT_FUNC StepResult Engine::step(const StepOptions& given) {
  const DefaultFloatMode ieee;
  const std::span<const double> rates = counter_->rates(given);
  const double scale = counter_->loss_scale();
  finish_reductions(phase_ == GradPhase::reduced ? "step, once reduced" : "step");
  check_replicas();
  const ShardNorm norm = sums_->norm(parts_->is_counted());
  // All ranks reach the same decision here, or all throw. No weight has changed yet.
  StepDecision decision;
  timer_->time_on_host(&StepTimings::other_ranks, [&] {
    decision = sync_->decide(norm, given, rates, scale, counter_->is_scale_unread());
  });
  const bool applied = decision.skip_reason == SkipReason::none;
  timer_->time(&StepTimings::update, Stream::update, [&] {
    prepare_update(given, rates, decision);
    clear_gradients();
    if (applied || given.tensor_norms) update_weights(given.tensor_norms);
  });
  state_dict_->lent().note_step();
  timer_->end_step();
  if (!applied) counter_->skip(decision, *sync_);
  return {applied,      decision.grad_norm,   rates.front(),      scale,
          step_count(), decision.skip_reason, sync_->non_finite()};
}

/// Finishes the reductions, and waits for them: the step's one wait for the device.
SHARDOPT_FUNC void Engine::finish_reductions(std::string_view function) {
  group().throw_if_failed();
  leases_->require_none_open(function);
  const ProfilerRange range(context_->device(), "shardopt reduce");
  group().failing_together([&] {
    group().announce(context_->call(function));
    timer_->time(&StepTimings::reductions, Stream::trainer, [&] {
      if (phase_ != GradPhase::reduced) {
        phase_ = GradPhase::collecting;
        context_->hold_sums(true);
        grads_->flush(*reducer_);
        reducer_->finish();
        for (std::size_t segment = 0; segment < context_->layout.segments.size(); ++segment)
          state_->after_reduction(segment, *sums_);
      }
      sums_->request_norm();
      context_->collectives().synchronize();
    });
    context_->require_intact_state();
    params_->next_step();
  });
}

/// It reads them all, so it runs only in steps 1, 2, 4 and so on, and then in every 1024th.
SHARDOPT_FUNC void Engine::check_replicas() {
  const auto step = static_cast<std::uint64_t>(state_dict_->lent().steps()) + 1;
  if (!parts_->has_replicas() || (!std::has_single_bit(step) && step % 1024 != 0)) return;
  group().guarding_heap([&] { require_equal_replicas(*state_dict_, context_->call("step")); });
}

/// All that still needs the gradient sums as they are. The update of a skipped step, which only
/// takes norms, changes nothing.
SHARDOPT_FUNC void Engine::prepare_update(const StepOptions& given, std::span<const double> rates,
                                          const StepDecision& decision) {
  const bool applied = decision.skip_reason == SkipReason::none;
  if (applied) {
    parts_->in_all_parts<UsageError>(context_->call("step"),
                                     [&] { settings_->prepare(rates, *sync_, decision); });
  }
  norms_->forget();
  if (given.tensor_norms) norms_->take_gradients(*sums_, decision.divisor);
  group().failing_together([&] {
    if (applied) {
      counter_->advance(decision, *sync_);
      updater_->begin_step(
          {decision.gradient_scale, ema_->rate(counter_->counts().averaged), given.tensor_norms});
      matrices_->run(context_->call("step"),
                     [&](std::size_t param) { return sync_->touched(param); });
    } else if (given.tensor_norms) {
      settings_->prepare_no_update();
      updater_->begin_step({.takes_norms = true});
    }
  });
}

/// Enqueues the update and the gather of each segment that changes, in forward order.
SHARDOPT_FUNC void Engine::update_weights(bool takes_norms) {
  // An average moves even where no weight does.
  const auto moves = [&](std::size_t param) {
    return context_->has_ema() || takes_norms || sync_->touched(param);
  };
  const ProfilerRange range(context_->device(), "shardopt update");
  group().failing_together([&] {
    for (std::size_t segment = 0; segment < context_->layout.segments.size(); ++segment) {
      const SegmentLayout& layout = context_->layout.segments[segment];
      if (layout.trainable_shard == 0 || std::ranges::none_of(layout.trainable_params, moves))
        continue;
      updater_->update(segment, params_->target(segment));
      params_->publish(segment);
      ema_->invalidate(segment);
    }
    updater_->end_step();
    sums_->release();
    context_->require_intact_state();
    // Another rank may need the weights while this one waits in a call of the trainer's own.
    context_->collectives().finish_relays();
    if (takes_norms) norms_->take_weights(context_->call("step"), *updater_);
  });
}

SHARDOPT_FUNC void Engine::clear_gradients() {
  grads_->clear();
  reducer_->clear();
  sums_->clear();
  grad_tracker_->clear();
  phase_ = GradPhase::cleared;
}

SHARDOPT_FUNC void Engine::discard_gradients() {
  (void)state_dict_->begin("discard_gradients", {}, 0);
  clear_gradients();
}

SHARDOPT_FUNC void Engine::release_gradient_memory() {
  if (phase_ == GradPhase::cleared) context_->hold_sums(false);
}

SHARDOPT_FUNC void Engine::synchronize() {
  group().throw_if_failed();
  context_->synchronize(context_->call("synchronize"));
}

SHARDOPT_FUNC void Engine::set_stream(void* stream) { context_->device().set_stream(stream); }

SHARDOPT_FUNC ProcessGroup& Engine::group() const { return context_->group(); }
SHARDOPT_FUNC const Model& Engine::model() const { return context_->model; }
SHARDOPT_FUNC const Options& Engine::options() const { return context_->options; }
SHARDOPT_FUNC const MemoryPlan& Engine::memory() const { return context_->planner.plan(); }
SHARDOPT_FUNC DType Engine::type(ParamId param) const {
  return context_->layout.segment_of(model().index_of(param)).type;
}
SHARDOPT_FUNC double Engine::loss_scale() const { return counter_->show_loss_scale(); }
SHARDOPT_FUNC std::int64_t Engine::step_count() const { return counter_->counts().applied; }
SHARDOPT_FUNC std::int64_t Engine::gradient_round() const { return grad_tracker_->round(); }

}  // namespace shardopt::detail
