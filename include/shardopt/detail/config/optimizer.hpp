#pragma once

#include <string>
#include <string_view>
#include <vector>

#include "shardopt/config_values.hpp"
#include "shardopt/detail/config/config_keys.hpp"
#include "shardopt/detail/config/precedence.hpp"
#include "shardopt/rule/adam_options.hpp"
#include "shardopt/shape.hpp"

namespace shardopt::detail::config {

/// As DeepSpeed chooses.
inline bool is_for_muon(const std::string& name, const Shape& shape) {
  const std::string lower = lower_case(name);
  return shape.size() >= 2 && lower.find("embed") == std::string::npos &&
         lower.find("lm_head") == std::string::npos;
}

/// Reads DeepSpeed's "optimizer", with the defaults of the class that its type would build.
class OptimizerSection {
 public:
  OptimizerSection(ConfigKeys& keys, const Caller& caller, Config& config)
      : keys_(keys),
        caller_(caller),
        config_(config),
        is_there_(keys.first_in("optimizer") != nullptr) {
    config.has_optimizer = is_there_;
    const Setting<std::string> type = keys.get("optimizer.type", [](const Entry& entry) {
      return one_of<std::string>(
          entry,
          {{"adam", "Adam"},
           {"adamw", "AdamW"},
           {"lion", "Lion"},
           {"muon", "Muon"},
           {"sgd", "SGD"}},
          "but shardopt reads only Adam and AdamW, Lion, Muon and SGD. Change the type, or write "
          "that rule");
    });
    if (is_there_ && !type.value) {
      fail<FileError>(R"({}: the optimizer needs a type. Add "type": "AdamW")",
                      keys.first_in("optimizer")->source);
    }
    if (type.value && !type.value->starts_with("Adam")) config.rule = type;
    if (type.value == "SGD") {
      read_sgd();
    } else if (type.value == "Lion") {
      read_betas({});
    } else if (type.value == "Muon") {
      read_muon();
    } else {
      read_adam(type);
    }
    if (type.value != "Muon")
      config.lr = number("lr", as_number, &ConfigValues::lr, AdamOptions().lr);
    config.weight_decay = number("weight_decay", as_number, &ConfigValues::weight_decay,
                                 decays_ ? AdamOptions().weight_decay : 0);
  }

 private:
  template <class Parse>
  auto param(std::string_view name, const Parse& parse) {
    return keys_.get(formatted("optimizer.params.{}", name), parse);
  }

  template <class Parse>
  Setting<double> number(std::string_view name, const Parse& parse, Given<double> member,
                         double otherwise) {
    return or_default(caller_.apply(param(name, parse), member, !is_there_), otherwise);
  }

  void read_betas(const AdamOptions& usual) {
    for (const Entry& both : keys_.all("optimizer.params.betas")) {
      if (!is_auto(both)) refuse(both, "but must be a list of two numbers");
      for (const char* index : {".0", ".1"}) keys_.add({both.key + index, both.text, both.source});
    }
    if (const std::vector<Entry> betas = keys_.items("optimizer.params.betas");
        !betas.empty() && betas.size() != 2)
      refuse(betas.back(), "but the betas must be a list of two numbers");
    config_.beta1 = number("betas.0", as_fraction, &ConfigValues::beta1, usual.beta1);
    config_.beta2 = number("betas.1", as_fraction, &ConfigValues::beta2, usual.beta2);
  }

  void read_adam(const Setting<std::string>& type, const AdamOptions& usual = {}) {
    const Setting<bool> mode = param("adam_w_mode", as_flag);
    config_.decoupled = or_default(
        type.value == "AdamW" ? Setting<bool>{true, type.origin, type.source} : mode, true, true);
    config_.bias_correction = or_default(param("bias_correction", as_flag), true, true);
    const bool torch_class = param("torch_adam", as_flag).value == true;
    decays_ = !is_there_ || (torch_class && config_.decoupled.value == true);
    read_betas(usual);
    config_.eps = number("eps", as_positive, &ConfigValues::eps, usual.eps);
  }

  void read_sgd() {
    config_.momentum = or_default(param("momentum", as_fraction), 0, true);
    config_.nesterov = or_default(param("nesterov", as_flag), false, true);
    if (config_.nesterov.value == true && config_.momentum.value == 0)
      fail<FileError>("{} needs a momentum above 0", config_.nesterov.source);
    for (const Entry& entry : keys_.all("optimizer.params.dampening")) {
      if (!is_auto(entry) && as_number(entry) != 0)
        refuse(entry, "but shardopt's SGD has no dampening. Remove the key");
    }
  }

  /// `muon_lr` and `adam_lr` each replace `lr` for their half of the model.
  void read_muon() {
    read_adam(config_.rule, {.beta2 = 0.95, .eps = 1e-10});
    decays_ = false;
    config_.momentum = or_default(param("momentum", as_fraction), 0.95, true);
    const Setting<double> shared = param("lr", as_number);
    const Setting<double> of_adam = param("adam_lr", as_number);
    const Setting<double> of_muon = param("muon_lr", as_number);
    const bool adam_shares = of_adam.origin == Origin::none;
    config_.lr = or_default(caller_.apply(adam_shares ? shared : of_adam, &ConfigValues::lr), 3e-4);
    const Setting<double>& rate = of_muon.origin == Origin::none ? shared : of_muon;
    const bool follows_caller =
        rate.origin == Origin::automatic || (&rate == &shared && shared.value && adam_shares);
    std::vector<std::string> noted_above;
    config_.muon_lr =
        or_default(follows_caller ? Caller{caller_.overrides, caller_.fallbacks, noted_above}.apply(
                                        rate, &ConfigValues::lr)
                                  : rate,
                   0.02);
    for (const Entry& entry : keys_.all("optimizer.params.per_head_muon")) {
      if (!is_auto(entry) && as_flag(entry))
        refuse(entry, "but a config does not tell the heads. Remove it, and set row_blocks");
    }
    config_.notes.emplace_back(
        "Muon takes the tensors of two or more dimensions whose names lack embed and lm_head, and "
        "Adam the rest. The gradient is clipped, and not Muon's update");
  }

  ConfigKeys& keys_;
  const Caller& caller_;
  Config& config_;
  bool is_there_;
  bool decays_ = false;
};

}  // namespace shardopt::detail::config
