#pragma once

// Work that may fail on some ranks alone. All then throw the same error and the group stays usable,
// so they can try something else.

#include <cstddef>
#include <optional>
#include <span>
#include <string>
#include <utility>
#include <vector>

#include "shardopt/detail/require.hpp"
#include "shardopt/detail/transport/channel.hpp"

namespace shardopt::detail {

/// Collective. `root`'s text, on every rank.
inline std::string broadcast_text(Channel& channel, const Call& call, std::string text, int root) {
  std::size_t size = text.size();
  channel.broadcast(call, std::as_writable_bytes(std::span(&size, 1)), root);
  text.resize(size);
  channel.broadcast(call, std::as_writable_bytes(std::span(text)), root);
  return text;
}

struct RankFailure {
  int rank = 0;
  std::string message;
};

/// Collective. Runs `work`, and tells all ranks if it threw an E on any. Of several it picks the
/// last, since rank 0 often acts for all and fails only because another has. Any other exception
/// fails the group.
template <class E, class Work>
std::optional<RankFailure> try_together(Channel& channel, const Call& call, const Work& work) {
  std::string message;
  channel.failing_together([&] {
    try {
      work();
    } catch (const E& error) {
      message = error.what();
    }
  });
  const std::byte failed = message.empty() ? std::byte{0} : std::byte{1};
  std::vector<std::byte> all(static_cast<std::size_t>(channel.size()));
  channel.all_gather(call, {&failed, 1}, all);
  for (int rank = channel.size() - 1; rank >= 0; --rank) {
    if (all[static_cast<std::size_t>(rank)] == std::byte{0}) continue;
    return RankFailure{rank, broadcast_text(channel, call, std::move(message), rank)};
  }
  return std::nullopt;
}

/// Collective. Throws on all ranks the E that `work` throws on any.
template <class E, class Work>
void together(Channel& channel, const Call& call, const Work& work) {
  if (const auto failure = try_together<E>(channel, call, work)) throw E(failure->message);
}

/// Collective. The same for running out of memory, with the rank's number.
template <class Allocate>
void allocate_together(Channel& channel, const Call& call, const Allocate& allocate) {
  if (const auto failure = try_together<MemoryError>(channel, call, allocate)) {
    fail<MemoryError>("rank {} {}", failure->rank, failure->message);
  }
}

}  // namespace shardopt::detail
