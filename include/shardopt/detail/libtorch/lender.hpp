#pragma once

// An optimizer and its leases with their types hidden, so that a module's code names no policy.

#include <memory>
#include <utility>

#include "shardopt/detail/named_state.hpp"
#include "shardopt/detail/runtime.hpp"
#include "shardopt/lease.hpp"
#include "shardopt/model.hpp"

namespace shardopt::detail::libtorch {

class Loan {
 public:
  virtual ~Loan() = default;

  [[nodiscard]] virtual const void* weight(ParamId param) const = 0;
  /// To be overwritten. Null unless the lease is a backward one.
  [[nodiscard]] virtual void* grad(ParamId param) const = 0;
  virtual void end() = 0;
};

/// `Source` is a lease, or a reference to a snapshot.
template <class Source>
class LoanOf final : public Loan {
 public:
  explicit LoanOf(Source source) : source_(std::forward<Source>(source)) {}

  [[nodiscard]] const void* weight(ParamId param) const override {
    return source_.weight(param).data();
  }
  [[nodiscard]] void* grad([[maybe_unused]] ParamId param) const override {
    if constexpr (requires { source_.grad(param); }) return source_.grad(param, overwrite).data();
    return nullptr;
  }
  void end() override {
    if constexpr (requires { source_.end(); }) source_.end();
  }

 private:
  Source source_;
};

class Lender {
 public:
  virtual ~Lender() = default;

  virtual std::unique_ptr<Loan> forward(UnitId unit, bool ema) = 0;
  virtual std::unique_ptr<Loan> backward(UnitId unit) = 0;
  [[nodiscard]] virtual double loss_scale() const = 0;
  [[nodiscard]] virtual NamedState state() const = 0;
};

template <class Optimizer>
class LenderOf final : public Lender {
 public:
  explicit LenderOf(Optimizer& optimizer) : optimizer_(optimizer) {}

  std::unique_ptr<Loan> forward(UnitId unit, bool ema) override {
    return std::make_unique<LoanOf<typename Optimizer::ForwardLease>>(
        optimizer_.forward(unit, {.ema = ema}));
  }
  std::unique_ptr<Loan> backward(UnitId unit) override {
    return std::make_unique<LoanOf<typename Optimizer::BackwardLease>>(optimizer_.backward(unit));
  }
  [[nodiscard]] double loss_scale() const override { return optimizer_.loss_scale(); }
  [[nodiscard]] NamedState state() const override { return optimizer_.named_state(); }

 private:
  Optimizer& optimizer_;
};

}  // namespace shardopt::detail::libtorch
