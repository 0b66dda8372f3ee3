#pragma once

#include <cstddef>
#include <cstdint>
#include <string_view>
#include <vector>

#include "shardopt/detail/lease_source.hpp"
#include "shardopt/detail/require.hpp"
#include "shardopt/detail/runtime.hpp"

namespace shardopt::detail {

/// The bookkeeping of leases that is the same at every stage: which are open, and which
/// parameters are set.
class LeaseDesk {
 public:
  explicit LeaseDesk(Runtime& runtime)
      : runtime_(runtime),
        units_(runtime.layout().units.size()),
        is_set_(runtime.layout().params.size()) {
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
    std::size_t unit = 0;
    while (units_[unit].leases == 0) ++unit;
    fail("{}: a lease on '{}' is still open. End it first", call, runtime_.unit_name(unit));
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
           runtime_.unit_name(lease.unit));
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

  /// Where `param` starts in the lease's buffers, in bytes.
  [[nodiscard]] std::int64_t offset(const OpenLease& lease, ParamId param) const {
    const std::size_t index = runtime_.model().index_of(param);
    const std::size_t unit = runtime_.layout().params[index].unit;
    if (unit != lease.unit) {
      fail("'{}' is in unit '{}', but this lease is on '{}'", runtime_.model().name(param),
           runtime_.unit_name(unit), runtime_.unit_name(lease.unit));
    }
    return runtime_.bytes(runtime_.layout().offset_in_unit(index));
  }

 private:
  struct Unit {
    int leases = 0;
    int unset = 0;
    bool in_backward = false;
  };

  Runtime& runtime_;
  std::vector<Unit> units_;
  std::vector<bool> is_set_;
  int open_ = 0;
};

}  // namespace shardopt::detail
