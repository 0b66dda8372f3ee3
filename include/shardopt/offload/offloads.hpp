#pragma once

#include <concepts>
#include <string_view>

namespace shardopt {

/// An offload policy says what leaves the device, and for where. Trainers pick one of these five.
template <class O>
concept OffloadPolicy = requires {
  { O::name } -> std::convertible_to<std::string_view>;
  { O::offloads_state } -> std::convertible_to<bool>;
  { O::offloads_weights } -> std::convertible_to<bool>;
  { O::uses_disk } -> std::convertible_to<bool>;
};

/// Everything stays on the device.
struct NoOffload {
  static constexpr std::string_view name = "NoOffload";
  static constexpr bool offloads_state = false;
  static constexpr bool offloads_weights = false;
  static constexpr bool uses_disk = false;
};

/// Gradient shards, master weights and moments lie in host memory, and the CPU updates them.
struct CpuOffload {
  static constexpr std::string_view name = "CpuOffload";
  static constexpr bool offloads_state = true;
  static constexpr bool offloads_weights = false;
  static constexpr bool uses_disk = false;
};

/// The weight shards too, which leaves only buffers on the device. Needs Stage3.
struct CpuOffloadAll {
  static constexpr std::string_view name = "CpuOffloadAll";
  static constexpr bool offloads_state = true;
  static constexpr bool offloads_weights = true;
  static constexpr bool uses_disk = false;
};

/// As CpuOffload, but the master weights, moments and EMA lie in a file in `Options::offload_path`.
struct DiskOffload {
  static constexpr std::string_view name = "DiskOffload";
  static constexpr bool offloads_state = true;
  static constexpr bool offloads_weights = false;
  static constexpr bool uses_disk = true;
};

/// The same, with the weight shards in host memory. Needs Stage3.
struct DiskOffloadAll {
  static constexpr std::string_view name = "DiskOffloadAll";
  static constexpr bool offloads_state = true;
  static constexpr bool offloads_weights = true;
  static constexpr bool uses_disk = true;
};

static_assert(OffloadPolicy<NoOffload> && OffloadPolicy<CpuOffload> &&
              OffloadPolicy<CpuOffloadAll> && OffloadPolicy<DiskOffload> &&
              OffloadPolicy<DiskOffloadAll>);

}  // namespace shardopt
