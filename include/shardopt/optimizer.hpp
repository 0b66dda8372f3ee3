#pragma once

#include <algorithm>
#include <cstddef>
#include <cstdint>
#include <functional>
#include <memory>
#include <span>
#include <string_view>
#include <type_traits>
#include <utility>
#include <vector>

#include "shardopt/detail/cpu/float_mode.hpp"
#include "shardopt/detail/engine.hpp"
#include "shardopt/detail/formatted.hpp"
#include "shardopt/detail/kernels/host.hpp"
#include "shardopt/group.hpp"
#include "shardopt/lease.hpp"
#include "shardopt/memory_plan.hpp"
#include "shardopt/model.hpp"
#include "shardopt/offload/offloads.hpp"
#include "shardopt/options.hpp"
#include "shardopt/precision/precisions.hpp"
#include "shardopt/rule/adam.hpp"
#include "shardopt/rule/adam8bit.hpp"
#include "shardopt/snapshot.hpp"
#include "shardopt/stage/stages.hpp"
#include "shardopt/step.hpp"
#include "shardopt/tensor_view.hpp"
#include "shardopt/topology.hpp"

namespace shardopt {

/// Writes the values of a parameter from its flat index `first` on. They start as zeros.
using Initializer = std::function<void(std::int64_t first, std::span<float> values)>;

/// One rank's share of a model's weights, gradients and optimizer state. Movable.
///
/// A member marked collective must be called by all ranks in the same order, and throws GroupError
/// if it is not. Any member throws UsageError for a bad argument, and has then changed nothing.
template <class Stage, class Precision = Fp32, class Offload = NoOffload, class Rule = Adam>
class Optimizer {
  static_assert(StagePolicy<Stage>,
                "shardopt: the first policy must be a stage: Stage0, Stage1, Stage2 or Stage3");
  static_assert(PrecisionPolicy<Precision>,
                "shardopt: the second policy must be a precision: Fp32, Fp16 or Bf16");
  static_assert(OffloadPolicy<Offload>,
                "shardopt: the third policy must be NoOffload, CpuOffload or CpuOffloadAll");
  static_assert(RulePolicy<Rule>,
                "shardopt: the fourth policy must be an update rule, such as Adam: see RulePolicy");
  static_assert(Stage::shards_weights || !Offload::offloads_weights,
                "shardopt: CpuOffloadAll offloads weight shards, which only Stage3 has. Use "
                "Stage3, or CpuOffload");

 public:
  using compute_type = typename Precision::compute_type;
  using ForwardLease = shardopt::ForwardLease<compute_type>;
  using BackwardLease = shardopt::BackwardLease<compute_type>;

  /// Local. The bytes that each of `world_size` ranks would allocate. Needs no device or group.
  [[nodiscard]] static MemoryPlan plan(const Model& model, const Options& options, int world_size,
                                       const Topology& topology = {}) {
    return make_plan(model, options, world_size, topology).blueprint.memory();
  }

  /// Collective. Copies `model` and `options`, checks that all ranks have the same, and allocates
  /// all that training needs. Throws MemoryError if that exceeds a limit, or on all ranks if it
  /// fails on one.
  Optimizer(Group& group, const Model& model, const Options& options = {}, Rule rule = {})
      : engine_(std::make_shared<Engine>(
            group, make_plan(model, options, group.size(), group.connector()->topology(options)),
            detail::formatted("Optimizer<{}, {}, {}, {}>", Stage::name, Precision::name,
                              Offload::name, Rule::name))),
        scaler_(options.loss_scale),
        rule_(std::move(rule)) {}

  Optimizer(const Optimizer&) = delete;
  Optimizer& operator=(const Optimizer&) = delete;
  Optimizer(Optimizer&&) noexcept = default;
  Optimizer& operator=(Optimizer&&) noexcept = default;
  /// Local. Waits for a background save.
  ~Optimizer() = default;

  /// Collective. Copies rank 0's values, which may be on the CPU or the optimizer's device; the
  /// other ranks may pass a null pointer. The EMA restarts from them, and moments stay as they are.
  /// No lease may be open.
  template <class T>
    requires Element<std::remove_const_t<T>>
  void set_weight(ParamId param, const TensorView<T>& values) {
    engine().tensors().set(param, values.data(), dtype_of<std::remove_const_t<T>>, values.shape(),
                           values.device());
  }
  void set_weight(ParamId param, const TensorView<const float>& values) {
    set_weight<const float>(param, values);
  }

  /// Collective. As `set_weight`, but `fill` is asked only for this rank's range, in small chunks.
  /// Values that depend only on the index are the same for any world size. If `fill` throws, the
  /// group fails.
  void initialize(ParamId param, const Initializer& fill) {
    engine().tensors().initialize(param, fill);
  }

  /// Lends a unit's weights. Collective at stage 3, as is the end of the lease.
  ForwardLease forward(UnitId unit, const ForwardOptions& options = {}) {
    return {engine_, engine().open(unit, {.ema = options.ema})};
  }

  /// Lends a unit's weights and gradients. Collective from stage 2 on, as is the end of the lease;
  /// a rank with no data opens it and asks for no gradient.
  BackwardLease backward(UnitId unit, const BackwardOptions& options = {}) {
    return {engine_, engine().open(unit, {.backward = true, .last = options.last})};
  }

  /// Collective. Averages, clips and applies the gradients contributed since the last step, or
  /// skips the step, and drops them. No lease may be open. Throws DivergenceError when the loss
  /// scale can fall no further, or too many steps in a row were skipped.
  StepResult step(const StepOptions& given = {}) {
    const detail::DefaultFloatMode ieee;
    detail::StepCounts& counts = engine().counts();
    detail::Agreement& agreement = engine_->agreement();
    const double lr = counts.rate(given);
    const double scale = scaler_.scale();

    const detail::Verdict verdict = agreement.reach(engine_->reduce_gradients(), given, lr, scale);
    engine_->clear_gradients();
    const bool applied = verdict.skip_reason == SkipReason::none;
    if (applied) {
      scaler_.update(false);
      counts.advance(rule_, lr, agreement,
                     reinterpret_cast<detail::ParamSetting<Rule>*>(engine_->settings()));
      engine_->update_weights(
          {detail::update_kernel<Rule>(), verdict.gradient_scale, counts.ema_rate()});
    } else {
      const bool overflow = verdict.skip_reason == SkipReason::non_finite;
      counts.skip(verdict, agreement, overflow && !scaler_.update(true));
    }
    return {applied, verdict.grad_norm, lr, scale, counts.applied(), verdict.skip_reason};
  }

  /// Collective. Drops the gradients contributed since the last step. No lease may be open.
  void discard_gradients() { engine().discard_gradients(); }

  /// Collective. The whole fp32 master weight, on every rank. For a frozen parameter, its weight.
  [[nodiscard]] std::vector<float> master_weight(ParamId param) {
    return engine().tensors().master(param);
  }

  /// Collective. The same for its moving average.
  [[nodiscard]] std::vector<float> ema_weight(ParamId param) {
    return engine().tensors().ema(param);
  }

  /// Collective. One of the rule's moments, whole, on every rank: Adam's "exp_avg" or "exp_avg_sq".
  [[nodiscard]] std::vector<float> moment(ParamId param, std::string_view name) {
    const auto found = std::ranges::find(Rule::moments, name);
    if (found == Rule::moments.end()) detail::fail("{} has no moment '{}'", Rule::name, name);
    return engine().tensors().moment(param,
                                     static_cast<std::size_t>(found - Rule::moments.begin()));
  }

  /// Collective. Gives one rank a whole copy of the weights. All throw MemoryError if it has no
  /// room.
  [[nodiscard]] Snapshot<compute_type> snapshot(const SnapshotOptions& options = {}) {
    return Snapshot<compute_type>(engine().tensors().snapshot(options.root, options.ema));
  }

  // The rest is local.

  /// What to multiply the loss by before the next backward pass. 1 unless the precision is Fp16.
  [[nodiscard]] double loss_scale() const { return scaler_.scale(); }
  /// The steps applied, which leaves out the skipped ones.
  [[nodiscard]] std::int64_t step_count() const { return engine().counts().applied(); }
  /// What this rank has allocated.
  [[nodiscard]] const MemoryPlan& memory() const { return engine().runtime().blueprint().memory(); }
  [[nodiscard]] const Model& model() const { return engine().runtime().model(); }
  [[nodiscard]] const Options& options() const { return engine().runtime().options(); }

  /// For the library.
  [[nodiscard]] detail::NamedState named_state() { return engine().named_state(scaler_.state()); }

 private:
  using Engine =
      detail::Engine<typename Stage::Weights, typename Stage::Gradients, typename Offload::State>;

  static typename Engine::Plan make_plan(const Model& model, const Options& options, int ranks,
                                         const Topology& topology) {
    detail::require_valid(options);
    detail::require_valid(ranks, topology);
    detail::PolicyFacts facts{.compute = dtype_of<compute_type>,
                              .shards_state = Stage::shards_state,
                              .offloads_weights = Offload::offloads_weights,
                              .moments = Rule::moments,
                              .setting_bytes = sizeof(detail::ParamSetting<Rule>),
                              .rule = Rule::name};
    if constexpr (detail::CodedRule<Rule>) facts.codings = Rule::codings;
    return typename Engine::Plan(detail::Blueprint(model, options, ranks, topology, facts));
  }

  [[nodiscard]] Engine& engine() const {
    if (!engine_) detail::fail("this optimizer was moved from");
    return *engine_;
  }

  std::shared_ptr<Engine> engine_;
  typename Precision::Scaler scaler_;
  Rule rule_;
};

}  // namespace shardopt
