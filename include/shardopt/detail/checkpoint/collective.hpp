#pragma once

// What save, resume, load and export all begin with.

#include <chrono>
#include <future>
#include <memory>
#include <span>
#include <string>
#include <string_view>
#include <vector>

#include "shardopt/detail/checkpoint/checksum.hpp"
#include "shardopt/detail/checkpoint/manifest.hpp"
#include "shardopt/detail/checkpoint/save_history.hpp"
#include "shardopt/detail/comm/rendezvous.hpp"
#include "shardopt/detail/comm/together.hpp"
#include "shardopt/detail/engine/state_dict.hpp"
#include "shardopt/detail/io/file.hpp"

namespace shardopt::detail::checkpoint {

/// Local, and touches no file. The ranks' calls are the same only with the same path and `options`.
inline Call file_call(const StateDict& state, std::string_view function, const Path& path,
                      std::string_view options) {
  if (path.empty()) fail("{}: the path is empty", function);
  const std::string subject = formatted("{}{}", path.string(), options);
  return state.call(function, subject, hash(std::as_bytes(std::span(subject))));
}

/// Local. Waits for this rank's background save, however long the disk takes, but not past a
/// failure of the group.
inline void await_background(StateDict& state) {
  const std::future<void>& save = state.background_save;
  while (save.valid() && save.wait_for(std::chrono::milliseconds(20)) != std::future_status::ready)
    state.context.group().allow_interruption();
}

/// Collective. Throws what the background save threw on any rank.
inline void finish_background(StateDict& state, const Call& call) {
  await_background(state);
  if (const auto failure = state.parts.try_together<FileError>(call, [&] {
        if (state.background_save.valid()) state.background_save.get();
      })) {
    fail<FileError>("the last background save failed: {}", *failure);
  }
}

/// Local. A checkpoint holds no gradients, so a resumed run would lack them.
inline void require_no_gradients(const StateDict& state, std::string_view function) {
  if (!state.has_gradients()) return;
  fail("{}: rank {} has gradients that no step has applied. Call step or discard_gradients first",
       function, state.context.group().world_rank());
}
/// Collective.
inline void require_no_gradients(const StateDict& state, const Call& call,
                                 std::string_view function) {
  state.parts.together<UsageError>(call, [&] { require_no_gradients(state, function); });
}

/// For a rank that is alone. It repeats `attempt` while that throws Locked, since the lock is most
/// probably that of another rank.
template <class Attempt>
void when_unlocked(const StateDict& state, const Rendezvous& rendezvous, const Attempt& attempt) {
  const Clock::time_point deadline = Clock::now() + (state.context.group().timeout() / 2);
  rendezvous.wait_until([&] {
    try {
      return attempt(), true;
    } catch (const Locked&) {
      if (Clock::now() > deadline) throw;
      return false;
    }
  });
}

inline const std::shared_ptr<SaveHistory>& history_of(StateDict& state) {
  if (!state.save_history) state.save_history = std::make_shared<SaveHistory>();
  return state.save_history;
}

/// The arrays of a trainable parameter's moments.
inline std::vector<const Slot::Array*> moment_arrays(const StateDict& state, std::size_t param) {
  std::vector<const Slot::Array*> arrays;
  for (const Slot& slot : state.slots(param)) {
    for (const Slot::Array& array : slot.arrays) {
      if (!slot.follows_weight()) arrays.push_back(&array);
    }
  }
  return arrays;
}

/// With no steps and no pieces.
inline std::vector<SavedParam> list_params(const Model& model) {
  std::vector<SavedParam> params;
  for (const ParamId param : model.params()) {
    params.push_back({.name = model.name(param),
                      .shape = model.shape(param),
                      .aliases = model.aliases(param),
                      .frozen = model.options(param).frozen,
                      .replicated = model.options(param).replicated,
                      .type = model.options(param).type,
                      .slice = model.options(param).slice});
  }
  return params;
}

}  // namespace shardopt::detail::checkpoint
