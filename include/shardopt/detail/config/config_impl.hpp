#pragma once

// The definitions for <shardopt/config.hpp>.

#include <algorithm>
#include <cstdint>
#include <filesystem>
#include <string>
#include <string_view>

#include "shardopt/config.hpp"
#include "shardopt/detail/config/resolver.hpp"

namespace shardopt {

namespace detail::config {

template <class T>
const T& filled(std::string_view name, const Setting<T>& setting) {
  if (!setting.value) {
    fail("{} has no value yet ({}). Give it to read_config, or write it into the file", name,
         setting.source);
  }
  return *setting.value;
}

/// For a setting that the config's rule may lack.
template <class T>
void fill_if_there(std::string_view name, const Setting<T>& setting, T& target) {
  if (setting.origin != Origin::none) target = filled(name, setting);
}

inline void add_groups(const Config& config, Options& options) {
  if (!config.rule.value) return;
  const bool is_muon = config.rule.value == "Muon";
  ParamGroup& group = options.groups[is_muon ? "muon" : ""];
  if (group.rule)
    fail("there is a rule both in the options and in {}. Remove one", config.rule.source);
  if (config.rule.value == "Lion") {
    group.rule = Lion{filled("beta1", config.beta1), filled("beta2", config.beta2)};
  } else if (!is_muon) {
    group.rule = Sgd{filled("momentum", config.momentum), filled("nesterov", config.nesterov)};
  } else {
    group.rule = Muon{.momentum = filled("momentum", config.momentum)};
    group.lr = filled("muon_lr", config.muon_lr);
    if (!group.match) group.match = is_for_muon;
  }
}

/// `lr` is that of the group which it is for.
inline Schedule make_schedule(const Config& config, double lr) {
  namespace ds = schedule::deepspeed;
  // DeepSpeed refuses 0, which trainers fill in for no warm-up, and takes 1 as its least, 2.
  const std::int64_t warmup =
      std::max<std::int64_t>(1, filled("warmup_steps", config.warmup_steps));
  const auto type =
      config.warmup_type.value == "linear" ? ds::WarmupType::linear : ds::WarmupType::log;
  if (config.schedule.value == "WarmupCosineLR") {
    return ds::warmup_cosine({filled("total_steps", config.total_steps), warmup, type,
                              filled("warmup_min_ratio", config.warmup_min_ratio),
                              filled("cos_min_ratio", config.cos_min_ratio)});
  }
  const double least = filled("warmup_min_lr", config.warmup_min_lr);
  const double peak = config.warmup_max_lr.origin == Origin::derived && config.muon_lr.value
                          ? lr
                          : filled("warmup_max_lr", config.warmup_max_lr);
  if (config.schedule.value == "WarmupLR") return ds::warmup({warmup, type, least, peak});
  return ds::warmup_decay({filled("total_steps", config.total_steps), warmup, type, least, peak});
}

}  // namespace detail::config

SHARDOPT_FUNC Config parse_config(const std::string& text, const std::string& name,
                                  const ConfigValues& overrides, const ConfigValues& fallbacks) {
  using namespace detail::config;
  if (std::ssize(text) > max_file_bytes)
    detail::fail<FileError>("{} has more than {} bytes", name, max_file_bytes);
  return Resolver(parse_document(name, text), overrides, fallbacks).result();
}

SHARDOPT_FUNC Config read_config(const std::filesystem::path& path, const ConfigValues& overrides,
                                 const ConfigValues& fallbacks) {
  return detail::config::Resolver(detail::config::read_document(path), overrides, fallbacks)
      .result();
}

SHARDOPT_FUNC Config with_ranks(Config config, int ranks) {
  detail::require_at_least("the world size", ranks, 1);
  if (config.ranks.value != ranks) config.ranks = {ranks, Origin::caller, "the group"};
  detail::config::solve_batch(config);
  return config;
}

SHARDOPT_FUNC PolicyChoice policies_of(const Config& config) {
  using detail::config::filled;
  return {filled("stage", config.stage), filled("precision", config.precision),
          filled("offload", config.offload),
          config.lean.value == true && config.precision.value == DType::bf16};
}

SHARDOPT_FUNC std::optional<int> shard_size_of(const Config& config) {
  const bool fits_one_group = config.shard_size.origin == Origin::file && config.ranks.value &&
                              config.ranks.value <= config.shard_size.value;
  return fits_one_group ? 0 : config.shard_size.value;
}

SHARDOPT_FUNC Options options_of(const Config& config, Options options) {
  using detail::config::fill_if_there;
  using detail::config::filled;
  options.adam.lr = filled("lr", config.lr);
  options.adam.weight_decay = filled("weight_decay", config.weight_decay);
  fill_if_there("beta1", config.beta1, options.adam.beta1);
  fill_if_there("beta2", config.beta2, options.adam.beta2);
  fill_if_there("eps", config.eps, options.adam.eps);
  fill_if_there("decoupled", config.decoupled, options.adam.decoupled);
  fill_if_there("bias_correction", config.bias_correction, options.adam.bias_correction);
  detail::config::add_groups(config, options);
  options.max_grad_norm = filled("max_grad_norm", config.max_grad_norm);
  options.accumulation_steps = filled("accumulation_steps", config.accumulation_steps);
  options.shard_size = shard_size_of(config).value_or(options.shard_size);
  options.keep_gathered = config.keep_gathered.value.value_or(options.keep_gathered);
  options.offload_path = config.offload_path.value.value_or(options.offload_path);
  options.offload_ratio = config.offload_ratio.value.value_or(options.offload_ratio);
  options.gather = config.gather.value.value_or(options.gather);
  // DeepSpeed takes a minimum of 0 as none.
  options.loss_scale = {filled("loss_scale", config.loss_scale),
                        filled("loss_scale_dynamic", config.loss_scale_dynamic),
                        filled("loss_scale_window", config.loss_scale_window),
                        filled("hysteresis", config.hysteresis),
                        filled("consecutive_hysteresis", config.consecutive_hysteresis),
                        std::max(filled("min_loss_scale", config.min_loss_scale), 0x1p-126)};
  if (!config.schedule.value) return options;
  if (options.schedule) {
    detail::fail("there is a schedule both in the options and in {}. Remove one",
                 config.schedule.source);
  }
  const auto schedule_for = [&](double peak) -> Schedule {
    Schedule whole = detail::config::make_schedule(config, peak);
    if (!config.last_batch_iteration.value) return whole;
    // A scheduler that starts late leaves the optimizer's rate alone until it first moves.
    return [whole, skipped = *config.last_batch_iteration.value + 1](std::int64_t step, double lr) {
      return step == 0 ? lr : whole(step + skipped, lr);
    };
  };
  options.schedule = schedule_for(options.adam.lr);
  if (config.muon_lr.value) options.groups["muon"].schedule = schedule_for(*config.muon_lr.value);
  return options;
}

SHARDOPT_FUNC std::string to_string(const Config& config) {
  std::string text;
  bool unscaled = false;
  config.for_each_setting([&](std::string_view name, const auto& setting) {
    // The loss scale's settings come last.
    unscaled = unscaled || (name == "loss_scale" &&
                            config.precision.value.value_or(DType::fp16) != DType::fp16);
    if (setting.origin == Origin::none || unscaled) return;
    std::string value = setting.value ? detail::config::value_text(*setting.value) : "auto";
    if (name == "max_grad_norm" && config.max_grad_norm.value == 0) value = "off";
    text += detail::formatted("{:<24}{:<15} {}\n", name, value, setting.source);
  });
  for (const std::string& note : config.notes) text += detail::formatted("note: {}\n", note);
  return text;
}

}  // namespace shardopt
