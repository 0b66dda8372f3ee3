#pragma once

#include <algorithm>
#include <cstdint>
#include <map>
#include <optional>
#include <string>
#include <utility>
#include <vector>

#include "shardopt/config_values.hpp"
#include "shardopt/detail/config/accelerate.hpp"
#include "shardopt/detail/config/batch.hpp"
#include "shardopt/detail/config/deepspeed_keys.hpp"
#include "shardopt/detail/config/optimizer.hpp"
#include "shardopt/detail/config/precedence.hpp"
#include "shardopt/detail/config/scheduler.hpp"
#include "shardopt/options.hpp"

namespace shardopt::detail::config {

/// Decides each setting, with the defaults of the tool that would have run the file.
class Resolver {
 public:
  Resolver(const Document& document, const ConfigValues& overrides, const ConfigValues& fallbacks)
      : caller_{overrides, fallbacks, config_.notes} {
    if (is_accelerate(document)) {
      launch_ = AccelerateFile(document, keys_, config_).launch();
    } else {
      if (!is_deepspeed(document)) {
        fail<FileError>(
            "{} is no DeepSpeed or accelerate config: it has none of their keys, such as "
            "zero_optimization or distributed_type",
            document.file());
      }
      keys_ = ConfigKeys(document.entries());
    }
    rename_retired_keys(keys_, config_.notes);
    resolve_stage();
    resolve_offload();
    resolve_shard_size();
    if (config_.stage.value.value_or(3) == 3) resolve_keep_gathered();
    resolve_precision();
    resolve_lean();
    resolve_gather();
    const OptimizerSection optimizer(keys_, caller_, config_);
    const SchedulerSection scheduler(keys_, caller_, config_);
    resolve_clipping();
    resolve_loss_scale();
    refuse_unsupported(keys_);
    resolve_batch();
    keys_.report_rest(inert_deepspeed_keys, config_, "DeepSpeed", is_checked_by_deepspeed);
  }

  Config result() && { return std::move(config_); }

 private:
  /// accelerate fills an "auto" with its default, and DeepSpeed alone leaves it to the caller.
  [[nodiscard]] bool fills_auto() const { return launch_ != Launch::deepspeed; }
  [[nodiscard]] bool runs_deepspeed() const {
    return launch_ != Launch::one_process && launch_ != Launch::pytorch;
  }

  void resolve_stage() {
    const Setting<int> stage = keys_.get(stage_key, as_whole<int, 0, 3>);
    // accelerate's default does not reach a DeepSpeed file that leaves the stage out.
    const bool by_accelerate =
        launch_ == Launch::accelerate_settings || stage.origin == Origin::automatic;
    config_.stage =
        or_default(caller_.apply(stage, &ConfigValues::stage), by_accelerate ? 2 : 0, fills_auto());
  }

  void resolve_offload() {
    using enum OffloadKind;
    const auto device = [&](std::string_view key) {
      const Setting<OffloadKind> given = keys_.get(key, [](const Entry& entry) {
        return one_of<OffloadKind>(entry, {{"cpu", cpu}, {"nvme", disk}, {"none", none}},
                                   "but must be cpu, nvme or none");
      });
      return fills_auto() && !given.value && !caller_.fallbacks.offload ? Setting<OffloadKind>{}
                                                                        : given;
    };
    const Setting<OffloadKind> state = device(state_offload_key);
    Setting<OffloadKind> weights = device(weight_offload_key);
    if (config_.stage.value.value_or(3) < 3) {
      if (weights.value.value_or(none) != none)
        config_.notes.push_back(weights.source + " has no effect below stage 3");
      weights = {};
    }
    const bool moves_weights = weights.value.value_or(none) != none;
    Setting<OffloadKind> offload = state;
    if (weights.origin == Origin::automatic || (moves_weights && !config_.stage.value)) {
      offload = {{}, Origin::automatic, weights.source};
    } else if (moves_weights) {
      offload = {state.value == disk || weights.value == disk ? disk_all : cpu_all, Origin::file,
                 weights.source};
      if (weights.value == disk) {
        warn(config_,
             weights.source +
                 " puts the masters and moments on the disk, but the weight shards in host memory");
      } else if (state.value.value_or(none) == none) {
        config_.notes.push_back(weights.source + " offloads the optimizer state too");
      }
    }
    config_.offload = or_default(caller_.apply(offload, &ConfigValues::offload), none);
    if (uses_disk(config_.offload.value.value_or(none))) resolve_offload_path();
    if (config_.offload.value.value_or(none) != none) resolve_offload_ratio();
  }

  /// accelerate writes "none" for no path.
  void resolve_offload_path() {
    for (const std::string_view key : {state_path_key, weight_path_key}) {
      const auto path = keys_.get(key, [](const Entry& entry) { return entry.text; });
      if (!config_.offload_path.value && path.value.value_or("none") != "none")
        config_.offload_path = path;
    }
  }

  void resolve_offload_ratio() {
    const auto ratio =
        keys_.get("zero_optimization.offload_optimizer.ratio", [&](const Entry& entry) {
          if (as_number(entry) > 1) refuse(entry, "but must be 0 to 1");
          if (as_number(entry) < 1 && offloads_weights(*config_.offload.value)) {
            refuse(entry,
                   "but no state can stay on the device while the weights leave it. Remove this "
                   "key, or offload_param");
          }
          return as_number(entry);
        });
    if (ratio.value) config_.offload_ratio = ratio;
  }

  void resolve_gather() {
    const Setting<bool> is_on = keys_.get("zero_optimization.zero_quantized_weights", as_flag);
    if (is_on.value != true) return;
    if (config_.stage.value.value_or(3) < 3)
      return warn(config_, is_on.source + " has no effect below stage 3");
    config_.gather = {Gather::int8, Origin::file, is_on.source};
  }

  /// DeepSpeed's two keys are for stage 3. The first is off at 1, and the second below that.
  void resolve_shard_size() {
    Setting<int> size = keys_.get(shard_size_key, as_whole<int, 0>);
    if (size.value == 0) {
      if (!caller_.overrides.shard_size) {
        warn(config_, size.source +
                          " shards within a machine, but the file lacks num_processes or "
                          "num_machines. It will shard over all ranks, unless you give shard_size");
      }
      size = {};
    }
    int least_stage = 1;
    for (const auto& [key, least_size] : {std::pair("zero_optimization.zero_hpz_partition_size", 2),
                                          {"zero_optimization.mics_shard_size", 1}}) {
      const Setting<int> given = keys_.get(key, as_whole<int, -1>);
      if (given.value.value_or(0) < least_size) continue;
      if (size.value && size.value != given.value) {
        fail<FileError>("{} is {}, but {} is {}. Remove one", given.source, *given.value,
                        size.source, *size.value);
      }
      size = given;
      least_stage = 3;
    }
    if (size.value && config_.stage.value.value_or(3) < least_stage) {
      warn(config_, formatted("{} has no effect below stage {}, so it gives no shard_size",
                              size.source, least_stage));
      size = {};
    }
    config_.shard_size = caller_.apply(size, &ConfigValues::shard_size, true);
  }

  /// A parameter waits for its backward pass while those after it are used twice. Both of
  /// DeepSpeed's limits are 10^9 by default.
  void resolve_keep_gathered() {
    const auto count = [](const Entry& entry) {
      return static_cast<std::int64_t>(std::clamp(as_number(entry), 0.0, 1e15));
    };
    const auto live = keys_.get("zero_optimization.stage3_max_live_parameters", count);
    const auto distance = keys_.get("zero_optimization.stage3_max_reuse_distance", count);
    if (!live.value && !distance.value) return;
    constexpr std::int64_t usual = 1'000'000'000;
    const std::int64_t by_distance = distance.value.value_or(usual) / 2;
    const bool live_decides = live.value && (!distance.value || *live.value < by_distance);
    config_.keep_gathered = {std::min(live.value.value_or(usual), by_distance), Origin::file,
                             (live_decides ? live : distance).source};
  }

  void resolve_precision() {
    const Setting<DType> launcher = keys_.get(precision_key, [](const Entry& entry) {
      return one_of<DType>(entry,
                           {{"no", DType::fp32},
                            {"false", DType::fp32},
                            {"none", DType::fp32},
                            {"fp32", DType::fp32},
                            {"fp16", DType::fp16},
                            {"bf16", DType::bf16}},
                           "but must be no, fp16 or bf16");
    });
    Setting<DType> precision = launcher;
    Setting<DType> disabled;
    std::map<DType, std::string> ruled_out;
    for (const DType type : {DType::fp16, DType::bf16}) {
      const Setting<bool> enabled = keys_.get(formatted("{}.enabled", to_string(type)), as_flag);
      if (enabled.value && precision.value && *enabled.value != (precision.value == type)) {
        fail<FileError>("{} is {}, but {} asks for {}. Make them agree, or set one to \"auto\"",
                        enabled.source, *enabled.value, precision.source,
                        to_string(*precision.value));
      }
      if (enabled.value == true) precision = {type, Origin::file, enabled.source};
      if (enabled.value == false) {
        disabled = {DType::fp32, Origin::file, enabled.source};
        ruled_out[type] = enabled.source;
      }
      if (enabled.origin == Origin::automatic && !precision.value)
        precision = {{}, Origin::automatic, enabled.source};
    }
    if (precision.origin == Origin::none) precision = disabled;
    config_.precision = or_default(caller_.apply(precision, &ConfigValues::precision), DType::fp32);
    if (precision.origin == Origin::automatic && config_.precision.value) respect(ruled_out);
  }

  void resolve_lean() {
    Setting<bool> lean = keys_.get("bf16.bf16_master_weights_and_grads", as_flag);
    if (lean.value != true) lean = {};
    lean = caller_.apply(lean, &ConfigValues::lean, true);
    if (lean.value != true) return;
    if (config_.precision.value.value_or(DType::bf16) != DType::bf16) {
      if (caller_.overrides.lean)
        fail("lean is for bf16, and the precision is {}", to_string(*config_.precision.value));
      if (lean.origin == Origin::file)
        config_.notes.push_back(lean.source + " has no effect without bf16");
      return;
    }
    config_.lean = lean;
    if (lean.origin != Origin::file) return;
    config_.notes.push_back(lean.source +
                            " was read as Bf16Lean, which saves as much and keeps the master "
                            "weights exact. A program that is compiled for Bf16 alone keeps that");
  }

  /// An "auto" for one 16-bit type does not turn on the other, if the file has that off.
  void respect(const std::map<DType, std::string>& ruled_out) {
    const auto found = ruled_out.find(*config_.precision.value);
    if (found == ruled_out.end()) return;
    const auto& [type, source] = *found;
    if (caller_.overrides.precision) {
      config_.notes.push_back(
          formatted("the caller's {} overrides false from {}", to_string(type), source));
    } else {
      config_.precision = {DType::fp32, Origin::file, source};
    }
  }

  /// Only a DeepSpeed file decides the clipping by leaving it out. Any other leaves it to the
  /// program.
  void resolve_clipping() {
    const bool has_file = launch_ == Launch::deepspeed || launch_ == Launch::accelerate_file;
    config_.max_grad_norm = or_default(caller_.apply(keys_.get("gradient_clipping", as_number),
                                                     &ConfigValues::max_grad_norm, !has_file),
                                       runs_deepspeed() ? 1 : 0, fills_auto());
    if (config_.max_grad_norm.origin != Origin::by_default || !runs_deepspeed()) return;
    config_.notes.push_back(
        formatted("gradient_clipping is not given, so the norm is clipped at 1.0, as {}. Give 0 to "
                  "turn that off",
                  has_file ? "DeepSpeed does since 0.19.3" : "accelerate does under DeepSpeed"));
  }

  /// DeepSpeed takes an "auto" here as the default.
  void resolve_loss_scale() {
    constexpr LossScaleOptions of_grad_scaler{.window = 2000, .hysteresis = 1, .minimum = 0};
    const LossScaleOptions usual = runs_deepspeed() ? LossScaleOptions{} : of_grad_scaler;
    const Setting<double> fixed = keys_.get("fp16.loss_scale", as_number);
    const Setting<double> initial = keys_.get("fp16.initial_scale_power", [](const Entry& entry) {
      return std::ldexp(1.0, as_whole<int, 0, 127>(entry));
    });
    const bool dynamic = fixed.value.value_or(0) == 0;
    config_.loss_scale = or_default(dynamic ? initial : fixed, usual.initial, true);
    config_.loss_scale_dynamic = or_default(
        fixed.value ? Setting<bool>{dynamic, Origin::file, fixed.source} : Setting<bool>{}, true);
    config_.loss_scale_window =
        or_default(keys_.get("fp16.loss_scale_window", as_whole<std::int64_t>), usual.window, true);
    config_.hysteresis =
        or_default(keys_.get("fp16.hysteresis", as_whole<int>), usual.hysteresis, true);
    config_.consecutive_hysteresis = or_default(keys_.get("fp16.consecutive_hysteresis", as_flag),
                                                usual.consecutive_hysteresis, true);
    config_.min_loss_scale =
        or_default(keys_.get("fp16.min_loss_scale", as_number), usual.minimum, true);
  }

  void resolve_batch() {
    config_.ranks = caller_.apply(keys_.get(ranks_key, as_whole<int>), &ConfigValues::ranks, true);
    if (launch_ == Launch::one_process) config_.ranks = or_default(config_.ranks, 1);
    auto& total = config_.batch_size = keys_.get("train_batch_size", as_whole<std::int64_t>);
    auto& micro = config_.micro_batch_size =
        keys_.get("train_micro_batch_size_per_gpu", as_whole<std::int64_t>);
    auto& steps = config_.accumulation_steps =
        keys_.get("gradient_accumulation_steps", as_whole<int>);
    if (caller_.overrides.batch_size) total = caller_.apply(total, &ConfigValues::batch_size);
    if (caller_.overrides.micro_batch_size)
      micro = caller_.apply(micro, &ConfigValues::micro_batch_size);
    // Fallbacks fill in only until two are known, since those decide the third.
    if (caller_.overrides.accumulation_steps || !total.value || !micro.value) {
      steps = or_default(caller_.apply(steps, &ConfigValues::accumulation_steps, true), 1);
    }
    if (!total.value || !steps.value)
      micro = caller_.apply(micro, &ConfigValues::micro_batch_size, true);
    if (!micro.value || !steps.value) total = caller_.apply(total, &ConfigValues::batch_size, true);
    solve_batch(config_);
  }

  Config config_;
  Caller caller_;
  Launch launch_ = Launch::deepspeed;
  ConfigKeys keys_;
};

}  // namespace shardopt::detail::config
