// A save by one rank. It writes every rank's file as a collective save would, with its own `state`
// and buffers in each. A rank that was only late then replaces its own file. So the checkpoint does
// not depend on who came when.
#pragma once

#include <filesystem>
#include <optional>
#include <utility>

#include "shardopt/detail/checkpoint/pending_checkpoint.hpp"
#include "shardopt/detail/checkpoint/shard_file.hpp"

namespace shardopt::detail::checkpoint {

inline void save_alone(StateDict& state, Rendezvous& rendezvous, const Path& run, Manifest manifest,
                       const SaveOptions& options) {
  const RankContext& context = state.context;
  if (!options.allow_gradients) require_no_gradients(state, "save");
  await_background(state);
  std::optional<PendingCheckpoint::Plan> plan;
  when_unlocked(state, rendezvous, [&] {
    plan.emplace(PendingCheckpoint::prepare(run, manifest, history_of(state)));
  });
  const bool is_late = plan->amends;
  PendingCheckpoint pending(run, std::move(*plan), context.world_size);
  for (int rank = 0; rank < context.world_size; ++rank) {
    if (is_late && rank != context.rank) continue;
    const ShardFile shard(state, manifest, options, rank);
    Parts parts = shard.parts();
    for (Part& part : parts) {
      part.read = [&rendezvous, read = std::move(part.read)](Range wanted, std::byte* target) {
        rendezvous.check();
        read(wanted, target);
      };
    }
    pending.write(rank, parts, std::ssize(options.state));
  }
  rendezvous.commit();
  pending.commit(std::move(manifest), {options.keep, options.keep_every});
}

}  // namespace shardopt::detail::checkpoint
