#pragma once

// What save, resume, load and export all begin with.

#include <memory>
#include <span>
#include <string>
#include <string_view>
#include <vector>

#include "shardopt/detail/checkpoint/checksum.hpp"
#include "shardopt/detail/checkpoint/manifest.hpp"
#include "shardopt/detail/checkpoint/save_history.hpp"
#include "shardopt/detail/comm/together.hpp"
#include "shardopt/detail/engine/state_dict.hpp"
#include "shardopt/detail/io/file.hpp"

namespace shardopt::detail::checkpoint {

/// Collective. Touches no file, and returns once all ranks have made the same call with the same
/// path and `options`, and have no work under way.
inline Call begin_call(StateDict& state, std::string_view function, const Path& path,
                       std::string_view options) {
  if (path.empty()) fail("{}: the path is empty", function);
  const std::string subject = formatted("{}{}", path.string(), options);
  return state.begin(function, subject, hash(std::as_bytes(std::span(subject))));
}

/// Collective. Throws what the background save threw on any rank.
inline void finish_background(StateDict& state, const Call& call) {
  if (const auto failure = state.parts.try_together<FileError>(call, [&] {
        if (state.background_save.valid()) state.background_save.get();
      })) {
    fail<FileError>("the last background save failed: {}", *failure);
  }
}

/// Collective. A checkpoint holds no gradients, so a resumed run would lack them.
inline void require_no_gradients(StateDict& state, const Call& call, std::string_view function) {
  state.parts.together<UsageError>(call, [&] {
    if (!state.has_gradients()) return;
    fail("{}: rank {} has gradients that no step has applied. Call step or discard_gradients first",
         function, state.context.group().world_rank());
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
                      .type = model.options(param).type});
  }
  return params;
}

}  // namespace shardopt::detail::checkpoint
