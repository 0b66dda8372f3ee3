#pragma once

#include <charconv>
#include <cstdint>
#include <memory>
#include <optional>
#include <sstream>
#include <string>
#include <string_view>

#include "shardopt/detail/checkpoint/checksum.hpp"

namespace shardopt::detail::checkpoint {

/// A checkpoint's place among those of its run. Its step does not tell, since a run can go back.
struct SaveOrder {
  /// Greater than that of all that were in the folder before.
  std::int64_t sequence = 0;
  /// The sequence of the checkpoint from which the run went on to this one.
  std::int64_t parent = 0;

  /// Format 1 does not record it, and comes before all later formats.
  static SaveOrder by_step(std::int64_t step) { return {step, step}; }
};

inline constexpr std::string_view order_key = "order";

/// It has a checksum of its own, so that it can be read without the rest of a manifest.
inline std::string to_text(const SaveOrder& order) {
  const std::string numbers = formatted("{} {}", order.sequence, order.parent);
  return formatted("{} {}", numbers, checksum(numbers));
}

/// From the start of `text`. Empty if that is damaged.
inline std::optional<SaveOrder> parse_order(std::string_view text) {
  SaveOrder order;
  const char* end = std::to_address(text.end());
  const char* blank = std::from_chars(std::to_address(text.begin()), end, order.sequence).ptr;
  if (blank != end) std::from_chars(blank + 1, end, order.parent);
  const bool whole = text.starts_with(to_text(order)) && order.sequence < std::int64_t{1} << 62U;
  return whole ? std::optional(order) : std::nullopt;
}

/// Who saved a checkpoint, so that the ranks of a job know each other's.
struct Saver {
  std::uint64_t job = 0;
  /// The collective calls that its group had made.
  std::uint64_t calls = 0;
  /// A hash of the call's path and options.
  std::uint64_t call = 0;
  int rank = 0;

  /// Whether the two are one call, which each rank has made alone.
  [[nodiscard]] bool is_beside(const Saver& other) const {
    return job == other.job && calls == other.calls && call == other.call && rank != other.rank;
  }
};

inline constexpr std::string_view saver_key = "saver";

inline std::string to_text(const Saver& saver) {
  return formatted("{:020} {} {:020} {}", saver.job, saver.calls, saver.call, saver.rank);
}

inline std::optional<Saver> parse_saver(const std::string& text) {
  Saver saver;
  std::istringstream words(text);
  return words >> saver.job >> saver.calls >> saver.call >> saver.rank ? std::optional(saver)
                                                                       : std::nullopt;
}

}  // namespace shardopt::detail::checkpoint
