#pragma once

#include <algorithm>
#include <cstddef>
#include <cstdint>
#include <optional>
#include <string>
#include <string_view>
#include <vector>

#include "shardopt/detail/require.hpp"
#include "shardopt/detail/runtime.hpp"

namespace shardopt::detail {

/// One open lease.
struct OpenLease {
  std::size_t unit = 0;
  const std::byte* weights = nullptr;
  bool backward = false;
  bool last = false;
  std::byte* gradients = nullptr;
  bool ema = false;
  /// With `ema`, this stands in for the trainable range of `weights`.
  const std::byte* averages = nullptr;
};

/// The bookkeeping of leases that is the same at every stage: which are open, which parameters are
/// set, and which gradients were asked for.
class LeaseDesk {
 public:
  explicit LeaseDesk(Runtime& runtime)
      : runtime_(runtime),
        units_(runtime.layout().units.size()),
        is_set_(runtime.layout().params.size()),
        asked_(is_set_.size()),
        touched_(static_cast<std::size_t>(divide_up(std::ssize(is_set_), 8))) {
    for (std::size_t param = 0; param < is_set_.size(); ++param) {
      const ParamLayout& layout = runtime.layout().params[param];
      is_set_[param] = layout.extent.empty();
      if (!is_set_[param]) ++units_[layout.unit].unset;
    }
  }

  [[nodiscard]] const Runtime& runtime() const { return runtime_; }

  [[nodiscard]] bool is_set(std::size_t param) const { return is_set_[param]; }

  void mark_set(std::size_t param) {
    if (!is_set_[param]) --units_[runtime_.layout().params[param].unit].unset;
    is_set_[param] = true;
  }

  void require_set(std::string_view call, ParamId param) const {
    if (is_set_[param.index()]) return;
    fail("{}: '{}' was never set. Call set_weight or initialize on it first", call,
         runtime_.model().name(param));
  }

  void require_none_open(std::string_view call) const {
    if (open_ == 0) return;
    const auto unit = std::ranges::find_if(units_, [](const Unit& u) { return u.leases > 0; });
    fail("{}: a lease on '{}' is still open. End it first", call,
         name(static_cast<std::size_t>(unit - units_.begin())));
  }

  void require_may_open(const OpenLease& lease) const {
    const Unit& unit = units_[lease.unit];
    if (unit.unset > 0) {
      const Model& model = runtime_.model();
      for (const ParamId param : model.params(model.units()[lease.unit])) {
        require_set(lease.backward ? "backward" : "forward", param);
      }
    }
    if (lease.backward && unit.in_backward) {
      fail("backward: '{}' has an open backward lease already. Add to that lease's gradients",
           name(lease.unit));
    }
  }

  void opened(const OpenLease& lease) {
    ++open_;
    ++units_[lease.unit].leases;
    if (lease.backward) units_[lease.unit].in_backward = true;
  }

  void closed(const OpenLease& lease) {
    --open_;
    --units_[lease.unit].leases;
    if (lease.backward) units_[lease.unit].in_backward = false;
  }

  [[nodiscard]] const std::byte* weight(const OpenLease& lease, ParamId param) const {
    const bool averaged = lease.ema && !runtime_.model().options(param).frozen;
    const std::byte* whole = averaged ? lease.averages : lease.weights;
    const std::int64_t start = offset(lease, param);
    return whole == nullptr ? nullptr : whole + start;  // Empty tensors need no buffer.
  }

  /// Zero-fills at the first request of a lease, unless the caller will overwrite it.
  std::byte* gradient(const OpenLease& lease, ParamId param, bool overwrite) {
    std::byte* data = lease.gradients + trainable_offset(lease, param);
    if (!asked_[param.index()] && !overwrite) {
      zero(lease, runtime_.layout().params[param.index()].extent);
    }
    asked_[param.index()] = true;
    touched_[param.index() / 8] |= std::byte{1} << (param.index() % 8);
    return data;
  }

  /// Makes a contribution whole: a gradient that was not asked for is zero. A lease that an
  /// exception cut short contributes only zeros, which keeps the ranks in step, and is remembered.
  void complete_gradients(const OpenLease& lease, bool cut_short) {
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

  void clear_gradients() {
    std::ranges::fill(touched_, std::byte{0});
    abandoned_.reset();
    ++round_;
  }
  /// Grows with each step, applied or not, and with each discard.
  [[nodiscard]] std::int64_t round() const { return round_; }

  [[nodiscard]] const std::string& name(std::size_t unit) const {
    return runtime_.model().name(runtime_.model().units()[unit]);
  }

 private:
  struct Unit {
    int leases = 0;
    int unset = 0;
    bool in_backward = false;
  };

  [[nodiscard]] std::int64_t offset(const OpenLease& lease, ParamId param) const {
    const std::size_t index = runtime_.model().index_of(param);
    const std::size_t unit = runtime_.layout().params[index].unit;
    if (unit != lease.unit) {
      fail("'{}' is in unit '{}', but this lease is on '{}'", runtime_.model().name(param),
           name(unit), name(lease.unit));
    }
    return runtime_.bytes(runtime_.layout().offset_in_unit(index));
  }

  [[nodiscard]] std::int64_t trainable_offset(const OpenLease& lease, ParamId param) const {
    if (runtime_.model().options(param).frozen) {
      fail("grad: '{}' is frozen, and has no gradient", runtime_.model().name(param));
    }
    return offset(lease, param);
  }

  void zero(const OpenLease& lease, Extent part) const {
    if (part.empty()) return;
    runtime_.backend().fill(lease.gradients + runtime_.bytes(part.begin), std::byte{0},
                            runtime_.bytes(part.size()), Stream::trainer);
  }

  Runtime& runtime_;
  std::vector<Unit> units_;
  std::vector<bool> is_set_;
  std::vector<bool> asked_;
  std::vector<std::byte> touched_;
  std::optional<std::size_t> abandoned_;
  int open_ = 0;
  std::int64_t round_ = 0;
};

/// What a lease holds on to, whatever the policies.
class LeaseSource {
 public:
  virtual LeaseDesk& desk() = 0;
  virtual void close(const OpenLease& lease, bool cut_short) = 0;

 protected:
  ~LeaseSource() = default;
};

}  // namespace shardopt::detail
