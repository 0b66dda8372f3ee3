#pragma once

#include <algorithm>
#include <cstddef>
#include <memory>
#include <string_view>
#include <utility>

#include "shardopt/detail/agreement.hpp"
#include "shardopt/detail/averaged_weights.hpp"
#include "shardopt/detail/blueprint.hpp"
#include "shardopt/detail/errand.hpp"
#include "shardopt/detail/lease_desk.hpp"
#include "shardopt/detail/named_state.hpp"
#include "shardopt/detail/runtime.hpp"
#include "shardopt/detail/step_counts.hpp"
#include "shardopt/detail/transport/exchange.hpp"
#include "shardopt/detail/whole_tensors.hpp"
#include "shardopt/offload/resident_state.hpp"
#include "shardopt/stage/parts.hpp"

namespace shardopt::detail {

/// Joins the two halves of a stage to the state of an offload policy. It knows no element type and
/// no rule, so all precisions share its code. Leases keep it alive.
template <WeightHolder Weights, GradientHolder Gradients, class State>
class Engine final : public LeaseSource {
 public:
  struct Plan {
    explicit Plan(Blueprint the_blueprint)
        : blueprint(std::move(the_blueprint)),
          weights(blueprint),
          gradients(blueprint),
          state(blueprint),
          averages(blueprint),
          staging(Exchange::plan(blueprint, gradients.type)) {}

    Blueprint blueprint;
    typename Weights::Plan weights;
    typename Gradients::Plan gradients;
    typename State::Plan state;
    AveragedWeights::Plan averages;
    Staging staging;
  };

  Engine(const Group& group, Plan plan, std::string_view policy_names)
      : runtime_(group, std::move(plan.blueprint), plan.staging, policy_names),
        desk_(runtime_),
        weights_(plan.weights, runtime_),
        state_(plan.state, runtime_),
        gradients_(plan.gradients, runtime_, state_),
        averages_(plan.averages, runtime_, state_),
        agreement_(desk_),
        counts_(runtime_),
        tensors_(
            desk_, state_.arrays(),
            {Weights::collective, [this](std::size_t param) { return weights_.held(param); },
             [this](std::size_t unit) { weights_.invalidate(unit), averages_.invalidate(unit); },
             [this](std::size_t unit) { weights_.publish(unit); }}),
        background_(runtime_.channel()) {}

  [[nodiscard]] const Runtime& runtime() const { return runtime_; }
  LeaseDesk& desk() override { return desk_; }
  Agreement& agreement() { return agreement_; }
  StepCounts& counts() { return counts_; }
  WholeTensors& tensors() { return tensors_; }

  NamedState named_state(LossScaleState* loss_scale) {
    return {runtime_,        desk_,       state_.arrays(), tensors_,
            counts_.tally(), background_, attachment_,     loss_scale};
  }

  /// `lease` says which kind is wanted.
  OpenLease open(UnitId unit, OpenLease lease) {
    runtime_.channel().throw_if_failed();
    lease.unit = runtime_.model().index_of(unit);
    desk_.require_may_open(lease);
    if (needs_weights(lease)) weights_.require_room(lease.unit);
    if (lease.ema) averages_.require_room(lease.unit);
    if (lease.backward) gradients_.require_room(lease.unit);
    guarded(lease.backward ? "shardopt backward" : "shardopt forward", [&] {
      const std::string_view forward = lease.ema ? "forward with ema" : "forward";
      log(lease.backward ? "backward" : forward, lease, is_collective(lease));
      if (needs_weights(lease)) lease.weights = weights_.open(lease.unit);
      if (lease.ema) lease.averages = averages_.open(lease.unit);
      if (lease.backward) lease.gradients = gradients_.open(lease.unit);
    });
    desk_.opened(lease);
    return lease;
  }

  void close(const OpenLease& lease, bool cut_short) noexcept override {
    desk_.closed(lease);
    if (runtime_.channel().failed()) return;
    try {
      const Call user_call = runtime_.channel().last_call();
      const bool starts_early = lease.last && !Gradients::collective;
      const std::string_view backward = starts_early ? "end of last backward" : "end of backward";
      log(lease.backward ? backward : "end of forward", lease, is_collective(lease) || starts_early,
          cut_short);
      if (lease.backward) {
        desk_.complete_gradients(lease, cut_short);
        gradients_.close(lease.unit, lease.last);
      }
      if (lease.ema) averages_.close(lease.unit);
      if (needs_weights(lease)) weights_.close(lease.unit);
      if (cut_short) runtime_.channel().note(user_call);  // The exception came from there.
    } catch (...) {
      runtime_.channel().fail_with_current_exception();
    }
  }

  /// Collective. Finishes the step's reductions, and waits for them: the step's one host sync.
  ShardNorm reduce_gradients() {
    runtime_.channel().throw_if_failed();
    desk_.require_none_open("step");
    guarded("shardopt reduce", [&] {
      runtime_.channel().announce(runtime_.call("step"));
      gradients_.flush();
      runtime_.transport().drain();
      for (std::size_t unit = 0; unit < unit_count(); ++unit) {
        if (!runtime_.blueprint().policies.shards_state && state_.arrays().has_sum(unit)) {
          state_.replicate_sum(unit);
        }
      }
      state_.arrays().request_norm();
      runtime_.transport().synchronize();
      weights_.next_step();
    });
    return state_.arrays().norm();
  }

  [[nodiscard]] std::byte* settings() { return state_.arrays().settings().in(Space::host); }

  /// Enqueues the update and the gather of each unit that changes, in forward order.
  void update_weights(const Update& update) {
    guarded("shardopt update", [&] {
      state_.begin_updates();
      for (std::size_t unit = 0; unit < unit_count(); ++unit) {
        if (!changes(unit)) continue;
        state_.update(unit, update, weights_.target(unit));
        weights_.publish(unit);
        averages_.invalidate(unit);
      }
      state_.end_updates();
    });
  }

  void clear_gradients() {
    gradients_.clear();
    state_.arrays().clear_sums();
    desk_.clear_gradients();
  }

  /// Collective.
  void discard_gradients() {
    runtime_.channel().throw_if_failed();
    desk_.require_none_open("discard_gradients");
    runtime_.settle(runtime_.call("discard_gradients"));
    clear_gradients();
  }

 private:
  [[nodiscard]] std::size_t unit_count() const { return runtime_.layout().units.size(); }

  /// An average moves even where no weight does.
  [[nodiscard]] bool changes(std::size_t unit) const {
    const UnitLayout& layout = runtime_.layout().units[unit];
    return layout.trainable_shard > 0 &&
           std::ranges::any_of(layout.trainable_params, [&](std::size_t param) {
             return runtime_.blueprint().has_ema() || agreement_.touched(param);
           });
  }

  /// Frozen parameters have no average, and show their weights.
  [[nodiscard]] bool needs_weights(const OpenLease& lease) const {
    return !lease.ema || runtime_.layout().units[lease.unit].frozen_shard > 0;
  }

  static bool is_collective(const OpenLease& lease) {
    return Weights::collective || lease.ema || (lease.backward && Gradients::collective);
  }

  void log(std::string_view function, const OpenLease& lease, bool collective,
           bool cut_short = false) {
    Call call = runtime_.call(function, desk_.name(lease.unit), lease.unit);
    if (cut_short) call.mark_unwinding();
    collective ? runtime_.channel().announce(call) : runtime_.channel().note(call);
  }

  template <class Work>
  void guarded(const char* name, const Work& work) {
    const ProfilerRange range(runtime_.backend(), name);
    runtime_.channel().failing_together(work);
  }

  Runtime runtime_;
  LeaseDesk desk_;
  Weights weights_;
  State state_;
  Gradients gradients_;
  AveragedWeights averages_;
  Agreement agreement_;
  StepCounts counts_;
  WholeTensors tensors_;
  std::weak_ptr<Attachment> attachment_;
  Errand background_;
};

}  // namespace shardopt::detail
