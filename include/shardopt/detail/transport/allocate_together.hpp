#pragma once

#include <algorithm>
#include <array>
#include <cstddef>
#include <span>
#include <string_view>
#include <vector>

#include "shardopt/detail/require.hpp"
#include "shardopt/detail/transport/channel.hpp"

namespace shardopt::detail {

/// Collective. If `allocate` runs out of memory on any rank, all ranks throw that MemoryError and
/// the group stays usable, so they can try something smaller. Any other exception fails the group.
template <class Allocate>
void allocate_together(Channel& channel, const Call& call, const Allocate& allocate) {
  std::array<char, 256> message{};
  channel.failing_together([&] {
    try {
      allocate();
    } catch (const MemoryError& error) {
      std::string_view(error.what()).copy(message.data(), message.size() - 1);
    }
  });
  std::vector<char> firsts(static_cast<std::size_t>(channel.size()));
  channel.all_gather(call, std::as_bytes(std::span(message).first(1)),
                     std::as_writable_bytes(std::span(firsts)));
  const auto failed =
      std::find_if(firsts.begin(), firsts.end(), [](char first) { return first != 0; });
  if (failed == firsts.end()) return;
  const auto rank = static_cast<int>(failed - firsts.begin());
  channel.broadcast(call, std::as_writable_bytes(std::span(message)), rank);
  fail<MemoryError>("rank {} {}", rank, message.data());
}

}  // namespace shardopt::detail
