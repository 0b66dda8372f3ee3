#pragma once

// The definitions for engine.hpp.

#include <memory>

#include "shardopt/detail/engine.hpp"
#include "shardopt/detail/offload/offloaded_state.hpp"
#include "shardopt/detail/offload/resident_state.hpp"
#include "shardopt/detail/portability.hpp"
#include "shardopt/detail/stage/gathered_weights.hpp"
#include "shardopt/detail/stage/reduced_gradients.hpp"
#include "shardopt/detail/stage/replicated_weights.hpp"
#include "shardopt/detail/stage/whole_gradients.hpp"
#include "shardopt/detail/staged_engine.hpp"
#include "shardopt/detail/valid_options.hpp"

namespace shardopt::detail {

inline Blueprint checked_blueprint(const PolicyFacts& policies, const Model& model,
                                   const Options& options, int ranks, const Topology& topology) {
  require_valid(options);
  require_valid(ranks, topology);
  return {model, options, ranks, topology, policies};
}

template <class Weights, class Gradients, class State>
MemoryPlan EngineMaker<Weights, Gradients, State>::plan(const PolicyFacts& policies,
                                                        const Model& model, const Options& options,
                                                        int ranks, const Topology& topology) {
  using Plan = typename StagedEngine<Weights, Gradients, State>::Plan;
  return Plan(checked_blueprint(policies, model, options, ranks, topology)).blueprint.memory();
}

template <class Weights, class Gradients, class State>
std::shared_ptr<Engine> EngineMaker<Weights, Gradients, State>::make(const PolicyFacts& policies,
                                                                     const Group& group,
                                                                     const Model& model,
                                                                     const Options& options) {
  using Staged = StagedEngine<Weights, Gradients, State>;
  return group.channel()->guarding_heap([&] {
    const Topology topology = group.connector()->topology(options);
    return std::make_shared<Staged>(group, typename Staged::Plan(checked_blueprint(
                                               policies, model, options, group.size(), topology)));
  });
}

// NOLINTBEGIN(misc-definitions-in-headers): where they are not inline, src/core.cpp alone reads
// them
SHARDOPT_INLINE_UNLESS_COMPILED void Engine::set(ParamId param, const void* data, DType type,
                                                 const Shape& shape, const Device& device) {
  tensors().set(param, data, type, shape, device);
}

SHARDOPT_INLINE_UNLESS_COMPILED void Engine::initialize(ParamId param,
                                                        const TensorCourier::ChunkFunction& fill) {
  tensors().initialize(param, fill);
}

SHARDOPT_INLINE_UNLESS_COMPILED std::vector<float> Engine::master(ParamId param) {
  return tensors().master(param);
}

SHARDOPT_INLINE_UNLESS_COMPILED std::vector<float> Engine::ema(ParamId param) {
  return tensors().ema(param);
}

SHARDOPT_INLINE_UNLESS_COMPILED std::vector<float> Engine::moment(ParamId param,
                                                                  std::size_t which) {
  return tensors().moment(param, which);
}

SHARDOPT_INLINE_UNLESS_COMPILED WholeCopy Engine::snapshot(int root, bool ema) {
  return tensors().snapshot(root, ema);
}
// NOLINTEND(misc-definitions-in-headers)

}  // namespace shardopt::detail
