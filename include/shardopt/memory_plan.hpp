#pragma once

#include <array>
#include <cstddef>
#include <cstdint>
#include <string>
#include <string_view>
#include <utility>
#include <vector>

#include "shardopt/detail/base/format.hpp"

namespace shardopt {

/// Bytes in one kind of memory, on one rank.
struct MemoryUse {
  /// In the compute type, frozen ones included.
  std::int64_t weights = 0;
  /// The fp32 sums, and at stages 0 and 1 the whole gradients too.
  std::int64_t gradients = 0;
  std::int64_t master = 0;
  std::int64_t moments = 0;
  std::int64_t ema = 0;
  /// Lease buffers, staging for transfers, and the kernels' tables.
  std::int64_t buffers = 0;

  [[nodiscard]] std::int64_t state() const { return weights + gradients + master + moments + ema; }
  [[nodiscard]] std::int64_t total() const { return state() + buffers; }
  bool operator==(const MemoryUse&) const = default;
};

/// What an optimizer allocates on each rank. The trainer's activations are not in it.
/// On the CPU device, `host` is what the offload policy moves and `device` is the rest.
struct MemoryPlan {
  MemoryUse device{};
  MemoryUse host{};
  /// Says where buffers eat a stage's saving, and names the unit to split.
  std::vector<std::string> notes{};
  /// The file of DiskOffload.
  MemoryUse disk{};

  [[nodiscard]] std::int64_t device_bytes() const { return device.total(); }
  [[nodiscard]] std::int64_t host_bytes() const { return host.total(); }
  [[nodiscard]] std::int64_t disk_bytes() const { return disk.total(); }
  bool operator==(const MemoryPlan&) const = default;
};

namespace detail {

inline constexpr std::array<std::pair<const char*, std::int64_t MemoryUse::*>, 6> memory_items = {
    {{"weights", &MemoryUse::weights},
     {"gradients", &MemoryUse::gradients},
     {"master", &MemoryUse::master},
     {"moments", &MemoryUse::moments},
     {"ema", &MemoryUse::ema},
     {"buffers", &MemoryUse::buffers}}};

}  // namespace detail

/// As in "1.50 GiB".
inline std::string format_bytes(std::int64_t bytes) {
  if (bytes < 1024) return detail::formatted("{} B", bytes);
  constexpr std::array<std::string_view, 5> units = {"KiB", "MiB", "GiB", "TiB", "PiB"};
  double amount = static_cast<double>(bytes) / 1024;
  std::size_t unit = 0;
  for (; amount >= 1024 && unit + 1 < units.size(); ++unit) amount /= 1024;
  return detail::formatted("{:.2f} {}", amount, units[unit]);
}

/// A table for the terminal, followed by the notes.
inline std::string to_string(const MemoryPlan& plan) {
  std::string text;
  const auto row = [&](std::string_view item, const auto& cell) {
    text += detail::formatted("{:<10}{:>13}{:>13}", item, cell("device", plan.device),
                              cell("host", plan.host));
    text += plan.disk_bytes() > 0 ? detail::formatted("{:>13}\n", cell("disk", plan.disk)) : "\n";
  };
  row("per rank", [](const char* place, const MemoryUse&) { return place; });
  for (const auto& [name, item] : detail::memory_items) {
    if (item != &MemoryUse::ema || plan.device.ema + plan.host.ema + plan.disk.ema > 0)
      row(name, [of = item](const char*, const MemoryUse& use) { return format_bytes(use.*of); });
  }
  row("total", [](const char*, const MemoryUse& use) { return format_bytes(use.total()); });
  for (const std::string& note : plan.notes) text += detail::formatted("note: {}\n", note);
  return text;
}

}  // namespace shardopt
