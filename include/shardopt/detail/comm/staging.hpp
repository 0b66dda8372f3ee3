#pragma once

// How much memory a reduce-scatter by messages gets.

#include <algorithm>
#include <cstdint>

#include "shardopt/detail/comm/reduce_pipeline.hpp"
#include "shardopt/detail/comm/two_level_reduce_scatter.hpp"
#include "shardopt/detail/layout/engine_config.hpp"
#include "shardopt/detail/layout/memory_planner.hpp"

namespace shardopt::detail {

/// Whether every rank can read every other's memory, so that no exchange is needed.
inline bool all_in_reach(const Topology& topology, int ranks) {
  const bool one_machine = topology.ranks_per_machine == 0 || topology.ranks_per_machine >= ranks;
  return ranks == 1 || topology.transport == TransportKind::threads ||
         (topology.transport == TransportKind::mpi && one_machine);
}

/// On the CPU, for shards of up to `largest` elements: about 32 MiB, and whole tiles.
inline Staging host_staging(int ranks, DType wire, std::int64_t largest) {
  constexpr std::int64_t budget = std::int64_t{32} << 20U;
  const std::int64_t tile = TwoLevelReduceScatter::bytes(ranks, {0, tile_elements, wire});
  const std::int64_t tiles = budget / std::max<std::int64_t>(1, tile);
  return {0, std::min(largest, std::max<std::int64_t>(1, tiles) * tile_elements), wire};
}

/// Over NCCL each round costs tens of microseconds, so it should carry enough for ten times that:
/// 16 MiB of the gradient for each GPU of a machine. A small model, whose shards have `all`
/// elements together, rather takes 64 rounds than that memory. Past 512 ranks a round grows again,
/// or the messages between machines would fall below 512 KiB.
inline Staging nccl_staging(int ranks, DType wire, std::int64_t largest, std::int64_t all) {
  if (ranks == 1 || largest == 0) return {0, largest, wire};
  constexpr std::int64_t per_gpu = std::int64_t{16} << 20U;
  const std::int64_t round = std::max(std::clamp(ranks * all * size_of(wire) / 64, per_gpu,
                                                 std::min(ranks, ranks_per_run) * per_gpu),
                                      std::min(ranks, 1024) * (std::int64_t{256} << 10U));
  const std::int64_t rounds = divide_up(ranks * largest * size_of(wire), round);
  return {0, std::min(largest, round_up(divide_up(largest, rounds), tile_elements)), wire,
          ranks > ranks_per_run};
}

/// Sizes the staging of both scopes, and reserves it if the transport needs any.
inline void reserve_staging(const EngineConfig& config, MemoryPlanner& planner, DType wire,
                            CollectivesSpec& spec) {
  spec.staging = {.type = wire};
  const bool nccl = config.topology.transport == TransportKind::nccl;
  if (nccl ? config.options.reduction == Reduction::native
           : all_in_reach(config.topology, config.world_size))
    return;
  // Each of `ranks` gets the sum for so many shards.
  const auto sized = [&](int ranks, DType type, int shards) {
    const std::int64_t largest = shards * config.layout.largest_trainable_shard;
    Staging staging =
        nccl ? nccl_staging(ranks, type, largest, shards * config.layout.trainable_shards)
             : host_staging(ranks, type, largest);
    const std::int64_t bytes =
        nccl ? ReducePipeline::bytes(ranks, staging) : TwoLevelReduceScatter::bytes(ranks, staging);
    staging.offset = planner.reserve(Arena::shared, &MemoryUse::buffers, bytes).offset;
    return staging;
  };
  spec.staging = sized(config.shard_size, wire, config.replicas);
  spec.replica_staging = sized(config.replicas, DType::fp32, 1);
}

}  // namespace shardopt::detail
