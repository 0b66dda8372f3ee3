#pragma once

#include <algorithm>
#include <cstddef>
#include <cstdint>
#include <optional>
#include <utility>
#include <vector>

#include "shardopt/detail/engine/open_lease.hpp"
#include "shardopt/detail/state/rank_context.hpp"

namespace shardopt::detail {

/// Which gradients this rank has asked for, in each open lease and in the step so far. It writes
/// the zeros that stand for the others.
class GradTracker {
 public:
  explicit GradTracker(const RankContext& context)
      : context_(context),
        asked_(context_.layout.params.size()),
        touched_(static_cast<std::size_t>(divide_up(std::ssize(asked_), 8))),
        backward_leases_(context_.layout.units.size()) {}

  void note_lease(const OpenLease& lease) {
    if (std::exchange(is_in_backward_, lease.backward) != lease.backward && lease.backward)
      ++turns_;
    if (lease.backward) most_leases_ = std::max(most_leases_, ++backward_leases_[lease.unit]);
  }
  /// The most backward passes that the step's leases can stand for. A pass shows as a turn from
  /// forward to backward leases, or as another lease on the same unit.
  [[nodiscard]] std::int64_t most_passes() const { return std::max(turns_, most_leases_); }

  /// Zero-fills at the first request of a lease, unless the caller will overwrite it.
  void request(const OpenLease& lease, std::size_t param, bool overwrite) {
    if (!asked_[param] && !overwrite)
      zero(lease, context_.layout.segment_of(param), context_.layout.params[param].range);
    asked_[param] = true;
    set_touched(param, true);
  }

  /// Makes a contribution whole: a gradient that was not asked for is zero. An abandoned
  /// lease contributes only zeros, which keeps the ranks in step, and is remembered.
  void complete(const OpenLease& lease, const SegmentLayout& segment, bool abandoned) {
    if (abandoned && !abandoned_) abandoned_ = lease.unit;
    Range gap;
    for (const std::size_t param : segment.trainable_params) {
      const Range range = context_.layout.params[param].range;
      if (asked_[param] && !abandoned) {
        zero(lease, segment, gap);
        gap = {};
      } else {
        gap = {gap.empty() ? range.begin : gap.begin, range.end};
      }
      asked_[param] = false;
    }
    zero(lease, segment, gap);
  }

  void set_touched(std::size_t param, bool is_touched) {
    const std::byte bit = std::byte{1} << (param % 8);
    touched_[param / 8] = is_touched ? touched_[param / 8] | bit : touched_[param / 8] & ~bit;
  }

  /// A bit for each parameter whose gradient this rank has asked for in this step.
  [[nodiscard]] const std::vector<std::byte>& touched() const { return touched_; }
  [[nodiscard]] std::optional<std::size_t> abandoned_unit() const { return abandoned_; }

  void clear() {
    std::fill(touched_.begin(), touched_.end(), std::byte{0});
    std::ranges::fill(backward_leases_, 0);
    turns_ = most_leases_ = 0;
    is_in_backward_ = false;
    abandoned_.reset();
    ++round_;
  }
  /// Counts the calls of `clear`.
  [[nodiscard]] std::int64_t round() const { return round_; }

 private:
  void zero(const OpenLease& lease, const SegmentLayout& segment, Range part) const {
    if (part.empty()) return;
    context_.device().fill(lease[segment.type].gradients + segment.bytes(part.begin), std::byte{0},
                           segment.bytes(part.size()), Stream::trainer);
  }

  const RankContext& context_;
  std::vector<bool> asked_;
  std::vector<std::byte> touched_;
  /// By unit.
  std::vector<std::int64_t> backward_leases_;
  std::int64_t most_leases_ = 0;
  std::int64_t turns_ = 0;
  bool is_in_backward_ = false;
  std::optional<std::size_t> abandoned_;
  std::int64_t round_ = 0;
};

}  // namespace shardopt::detail
