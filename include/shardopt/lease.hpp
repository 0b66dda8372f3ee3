#pragma once

#include <exception>
#include <memory>
#include <utility>

#include "shardopt/detail/lease_source.hpp"
#include "shardopt/detail/require.hpp"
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
  bool last = false;
};

/// Passed to `grad` by a caller who will write every element.
inline constexpr struct Overwrite {
} overwrite;

namespace detail {

/// The members that forward and backward leases have in common, which are public. Ending a lease is
/// collective where opening it was, but does not wait. The rest is local, and throws UsageError
/// once the lease has ended. Every view starts on a multiple of 256 bytes.
template <Element T>
class Lease {
 public:
  /// Not public.
  Lease(std::shared_ptr<LeaseSource> source, const OpenLease& lease)
      : source_(std::move(source)), lease_(lease) {}

  Lease(const Lease&) = delete;
  Lease& operator=(const Lease&) = delete;

  Lease(Lease&& other) noexcept
      : source_(std::move(other.source_)), lease_(other.lease_), exceptions_(other.exceptions_) {}

  /// Ends the lease that it replaces.
  Lease& operator=(Lease&& other) noexcept {
    if (this != &other) {
      close();
      source_ = std::move(other.source_);
      lease_ = other.lease_;
      exceptions_ = other.exceptions_;
    }
    return *this;
  }

  /// Never throws: a failure surfaces at the next call on the group or its optimizers.
  ~Lease() { close(); }

  [[nodiscard]] bool is_open() const { return source_ != nullptr; }

  /// Ends the lease now, if it is open. Throws GroupError if the group has failed.
  void end() {
    const std::shared_ptr<LeaseSource> kept = source_;
    close();
    if (kept) kept->throw_if_failed();
  }

  /// The whole tensor, valid until the lease ends. Throws UsageError if `param` is of another unit.
  [[nodiscard]] TensorView<const T> weight(ParamId param) const& {
    return view(param, reinterpret_cast<const T*>(source().weight(lease_, param)));
  }
  /// The view would outlive a temporary lease. Give the lease a name.
  [[nodiscard]] TensorView<const T> weight(ParamId param) const&& = delete;

 protected:
  [[nodiscard]] TensorView<T> gradient(ParamId param, bool will_overwrite) const {
    return view(param, reinterpret_cast<T*>(source().gradient(lease_, param, will_overwrite)));
  }

 private:
  [[nodiscard]] LeaseSource& source() const {
    if (!source_) fail("this lease has ended, or was moved from");
    return *source_;
  }

  template <class U>
  [[nodiscard]] TensorView<U> view(ParamId param, U* data) const {
    return {data, source().model().shape(param), source().options().device};
  }

  void close() noexcept {
    if (source_)
      std::exchange(source_, {})->close(lease_, std::uncaught_exceptions() > exceptions_);
  }

  std::shared_ptr<LeaseSource> source_;
  OpenLease lease_;
  int exceptions_ = std::uncaught_exceptions();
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
  /// UsageError if `param` is frozen, or of another unit.
  [[nodiscard]] TensorView<T> grad(ParamId param) const& { return this->gradient(param, false); }

  /// The same without the zero fill.
  [[nodiscard]] TensorView<T> grad(ParamId param, Overwrite /*tag*/) const& {
    return this->gradient(param, true);
  }

  /// The view would outlive a temporary lease. Give the lease a name.
  [[nodiscard]] TensorView<T> grad(ParamId param) const&& = delete;
  [[nodiscard]] TensorView<T> grad(ParamId param, Overwrite tag) const&& = delete;
};

}  // namespace shardopt
