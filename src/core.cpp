// The engine and the threads, compiled once.

#include "shardopt/detail/comm/threads/run_ranks_impl.hpp"
#include "shardopt/detail/engine/between_steps_impl.hpp"
#include "shardopt/detail/engine/engine_impl.hpp"
#include "shardopt/detail/engine/shards_impl.hpp"
#include "shardopt/detail/engine/whole_tensors_impl.hpp"

namespace shardopt::detail {

template std::unique_ptr<StatePartition> make_part<StatePartition, ReplicatedState, RankContext&>(
    RankContext&);
template std::unique_ptr<StatePartition> make_part<StatePartition, ShardedState, RankContext&>(
    RankContext&);
template std::unique_ptr<Grads> make_part<Grads, ReplicatedGrads, RankContext&>(RankContext&);
template std::unique_ptr<Grads> make_part<Grads, ShardedGrads, RankContext&>(RankContext&);
template std::unique_ptr<Params>
make_part<Params, ReplicatedParams, RankContext&, const StatePartition&>(RankContext&,
                                                                         const StatePartition&);
template std::unique_ptr<Params>
make_part<Params, ShardedParams, RankContext&, const StatePartition&>(RankContext&,
                                                                      const StatePartition&);

}  // namespace shardopt::detail
