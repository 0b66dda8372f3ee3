#pragma once

#include <exception>
#include <memory>
#include <utility>

#include "shardopt/detail/base/require.hpp"
#include "shardopt/detail/engine/engine.hpp"
#include "shardopt/model.hpp"
#include "shardopt/numbers.hpp"
#include "shardopt/tensor_view.hpp"

namespace shardopt {

struct ForwardOptions {
  /// Shows the moving average instead of the weights. Collective at every stage.
  bool ema = false;
};

struct BackwardOptions {
  /// Promises that this is the unit's last contribution in the step. At stages 0 and 1 its
  /// reduction then starts when the lease ends, so all ranks must give it, in the same order.
  /// With hybrid sharding, the sum across the shard groups then overlaps the backward pass too.
  bool last = false;
};

/// Passed to `grad` by a caller who will write every element.
inline constexpr struct Overwrite {
} overwrite;

namespace detail {

/// A lease with no element type. Ending it is collective where opening it was, but does not wait.
/// The rest is local, and throws UsageError once the lease has ended.
class UntypedLease {
 public:
  /// Not public. `wanted` says which kind to open.
  UntypedLease(std::shared_ptr<Engine> engine, UnitId unit, const OpenLease& wanted)
      : engine_(std::move(engine)), lease_(engine_->open(unit, wanted)) {}

  UntypedLease(UntypedLease&&) noexcept = default;

  /// Ends the lease that it replaces.
  UntypedLease& operator=(UntypedLease&& other) noexcept {
    if (this != &other) {
      close();
      engine_ = std::move(other.engine_);
      lease_ = other.lease_;
      exceptions_ = other.exceptions_;
    }
    return *this;
  }

  /// Never throws: a failure surfaces at the next call on the group or its optimizers.
  ~UntypedLease() { close(); }

  [[nodiscard]] bool is_open() const { return engine_ != nullptr; }

  /// Ends the lease now, if it is open. Throws GroupError if the group has failed.
  void end() {
    const std::shared_ptr<Engine> kept = engine_;
    close();
    if (kept) kept->group().throw_if_failed();
  }

  // Not public.
  [[nodiscard]] const void* weight_data(ParamId param) const {
    return engine().weight(lease_, param);
  }
  [[nodiscard]] void* grad_data(ParamId param, bool will_overwrite) const {
    return engine().gradient(lease_, param, will_overwrite);
  }
  [[nodiscard]] bool is_backward() const { return lease_.backward; }

 protected:
  template <class U>
  void require_type(ParamId param) const {
    detail::require_type(engine().model(), param, engine().type(param), dtype_of<U>);
  }

  template <class U>
  [[nodiscard]] TensorView<U> view(ParamId param, U* data) const {
    return {data, engine().model().shape(param), engine().options().device};
  }

 private:
  [[nodiscard]] Engine& engine() const {
    if (!engine_) fail("this lease has ended, or was moved from");
    return *engine_;
  }

  void close() noexcept {
    if (engine_)
      std::exchange(engine_, {})->close(lease_, std::uncaught_exceptions() > exceptions_);
  }

  std::shared_ptr<Engine> engine_;
  OpenLease lease_;
  int exceptions_ = std::uncaught_exceptions();
};

/// The members that forward and backward leases have in common, which are public. Every view starts
/// on a multiple of 256 bytes.
template <Element T>
class Lease : public UntypedLease {
 public:
  using UntypedLease::UntypedLease;

  /// The whole tensor, valid until the lease ends. Throws UsageError if `param` is of another unit.
  /// For one with a `ParamOptions::type` of its own, `U` must name that.
  template <Stored U = T>
  [[nodiscard]] TensorView<const U> weight(ParamId param) const& {
    require_type<U>(param);
    return view(param, static_cast<const U*>(weight_data(param)));
  }
  /// The view would outlive a temporary lease. Give the lease a name.
  template <Stored U = T>
  [[nodiscard]] TensorView<const U> weight(ParamId param) const&& = delete;

 protected:
  template <Element U>
  [[nodiscard]] TensorView<U> gradient(ParamId param, bool will_overwrite) const {
    require_type<U>(param);
    return view(param, static_cast<U*>(grad_data(param, will_overwrite)));
  }
};

}  // namespace detail

/// The right to read one unit's weights, from `Optimizer::forward`. Movable. It keeps the
/// optimizer's memory alive, and its views own nothing.
template <Element T>
class [[nodiscard]] ForwardLease : public detail::Lease<T> {
 public:
  using detail::Lease<T>::Lease;
};

/// The right to read one unit's weights and to make one contribution to its gradients, from
/// `Optimizer::backward`. It owns what a ForwardLease does. The contribution counts when the lease
/// ends. If an exception ends it, none of it counts, and `step` refuses to run until
/// `discard_gradients`.
template <Element T>
class [[nodiscard]] BackwardLease : public detail::Lease<T> {
 public:
  using detail::Lease<T>::Lease;

  /// Local. The whole gradient, zero-filled at the first request: add into it. Valid until the
  /// lease ends. A parameter whose gradient no rank asks for in a step is not updated. Throws
  /// UsageError if `param` is frozen, or of another unit. It has the type of the weight.
  template <Element U = T>
  [[nodiscard]] TensorView<U> grad(ParamId param) const& {
    return this->template gradient<U>(param, false);
  }

  /// The same without the zero fill.
  template <Element U = T>
  [[nodiscard]] TensorView<U> grad(ParamId param, Overwrite /*tag*/) const& {
    return this->template gradient<U>(param, true);
  }

  /// The view would outlive a temporary lease. Give the lease a name.
  template <Element U = T>
  [[nodiscard]] TensorView<U> grad(ParamId param) const&& = delete;
  template <Element U = T>
  [[nodiscard]] TensorView<U> grad(ParamId param, Overwrite tag) const&& = delete;
};

}  // namespace shardopt
