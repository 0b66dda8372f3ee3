#pragma once

#include <torch/nn/module.h>

#include <algorithm>
#include <cstdint>
#include <deque>
#include <map>
#include <memory>
#include <string>
#include <utility>
#include <vector>

#include "shardopt/detail/gradient_ledger.hpp"
#include "shardopt/detail/libtorch/buffers.hpp"
#include "shardopt/detail/libtorch/lender.hpp"
#include "shardopt/detail/libtorch/module_tree.hpp"
#include "shardopt/detail/libtorch/registry.hpp"
#include "shardopt/detail/libtorch/tape.hpp"
#include "shardopt/detail/libtorch/unit.hpp"
#include "shardopt/detail/transport/together.hpp"
#include "shardopt/detail/whole_tensors.hpp"

namespace shardopt::detail::libtorch {

/// One rank's module, joined to its optimizer.
class Binding {
 public:
  /// Collective. Changes the module only once every rank's has been found to fit.
  Binding(std::unique_ptr<Lender> lender, Module& root)
      : lender_(std::move(lender)), buffers_(std::make_shared<Buffers>(root)), tape_(*lender_) {
    const NamedState state = lender_->state();
    const Runtime& runtime = state.runtime;
    const Model& model = runtime.model();
    options_ = libtorch::tensor_options(runtime.compute(), runtime.options().device);
    for (const UnitId id : model.units()) units_.push_back({id});

    Channel& channel = runtime.channel();
    const Call call = runtime.call("ShardedModule");
    const std::vector<NamedModule> modules = list_modules(root);
    std::vector<NamedParam> params;
    together<UsageError>(channel, call, [&] { enrol_units(model, modules); });
    together<UsageError>(channel, call, [&] { params = find_params(state, list_params(modules)); });
    const std::string buffers = broadcast_text(channel, call, buffers_->pack(), 0);
    if (const auto failure =
            try_together<FileError>(channel, call, [&] { buffers_->require_fit(buffers); }))
      fail("ShardedModule: rank {} is unlike rank 0: {}", failure->rank, failure->message);

    buffers_->unpack(buffers);
    buffers_->convert(options_);
    for (const ParamId id : model.params()) {
      const NamedParam& param = params[id.index()];
      const torch::Tensor values =
          runtime.rank() == 0 ? on_host(param.tensor(), torch::kFloat32) : torch::Tensor();
      state.tensors.set(id, values.defined() ? values.const_data_ptr() : nullptr, DType::fp32,
                        model.shape(id), {});
      units_[model.unit(id).index()].params.emplace_back(param.tensors, model, id, options_);
    }
    state.attachment = buffers_;
  }

  [[nodiscard]] torch::TensorOptions tensor_options() const { return options_; }
  [[nodiscard]] std::deque<Unit>& units() { return units_; }

  /// While set, leases show the moving average.
  bool ema = false;

  [[nodiscard]] std::unique_ptr<Loan> borrow(const Unit& unit) {
    require_current_stream(lender_->state().runtime.options().device);
    return lender_->forward(unit.id, ema);
  }

  /// What ran before the last step or discard cannot go backward.
  [[nodiscard]] Tape& tape() {
    const std::int64_t round = lender_->state().ledger.round();
    if (std::exchange(round_of_tape_, round) != round) tape_.clear();
    return tape_;
  }

  void backward(torch::Tensor loss, bool retain_graph, const std::vector<Binding*>& through) {
    std::vector<Tape*> others;
    for (Binding* other : through) {
      other->require_none_lent("backward");
      if (other == this || std::ranges::count(through, other) > 1)
        fail("backward: a module is given twice");
      others.push_back(&other->tape());
    }
    require_none_lent("backward");
    require_current_stream(lender_->state().runtime.options().device);
    if (loss.defined()) {
      if (loss.numel() != 1) fail("backward: the loss has {} elements, not 1", loss.numel());
      if (!loss.requires_grad()) fail("backward: the loss does not require a gradient");
      const torch::AutoGradMode recording(true);
      loss =
          loss.to(torch::promoteTypes(loss.scalar_type(), torch::kFloat32)) * lender_->loss_scale();
    }
    tape().backward(loss, retain_graph, std::move(others));
  }

  void require_none_lent(const char* call) const {
    if (std::ranges::any_of(units_, &Unit::is_lent))
      fail("{}: it cannot run inside a unit, or with a snapshot", call);
  }

  /// Collective. The binding must be dropped afterwards.
  void fill_module() {
    require_none_lent("restore_module");
    const NamedState state = lender_->state();
    for (Unit& unit : units_) {
      for (HollowParam& param : unit.params) {
        std::vector<float> master = state.tensors.master(param.id());
        param.fill(at::from_blob(master.data(), sizes(state.runtime.model().shape(param.id()))));
      }
    }
    buffers_->convert_back();
  }

 private:
  void enrol_units(const Model& model, const std::vector<NamedModule>& modules) {
    std::map<std::string, const Module*> by_name;
    for (const NamedModule& named : modules) by_name.emplace(named.name, named.module);
    for (Unit& unit : units_) {
      const auto found = by_name.find(model.name(unit.id));
      if (found == by_name.end())
        fail("ShardedModule: no module has the name of the unit '{}'", model.name(unit.id));
      enrolments_.emplace_back(*found->second, Place{this, &unit}, found->first);
    }
  }

  /// By ParamId.
  static std::vector<NamedParam> find_params(const NamedState& state,
                                             const std::vector<NamedParam>& params) {
    require_no_other_views(params);
    const Model& model = state.runtime.model();
    std::vector<NamedParam> by_id(model.params().size());
    for (const NamedParam& param : params) {
      const ParamId id = model.param(param.name());
      if (Shape(param.tensor().sizes()) != model.shape(id) || !by_id[id.index()].names.empty()) {
        fail(
            "ShardedModule: '{}' has another shape, or other ties, than when the model was "
            "described",
            param.name());
      }
      if (param.tensor().numel() > 0 && state.desk.is_set(id.index())) {
        fail(
            "ShardedModule: '{}' is set already, and would be overwritten. Load and resume "
            "afterwards",
            param.name());
      }
      by_id[id.index()] = param;
    }
    for (const ParamId id : model.params()) {
      if (by_id[id.index()].names.empty())
        fail("ShardedModule: the module has no parameter '{}'", model.name(id));
    }
    return by_id;
  }

  std::unique_ptr<Lender> lender_;
  torch::TensorOptions options_;
  std::shared_ptr<Buffers> buffers_;
  std::deque<Unit> units_;
  Tape tape_;
  std::int64_t round_of_tape_ = 0;
  std::deque<Enrolment> enrolments_;
};

}  // namespace shardopt::detail::libtorch
