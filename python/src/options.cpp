#include <shardopt/config.hpp>

#include "module.hpp"

namespace binding {
namespace {

so::ConfigValues values_in(const nb::dict& given) {
  so::ConfigValues values;
  const auto take = [&]<class T>(const char* name, std::optional<T>& target) {
    if (given.contains(name)) target = nb::cast<std::optional<T>>(given[name]);
  };
  take("stage", values.stage);
  take("shard_size", values.shard_size);
  take("max_grad_norm", values.max_grad_norm);
  take("accumulation_steps", values.accumulation_steps);
  take("micro_batch_size", values.micro_batch_size);
  take("lr", values.lr);
  take("beta1", values.beta1);
  take("beta2", values.beta2);
  take("eps", values.eps);
  take("weight_decay", values.weight_decay);
  take("warmup_steps", values.warmup_steps);
  take("total_steps", values.total_steps);
  std::optional<std::string> precision;
  std::optional<std::string> offload;
  take("precision", precision);
  take("offload", offload);
  if (precision) values.precision = precision_named(*precision).precision;
  if (precision) values.lean = precision_named(*precision).lean;
  if (offload) values.offload = offload_named(*offload);
  return values;
}

/// By name, each setting that has a value: that, and whether a file gave it, and its source.
nb::dict settings_of(const so::Config& config) {
  nb::dict all;
  config.for_each_setting([&]<class T>(const char* name, const so::Setting<T>& setting) {
    if (!setting.value) return;
    const bool is_written = setting.origin == so::Origin::file;
    if constexpr (std::is_enum_v<T>) {
      all[name] = nb::make_tuple(to_string(*setting.value), is_written, setting.source);
    } else {
      all[name] = nb::make_tuple(*setting.value, is_written, setting.source);
    }
  });
  return all;
}

template <class Rule>
void add_rule(nb::class_<so::AnyRule>& rules, const char* name) {
  rules.def_static(name, [] { return so::AnyRule(Rule()); });
}

void bind_rules(nb::module_& module) {
  nb::class_<so::AnyRule> rules(module, "Rule");
  add_rule<so::Adam>(rules, "adam");
  add_rule<so::Adam8bit>(rules, "adam8bit");
  add_rule<so::Lion>(rules, "lion");
  rules
      .def_static("sgd", [](double momentum,
                            bool nesterov) { return so::AnyRule(so::Sgd{momentum, nesterov}); })
      .def_static("muon", [](double momentum, bool nesterov, int steps, bool match_rms, bool fp32) {
        return so::AnyRule(
            so::Muon{momentum, nesterov, steps,
                     match_rms ? so::MuonScale::match_rms_adamw : so::MuonScale::original, fp32});
      });
  module.def("is_hidden_matrix",
             [](const std::string& name, const std::vector<std::int64_t>& shape) {
               return so::is_hidden_matrix(name, shape);
             });

  nb::class_<so::ParamGroup>(module, "ParamGroup")
      .def(
          "__init__",
          [](so::ParamGroup* self, const so::AnyRule& rule, double weight_decay,
             std::optional<double> beta1, std::optional<double> beta2, std::optional<double> eps) {
            new (self) so::ParamGroup{rule, {}, beta1, beta2, eps, weight_decay};
          },
          nb::arg("rule"), nb::arg("weight_decay"), nb::arg("beta1") = nb::none(),
          nb::arg("beta2") = nb::none(), nb::arg("eps") = nb::none());
}

}  // namespace

void bind_options(nb::module_& module) {
  bind_rules(module);

  nb::class_<so::EmaOptions>(module, "EmaOptions")
      .def_rw("decay", &so::EmaOptions::decay)
      .def_rw("min_decay", &so::EmaOptions::min_decay)
      .def_rw("update_after_step", &so::EmaOptions::update_after_step)
      .def_rw("warmup", &so::EmaOptions::warmup)
      .def_rw("inv_gamma", &so::EmaOptions::inv_gamma)
      .def_rw("power", &so::EmaOptions::power);

  nb::class_<so::LossScaleOptions>(module, "LossScaleOptions")
      .def_rw("initial", &so::LossScaleOptions::initial)
      .def_rw("dynamic", &so::LossScaleOptions::dynamic)
      .def_rw("window", &so::LossScaleOptions::window)
      .def_rw("hysteresis", &so::LossScaleOptions::hysteresis)
      .def_rw("consecutive_hysteresis", &so::LossScaleOptions::consecutive_hysteresis)
      .def_rw("minimum", &so::LossScaleOptions::minimum);

  nb::class_<so::AdamOptions>(module, "AdamOptions")
      .def_rw("decoupled", &so::AdamOptions::decoupled)
      .def_rw("bias_correction", &so::AdamOptions::bias_correction);

  nb::class_<so::Options>(module, "Options")
      .def(nb::init<>())
      .def_rw("adam", &so::Options::adam)
      .def_rw("max_grad_norm", &so::Options::max_grad_norm)
      .def_rw("accumulation_steps", &so::Options::accumulation_steps)
      .def_rw("loss_scale", &so::Options::loss_scale)
      .def_rw("ema", &so::Options::ema)
      .def_rw("shard_size", &so::Options::shard_size)
      .def_rw("threads", &so::Options::threads)
      .def_rw("max_open_leases", &so::Options::max_open_leases)
      .def_rw("keep_gathered", &so::Options::keep_gathered)
      .def_rw("offload_path", &so::Options::offload_path)
      .def_rw("offload_ratio", &so::Options::offload_ratio)
      .def_prop_rw(
          "gather", [](const so::Options& self) { return to_string(self.gather); },
          [](so::Options& self, std::string_view name) {
            self.gather = named(name, std::array{so::Gather::exact, so::Gather::int8}, "gather");
          })
      .def_rw("prefetch_depth", &so::Options::prefetch_depth)
      .def("scheduled_rate",
           [](const so::Options& self, std::int64_t step, double lr, bool is_muon) {
             const auto muon = self.groups.find("muon");
             const so::Schedule schedule = is_muon && muon != self.groups.end()
                                               ? muon->second.schedule.value_or(self.schedule)
                                               : self.schedule;
             return schedule ? schedule(step, lr) : lr;
           });

  nb::class_<so::Config>(module, "Config")
      .def("__init__",
           [](so::Config* self, const std::filesystem::path& path, const std::string& text,
              const nb::dict& overrides, const nb::dict& fallbacks, int ranks) {
             so::ConfigValues given = values_in(overrides);
             given.ranks = ranks;
             new (self) so::Config(text.empty()
                                       ? so::read_config(path, given, values_in(fallbacks))
                                       : so::parse_config(text, path, given, values_in(fallbacks)));
           })
      .def("settings", settings_of)
      .def_ro("has_optimizer", &so::Config::has_optimizer)
      .def("options", [](const so::Config& self) { return so::options_of(self); })
      .def_ro("warnings", &so::Config::warnings)
      .def("__str__", [](const so::Config& self) { return to_string(self); });
}

}  // namespace binding
