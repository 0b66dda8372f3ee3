#pragma once

// The Engine's calls that let a trainer work on its rank's shards between the passes.

#include <algorithm>
#include <cmath>
#include <cstddef>
#include <cstdint>
#include <numeric>
#include <span>
#include <string_view>
#include <vector>

#include "shardopt/detail/device/cpu/float_mode.hpp"
#include "shardopt/detail/engine/engine.hpp"
#include "shardopt/detail/engine/state_dict.hpp"
#include "shardopt/detail/state/grad_shard.hpp"

namespace shardopt::detail {

SHARDOPT_FUNC double Engine::reduce_gradients() {
  if (!sums_->is_stored())
    fail("reduce_gradients: this job stores no sums. Set Options::keeps_gradient_sums");
  const Call call = context_->call("reduce_gradients");
  finish_reductions(phase_ == GradPhase::reduced ? "reduce_gradients again" : "reduce_gradients");
  const std::vector<double> by_rank =
      group().all_values(call, sums_->norm(parts_->is_counted()).sum_of_squares);
  std::vector<double> by_part(static_cast<std::size_t>(parts_->count()));
  parts_->all_gather(call, std::accumulate(by_rank.begin(), by_rank.end(), 0.0), by_part);
  sums_->zero_the_rest();
  phase_ = GradPhase::reduced;
  return std::sqrt(std::accumulate(by_part.begin(), by_part.end(), 0.0));
}

SHARDOPT_FUNC void Engine::set_has_gradient(ParamId param, bool has) {
  const Shard sums = shard(param, slot::gradient);
  grad_tracker_->set_touched(param.index(), has);
  if (!has) {
    sums_->zero(context_->layout.params[param.index()].segment, static_cast<std::byte*>(sums.data),
                sums.size * size_of(sums.type));
  }
}

SHARDOPT_FUNC Shard Engine::shard(ParamId param, std::string_view name) const {
  const bool has_sums = name == slot::gradient && !state_dict_->is_frozen(model().index_of(param));
  if (has_sums && phase_ != GradPhase::reduced) fail("shard: call reduce_gradients first");
  return locate(param, name);
}

SHARDOPT_FUNC Shard Engine::locate(ParamId param, std::string_view name) const {
  const RankContext& context = *context_;
  const StateDict& state = *state_dict_;
  const std::size_t index = model().index_of(param);
  const auto shown = [&](const LocalTensor& local, bool on_host, bool is_replicated) {
    return Shard{local.elements.empty() ? nullptr : local.data,
                 local.type,
                 on_host ? Device() : options().device,
                 local.elements.begin,
                 local.elements.size(),
                 is_replicated || context.shards == 1};
  };
  if (name == slot::master && state.is_frozen(index)) {
    const bool has_master = state.has_frozen_master(index);
    const bool is_whole = !has_master && !params_->collective();
    const LocalTensor held = state.frozen(index);
    const Range own = is_whole ? held.elements : context.layout.piece(index, context.shard);
    return shown({own.empty() ? nullptr : held.address(own.begin), own, held.type},
                 has_master || context.policies.offloads_weights, is_whole);
  }

  const ParamLayout& at = context.layout.params[index];
  LocalTensor local{nullptr, state.elements(index)};
  if (name == slot::gradient) {
    if (state.is_frozen(index)) fail("'{}' is frozen, and has no gradient", model().name(param));
    local.type = context.sum_type(context.layout.segments[at.segment]);
    if (!local.elements.empty())
      local.data = sums_->sum_at(at.segment, at.range.begin + local.elements.begin);
  } else if (const Slot& found = state.find_slot("shard", param, name); found.arrays.size() == 1) {
    const Slot::Array& array = found.arrays.front();
    if (!context.is_on_disk(at.segment) || array.weights != nullptr)
      local = state.slots(index).local(array, index);
  }
  return shown(local, context.is_offloaded(at.segment), state_->gathers_gradients());
}

inline void require_size(std::string_view call, const Shard& shard, std::size_t given) {
  if (std::cmp_not_equal(given, shard.size))
    fail("{}: this rank has {} elements, but {} were given", call, shard.size, given);
}

inline LocalTensor local_tensor(const Shard& shard) {
  return {static_cast<std::byte*>(shard.data), {shard.first, shard.first + shard.size}, shard.type};
}

SHARDOPT_FUNC void Engine::read_shard(ParamId param, std::string_view name,
                                      std::span<float> values) const {
  const StateDict& state = *state_dict_;
  const Shard own = shard(param, name);
  require_size("read_shard", own, values.size());
  if (values.empty()) return;
  const DefaultFloatMode ieee;
  const ChunkFunction read =
      own.data != nullptr ? state.reader(local_tensor(own))
                          : state.reader(state.find_slot("read_shard", param, name), param.index());
  read(own.first, values);
}

SHARDOPT_FUNC void Engine::write_shard(ParamId param, std::string_view name,
                                       std::span<const float> values) {
  const StateDict& state = *state_dict_;
  const Shard own = shard(param, name);
  require_size("write_shard", own, values.size());
  if (values.empty()) return;
  const DefaultFloatMode ieee;
  HostCopier copier(context_->device());
  if (own.data != nullptr) return copier.store(local_tensor(own), Values::of(own.first, values));
  if (name == slot::master)
    return state.assign(copier, param.index(), Values::of(own.first, values), false);
  state.assign(state.find_slot("write_shard", param, name), param.index(), own.first, values);
}

SHARDOPT_FUNC void Engine::publish(std::span<const ParamId> written) {
  const RankContext& context = *context_;
  group().throw_if_failed();
  std::uint64_t key = 0;
  for (const ParamId param : written) key = hashed(key, model().index_of(param));
  const Call call = context.call("publish", written.empty() ? "" : model().name(written[0]), key);
  context.synchronize(call);
  group().failing_together([&] {
    for (const ParamId param : written) round_master(call, param);
  });
  context.synchronize(call);
  group().failing_together([&] {
    for (std::size_t segment = 0; segment < context.layout.segments.size(); ++segment) {
      const auto is_here = [&](ParamId param) {
        return context.layout.params[param.index()].segment == segment;
      };
      if (std::ranges::any_of(written, is_here)) state_dict_->publish(segment);
    }
  });
  context.synchronize(call);
  for (const ParamId param : written) state_dict_->mark_set(param.index());
}

SHARDOPT_FUNC void Engine::lend(std::map<std::string, std::span<const std::byte>> arrays,
                                std::shared_ptr<void> owner) {
  state_dict_->lent().lend({std::move(arrays), std::move(owner)});
}

SHARDOPT_FUNC void Engine::lend_unsaved(std::string_view name, std::span<const std::byte> bytes,
                                        std::shared_ptr<void> owner) {
  state_dict_->lent().lend_unsaved(LentArrays::key_of(name), {bytes, std::move(owner)});
}

SHARDOPT_FUNC std::string Engine::read_lent(int rank, std::string_view name) const {
  const LentArrays& lent = state_dict_->lent();
  if (rank < 0 || rank >= group().size() || (rank != group().rank() && !lent.is_served()))
    fail("read_lent: rank {} cannot be reached", rank);
  const LentArrays::Key key = LentArrays::key_of(name);
  std::string bytes(static_cast<std::size_t>(lent.read(rank, key, {}, nullptr)), '\0');
  lent.read(rank, key, {0, std::ssize(bytes)}, reinterpret_cast<std::byte*>(bytes.data()));
  return bytes;
}

/// Makes this rank's weight follow the master.
SHARDOPT_FUNC void Engine::round_master(const Call& call, ParamId param) {
  const StateDict& state = *state_dict_;
  const std::size_t index = param.index();
  const Shard master = shard(param, slot::master);
  const LocalTensor weight = state.weight(index);
  HostCopier copier(context_->device());
  const ChunkFunction read = state.reader(local_tensor(master));
  const auto store = [&](std::int64_t first, std::span<float> values) {
    copier.store(weight, Values::of(first, values));
  };
  // No transfer brings a frozen weight to the other ranks that hold it.
  const bool is_spread = !params_->collective() || context_->is_hybrid();
  if (state.is_frozen(index) && is_spread && !master.is_replicated)
    return gather_tensor(*context_, call, index, read, store);
  if (master.data == nullptr || master.data == weight.address(master.first)) return;
  if (master.device == options().device && !context_->policies.offloads_weights) {
    return context_->device().add(
        {weight.address(master.first), weight.type, master.data, master.type, master.size},
        Stream::trainer);
  }
  for_each_chunk(local_tensor(master).elements, [&](std::int64_t first, std::span<float> values) {
    read(first, values);
    store(first, values);
  });
}

}  // namespace shardopt::detail
