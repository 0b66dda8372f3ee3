#pragma once

#include <concepts>
#include <cstdint>
#include <functional>
#include <memory>
#include <span>
#include <string_view>
#include <type_traits>
#include <utility>
#include <vector>

#include "shardopt/detail/engine/engine.hpp"
#include "shardopt/detail/engine/policies.hpp"
#include "shardopt/group.hpp"
#include "shardopt/lease.hpp"
#include "shardopt/memory_plan.hpp"
#include "shardopt/model.hpp"
#include "shardopt/options.hpp"
#include "shardopt/policy_choice.hpp"
#include "shardopt/precision/precisions.hpp"
#include "shardopt/rule/adam.hpp"
#include "shardopt/shard.hpp"
#include "shardopt/snapshot.hpp"
#include "shardopt/step.hpp"
#include "shardopt/tensor_view.hpp"

namespace shardopt {

/// Writes the values of a parameter from its flat index `first` on. They start as zeros.
using Initializer = std::function<void(std::int64_t first, std::span<float> values)>;

struct SetWeightOptions {
  /// Leaves the moving average as it is, as a clamp after each step wants.
  bool keep_ema = false;
};

/// Owns one rank's share of a model's weights, gradients and optimizer state. Movable.
///
/// Every `Optimizer` derives from it, and adds only `plan`. A trainer that takes one by
/// reference is compiled once for all stages and offloads, and is as fast.
///
/// A member marked collective must be called by all ranks in the same order, and throws GroupError
/// if it is not. One marked "alone or collective" is faster if all call it, but any may leave it
/// out. A rank then reads the last finished step, wherever the others are. Any member throws
/// UsageError for a bad argument, and has then changed nothing. Any that uses the device throws
/// DeviceError if that fails.
template <class Precision = Fp32, class Rule = Adam>
class DynamicOptimizer {
  static_assert(PrecisionPolicy<Precision>,
                "shardopt: the precision must be Fp32, Fp16, Bf16 or Bf16Lean");
  static_assert(RulePolicy<Rule>, "shardopt: the rule must be Adam, or another RulePolicy");

 public:
  using compute_type = typename Precision::compute_type;
  using ForwardLease = shardopt::ForwardLease<compute_type>;
  using BackwardLease = shardopt::BackwardLease<compute_type>;

  /// Collective. As `Optimizer`'s constructor, with a stage and an offload chosen at run time.
  DynamicOptimizer(Group& group, const Model& model, const Options& options, int stage,
                   OffloadKind offload = OffloadKind::none, Rule rule = {})
      : DynamicOptimizer(detail::with_stage_and_offload(
            {.stage = stage, .offload = offload}, [&]<class Stage, class Offload>(Stage, Offload) {
              return detail::make_engine<Stage, Precision, Offload>(group, model, options, rule);
            })) {}

  DynamicOptimizer(DynamicOptimizer&&) noexcept = default;
  DynamicOptimizer& operator=(DynamicOptimizer&&) noexcept = default;
  /// Local. Waits for a background save. The state is freed once all ranks have done this, since
  /// one may yet read it. Virtual, so that a pointer to it can own an `Optimizer`.
  virtual ~DynamicOptimizer() = default;

  /// Collective. Copies rank 0's values, which may be on the CPU or the optimizer's device; the
  /// other ranks may pass a null pointer. The EMA restarts from them, and moments stay as they are.
  /// No lease may be open. All ranks throw UsageError for a value that is not finite in the
  /// parameter's type, but a frozen parameter may hold infinities.
  template <class T>
    requires Stored<std::remove_const_t<T>>
  void set_weight(ParamId param, const TensorView<T>& values,
                  const SetWeightOptions& options = {}) {
    untyped_engine()->set_weight(param, detail::UntypedView::of(values), options.keep_ema);
  }
  void set_weight(ParamId param, const TensorView<const float>& values,
                  const SetWeightOptions& options = {}) {
    set_weight<const float>(param, values, options);
  }

  /// Collective. As `set_weight`, but `fill` is asked only for this rank's range, in small chunks.
  /// Values that depend only on the index are the same for any world size. If `fill` throws, the
  /// group fails. If it gives a value that `set_weight` would refuse, the parameter is left unset.
  void initialize(ParamId param, const Initializer& fill) {
    untyped_engine()->initialize(param, fill);
  }

  /// Collective. As `set_weight`, for one of the rule's moments: with `set_update_count`, it brings
  /// state over from another optimizer. All ranks throw UsageError for a value that is not finite,
  /// or for a negative square.
  template <class T>
    requires Element<std::remove_const_t<T>>
  void set_moment(ParamId param, std::string_view name, const TensorView<T>& values) {
    untyped_engine()->set_moment(param, name, detail::UntypedView::of(values));
  }
  void set_moment(ParamId param, std::string_view name, const TensorView<const float>& values) {
    set_moment<const float>(param, name, values);
  }
  /// The same for flat values, as `moment` gives them.
  template <std::convertible_to<std::span<const float>> Floats>
    requires(!requires(Floats view) { view.shape(); })
  void set_moment(ParamId param, std::string_view name, const Floats& values) {
    const std::span<const float> flat = values;
    const bool fits = flat.empty() || std::ssize(flat) == model().shape(param).elements();
    set_moment(
        param, name,
        {flat.empty() ? nullptr : flat.data(), fits ? model().shape(param) : Shape(flat.size())});
  }

  /// Collective. Sets how many updates a parameter has had, which Adam's bias correction reads.
  void set_update_count(ParamId param, std::int64_t count) {
    untyped_engine()->set_update_count(param, count);
  }
  /// Collective. Sets `step_count`, which the schedules read.
  void set_step_count(std::int64_t count) { untyped_engine()->set_step_count(count); }

  /// Collective, with no lease open. Replaces a group's numbers and schedule from the next step on.
  /// Its rule may have other settings, and stays as it is if `changed` has none. Its parameters
  /// stay too. Checkpoints do not keep any of this. All ranks throw UsageError if they differ.
  void set_group(std::string_view name, const ParamGroup& changed) {
    untyped_engine()->set_group(name, changed);
  }

  /// Opens a lease on a unit's weights. Collective at stage 3, as is the end of the lease.
  ForwardLease forward(UnitId unit, const ForwardOptions& options = {}) {
    return {untyped_engine(), unit, {.ema = options.ema}};
  }

  /// Opens a lease on a unit's weights and gradients. Collective from stage 2 on, as is the end of
  /// the lease; a rank with no data opens it and asks for no gradient.
  BackwardLease backward(UnitId unit, const BackwardOptions& options = {}) {
    return {untyped_engine(), unit, {.backward = true, .last = options.last}};
  }

  /// Collective. Averages, clips and applies the gradients contributed since the last step, or
  /// skips the step, and drops them. No lease may be open. Throws DivergenceError when the loss
  /// scale can fall no further, or too many steps in a row were skipped.
  StepResult step(const StepOptions& given = {}) { return untyped_engine()->step(given); }

  /// Collective. Drops the gradients contributed since the last step. No lease may be open.
  void discard_gradients() { untyped_engine()->discard_gradients(); }

  /// Collective. Returns once no rank has a transfer or an update under way. Training does not need
  /// it: it is for timing, and for a trainer that is about to make NCCL calls of its own.
  void synchronize() { untyped_engine()->synchronize(); }

  /// Alone or collective. The whole fp32 master weight. For a frozen parameter, its weight. Throws
  /// MemoryError if a rank has no room for it.
  [[nodiscard]] std::vector<float> master_weight(ParamId param) {
    return untyped_engine()->master_weight(param);
  }

  /// Alone or collective. The same for its moving average.
  [[nodiscard]] std::vector<float> ema_weight(ParamId param) {
    return untyped_engine()->ema_weight(param);
  }

  /// Alone or collective. One of the rule's moments, whole: Adam's "exp_avg" or "exp_avg_sq".
  [[nodiscard]] std::vector<float> moment(ParamId param, std::string_view name) {
    return untyped_engine()->moment(param, name);
  }

  /// Alone or collective. Gives the root a whole copy of the weights. Throws MemoryError if it has
  /// no room.
  [[nodiscard]] Snapshot<compute_type> snapshot(const SnapshotOptions& options = {}) {
    return Snapshot<compute_type>(untyped_engine()->snapshot(options));
  }

  // Working on this rank's shards, as a rule of the trainer's own or a clamp does. A slot is one of
  // `shardopt::slot`, or a moment's name. Call `synchronize` or `reduce_gradients` first. The
  // shards may then be read and written on the trainer's stream, until the next lease opens or
  // ends, or the next step. A rank that reads alone sees such writes as they are made, so put a
  // `synchronize` after them.

  /// Collective, with no lease open. Finishes summing the gradients, and returns the L2 norm of the
  /// sums. `step` applies the sums as the trainer leaves them, and later leases add to them. Below
  /// stage 2 it needs `keeps_gradient_sums`.
  double reduce_gradients() { return untyped_engine()->reduce_gradients(); }

  /// After that, and alike on all ranks. Without a gradient a parameter is not updated, and its sum
  /// becomes 0.
  void set_has_gradient(ParamId param, bool has) { untyped_engine()->set_has_gradient(param, has); }

  /// Local. A frozen parameter has only a master, which may be its weight.
  [[nodiscard]] Shard shard(ParamId param, std::string_view slot) const {
    return untyped_engine()->shard(param, slot);
  }
  /// Local. Copies of that shard in host memory, however it is stored.
  void read_shard(ParamId param, std::string_view slot, std::span<float> values) const {
    untyped_engine()->read_shard(param, slot, values);
  }
  void write_shard(ParamId param, std::string_view slot, std::span<const float> values) {
    untyped_engine()->write_shard(param, slot, values);
  }

  /// Collective. It must follow writes to masters, and makes leases show them, even open ones.
  void publish(std::span<const ParamId> written) { untyped_engine()->publish(written); }

  // The rest is local.

  /// On the CPU, from stage 1 on and while there are no gradients: frees their sums, so that the
  /// activations can have that memory. The next backward lease allocates it again. What came from
  /// `Options::allocator` stays.
  void release_gradient_memory() { untyped_engine()->release_gradient_memory(); }

  /// Moves the trainer to another stream of its GPU, which first waits for the last one. Leases may
  /// be open. The stream must last until the next call of this, or the optimizer's end.
  void set_stream(void* stream) { untyped_engine()->set_stream(stream); }

  /// Makes arrays of the trainer's own a part of this rank's state, in place of the last ones.
  /// Every checkpoint has them, as if they were among `SaveOptions::arrays`, even if another rank
  /// saves it alone. All ranks give the same names. `owner` may be freed on any thread.
  void lend(std::map<std::string, std::span<const std::byte>> arrays, std::shared_ptr<void> owner) {
    untyped_engine()->lend(std::move(arrays), std::move(owner));
  }
  /// Lends one more array, which no checkpoint has. Empty `bytes` end that loan.
  void lend_unsaved(std::string_view name, std::span<const std::byte> bytes,
                    std::shared_ptr<void> owner) {
    untyped_engine()->lend_unsaved(name, bytes, std::move(owner));
  }
  /// A copy of one that any rank has lent. It is empty if there is none of that name.
  [[nodiscard]] std::string read_lent(int rank, std::string_view name) const {
    return untyped_engine()->read_lent(rank, name);
  }

  /// What to multiply the loss by before the next backward pass. 1 unless the precision is Fp16.
  /// If the scale is dynamic, `step` refuses to run before some rank has asked for it.
  [[nodiscard]] double loss_scale() const { return untyped_engine()->loss_scale(); }
  /// The steps applied, which leaves out the skipped ones.
  [[nodiscard]] std::int64_t step_count() const { return untyped_engine()->step_count(); }
  /// The applied steps in which the parameter had a gradient.
  [[nodiscard]] std::int64_t update_count(ParamId param) const {
    return untyped_engine()->update_count(param);
  }

  // L2 norms from the last step, which must have had `tensor_norms`. They are alike on all ranks.
  /// As `StepResult::grad_norm`: before clipping.
  [[nodiscard]] double grad_norm(ParamId param) const { return untyped_engine()->grad_norm(param); }
  /// Of the master weight after the update. A frozen parameter has none.
  [[nodiscard]] double weight_norm(ParamId param) const {
    return untyped_engine()->weight_norm(param);
  }
  /// Of what the update added to it, decay included. 0 if the step was skipped.
  [[nodiscard]] double update_norm(ParamId param) const {
    return untyped_engine()->update_norm(param);
  }

  /// Where this rank waited in the last step. On a GPU, it first waits for that step's update.
  [[nodiscard]] StepTimings timings() const { return untyped_engine()->timings(); }
  /// What this rank has allocated.
  [[nodiscard]] const MemoryPlan& memory() const { return untyped_engine()->memory(); }
  [[nodiscard]] const Model& model() const { return untyped_engine()->model(); }
  [[nodiscard]] const Options& options() const { return untyped_engine()->options(); }

  /// Not public: for checkpoints and adapters.
  [[nodiscard]] const std::shared_ptr<detail::Engine>& untyped_engine() const {
    if (!engine_) detail::fail("this optimizer was moved from");
    return engine_;
  }

 protected:
  /// Not public.
  explicit DynamicOptimizer(std::shared_ptr<detail::Engine> engine) : engine_(std::move(engine)) {}

 private:
  std::shared_ptr<detail::Engine> engine_;
};

}  // namespace shardopt
