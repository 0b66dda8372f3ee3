#pragma once

#include <utility>

#include "shardopt/detail/engine/policies.hpp"
#include "shardopt/dynamic_optimizer.hpp"
#include "shardopt/offload/offloads.hpp"
#include "shardopt/precision/precisions.hpp"
#include "shardopt/rule/adam.hpp"
#include "shardopt/rule/adam8bit.hpp"
#include "shardopt/rule/lion.hpp"
#include "shardopt/rule/muon.hpp"
#include "shardopt/rule/sgd.hpp"
#include "shardopt/stage/stage0.hpp"
#include "shardopt/stage/stage1.hpp"
#include "shardopt/stage/stage2.hpp"
#include "shardopt/stage/stage3.hpp"
#include "shardopt/topology.hpp"

namespace shardopt {

/// An optimizer with all four policies in its type. Its calls, `step` among them, and what it owns
/// are in dynamic_optimizer.hpp.
template <class Stage, class Precision = Fp32, class Offload = NoOffload, class Rule = Adam>
class Optimizer : public DynamicOptimizer<Precision, Rule> {
  static_assert(StagePolicy<Stage>,
                "shardopt: the first policy must be a stage: Stage0, Stage1, Stage2 or Stage3");
  static_assert(PrecisionPolicy<Precision>,
                "shardopt: the second policy must be a precision: Fp32, Fp16, Bf16 or Bf16Lean");
  static_assert(OffloadPolicy<Offload>,
                "shardopt: the third policy must be an offload, such as NoOffload or CpuOffload");
  static_assert(RulePolicy<Rule>,
                "shardopt: the fourth policy must be an update rule, such as Adam: see RulePolicy");
  static_assert(Stage::shards_weights || !Offload::offloads_weights,
                "shardopt: CpuOffloadAll and DiskOffloadAll offload weight shards, which only "
                "Stage3 has. Use Stage3, or CpuOffload or DiskOffload");

 public:
  /// Local. The bytes that each of `world_size` ranks would allocate. Needs no device or group.
  /// `rule` is the constructor's, and matters for `Sgd`. Throws UsageError for a bad option.
  [[nodiscard]] static MemoryPlan plan(const Model& model, const Options& options, int world_size,
                                       const Topology& topology = {},
                                       const AnyRule& rule = AnyRule::of_type<Rule>()) {
    return detail::Engine::plan(detail::values_of<Stage, Precision, Offload>(rule),
                                detail::parts_of<Stage>(), model, options, world_size, topology);
  }

  /// Collective. Copies `model` and `options`, and allocates all that training needs. It keeps the
  /// group's connections alive. Throws UsageError if an option is out of range or the ranks differ.
  /// Throws MemoryError on all ranks if that exceeds a limit or fails on one, and they may then try
  /// something smaller. The same goes for a FileError, if a disk has too little room for the state.
  Optimizer(Group& group, const Model& model, const Options& options = {}, Rule rule = {})
      : DynamicOptimizer<Precision, Rule>(
            detail::make_engine<Stage, Precision, Offload>(group, model, options, rule)) {}
};

}  // namespace shardopt
