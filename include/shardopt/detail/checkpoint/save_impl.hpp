#pragma once

#include <algorithm>
#include <cstddef>
#include <cstdint>
#include <exception>
#include <filesystem>
#include <functional>
#include <future>
#include <memory>
#include <optional>
#include <span>
#include <string>
#include <string_view>
#include <utility>
#include <vector>

#include "shardopt/checkpoint_options.hpp"
#include "shardopt/detail/checkpoint/collective.hpp"
#include "shardopt/detail/checkpoint/pending_checkpoint.hpp"
#include "shardopt/detail/checkpoint/save_alone.hpp"
#include "shardopt/detail/device/host_memory.hpp"

namespace shardopt::detail::checkpoint {

/// All but the files. What each rank saves is its shard, even at a stage where it holds more.
inline Manifest describe(const StateDict& state, const Call& call, bool with_frozen) {
  const RankContext& context = state.context;
  Manifest manifest{.step = state.counts.applied,
                    .skips = state.counts.skips,
                    .has_ema = context.has_ema(),
                    .ema_steps = state.counts.averaged,
                    .precision = context.policies.compute,
                    .loss_scale = state.counts.loss_scale,
                    .params = list_params(context.model),
                    .saver = {state.job, context.group().announced(),
                              hash(std::as_bytes(std::span(call.identity()))), context.rank}};
  for (std::size_t index = 0; index < manifest.params.size(); ++index) {
    SavedParam& param = manifest.params[index];
    param.steps = state.counts.by_param[index];
    if (state.has_frozen_master(index)) param.type = DType::fp32;
    SavedRule rule{std::string(state.rule(index))};
    for (const SlotArray* array : moment_arrays(state, index)) rule.slots.push_back(*array);
    param.rule = manifest.index_of(rule);
    for (int shard = 0; shard < context.shards && (with_frozen || !param.frozen); ++shard) {
      const Range elements = context.layout.piece(index, shard);
      if (!elements.empty())
        param.pieces.push_back({static_cast<std::size_t>(context.owner_of(shard)), elements});
    }
  }
  return manifest;
}

/// Collective. Only the grid's first rank gets the other parts.
inline Manifest with_other_parts(const StateDict& state, const Call& call, Manifest manifest) {
  const RankContext& context = state.context;
  const std::string own = state.parts.own() > 0 && context.rank == 0 ? part_to_text(manifest) : "";
  for (int part = 1; part < state.parts.count(); ++part) {
    const std::string text = state.parts.text_of(part, call, own);
    if (state.parts.rank() == 0)
      add_part(manifest, text, static_cast<std::size_t>(context.world_size));
  }
  return manifest;
}

/// Collective. Copies the shard to the host, and leaves the rest to a thread.
inline void save_in_background(StateDict& state, const Call& call,
                               std::shared_ptr<PendingCheckpoint> pending, const ShardFile& shard,
                               Manifest manifest, const SaveOptions& options) {
  ProcessGroup& group = state.context.group();
  const Parts parts = shard.parts();
  std::int64_t bytes = 0;
  for (const Part& part : parts) bytes += part.bytes;
  Allocation copy;
  const auto fill = [&] {
    copy = allocate_untouched(bytes);
    std::byte* next = copy.get();
    for (const Part& part : parts)
      part.read({0, part.bytes}, std::exchange(next, next + part.bytes));
  };
  state.parts.in_all_parts<MemoryError>(call, [&] { allocate_together(group, call, fill); });
  auto work = [kept = std::move(pending), copy = std::move(copy), bytes,
               manifest = std::move(manifest),
               retention = Retention{options.keep, options.keep_every},
               state_bytes = std::ssize(options.state), rank = state.parts.rank(),
               responder = group.transport().responder, timeout = group.timeout()]() mutable {
    // The future outlives the save, and must not hold on to the folder's lock.
    const std::shared_ptr<PendingCheckpoint> writing = std::move(kept);
    std::exception_ptr failure;
    try {
      writing->write(rank, {{bytes, read_host(copy.get())}}, state_bytes);
    } catch (const FileError&) {
      failure = std::current_exception();
    }
    copy.reset();
    // Even after its own failure, so that removing the folder does not fail the others.
    if (rank == 0)
      writing->await_writers(timeout, [&] { return responder->fails_after != Responder::never; });
    if (failure) std::rethrow_exception(failure);
    if (rank == 0) writing->commit(std::move(manifest), retention);
  };
  group.failing_together(
      [&] { state.background_save = std::async(std::launch::async, std::move(work)); });
}

SHARDOPT_FUNC Path save(StateDict& state, const Path& run, const SaveOptions& options) {
  const RankContext& context = state.context;
  const ModelParts& parts = state.parts;
  if (options.keep) require_at_least("save: keep", static_cast<double>(*options.keep), 1);
  if (options.keep_every)
    require_at_least("save: keep_every", static_cast<double>(*options.keep_every), 1);
  if (std::ssize(options.state) > max_state_bytes)
    fail("save: state has {} bytes, but the limit is {}", options.state.size(), max_state_bytes);
  for (const ParamId param : context.model.params()) {
    if (options.frozen || !context.model.options(param).frozen) state.require_set("save", param);
  }
  const Call call = file_call(state, "save", run,
                              formatted("{}{}", options.background ? ", in the background" : "",
                                        options.frozen ? "" : ", no frozen weights"));
  Path folder = run / step_name(state.counts.applied);
  // A rank reaches only its own part of a model.
  if (parts.count() == 1 &&
      Rendezvous::try_alone(context.group(), call, [&](Rendezvous& rendezvous) {
        save_alone(state, rendezvous, run, describe(state, call, options.frozen), options);
      })) {
    return folder;
  }
  context.synchronize(call);
  finish_background(state, call);
  parts.together<UsageError>(call, [&] {
    if (!options.allow_gradients) require_no_gradients(state, "save");
  });

  const bool leads = parts.rank() == 0;
  Manifest manifest = with_other_parts(state, call, describe(state, call, options.frozen));
  std::vector<std::int64_t> steps(static_cast<std::size_t>(parts.count()));
  parts.all_gather(call, manifest.step, steps);
  if (const auto [least, most] = std::ranges::minmax(steps); least != most)
    fail("save: one part of the model is at step {}, and another at {}", least, most);
  std::optional<PendingCheckpoint::Plan> plan;
  parts.together<FileError>(call, [&] {
    plan.emplace(leads ? PendingCheckpoint::prepare(run, manifest, history_of(state))
                       : PendingCheckpoint::Plan());
  });
  plan->partial = parts.broadcast(call, std::move(plan->partial));
  plan->generation = std::stoi(parts.broadcast(call, std::to_string(plan->generation)));
  // A background thread must not follow a later change of the working folder.
  auto pending = std::make_shared<PendingCheckpoint>(std::filesystem::absolute(run),
                                                     std::move(*plan), parts.ranks());
  std::optional<ShardFile> shard;
  parts.together<FileError>(call, [&] {
    pending->create_marker(parts.rank());
    shard.emplace(state, manifest, options, context.rank);
  });

  if (options.background) {
    save_in_background(state, call, std::move(pending), *shard, std::move(manifest), options);
  } else {
    parts.together<FileError>(
        call, [&] { pending->write(parts.rank(), shard->parts(), std::ssize(options.state)); });
    parts.together<FileError>(call, [&] {
      if (leads) pending->commit(std::move(manifest), {options.keep, options.keep_every});
      pending.reset();
    });
  }
  return folder;
}

SHARDOPT_FUNC void wait_for_save(StateDict& state) {
  state.context.group().throw_if_failed();
  if (state.background_save.valid()) finish_background(state, state.context.call("wait_for_save"));
}

SHARDOPT_FUNC std::vector<std::string> removal_errors(StateDict& state) {
  ProcessGroup& group = state.context.group();
  group.throw_if_failed();
  const Call call = state.context.call("removal_errors");
  finish_background(state, call);
  std::vector<std::string> errors = history_of(state)->removal_errors;
  errors.resize(std::stoul(state.parts.broadcast(call, std::to_string(errors.size()))));
  for (std::string& error : errors) error = state.parts.broadcast(call, std::move(error));
  return errors;
}

}  // namespace shardopt::detail::checkpoint
