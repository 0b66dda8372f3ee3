#pragma once

// The arguments and results of `read_config`, in <shardopt/config.hpp>.

#include <cstdint>
#include <optional>
#include <string>
#include <vector>

#include "shardopt/numbers.hpp"
#include "shardopt/options.hpp"
#include "shardopt/policy_choice.hpp"

namespace shardopt {

/// What a caller can say beside the file.
struct ConfigValues {
  /// The world size.
  std::optional<int> ranks{};
  std::optional<int> stage{};
  std::optional<DType> precision{};
  std::optional<OffloadKind> offload{};
  /// 0 is off.
  std::optional<double> max_grad_norm{};
  std::optional<int> accumulation_steps{};
  /// Samples per step, over all ranks and micro-batches.
  std::optional<std::int64_t> batch_size{};
  std::optional<std::int64_t> micro_batch_size{};
  std::optional<double> lr{};
  std::optional<double> beta1{};
  std::optional<double> beta2{};
  std::optional<double> eps{};
  std::optional<double> weight_decay{};
  std::optional<std::int64_t> warmup_steps{};
  std::optional<std::int64_t> total_steps{};
  /// With bf16, it chooses `Bf16Lean`.
  std::optional<bool> lean{};
  std::optional<int> shard_size{};
};

enum class Origin : std::uint8_t {
  /// Nobody gave it, and it has no default.
  none,
  /// Still to be filled by the caller, or waiting for the world size.
  automatic,
  file,
  caller,
  by_default,
  /// Follows from other settings.
  derived,
};

/// A resolved value, and where it came from.
template <class T>
struct Setting {
  /// Empty if the origin is `none` or `automatic`.
  std::optional<T> value{};
  Origin origin = Origin::none;
  /// As in "ds.json:7 zero_optimization.stage", "caller" or "default".
  std::string source{};
};

/// What config files ask for, with the meanings of DeepSpeed 0.19.6 and accelerate 1.13.
struct Config {
  Setting<int> stage;
  Setting<DType> precision;
  Setting<OffloadKind> offload;
  /// 0 is off.
  Setting<double> max_grad_norm;

  Setting<int> ranks;
  Setting<int> accumulation_steps;
  Setting<std::int64_t> batch_size;
  Setting<std::int64_t> micro_batch_size;

  Setting<double> lr;
  Setting<double> beta1;
  Setting<double> beta2;
  Setting<double> eps;
  Setting<double> weight_decay;
  Setting<bool> decoupled;
  Setting<bool> bias_correction;

  /// "WarmupLR", "WarmupDecayLR" or "WarmupCosineLR". Only its own settings below have a value.
  Setting<std::string> schedule;
  Setting<std::int64_t> warmup_steps;
  Setting<std::int64_t> total_steps;
  /// "log" or "linear".
  Setting<std::string> warmup_type;
  Setting<double> warmup_min_lr;
  Setting<double> warmup_max_lr;
  Setting<double> warmup_min_ratio;
  Setting<double> cos_min_ratio;

  /// These matter in fp16 alone.
  Setting<double> loss_scale;
  Setting<bool> loss_scale_dynamic;
  Setting<std::int64_t> loss_scale_window;
  Setting<int> hysteresis;
  Setting<bool> consecutive_hysteresis;
  Setting<double> min_loss_scale;

  /// What the user should know: keys with no effect, overrides, and defaults that surprise.
  std::vector<std::string> notes;

  /// Where the schedule's counter starts. It has no value for the usual -1.
  Setting<std::int64_t> last_batch_iteration{};
  /// Those of the notes which mean that the job may not be the one that the file's writer wanted.
  std::vector<std::string> warnings{};

  /// "Lion", "Muon" or "SGD". It has no value for Adam. With Muon, `lr` and the betas are those of
  /// the Adam beside it.
  Setting<std::string> rule{};
  Setting<double> momentum{};
  Setting<bool> nesterov{};
  Setting<double> muon_lr{};

  /// True for `Bf16Lean`. It has no value unless the file or the caller gives one.
  Setting<bool> lean{};
  /// As in Options. It has no value unless the file or the caller gives one.
  Setting<int> shard_size{};
  /// Whether the file has an `optimizer` section, which then wins over the program's optimizer.
  bool has_optimizer = false;
  // As in Options. They have no value unless the file gives one that has an effect.
  Setting<std::int64_t> keep_gathered{};
  Setting<std::string> offload_path{};
  Setting<double> offload_ratio{};
  Setting<Gather> gather{};

  /// Calls `visit(name, setting)` for each setting, under its member's name.
  template <class Visitor>
  void for_each_setting(const Visitor& visit) const {
    visit("stage", stage);
    visit("shard_size", shard_size);
    visit("keep_gathered", keep_gathered);
    visit("precision", precision);
    visit("lean", lean);
    visit("offload", offload);
    visit("offload_path", offload_path);
    visit("offload_ratio", offload_ratio);
    visit("gather", gather);
    visit("max_grad_norm", max_grad_norm);
    visit("ranks", ranks);
    visit("accumulation_steps", accumulation_steps);
    visit("batch_size", batch_size);
    visit("micro_batch_size", micro_batch_size);
    visit("rule", rule);
    visit("momentum", momentum);
    visit("nesterov", nesterov);
    visit("muon_lr", muon_lr);
    visit("lr", lr);
    visit("beta1", beta1);
    visit("beta2", beta2);
    visit("eps", eps);
    visit("weight_decay", weight_decay);
    visit("decoupled", decoupled);
    visit("bias_correction", bias_correction);
    visit("schedule", schedule);
    visit("warmup_steps", warmup_steps);
    visit("total_steps", total_steps);
    visit("warmup_type", warmup_type);
    visit("warmup_min_lr", warmup_min_lr);
    visit("warmup_max_lr", warmup_max_lr);
    visit("warmup_min_ratio", warmup_min_ratio);
    visit("cos_min_ratio", cos_min_ratio);
    visit("last_batch_iteration", last_batch_iteration);
    visit("loss_scale", loss_scale);
    visit("loss_scale_dynamic", loss_scale_dynamic);
    visit("loss_scale_window", loss_scale_window);
    visit("hysteresis", hysteresis);
    visit("consecutive_hysteresis", consecutive_hysteresis);
    visit("min_loss_scale", min_loss_scale);
  }
};

}  // namespace shardopt
