#pragma once

#include <c10/core/AutogradState.h>
#include <torch/csrc/autograd/autograd.h>
#include <torch/types.h>

#include <memory>
#include <utility>
#include <vector>

#include "shardopt/detail/libtorch/lender.hpp"
#include "shardopt/detail/libtorch/unit.hpp"

namespace shardopt::detail::libtorch {

/// Opens each unit again for the part of the backward pass that belongs to it.
///
/// On one thread, autograd runs its nodes from the newest to the oldest. A node made just after a
/// unit's forward pass therefore runs just before its backward pass, and one made just before runs
/// just after. These marks hang on no input or output, so a unit may have any number of both. They
/// are roots of the pass, so every rank opens the same leases, whichever branches its loss used.
class Tape {
 public:
  explicit Tape(Lender& lender) : lender_(lender) {}
  Tape(const Tape&) = delete;
  Tape& operator=(const Tape&) = delete;

  [[nodiscard]] torch::Tensor mark() const { return anchor_.clone(); }

  /// Notes that the unit has run since `start` was made.
  void record(Unit& unit, const torch::Tensor& start) {
    const torch::Tensor end = mark();
    end.register_hook([this, &unit](const torch::Tensor& /*gradient*/) { open(unit); });
    start.register_hook([this](const torch::Tensor& /*gradient*/) { close(); });
    marks_.insert(marks_.end(), {start, end});
  }

  void clear() { marks_.clear(); }

  /// `loss` may be undefined.
  void backward(const torch::Tensor& loss, bool retain_graph) {
    std::vector<torch::Tensor> roots = retain_graph ? marks_ : std::exchange(marks_, {});
    if (loss.defined()) roots.push_back(loss);
    if (roots.empty()) return;
    const Pass pass(*this);
    torch::autograd::backward(roots, {}, retain_graph);
  }

 private:
  /// Keeps CUDA's nodes on this thread. If the pass throws, the open leases are cut short.
  class Pass {
   public:
    explicit Pass(Tape& tape) : tape_(tape) { state().set_multithreading_enabled(false); }
    Pass(const Pass&) = delete;
    Pass& operator=(const Pass&) = delete;
    ~Pass() {
      while (!tape_.open_.empty()) tape_.open_.pop_back();
      state().set_multithreading_enabled(was_multithreaded_);
    }

   private:
    static c10::AutogradState& state() { return c10::AutogradState::get_tls_state(); }

    Tape& tape_;
    bool was_multithreaded_ = state().get_multithreading_enabled();
  };

  /// A frozen unit needs only its weights, which below stage 3 involves no other rank.
  void open(Unit& unit) {
    auto loan = unit.is_trained() ? lender_.backward(unit.id) : lender_.forward(unit.id, false);
    open_.push_back(std::make_unique<LentUnit>(unit, std::move(loan), true));
  }

  void close() {
    open_.back()->end();
    open_.pop_back();
  }

  Lender& lender_;
  torch::Tensor anchor_ = torch::zeros({}, torch::requires_grad());
  std::vector<torch::Tensor> marks_;
  std::vector<std::unique_ptr<LentUnit>> open_;
};

}  // namespace shardopt::detail::libtorch
