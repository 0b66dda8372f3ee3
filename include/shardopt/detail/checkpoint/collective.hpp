#pragma once

// What save, resume, load and export all begin with.

#include <cstddef>
#include <span>
#include <string>
#include <string_view>
#include <vector>

#include "shardopt/detail/attachment.hpp"
#include "shardopt/detail/checkpoint/checksum.hpp"
#include "shardopt/detail/checkpoint/manifest.hpp"
#include "shardopt/detail/errand.hpp"
#include "shardopt/detail/files/file.hpp"
#include "shardopt/detail/gradient_ledger.hpp"
#include "shardopt/detail/held_tensors.hpp"
#include "shardopt/detail/named_state.hpp"
#include "shardopt/detail/step_counts.hpp"
#include "shardopt/detail/transport/together.hpp"

namespace shardopt::detail::checkpoint {

/// Runs one of the user's calls.
template <class Function, class... Args>
auto guarded(Function& function, const NamedState& state, const Args&... args) {
  return state.runtime.channel().guarding_heap([&] { return function(state, args...); });
}

/// Collective. Touches no file, and returns once all ranks have made the same call with the same
/// path and `options`, and have no work under way.
inline Call begin_call(const NamedState& state, std::string_view function, const Path& path,
                       std::string_view options) {
  state.runtime.channel().throw_if_failed();
  state.desk.require_none_open(function);
  if (path.empty()) fail("{}: the path is empty", function);
  const std::string subject = formatted("{}{}", path.string(), options);
  const Call call = state.runtime.call(function, subject, hash(std::as_bytes(std::span(subject))));
  state.runtime.settle(call);
  return call;
}

/// Collective. Throws what the background save threw on any rank.
inline void finish_background(const NamedState& state, const Call& call) {
  if (const auto failure = try_together<FileError>(state.runtime.channel(), call,
                                                   [&] { state.background.finish(); })) {
    fail<FileError>("the last background save failed: {}", failure->message);
  }
}

/// Collective. A checkpoint holds no gradients, so a resumed run would lack them.
inline void require_no_gradients(const NamedState& state, const Call& call,
                                 std::string_view function) {
  together<UsageError>(state.runtime.channel(), call, [&] {
    for (const std::byte bits : state.ledger.touched()) {
      if (bits == std::byte{0}) continue;
      fail(
          "{}: rank {} has gradients that no step has applied. Call step or discard_gradients "
          "first",
          function, state.runtime.rank());
    }
  });
}

/// Collective. Each rank has written its own shard of the weights, and now sees the others'.
inline void publish_weights(const NamedState& state, const Call& call) {
  const Layout& layout = state.runtime.layout();
  state.runtime.channel().barrier(call);
  state.runtime.channel().failing_together([&] {
    for (std::size_t unit = 0; unit < layout.units.size(); ++unit) {
      state.held.weights().invalidate(unit);
      if (layout.units[unit].trainable_shard > 0) state.held.weights().publish(unit);
    }
  });
  state.runtime.settle(call);
}

/// With no steps and no pieces.
inline std::vector<SavedParam> list_params(const Model& model) {
  std::vector<SavedParam> params;
  for (const ParamId param : model.params()) {
    params.push_back(
        {model.name(param), model.shape(param), model.aliases(param), model.options(param).frozen});
  }
  return params;
}

}  // namespace shardopt::detail::checkpoint
