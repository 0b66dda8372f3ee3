// What a trainer's own files compile when the library is not linked, compiled once.

#include "shardopt/detail/core.hpp"

#include "shardopt/run_ranks.hpp"
// After the declarations that it defines.
#include "shardopt/detail/transport/thread_groups.hpp"

namespace shardopt::detail {

template struct EngineMaker<ReplicatedWeights, WholeGradients, ResidentState>;
template struct EngineMaker<ReplicatedWeights, ReducedGradients, ResidentState>;
template struct EngineMaker<GatheredWeights, ReducedGradients, ResidentState>;
template struct EngineMaker<ReplicatedWeights, WholeGradients, OffloadedState>;
template struct EngineMaker<ReplicatedWeights, ReducedGradients, OffloadedState>;
template struct EngineMaker<GatheredWeights, ReducedGradients, OffloadedState>;

}  // namespace shardopt::detail
