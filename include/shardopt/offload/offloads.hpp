#pragma once

#include <concepts>
#include <string_view>

namespace shardopt {

// Each has a file in detail/offload/.
namespace detail {
class ResidentState;
class OffloadedState;
}  // namespace detail

/// An offload policy owns the fp32 gradient sums, master weights and moments, and runs the update.
/// Trainers pick one of the three: `State` is the library's own.
template <class O>
concept OffloadPolicy = requires {
  typename O::State;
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
