#pragma once

// The spans of time in which a module has weights. Each is ended by `end`, or cut short.

#include <ATen/SequenceNumber.h>
#include <torch/types.h>

#include <cstdint>
#include <deque>
#include <functional>
#include <memory>
#include <optional>
#include <type_traits>
#include <utility>

#include "shardopt/detail/libtorch/binding.hpp"
#include "shardopt/snapshot.hpp"

namespace shardopt::detail::libtorch {

/// One forward pass of a module. It does nothing if that is no unit, or has its weights already.
class Visit {
 public:
  explicit Visit(const Module& module) {
    const std::optional<Place> place = Enrolment::find(module);
    if (!place || place->unit->is_lent) return;
    place_ = *place;
    lent_.emplace(*place_.unit, place_.binding->borrow(*place_.unit), false);
    if (torch::GradMode::is_enabled() && !place_.binding->ema)
      start_ = place_.binding->tape().mark();
    first_node_ = at::sequence_number::peek();
  }

  void end() {
    if (!lent_) return;
    lent_->end();
    const bool made_nodes = at::sequence_number::peek() != first_node_;
    if (start_.defined() && (made_nodes || place_.unit->is_trained()))
      place_.binding->tape().record(*place_.unit, start_);
  }

 private:
  Place place_;
  std::optional<LentUnit> lent_;
  torch::Tensor start_;
  std::uint64_t first_node_ = 0;
};

/// Units show the moving average.
class EmaVisit {
 public:
  explicit EmaVisit(Binding& binding) : binding_(binding), was_ema_(binding.ema) {
    binding.require_none_lent("with_ema");
    binding.ema = true;
  }
  EmaVisit(const EmaVisit&) = delete;
  EmaVisit& operator=(const EmaVisit&) = delete;
  ~EmaVisit() { binding_.ema = was_ema_; }

  void end() const {}

 private:
  Binding& binding_;
  bool was_ema_;
  torch::NoGradGuard no_grad_;
};

/// All units show a snapshot.
class SnapshotVisit {
 public:
  template <class T>
  SnapshotVisit(Binding& binding, const Snapshot<T>& snapshot) {
    binding.require_none_lent("with_snapshot");
    if (tensor_options(dtype_of<T>, {}).dtype() != binding.tensor_options().dtype())
      fail("with_snapshot: the snapshot is of another precision");
    for (Unit& unit : binding.units())
      lent_.emplace_back(unit, std::make_unique<LoanOf<const Snapshot<T>&>>(snapshot), false);
  }

  void end() {
    for (LentUnit& unit : lent_) unit.end();
  }

 private:
  std::deque<LentUnit> lent_;
  torch::NoGradGuard no_grad_;
};

template <class AnyVisit, class Body>
auto during(AnyVisit&& visit, Body&& body) {
  if constexpr (std::is_void_v<std::invoke_result_t<Body>>) {
    std::invoke(std::forward<Body>(body));
    visit.end();
  } else {
    auto result = std::invoke(std::forward<Body>(body));
    visit.end();
    return result;
  }
}

}  // namespace shardopt::detail::libtorch
