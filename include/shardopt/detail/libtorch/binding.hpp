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

#include "shardopt/detail/comm/together.hpp"
#include "shardopt/detail/engine/engine.hpp"
#include "shardopt/detail/engine/state_dict.hpp"
#include "shardopt/detail/libtorch/backward_hooks.hpp"
#include "shardopt/detail/libtorch/buffers.hpp"
#include "shardopt/detail/libtorch/module_tree.hpp"
#include "shardopt/detail/libtorch/registry.hpp"
#include "shardopt/detail/libtorch/unit.hpp"

namespace shardopt::detail::libtorch {

/// One rank's module, joined to its optimizer.
class Binding {
 public:
  /// Collective. Changes the module only once every rank's has been found to fit.
  Binding(std::shared_ptr<Engine> engine, Module& root)
      : engine_(std::move(engine)), buffers_(std::make_shared<Buffers>(root)), hooks_(engine_) {
    StateDict& state = engine_->state_dict();
    const RankContext& context = state.context;
    const Model& model = context.model;
    options_ = libtorch::tensor_options(context.policies.compute, context.options.device);
    for (const UnitId id : model.units()) units_.push_back({id});

    ProcessGroup& group = context.group();
    const Call call = context.call("ShardedModule");
    const std::vector<NamedModule> modules = list_modules(root);
    std::vector<NamedParam> params;
    together<UsageError>(group, call, [&] { register_units(model, modules); });
    together<UsageError>(group, call, [&] { params = find_params(state, list_params(modules)); });
    together<UsageError>(group, call, [&] {
      if (context.rank == 0) require_usable_weights(state, params);
    });
    buffers_->write(buffers_of_rank_0(group, call));
    buffers_->move_to(options_.device());
    for (const ParamId id : model.params()) {
      const NamedParam& param = params[id.index()];
      const torch::Tensor values =
          context.rank == 0 ? on_host(param.tensor(), torch::kFloat32) : torch::Tensor();
      engine_->set_weight(
          id, {values.defined() ? values.const_data_ptr() : nullptr, DType::fp32, model.shape(id)});
      units_[model.unit(id).index()].params.emplace_back(
          param.tensors, model, id,
          libtorch::tensor_options(engine_->type(id), context.options.device));
    }
    state.buffers = buffers_;
  }

  [[nodiscard]] torch::TensorOptions tensor_options() const { return options_; }
  [[nodiscard]] std::deque<Unit>& units() { return units_; }

  /// While set, leases show the moving average.
  bool ema = false;

  [[nodiscard]] UntypedLease open_forward(const Unit& unit) {
    require_current_stream(engine_->options().device);
    return {engine_, unit.id, {.ema = ema}};
  }

  /// What ran before the last step or discard cannot go backward.
  [[nodiscard]] BackwardHooks& hooks() {
    const std::int64_t round = engine_->gradient_round();
    if (std::exchange(round_of_hooks_, round) != round) hooks_.clear();
    return hooks_;
  }

  void backward(torch::Tensor loss, bool retain_graph, bool last,
                const std::vector<Binding*>& through) {
    std::vector<BackwardHooks*> others;
    for (Binding* other : through) {
      other->require_all_sharded("backward");
      if (other == this || std::ranges::count(through, other) > 1)
        fail("backward: a module is given twice");
      others.push_back(&other->hooks());
    }
    require_all_sharded("backward");
    require_current_stream(engine_->options().device);
    if (loss.defined()) {
      if (loss.numel() != 1) fail("backward: the loss has {} elements, not 1", loss.numel());
      if (!loss.requires_grad()) fail("backward: the loss does not require a gradient");
      const torch::AutoGradMode recording(true);
      loss =
          loss.to(torch::promoteTypes(loss.scalar_type(), torch::kFloat32)) * engine_->loss_scale();
    }
    hooks().backward(loss, retain_graph, last, std::move(others));
  }

  double clip_grad_norm(double max_norm) {
    require_all_sharded("clip_grad_norm");
    const Model& model = engine_->model();
    const double norm = engine_->reduce_gradients() / engine_->loss_scale() /
                        (engine_->group().size() * engine_->options().accumulation_steps);
    const double factor = max_norm / (norm + 1e-6);
    for (const ParamId id : model.params()) {
      if (factor >= 1 || model.options(id).frozen) continue;
      if (const Shard own = engine_->shard(id, slot::gradient); own.size > 0) {
        at::from_blob(own.data, {own.size}, libtorch::tensor_options(own.type, own.device))
            .mul_(factor);
      }
    }
    return norm;
  }

  void require_all_sharded(const char* call) const {
    if (std::ranges::any_of(units_, &Unit::is_unsharded))
      fail("{}: it cannot run inside a unit, or with a snapshot", call);
  }

  /// Collective. The binding must be dropped afterwards.
  void fill_module() {
    require_all_sharded("restore_module");

    for (Unit& unit : units_) {
      for (ShardedParam& param : unit.params) {
        std::vector<float> master = engine_->master_weight(param.id());
        param.fill(at::from_blob(master.data(), sizes(engine_->model().shape(param.id()))));
      }
    }
    buffers_->move_back();
  }

 private:
  void register_units(const Model& model, const std::vector<NamedModule>& modules) {
    std::map<std::string, const Module*> by_name;
    for (const NamedModule& named : modules) by_name.emplace(named.name, named.module);
    for (Unit& unit : units_) {
      const auto found = by_name.find(model.name(unit.id));
      if (found == by_name.end())
        fail("ShardedModule: no module has the name of the unit '{}'", model.name(unit.id));
      registrations_.emplace_back(*found->second, Place{this, &unit}, found->first);
    }
  }

  /// Collective. Throws UsageError on all ranks unless all have the same names, shapes and types.
  BufferMap buffers_of_rank_0(ProcessGroup& group, const Call& call) const {
    BufferMap buffers;
    together<UsageError>(group, call, [&] { buffers = buffers_->read(); });
    std::string own;
    for (const auto& [name, buffer] : buffers) {
      own += formatted("'{} {} {}'\n", name, to_string(Shape(buffer.shape)),
                       c10::toString(Buffers::type_named(buffer.dtype)));
    }
    const std::string first = broadcast_text(group, call, own, 0);
    together<UsageError>(group, call, [&] {
      if (own == first) return;
      const auto same =
          static_cast<std::size_t>(std::ranges::mismatch(own, first).in1 - own.begin());
      const std::size_t start = own.substr(0, same).rfind('\n') + 1;  // npos + 1 is 0
      const auto line = [&](const std::string& text) {
        return start < text.size() ? text.substr(start, text.find('\n', start) - start) : "no more";
      };
      fail(
          "ShardedModule: rank {} is unlike rank 0: the buffers differ: it has {}, and rank 0 has "
          "{}",
          group.rank(), line(own), line(first));
    });
    for (auto& [name, buffer] : buffers)
      group.broadcast(call, std::as_writable_bytes(std::span(buffer.bytes)), 0);
    return buffers;
  }

  /// As `set_weight` will, but before the module has lost any.
  static void require_usable_weights(const StateDict& state,
                                     const std::vector<NamedParam>& params) {
    WeightCheck check = state.weight_check();
    for (std::size_t index = 0; index < params.size(); ++index) {
      const torch::Tensor values = on_host(params[index].tensor(), torch::kFloat32);
      const std::string fault = check(
          index, {static_cast<const std::byte*>(values.const_data_ptr()), {0, values.numel()}});
      if (!fault.empty()) fail("ShardedModule: {}", fault);
    }
  }

  /// By ParamId.
  static std::vector<NamedParam> find_params(const StateDict& state,
                                             const std::vector<NamedParam>& params) {
    require_no_other_views(params);
    const Model& model = state.context.model;
    std::vector<NamedParam> by_id(model.params().size());
    for (const NamedParam& param : params) {
      const ParamId id = model.param(param.name());
      if (Shape(param.tensor().sizes()) != model.shape(id) || !by_id[id.index()].names.empty()) {
        fail(
            "ShardedModule: '{}' has another shape, or other ties, than when the model was "
            "described",
            param.name());
      }
      if (param.tensor().numel() > 0 && state.is_set(id.index())) {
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

  std::shared_ptr<Engine> engine_;
  torch::TensorOptions options_;
  std::shared_ptr<Buffers> buffers_;
  std::deque<Unit> units_;
  BackwardHooks hooks_;
  std::int64_t round_of_hooks_ = 0;
  std::deque<Registration> registrations_;
};

}  // namespace shardopt::detail::libtorch
