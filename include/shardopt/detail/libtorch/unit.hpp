#pragma once

#include <torch/types.h>

#include <algorithm>
#include <deque>
#include <memory>
#include <utility>

#include "shardopt/detail/libtorch/hollow_param.hpp"
#include "shardopt/detail/libtorch/lender.hpp"

namespace shardopt::detail::libtorch {

/// The parameters that one lease reaches.
struct Unit {
  UnitId id;
  std::deque<HollowParam> params{};
  bool is_lent = false;

  [[nodiscard]] bool is_trained() const {
    return !std::ranges::all_of(params, &HollowParam::frozen);
  }
};

/// While this lives, the unit's parameters show the loan's weights.
class LentUnit {
 public:
  LentUnit(Unit& unit, std::unique_ptr<Loan> loan, bool takes_gradients)
      : LentUnit(unit, std::move(loan)) {
    for (HollowParam& param : unit.params) param.lend(loan_->weight(param.id()), takes_gradients);
  }
  LentUnit(const LentUnit&) = delete;
  LentUnit& operator=(const LentUnit&) = delete;

  ~LentUnit() {
    for (HollowParam& param : unit_.params) param.withdraw();
    unit_.is_lent = false;
  }

  /// Hands over the gradients that autograd made. A parameter with none must not be asked for, or
  /// momentum and weight decay would move it.
  void end() {
    const torch::NoGradGuard no_grad;
    for (const HollowParam& param : unit_.params) {
      param.require_unwritten();
      const torch::Tensor gradient = param.gradient();
      if (!gradient.defined()) continue;
      if (void* target = loan_->grad(param.id()))
        at::from_blob(target, gradient.sizes(), gradient.options()).copy_(gradient);
    }
    loan_->end();
  }

 private:
  /// Once this has run, the destructor does too.
  LentUnit(Unit& unit, std::unique_ptr<Loan> loan) : unit_(unit), loan_(std::move(loan)) {
    unit.is_lent = true;
  }

  Unit& unit_;
  std::unique_ptr<Loan> loan_;
};

}  // namespace shardopt::detail::libtorch
