#pragma once

#include <cstddef>
#include <cstdint>
#include <string_view>
#include <vector>

#include "shardopt/detail/base/require.hpp"
#include "shardopt/detail/engine/open_lease.hpp"
#include "shardopt/detail/layout/engine_config.hpp"

namespace shardopt::detail {

/// Which leases are open, and where a parameter lies in one. The same at every stage.
class LeaseTracker {
 public:
  explicit LeaseTracker(const EngineConfig& config)
      : config_(config), units_(config.layout.units.size()) {}

  void require_none_open(std::string_view call) const {
    if (open_ == 0) return;
    std::size_t unit = 0;
    while (units_[unit].leases == 0) ++unit;
    fail("{}: a lease on '{}' is still open. End it first", call, config_.unit_name(unit));
  }

  void require_may_open(const OpenLease& lease) const {
    if (!lease.backward || !units_[lease.unit].in_backward) return;
    fail("backward: '{}' has an open backward lease already. Add to that lease's gradients",
         config_.unit_name(lease.unit));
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

  /// Where `param` starts in the buffers of its segment, in bytes.
  [[nodiscard]] std::int64_t offset(const OpenLease& lease, ParamId param) const {
    const std::size_t index = config_.model.index_of(param);
    const std::size_t unit = config_.layout.segment_of(index).unit;
    if (unit != lease.unit) {
      fail("'{}' is in unit '{}', but this lease is on '{}'", config_.model.name(param),
           config_.unit_name(unit), config_.unit_name(lease.unit));
    }
    return config_.layout.offset_in_segment(index);
  }

 private:
  struct Unit {
    int leases = 0;
    bool in_backward = false;
  };

  const EngineConfig& config_;
  std::vector<Unit> units_;
  int open_ = 0;
};

}  // namespace shardopt::detail
