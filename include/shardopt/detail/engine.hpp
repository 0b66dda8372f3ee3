#pragma once

#include <cstddef>
#include <cstdint>
#include <functional>
#include <memory>
#include <span>
#include <vector>

#include "shardopt/detail/any_rule.hpp"
#include "shardopt/detail/lease_source.hpp"
#include "shardopt/detail/named_state.hpp"
#include "shardopt/detail/policy_facts.hpp"
#include "shardopt/detail/portability.hpp"
#include "shardopt/detail/verdict.hpp"
#include "shardopt/group.hpp"
#include "shardopt/memory_plan.hpp"
#include "shardopt/snapshot.hpp"
#include "shardopt/step.hpp"
#include "shardopt/topology.hpp"

namespace shardopt::detail {

/// All of an optimizer that needs no element type and no rule. Leases keep it alive.
/// StagedEngine implements it.
class Engine : public LeaseSource {
 public:
  Engine() = default;
  Engine(const Engine&) = delete;
  Engine& operator=(const Engine&) = delete;
  virtual ~Engine() = default;

  /// `lease` says which kind is wanted.
  virtual OpenLease open(UnitId unit, OpenLease lease) = 0;

  // The phases of a step, in their order.

  [[nodiscard]] virtual double rate(const StepOptions& given) const = 0;
  /// Collective. Finishes the reductions, and waits for them: the step's one host sync.
  virtual ShardNorm reduce_gradients() = 0;
  /// Collective. Nothing has changed before it, and nothing waits for another rank's choice after.
  virtual Verdict agree(const ShardNorm& norm, const StepOptions& given, double lr,
                        double loss_scale) = 0;
  /// Enqueues the update and the gather of each unit that changes, in forward order.
  virtual void update_weights(const AnyRule& rule, double lr, float gradient_scale) = 0;
  /// Throws DivergenceError if skipping has stopped helping.
  virtual void count_skip(const Verdict& verdict, bool scale_exhausted) = 0;

  virtual void discard_gradients() = 0;
  virtual void synchronize() = 0;

  [[nodiscard]] virtual std::int64_t step_count() const = 0;
  [[nodiscard]] virtual const MemoryPlan& memory() const = 0;
  virtual NamedState named_state(LossScaleState* loss_scale) = 0;

  // WholeTensors' calls. Not virtual, so that a program compiles only those that it makes.

  void set(ParamId param, const void* data, DType type, const Shape& shape, const Device& device);
  void initialize(ParamId param, const std::function<void(std::int64_t, std::span<float>)>& fill);
  std::vector<float> master(ParamId param);
  std::vector<float> ema(ParamId param);
  std::vector<float> moment(ParamId param, std::size_t which);
  WholeCopy snapshot(int root, bool ema);

 private:
  virtual WholeTensors& tensors() = 0;
};

/// core.hpp defines its members, and those of Engine.
template <class Weights, class Gradients, class State>
struct SHARDOPT_STD_LAYOUT EngineMaker {
  static MemoryPlan plan(const PolicyFacts& policies, const Model& model, const Options& options,
                         int ranks, const Topology& topology);
  /// Collective.
  static std::shared_ptr<Engine> make(const PolicyFacts& policies, const Group& group,
                                      const Model& model, const Options& options);
};

}  // namespace shardopt::detail
