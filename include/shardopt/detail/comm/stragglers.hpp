#pragma once

#include <cstddef>
#include <cstdint>
#include <string>
#include <vector>

#include "shardopt/detail/base/format.hpp"
#include "shardopt/detail/comm/call_log.hpp"

namespace shardopt::detail {

/// Whom a stalled rank waits for, by the answers to a `status` with this ticket. It names the ranks
/// that are silent, but not those that could only answer through them. If there are none, it names
/// those that have made fewer calls.
inline std::string describe_stragglers(const AsyncTransport& transport, std::uint64_t ticket,
                                       const CallLog& log, const std::vector<int>& world_ranks) {
  if (!transport.has_notices()) return "NCCL. Another rank has stopped or failed";
  constexpr int most_named = 8;
  const auto is_silent = [&](int rank) {
    return transport.responder->answer_of(rank).ticket < ticket;
  };
  const auto list = [&](std::string_view separator, const auto& describe) {
    std::string text;
    int count = 0;
    for (int rank = 0; rank < transport.placement.size; ++rank) {
      const std::optional<std::string> rest = describe(rank);
      if (!rest || ++count > most_named) continue;
      text += formatted("{}rank {}{}", count > 1 ? separator : "",
                        world_ranks[static_cast<std::size_t>(rank)], *rest);
    }
    return count > most_named ? formatted("{} and {} more", text, count - most_named) : text;
  };
  const std::string silent = list(", ", [&](int rank) -> std::optional<std::string> {
    if (!is_silent(rank) || is_silent(transport.last_relay(rank))) return std::nullopt;
    return "";
  });
  if (!silent.empty()) {
    return formatted(
        "{}, which did not answer: it is stopped or cut off. Before that, every rank {}", silent,
        log.last_agreed().describe());
  }
  const std::string behind = list("; ", [&](int rank) -> std::optional<std::string> {
    const Notice answer = transport.responder->answer_of(rank);
    if (answer.calls >= log.posted()) return std::nullopt;
    return ", which last " + answer.last_call.describe();
  });
  return behind.empty() ? "a transfer or its device, though all ranks answer" : behind;
}

}  // namespace shardopt::detail
