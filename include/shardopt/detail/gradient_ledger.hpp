#pragma once

#include <algorithm>
#include <cstddef>
#include <cstdint>
#include <optional>
#include <vector>

#include "shardopt/detail/lease_desk.hpp"
#include "shardopt/detail/require.hpp"
#include "shardopt/detail/runtime.hpp"

namespace shardopt::detail {

/// Which gradients this rank has asked for, in each open lease and in the step so far. It writes
/// the zeros that stand for the others.
class GradientLedger {
 public:
  explicit GradientLedger(const LeaseDesk& desk)
      : desk_(desk),
        runtime_(desk.runtime()),
        asked_(runtime_.layout().params.size()),
        touched_(static_cast<std::size_t>(divide_up(std::ssize(asked_), 8))) {}

  /// Zero-fills at the first request of a lease, unless the caller will overwrite it.
  std::byte* gradient(const OpenLease& lease, ParamId param, bool overwrite) {
    if (runtime_.model().options(param).frozen) {
      fail("grad: '{}' is frozen, and has no gradient", runtime_.model().name(param));
    }
    std::byte* data = lease.gradients + desk_.offset(lease, param);
    if (!asked_[param.index()] && !overwrite) {
      zero(lease, runtime_.layout().params[param.index()].extent);
    }
    asked_[param.index()] = true;
    touched_[param.index() / 8] |= std::byte{1} << (param.index() % 8);
    return data;
  }

  /// Makes a contribution whole: a gradient that was not asked for is zero. A lease that an
  /// exception cut short contributes only zeros, which keeps the ranks in step, and is remembered.
  void complete(const OpenLease& lease, bool cut_short) {
    if (cut_short && !abandoned_) abandoned_ = lease.unit;
    Extent gap;
    for (const std::size_t param : runtime_.layout().units[lease.unit].trainable_params) {
      const Extent extent = runtime_.layout().params[param].extent;
      if (asked_[param] && !cut_short) {
        zero(lease, gap);
        gap = {};
      } else {
        gap = {gap.empty() ? extent.begin : gap.begin, extent.end};
      }
      asked_[param] = false;
    }
    zero(lease, gap);
  }

  /// A bit for each parameter whose gradient this rank has asked for in this step.
  [[nodiscard]] const std::vector<std::byte>& touched() const { return touched_; }
  [[nodiscard]] std::optional<std::size_t> abandoned_unit() const { return abandoned_; }

  void clear() {
    std::fill(touched_.begin(), touched_.end(), std::byte{0});
    abandoned_.reset();
    ++round_;
  }
  /// Grows with each step, applied or not, and with each discard.
  [[nodiscard]] std::int64_t round() const { return round_; }

 private:
  void zero(const OpenLease& lease, Extent part) const {
    if (part.empty()) return;
    runtime_.backend().fill(lease.gradients + runtime_.bytes(part.begin), std::byte{0},
                            runtime_.bytes(part.size()), Stream::trainer);
  }

  const LeaseDesk& desk_;
  const Runtime& runtime_;
  std::vector<bool> asked_;
  std::vector<std::byte> touched_;
  std::optional<std::size_t> abandoned_;
  std::int64_t round_ = 0;
};

}  // namespace shardopt::detail
