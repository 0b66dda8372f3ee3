#pragma once

#include <algorithm>
#include <concepts>
#include <cstddef>
#include <memory>
#include <string_view>
#include <utility>

#include "shardopt/detail/agreement.hpp"
#include "shardopt/detail/attachment.hpp"
#include "shardopt/detail/averaged_weights.hpp"
#include "shardopt/detail/blueprint.hpp"
#include "shardopt/detail/engine.hpp"
#include "shardopt/detail/errand.hpp"
#include "shardopt/detail/gradient_ledger.hpp"
#include "shardopt/detail/held_tensors.hpp"
#include "shardopt/detail/lease_desk.hpp"
#include "shardopt/detail/named_state.hpp"
#include "shardopt/detail/offload/resident_state.hpp"
#include "shardopt/detail/runtime.hpp"
#include "shardopt/detail/stage/parts.hpp"
#include "shardopt/detail/step_counts.hpp"
#include "shardopt/detail/transport/exchange.hpp"
#include "shardopt/detail/whole_tensors.hpp"

namespace shardopt::detail {

/// Joins the two halves of a stage to the state of an offload policy.
template <WeightHolder Weights, GradientHolder Gradients, std::derived_from<ResidentState> State>
class StagedEngine final : public Engine {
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

  StagedEngine(const Group& group, Plan plan)
      : runtime_(group, std::move(plan.blueprint), plan.staging),
        desk_(runtime_),
        ledger_(desk_),
        weights_(plan.weights, runtime_),
        state_(plan.state, runtime_),
        gradients_(plan.gradients, runtime_, state_),
        averages_(plan.averages, runtime_, state_),
        agreement_(runtime_, ledger_),
        counts_(runtime_),
        held_(runtime_, state_.arrays(),
              {Weights::collective, [this](std::size_t param) { return weights_.held(param); },
               [this](std::size_t unit) { weights_.invalidate(unit), averages_.invalidate(unit); },
               [this](std::size_t unit) { weights_.publish(unit); }}),
        tensors_(desk_, state_.arrays(), held_),
        background_(runtime_.channel()) {
    runtime_.channel().barrier(runtime_.call("Optimizer"));  // It exists on all ranks, or on none.
  }

  [[nodiscard]] const Model& model() const override { return runtime_.model(); }
  [[nodiscard]] const Options& options() const override { return runtime_.options(); }
  [[nodiscard]] const MemoryPlan& memory() const override { return runtime_.blueprint().memory(); }
  [[nodiscard]] std::int64_t step_count() const override { return counts_.applied(); }
  void throw_if_failed() override { runtime_.channel().throw_if_failed(); }

  NamedState named_state(LossScaleState* loss_scale) override {
    return {runtime_, desk_,           ledger_,     state_.arrays(), held_,
            tensors_, counts_.tally(), background_, attachment_,     loss_scale};
  }

  OpenLease open(UnitId unit, OpenLease lease) override {
    throw_if_failed();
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

  [[nodiscard]] const std::byte* weight(const OpenLease& lease, ParamId param) const override {
    return desk_.weight(lease, param);
  }

  std::byte* gradient(const OpenLease& lease, ParamId param, bool overwrite) override {
    return ledger_.gradient(lease, param, overwrite);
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
        ledger_.complete(lease, cut_short);
        gradients_.close(lease.unit, lease.last);
      }
      if (lease.ema) averages_.close(lease.unit);
      if (needs_weights(lease)) weights_.close(lease.unit);
      if (cut_short) runtime_.channel().note(user_call);  // The exception came from there.
    } catch (...) {
      runtime_.channel().fail_with_current_exception();
    }
  }

  [[nodiscard]] double rate(const StepOptions& given) const override { return counts_.rate(given); }

  ShardNorm reduce_gradients() override {
    throw_if_failed();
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

  Verdict agree(const ShardNorm& norm, const StepOptions& given, double lr,
                double loss_scale) override {
    const Verdict verdict = agreement_.reach(norm, given, lr, loss_scale);
    clear_gradients();
    return verdict;
  }

  void update_weights(const AnyRule& rule, double lr, float gradient_scale) override {
    counts_.advance(rule, lr, agreement_, state_.arrays().settings().in(Space::host));
    const Update update{rule.kernel(), gradient_scale, counts_.ema_rate()};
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

  void count_skip(const Verdict& verdict, bool scale_exhausted) override {
    counts_.skip(verdict, agreement_, scale_exhausted);
  }

  void discard_gradients() override {
    throw_if_failed();
    desk_.require_none_open("discard_gradients");
    runtime_.settle(runtime_.call("discard_gradients"));
    clear_gradients();
  }

  void synchronize() override {
    throw_if_failed();
    runtime_.settle(runtime_.call("synchronize"));
  }

 private:
  WholeTensors& tensors() override { return tensors_; }

  void clear_gradients() {
    gradients_.clear();
    state_.arrays().clear_sums();
    ledger_.clear();
  }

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
    Call call = runtime_.call(function, runtime_.unit_name(lease.unit), lease.unit);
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
  GradientLedger ledger_;
  Weights weights_;
  State state_;
  Gradients gradients_;
  AveragedWeights averages_;
  Agreement agreement_;
  StepCounts counts_;
  HeldTensors held_;
  WholeTensors tensors_;
  std::weak_ptr<Attachment> attachment_;
  Errand background_;
};

}  // namespace shardopt::detail
