#pragma once

#include <torch/types.h>

#include <algorithm>
#include <deque>
#include <optional>
#include <utility>

#include "shardopt/detail/libtorch/sharded_param.hpp"
#include "shardopt/lease.hpp"
#include "shardopt/snapshot.hpp"

namespace shardopt::detail::libtorch {

/// The parameters that one lease reaches.
struct Unit {
  UnitId id;
  std::deque<ShardedParam> params{};
  bool is_unsharded = false;

  [[nodiscard]] bool is_trained() const {
    return !std::ranges::all_of(params, &ShardedParam::frozen);
  }
};

/// While this lives, the unit's parameters show a lease's or a snapshot's weights.
class UnshardedUnit {
 public:
  UnshardedUnit(Unit& unit, UntypedLease lease, bool takes_gradients) : UnshardedUnit(unit) {
    lease_.emplace(std::move(lease));
    for (ShardedParam& param : unit.params)
      param.unshard(lease_->weight_data(param.id()), takes_gradients);
  }

  template <class T>
  UnshardedUnit(Unit& unit, const Snapshot<T>& snapshot) : UnshardedUnit(unit) {
    for (ShardedParam& param : unit.params) param.unshard(snapshot.weight_data(param.id()), false);
  }

  ~UnshardedUnit() {
    for (ShardedParam& param : unit_.params) param.reshard();
    unit_.is_unsharded = false;
  }

  /// Hands over the gradients that autograd made. A parameter with none must not be asked for, or
  /// momentum and weight decay would move it.
  void end() {
    const torch::NoGradGuard no_grad;
    for (const ShardedParam& param : unit_.params) {
      param.require_unwritten();
      const torch::Tensor gradient = param.gradient();
      if (!gradient.defined() || !lease_ || !lease_->is_backward()) continue;
      if (void* target = lease_->grad_data(param.id(), true))
        at::from_blob(target, gradient.sizes(), gradient.options()).copy_(gradient);
    }
    if (lease_) lease_->end();
  }

 private:
  /// Once this has run, the destructor does too.
  explicit UnshardedUnit(Unit& unit) : unit_(unit) { unit.is_unsharded = true; }

  Unit& unit_;
  std::optional<UntypedLease> lease_;
};

}  // namespace shardopt::detail::libtorch
