#include <shardopt/detail/engine/state_dict.hpp>

#include "module.hpp"

namespace binding {
namespace {

using so::detail::Engine;
using Floats = nb::ndarray<const float, nb::c_contig, nb::device::cpu>;

/// The unit, the names, the shape, the type, whether it is given in fp32, the group unless it is
/// frozen, the rows of its matrices, and its Slice.
using ParamSpec =
    std::tuple<std::size_t, std::vector<std::string>, std::vector<std::int64_t>, std::string, bool,
               std::optional<std::size_t>, std::int64_t, std::vector<std::int64_t>,
               std::optional<std::tuple<std::size_t, std::int64_t, std::int64_t>>>;

/// In a model that `has_parts`, what is no slice is replicated.
so::Model model_of(const std::vector<std::string>& units, const std::vector<ParamSpec>& params,
                   bool has_parts) {
  so::Model model;
  for (const std::string& unit : units) model.add_unit(unit);
  for (const auto& [unit, names, shape, type, is_wide, group, blocks, splits, cut] : params) {
    std::optional<so::Slice> slice;
    if (cut) slice = {std::get<0>(*cut), std::get<1>(*cut), std::get<2>(*cut)};
    const so::ParamId id = model.add_param(model.units().at(unit), names.at(0), shape,
                                           {.frozen = !group,
                                            .group = group ? std::to_string(*group) : "",
                                            .row_blocks = blocks,
                                            .row_splits = splits,
                                            .replicated = has_parts && !slice,
                                            .type = type_named(type),
                                            .keeps_master = is_wide && !group,
                                            .slice = slice});
    for (std::size_t alias = 1; alias < names.size(); ++alias) model.add_alias(id, names[alias]);
  }
  return model;
}

so::ParamGroup with_rate(so::ParamGroup group, const std::shared_ptr<std::vector<double>>& rates,
                         std::size_t index) {
  group.schedule = [rates, index](std::int64_t /*step*/, double /*lr*/) {
    return rates->at(index);
  };
  return group;
}

void* as_stream(std::uintptr_t handle) {
  return reinterpret_cast<void*>(handle);  // NOLINT(performance-no-int-to-ptr)
}

Optimizer make_optimizer(const Ranks& ranks, const std::optional<Ranks>& parts,
                         const std::vector<std::string>& units,
                         const std::vector<ParamSpec>& params,
                         const std::map<std::size_t, so::ParamGroup>& groups, so::Options options,
                         int stage, std::string_view precision, std::string_view offload,
                         std::uintptr_t stream) {
  const auto rates = std::make_shared<std::vector<double>>();
  options.device = {ranks.device.kind(), ranks.device.index(), as_stream(stream),
                    ranks.device.opener()};
  options.allocator = ranks.allocator;
  if (parts) options.model_parallel = parts->group;
  options.schedule = {};
  options.keeps_gradient_sums = true;
  options.groups.clear();
  for (const auto& [index, group] : groups)
    options.groups[std::to_string(index)] = with_rate(group, rates, index);
  so::Group group = ranks.group;
  const auto make = [&]<class Precision>(Precision) {
    return so::DynamicOptimizer<Precision>(group, model_of(units, params, parts.has_value()),
                                           options, stage, offload_named(offload))
        .untyped_engine();
  };
  return {so::detail::with_precision(precision_named(precision), make), rates};
}

template <class Read>
Tensor whole(const Optimizer& self, std::size_t param, const Read& read) {
  std::vector<float> values;
  {
    const nb::gil_scoped_release release;
    values = read(*self.engine, self.param(param));
  }
  const float* data = values.data();
  return tensor_over(data, self.engine->model().shape(self.param(param)), so::DType::fp32, {},
                     std::move(values));
}

/// Only rank 0 need give values.
so::detail::UntypedView view_of(const Optimizer& self, std::size_t param,
                                const std::optional<Floats>& values) {
  const so::Shape& shape = self.engine->model().shape(self.param(param));
  if (!values) return {.shape = shape};
  const bool fits = std::cmp_equal(values->size(), shape.elements());
  return {values->data(), so::DType::fp32, fits ? shape : so::Shape(values->size())};
}

struct Lease {
  [[nodiscard]] const void* address(std::size_t param, bool of_gradient) const {
    const so::ParamId id = engine->model().params().at(param);
    return of_gradient ? engine->gradient(lease.value(), id, true)
                       : engine->weight(lease.value(), id);
  }

  std::shared_ptr<Engine> engine;
  std::optional<so::detail::OpenLease> lease;
};

void bind_lease(nb::module_& module) {
  nb::class_<Lease>(module, "Lease")
      .def("address",
           [](const Lease& self, std::size_t param, bool of_gradient) {
             return reinterpret_cast<std::uintptr_t>(self.address(param, of_gradient));
           })
      .def("tensor",
           [](const Lease& self, std::size_t param, bool of_gradient) {
             const Engine& engine = *self.engine;
             return tensor_over(self.address(param, of_gradient),
                                engine.model().shape(engine.model().params().at(param)),
                                engine.type(engine.model().params().at(param)),
                                engine.options().device, self.engine);
           })
      .def(
          "close",
          [](Lease& self, bool abandoned) {
            self.engine->close(std::exchange(self.lease, std::nullopt).value(), abandoned);
          },
          WithoutGil());
}

so::StepResult take_step(Optimizer& self, std::vector<double> rates, std::optional<double> weight,
                         std::optional<double> max_grad_norm, std::optional<double> skip_above_norm,
                         bool tensor_norms) {
  *self.rates = std::move(rates);
  return self.engine->step({weight, {}, skip_above_norm, tensor_norms, max_grad_norm});
}

/// Continues an earlier engine's counts and its series of checkpoints. `sources` has each
/// parameter's index in that one, if its updates still count.
void take_over(Optimizer& self, const Optimizer& earlier,
               const std::vector<std::optional<std::size_t>>& sources) {
  so::detail::StateDict& state = self.engine->state_dict();
  const so::detail::StateDict& old = earlier.engine->state_dict();
  state.save_history = old.save_history;
  state.job = old.job;
  state.lent().take_over(old.lent());
  state.counts = old.counts;
  state.counts.by_param.clear();
  for (const auto& source : sources)
    state.counts.by_param.push_back(source ? old.counts.by_param.at(*source) : 0);
}

/// The steps applied and averaged, the loss scale, and the steps that decide when it next changes.
using Counts = std::tuple<std::int64_t, std::int64_t, double, int, std::int64_t>;

Counts counts_of(const Optimizer& self) {
  const so::detail::StepCounts& counts = self.engine->state_dict().counts;
  const auto scale = counts.loss_scale.value_or(so::detail::DynamicLossScale{0});
  return {counts.applied, counts.averaged, scale.scale, scale.overflows_left, scale.clean_steps};
}

void set_counts(Optimizer& self, const Counts& given) {
  so::detail::StepCounts& counts = self.engine->state_dict().counts;
  const auto& [applied, averaged, scale, overflows_left, clean_steps] = given;
  counts.applied = applied;
  counts.averaged = averaged;
  if (counts.loss_scale && scale > 0) counts.loss_scale = {scale, overflows_left, clean_steps};
}

/// Binds a member of the engine whose first argument is a parameter.
template <class Result, class... Arguments>
auto of_param(Result (Engine::*member)(so::ParamId, Arguments...) const) {
  return [member](const Optimizer& self, std::size_t param) {
    return (*self.engine.*member)(self.param(param));
  };
}

}  // namespace

nb::class_<Optimizer> bind_optimizer(nb::module_& module) {
  bind_lease(module);
  nb::class_<so::StepResult>(module, "StepResult")
      .def_ro("applied", &so::StepResult::applied)
      .def_ro("grad_norm", &so::StepResult::grad_norm)
      .def_ro("loss_scale", &so::StepResult::loss_scale)
      .def_ro("step", &so::StepResult::step)
      .def_prop_ro("non_finite", [](const so::StepResult& self) {
        return self.non_finite ? std::optional(self.non_finite->index()) : std::nullopt;
      });

  nb::class_<Optimizer> optimizer(module, "Optimizer");
  return optimizer.def_static("make", make_optimizer, WithoutGil())
      .def(
          "open",
          [](const Optimizer& self, std::size_t unit, bool backward, bool last, bool ema) {
            return Lease{self.engine,
                         self.engine->open(self.engine->model().units().at(unit),
                                           {.backward = backward, .last = last, .ema = ema})};
          },
          WithoutGil())
      .def("step", take_step, nb::arg(), nb::arg().none(), nb::arg().none(), nb::arg().none(),
           nb::arg(), WithoutGil())
      .def(
          "discard_gradients", [](Optimizer& self) { self.engine->discard_gradients(); },
          WithoutGil())
      .def(
          "synchronize", [](Optimizer& self) { self.engine->synchronize(); }, WithoutGil())
      .def(
          "finish_on_device",
          [](Optimizer& self) {
            const so::detail::RankContext& context = self.engine->state_dict().context;
            if (context.separate_memories()) (void)context.close();
          },
          WithoutGil())
      .def("set_stream", [](Optimizer& self,
                            std::uintptr_t stream) { self.engine->set_stream(as_stream(stream)); })
      .def(
          "set_group",
          [](Optimizer& self, std::size_t index, const so::ParamGroup& group) {
            self.engine->set_group(std::to_string(index), with_rate(group, self.rates, index));
          },
          WithoutGil())
      .def(
          "set_weight",
          [](Optimizer& self, std::size_t param, const std::optional<Floats>& values,
             bool keep_ema) {
            self.engine->set_weight(self.param(param), view_of(self, param, values), keep_ema);
          },
          nb::arg(), nb::arg().none(), nb::arg(), WithoutGil())
      .def(
          "set_update_count",
          [](Optimizer& self, std::size_t param, std::int64_t count) {
            self.engine->set_update_count(self.param(param), count);
          },
          WithoutGil())
      .def("master_weight",
           [](const Optimizer& self, std::size_t param) {
             return whole(self, param, std::mem_fn(&Engine::master_weight));
           })
      .def("ema_weight",
           [](const Optimizer& self, std::size_t param) {
             return whole(self, param, std::mem_fn(&Engine::ema_weight));
           })
      .def("moment",
           [](const Optimizer& self, std::size_t param, std::string_view name) {
             return whole(self, param,
                          [&](Engine& engine, so::ParamId id) { return engine.moment(id, name); });
           })
      .def("moment_names",
           [](const Optimizer& self, std::size_t param) {
             std::vector<std::string_view> names;
             for (const so::detail::Slot& slot :
                  self.engine->state_dict().slots(self.param(param).index())) {
               if (!slot.follows_weight()) names.push_back(slot.name);
             }
             return names;
           })
      .def("release_gradient_memory",
           [](Optimizer& self) { self.engine->release_gradient_memory(); })
      .def("update_count", of_param(&Engine::update_count))
      .def("take_over", take_over, WithoutGil())
      .def_prop_rw("counts", counts_of, set_counts)
      .def("is_set",
           [](const Optimizer& self, std::size_t param) {
             return self.engine->state_dict().is_set(self.param(param).index());
           })
      .def("grad_norm", of_param(&Engine::grad_norm))
      .def("weight_norm", of_param(&Engine::weight_norm))
      .def("update_norm", of_param(&Engine::update_norm))
      .def(
          "timings",
          [](const Optimizer& self) {
            const auto [gathers, reductions, other_ranks, update] = self.engine->timings();
            return std::tuple(gathers, reductions, other_ranks, update);
          },
          WithoutGil())
      .def("memory",
           [](const Optimizer& self) {
             const so::MemoryPlan& plan = self.engine->memory();
             return std::tuple(plan.device_bytes(), plan.host_bytes(), to_string(plan),
                               plan.disk_bytes());
           })
      .def_prop_ro("loss_scale", [](const Optimizer& self) { return self.engine->loss_scale(); })
      .def_prop_ro("step_count", [](const Optimizer& self) { return self.engine->step_count(); });
}

}  // namespace binding
