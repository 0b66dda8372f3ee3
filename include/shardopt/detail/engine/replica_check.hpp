#pragma once

#include <algorithm>
#include <bit>
#include <cstddef>
#include <cstdint>
#include <span>
#include <string>
#include <vector>

#include "shardopt/detail/engine/state_dict.hpp"
#include "shardopt/detail/ops/dither.hpp"

namespace shardopt::detail {

/// Collective over the grid. Throws UsageError if the parts of a model hold different values of a
/// replicated parameter. The parts may shard it differently, so the hash is a sum over elements.
inline void require_equal_replicas(const StateDict& state, const Call& call) {
  const RankContext& context = state.context;
  std::vector<std::string> mine;
  for (const ParamId id : context.model.params()) {
    if (!context.model.options(id).replicated) continue;
    const std::size_t param = id.index();
    const ChunkFunction read =
        state.reader(context.rank, param, &state.slots(param)[Slot::Role::master]);
    std::uint64_t own = 0;
    for_each_chunk(context.layout.piece(param, context.shard), [&](std::int64_t index,
                                                                   std::span<float> values) {
      read(index, values);
      for (const float value : values)
        own += hashed(std::bit_cast<std::uint32_t>(value), static_cast<std::uint64_t>(index++));
    });
    std::uint64_t sum = 0;
    for (const std::uint64_t term : context.group().all_values(call, own)) sum += term;
    mine.insert(mine.end(), {context.model.name(id), std::to_string(sum)});
  }
  std::string fault;
  for (int part = 0; part < state.parts.count(); ++part) {
    const std::vector<std::string> theirs = state.parts.names_of(part, call, mine);
    for (std::size_t i = 0; i < mine.size(); i += 2) {
      for (std::size_t j = 0; j < theirs.size(); j += 2) {
        if (mine[i] != theirs[j] || mine[i + 1] == theirs[j + 1]) continue;
        fault = formatted(
            "step: '{}' is replicated, but rank {} and rank {} hold different values. Give all "
            "parts the same weights and gradients for it",
            mine[i], state.parts.world_rank(part), context.group().world_rank());
      }
    }
  }
  state.parts.together<UsageError>(call, [&] {
    if (!fault.empty()) throw UsageError(fault);
  });
}

}  // namespace shardopt::detail
