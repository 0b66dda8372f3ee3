#pragma once

#include <concepts>
#include <string_view>

#include "shardopt/offload/offloaded_state.hpp"
#include "shardopt/offload/resident_state.hpp"

namespace shardopt {

/// An offload policy owns the fp32 gradient sums, master weights and moments, and runs the update.
template <class O>
concept OffloadPolicy = requires {
  requires std::derived_from<typename O::State, detail::ResidentState>;
  { O::name } -> std::convertible_to<std::string_view>;
  { O::offloads_weights } -> std::convertible_to<bool>;
};

/// Everything stays on the device.
struct NoOffload {
  using State = detail::ResidentState;
  static constexpr std::string_view name = "NoOffload";
  static constexpr bool offloads_weights = false;
};

/// Gradient shards, master weights and moments lie in host memory, and the CPU updates them.
struct CpuOffload {
  using State = detail::OffloadedState;
  static constexpr std::string_view name = "CpuOffload";
  static constexpr bool offloads_weights = false;
};

/// The weight shards too, which leaves only buffers on the device. Needs Stage3.
struct CpuOffloadAll {
  using State = detail::OffloadedState;
  static constexpr std::string_view name = "CpuOffloadAll";
  static constexpr bool offloads_weights = true;
};

static_assert(OffloadPolicy<NoOffload> && OffloadPolicy<CpuOffload> &&
              OffloadPolicy<CpuOffloadAll>);

}  // namespace shardopt
