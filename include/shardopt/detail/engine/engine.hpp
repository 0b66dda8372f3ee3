#pragma once

#include <concepts>
#include <cstddef>
#include <cstdint>
#include <functional>
#include <map>
#include <memory>
#include <span>
#include <string>
#include <string_view>
#include <type_traits>
#include <vector>

#include "shardopt/detail/base/portability.hpp"
#include "shardopt/detail/engine/open_lease.hpp"
#include "shardopt/detail/layout/policies.hpp"
#include "shardopt/group.hpp"
#include "shardopt/memory_plan.hpp"
#include "shardopt/model.hpp"
#include "shardopt/options.hpp"
#include "shardopt/shard.hpp"
#include "shardopt/snapshot.hpp"
#include "shardopt/step.hpp"
#include "shardopt/tensor_view.hpp"
#include "shardopt/topology.hpp"

namespace shardopt::detail {

class EmaParams;
class Call;
class FrozenMasters;
class GradReducer;
class GradShard;
class GradTracker;
class Grads;
class LeaseTracker;
class ModelParts;
class OptimizerState;
class Orthogonalizer;
class ParamSettings;
class Params;
class RankContext;
class StateDict;
class StatePartition;
class StepCounter;
class StepSync;
class StepTimer;
class TensorNorms;
class TileTable;
class Updater;
struct Coordinates;
struct StepDecision;

/// A TensorView of any element type.
struct UntypedView {
  const void* data = nullptr;
  DType type = DType::fp32;
  Shape shape{};
  Device device{};

  template <class T>
  static UntypedView of(const TensorView<T>& view) {
    return {view.data(), dtype_of<std::remove_const_t<T>>, view.shape(), view.device()};
  }
};

/// A stage's three choices, each as the function that makes it.
struct StageParts {
  std::unique_ptr<StatePartition> (*make_state)(RankContext&);
  std::unique_ptr<Grads> (*make_grads)(RankContext&);
  std::unique_ptr<Params> (*make_params)(RankContext&, const StatePartition&);
};

template <class Interface, class Part, class... Arguments>
std::unique_ptr<Interface> make_part(Arguments... arguments);

/// The optimizer, with no type of its own for any policy. `Optimizer`, `DynamicOptimizer` and the
/// LibTorch adapter are thin wrappers around it, and dynamic_optimizer.hpp has the contracts of its
/// calls. Its parts are only declared here, so that a trainer which links the library never reads
/// them.
class SHARDOPT_STD_LAYOUT Engine {
 public:
  static MemoryPlan plan(const Policies& policies, const StageParts& stage, const Model& model,
                         const Options& options, int world_size, const Topology& topology);

  /// Collective.
  Engine(const Policies& policies, const StageParts& stage, const Group& group, const Model& model,
         const Options& options);
  ~Engine();

  /// `lease` says which kind is wanted.
  OpenLease open(UnitId unit, OpenLease lease);
  [[nodiscard]] const std::byte* weight(const OpenLease& lease, ParamId param) const;
  std::byte* gradient(const OpenLease& lease, ParamId param, bool overwrite);
  /// An `abandoned` backward lease contributes nothing, and the next step refuses to run.
  void close(const OpenLease& lease, bool abandoned) noexcept;

  StepResult step(const StepOptions& given);
  void discard_gradients();
  void release_gradient_memory();
  void synchronize();
  void set_stream(void* stream);

  // In between_steps_impl.hpp.
  void set_group(std::string_view name, const ParamGroup& changed);
  void set_update_count(ParamId param, std::int64_t count);
  void set_step_count(std::int64_t count);
  [[nodiscard]] std::int64_t update_count(ParamId param) const;
  [[nodiscard]] double grad_norm(ParamId param) const;
  [[nodiscard]] double weight_norm(ParamId param) const;
  [[nodiscard]] double update_norm(ParamId param) const;
  [[nodiscard]] StepTimings timings() const;

  // In whole_tensors_impl.hpp.
  void set_weight(ParamId param, const UntypedView& values, bool keep_ema = false);
  void set_moment(ParamId param, std::string_view name, const UntypedView& values);
  void initialize(ParamId param, const std::function<void(std::int64_t, std::span<float>)>& fill);
  std::vector<float> master_weight(ParamId param);
  std::vector<float> ema_weight(ParamId param);
  std::vector<float> moment(ParamId param, std::string_view name);
  WholeCopy snapshot(const SnapshotOptions& given);

  // In shards_impl.hpp.
  double reduce_gradients();
  void set_has_gradient(ParamId param, bool has);
  [[nodiscard]] Shard shard(ParamId param, std::string_view name) const;
  /// The same, whether or not the gradient sums are complete yet.
  [[nodiscard]] Shard locate(ParamId param, std::string_view name) const;
  void read_shard(ParamId param, std::string_view name, std::span<float> values) const;
  void write_shard(ParamId param, std::string_view name, std::span<const float> values);
  void publish(std::span<const ParamId> written);
  void lend(std::map<std::string, std::span<const std::byte>> arrays, std::shared_ptr<void> owner);
  void lend_unsaved(std::string_view name, std::span<const std::byte> bytes,
                    std::shared_ptr<void> owner);
  [[nodiscard]] std::string read_lent(int rank, std::string_view name) const;

  [[nodiscard]] ProcessGroup& group() const;
  [[nodiscard]] const Model& model() const;
  [[nodiscard]] const Options& options() const;
  [[nodiscard]] const MemoryPlan& memory() const;
  [[nodiscard]] DType type(ParamId param) const;
  [[nodiscard]] double loss_scale() const;
  [[nodiscard]] std::int64_t step_count() const;
  /// Grows whenever gradients are dropped: with each step, applied or not, and each discard.
  [[nodiscard]] std::int64_t gradient_round() const;
  [[nodiscard]] StateDict& state_dict() const { return *state_dict_; }

 private:
  /// `cleared` lasts from a step to the next backward lease, and `reduced` from `reduce_gradients`
  /// to the next of those.
  enum class GradPhase : std::uint8_t { cleared, collecting, reduced };

  /// Local. Makes the parts that reserve memory, and allocates none of it.
  Engine(const Policies& policies, const StageParts& stage, const Model& model,
         const Options& options, const Coordinates& coordinates, const Topology& topology);
  void require_room(const OpenLease& lease) const;

  // The phases of a step.
  void finish_reductions(std::string_view function);
  void check_replicas();
  void prepare_update(const StepOptions& given, std::span<const double> rates,
                      const StepDecision& decision);
  void clear_gradients();
  void update_weights(bool takes_norms);

  void round_master(const Call& call, ParamId param);

  [[nodiscard]] bool needs_weights(const OpenLease& lease, std::size_t segment) const;
  void log(std::string_view function, const OpenLease& lease, bool collective,
           bool abandoned) const;

  std::unique_ptr<RankContext> context_;

  // The stage.
  std::unique_ptr<StatePartition> state_;
  std::unique_ptr<Params> params_;
  std::unique_ptr<Grads> grads_;

  // What the update works on.
  std::unique_ptr<TileTable> tiles_;
  std::unique_ptr<GradShard> sums_;
  std::unique_ptr<GradReducer> reducer_;
  std::unique_ptr<OptimizerState> slots_;
  std::unique_ptr<FrozenMasters> frozen_;
  std::unique_ptr<Updater> updater_;
  std::unique_ptr<Orthogonalizer> matrices_;
  std::unique_ptr<EmaParams> ema_;

  // Bookkeeping on the host.
  std::unique_ptr<ModelParts> parts_;
  std::unique_ptr<LeaseTracker> leases_;
  std::unique_ptr<GradTracker> grad_tracker_;
  std::unique_ptr<StepSync> sync_;
  std::unique_ptr<StepCounter> counter_;
  std::unique_ptr<ParamSettings> settings_;
  std::unique_ptr<TensorNorms> norms_;
  std::unique_ptr<StepTimer> timer_;
  std::unique_ptr<StateDict> state_dict_;
  GradPhase phase_ = GradPhase::cleared;
};

/// Any `Optimizer`.
template <class O>
concept HasEngine = requires(O optimizer) {
  { *optimizer.untyped_engine() } -> std::same_as<Engine&>;
};

}  // namespace shardopt::detail

#ifndef SHARDOPT_COMPILED
#include "shardopt/detail/engine/between_steps_impl.hpp"
#include "shardopt/detail/engine/engine_impl.hpp"
#include "shardopt/detail/engine/shards_impl.hpp"
#include "shardopt/detail/engine/whole_tensors_impl.hpp"
#endif
