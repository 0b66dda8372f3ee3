#pragma once

// The Engine's calls that set and read whole tensors, outside the training loop. Values pass as
// fp32, a chunk at a time.

#include <algorithm>
#include <cstddef>
#include <cstdint>
#include <new>
#include <span>
#include <string>
#include <string_view>
#include <vector>

#include "shardopt/detail/comm/together.hpp"
#include "shardopt/detail/device/cpu/float_mode.hpp"
#include "shardopt/detail/engine/engine.hpp"
#include "shardopt/detail/engine/gather_tensor.hpp"
#include "shardopt/detail/engine/given_tensor.hpp"
#include "shardopt/detail/engine/whole_reader.hpp"

namespace shardopt::detail {

/// Collective. `deliver(store)` must give `store` all of the weight that this rank holds.
template <class Deliver>
void write_tensor(StateDict& state, const Call& call, std::size_t param, bool with_ema,
                  const Deliver& deliver) {
  const RankContext& context = state.context;
  state.invalidate(context.layout.params[param].segment);
  context.group().failing_together([&] {
    HostCopier copier(context.device());
    deliver([&](std::int64_t first, std::span<float> values) {
      state.assign(copier, param, Values::of(first, values), with_ema);
    });
  });
  context.group().barrier(call);
  state.mark_set(param);
}

/// Whether NCCL moves all of the parameter's range sooner than the hosts would move it alone.
inline bool is_worth_gathering(const RankContext& context, std::size_t param) {
  constexpr std::int64_t speed_of_nccl = 64;
  return context.topology.transport == TransportKind::nccl &&
         speed_of_nccl * context.layout.params[param].range.size() >
             context.shards * context.layout.shard_around(param, 0).size();
}

/// Collective. Where all ranks hold that range, each gets the others' shards of it.
inline void gather_around(const StateDict& state, const Call& call, std::size_t param) {
  const RankContext& context = state.context;
  const ParamLayout& at = context.layout.params[param];
  context.group().failing_together([&] {
    context.gather_shards(state.weight(param).data - context.bytes(at.segment, at.range.begin),
                          context.bytes(at.segment, context.layout.shard_around(param, 0).size()),
                          Stream::trainer);
  });
  context.synchronize(call);
}

/// A whole copy of one slot of `param`, on every rank that calls it.
inline std::vector<float> read_tensor(const StateDict& state, std::string_view function,
                                      ParamId param, const Slot& slot) {
  const RankContext& context = state.context;
  const std::size_t index = context.model.index_of(param);
  state.require_set(function, param);
  const auto position = static_cast<std::size_t>(&slot - &*state.slots(index).begin());
  const Call call = context.call(function, context.model.name(param), (index << 8U) + position);
  return context.group().guarding_heap([&] {
    const WholeReader reader(state, call);
    const std::int64_t size = context.model.shape(param).elements();
    std::vector<float> whole;
    reader.allocate([&] {
      try {
        whole.resize(static_cast<std::size_t>(size));
      } catch (const std::bad_alloc&) {
        fail<MemoryError>("cannot allocate {} for a whole copy of '{}'", format_bytes(4 * size),
                          context.model.name(param));
      }
    });
    reader.read(index, &slot, [&](std::int64_t first, std::span<float> values) {
      std::ranges::copy(values, whole.begin() + first);
    });
    return whole;
  });
}

SHARDOPT_FUNC void Engine::set_weight(ParamId param, const UntypedView& values, bool keep_ema) {
  GivenTensor given(*context_, "set_weight", param, values);
  StateDict& state = *state_dict_;
  const Call call = state.begin(keep_ema ? "set_weight, keep_ema" : "set_weight",
                                model().name(param), param.index());
  group().guarding_heap([&] {
    WeightCheck check = state.weight_check();
    given.check(call, [&](std::int64_t first, std::span<float> chunk) {
      const std::string fault = check(param.index(), Values::of(first, chunk));
      if (!fault.empty()) fail("set_weight: {}", fault);
    });
  });
  const bool with_ema = !keep_ema || !state.is_set(param.index());
  const bool is_gathered = !params_->collective() && !state_->gathers_gradients() &&
                           is_worth_gathering(*context_, param.index());
  write_tensor(state, call, param.index(), with_ema, [&](const auto& store) {
    if (!params_->collective() && !is_gathered) return given.broadcast(call, store);
    given.scatter(call, state.lent(),
                  is_gathered ? context_->layout.piece(param.index(), context_->shard)
                              : state.weight(param.index()).elements,
                  store);
  });
  if (is_gathered) gather_around(state, call, param.index());
}

SHARDOPT_FUNC void Engine::set_moment(ParamId param, std::string_view name,
                                      const UntypedView& values) {
  StateDict& state = *state_dict_;
  const Slot& slot = state.find_slot("set_moment", param, name, true);
  GivenTensor given(*context_, "set_moment", param, values);
  const Call call =
      state.begin("set_moment", formatted("{} of {}", name, model().name(param)), param.index());
  group().guarding_heap([&] {
    given.check(call, [&](std::int64_t index, std::span<float> chunk) {
      const std::string fault = state.fault_in(slot, param.index(), index, chunk);
      if (!fault.empty()) fail("set_moment: {}", fault);
    });
  });
  group().failing_together([&] {
    const DefaultFloatMode ieee;
    given.scatter(call, state.lent(), state.elements(param.index()),
                  [&](std::int64_t first, std::span<float> chunk) {
                    state.assign(slot, param.index(), first, chunk);
                  });
  });
  group().barrier(call);
}

SHARDOPT_FUNC void Engine::initialize(ParamId param, const ChunkFunction& fill) {
  if (!fill) fail("initialize: the function for '{}' is empty", model().name(param));
  StateDict& state = *state_dict_;
  const Call call = state.begin("initialize", model().name(param), model().index_of(param));
  WeightCheck check = state.weight_check();
  std::string fault;
  const auto produce = [&](std::int64_t first, std::span<float> values) {
    std::ranges::fill(values, 0.0F);
    fill(first, values);
    if (fault.empty()) fault = check(param.index(), Values::of(first, values));
  };
  write_tensor(state, call, param.index(), true, [&](const auto& store) {
    if (!params_->collective() || context_->is_hybrid())
      return gather_tensor(*context_, call, param.index(), produce, store);
    for_each_chunk(params_->local(param.index()).elements,
                   [&](std::int64_t first, std::span<float> values) {
                     produce(first, values);
                     store(first, values);
                   });
  });
  // `fill` may give other values if it is asked twice, so they cannot be checked beforehand.
  const auto failure = group().guarding_heap([&] {
    return try_together<UsageError>(group(), call, [&] {
      if (!fault.empty()) throw UsageError(fault);
    });
  });
  if (!failure) return;
  state.mark_set(param.index(), false);
  fail("initialize: {}. It must be set again", failure->message);
}

SHARDOPT_FUNC std::vector<float> Engine::master_weight(ParamId param) {
  return read_tensor(*state_dict_, "master_weight", param,
                     slots_->of(model().index_of(param))[Slot::Role::master]);
}

SHARDOPT_FUNC std::vector<float> Engine::ema_weight(ParamId param) {
  context_->require_ema("ema_weight");
  return read_tensor(*state_dict_, "ema_weight", param,
                     slots_->of(model().index_of(param))[Slot::Role::ema]);
}

SHARDOPT_FUNC std::vector<float> Engine::moment(ParamId param, std::string_view name) {
  return read_tensor(*state_dict_, "moment", param,
                     state_dict_->find_slot("moment", param, name, true));
}

SHARDOPT_FUNC WholeCopy Engine::snapshot(const SnapshotOptions& given) {
  const RankContext& context = *context_;
  const StateDict& state = *state_dict_;
  if (given.ema) context.require_ema("snapshot");
  if (given.root < 0 || given.root >= context.world_size)
    fail("snapshot: root is {}, but the ranks are 0 to {}", given.root, context.world_size - 1);
  return context.group().guarding_heap([&] {
    WholeCopy copy{model(), options().device, given.root, context.rank == given.root};
    std::int64_t bytes = 0;
    for (const ParamId param : model().params()) {
      state.require_set("snapshot", param);
      copy.offsets.push_back(bytes);
      copy.types.push_back(type(param));
      bytes += round_up(model().shape(param).elements(), block_elements) * size_of(type(param));
    }
    const WholeReader reader(state, context.call("snapshot", formatted("root {}{}", given.root,
                                                                       given.ema ? ", ema" : "")));
    if (reader.is_alone() && !copy.is_here) return copy;
    reader.allocate([&] {
      if (copy.is_here)
        copy.memory = context.adopt(context.device().allocate(Space::device, bytes));
    });
    HostCopier copier(context.device());
    for (std::size_t param = 0; param < copy.offsets.size(); ++param) {
      const Range all{0, context.layout.params[param].range.size()};
      reader.read(param, given.ema ? &state.slots(param)[Slot::Role::ema] : nullptr,
                  [&](std::int64_t first, std::span<float> values) {
                    if (!copy.is_here) return;
                    copier.store({copy.memory.get() + copy.offsets[param], all, copy.types[param]},
                                 Values::of(first, values));
                  });
    }
    return copy;
  });
}

}  // namespace shardopt::detail
