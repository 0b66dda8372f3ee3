#pragma once

// Translates the launcher file of accelerate 1.13 into DeepSpeed's keys.

#include <algorithm>
#include <array>
#include <cstdint>
#include <filesystem>
#include <optional>
#include <string>
#include <string_view>
#include <system_error>
#include <vector>

#include "shardopt/detail/config/config_keys.hpp"
#include "shardopt/detail/config/deepspeed_keys.hpp"
#include "shardopt/detail/config/read_document.hpp"

namespace shardopt::detail::config {

/// Keys of our own, for what DeepSpeed's file cannot say. The space keeps a file from having them.
inline constexpr std::string_view ranks_key = " ranks";
inline constexpr std::string_view precision_key = " precision";
/// 0 is the ranks of one machine, where the file does not tell how many that is.
inline constexpr std::string_view shard_size_key = " shard_size";

inline constexpr auto inert_accelerate_keys =
    std::to_array<std::string_view>({"command_file",
                                     "commands",
                                     "compute_environment",
                                     "debug",
                                     "downcast_bf16",
                                     "dynamo_backend",
                                     "dynamo_config",
                                     "enable_cpu_affinity",
                                     "fp8_config",
                                     "gpu_ids",
                                     "ipex_config",
                                     "machine_rank",
                                     "main_process_ip",
                                     "main_process_port",
                                     "main_training_function",
                                     "megatron_lm_config",
                                     "mpirun_config",
                                     "num_machines",
                                     "parallelism_config",
                                     "rdzv_backend",
                                     "same_network",
                                     "tpu_env",
                                     "tpu_name",
                                     "tpu_use_cluster",
                                     "tpu_use_sudo",
                                     "tpu_vm",
                                     "tpu_zone",
                                     "use_cpu",
                                     "deepspeed_config.deepspeed_exclusion_filter",
                                     "deepspeed_config.deepspeed_hostfile",
                                     "deepspeed_config.deepspeed_inclusion_filter",
                                     "deepspeed_config.deepspeed_moe_layer_cls_names",
                                     "deepspeed_config.deepspeed_multinode_launcher",

                                     "deepspeed_config.zero3_init_flag",
                                     "deepspeed_config.zero3_save_16bit_model",
                                     "fsdp_config.fsdp_activation_checkpointing",
                                     "fsdp_config.fsdp_auto_wrap_policy",
                                     "fsdp_config.fsdp_backward_prefetch",
                                     "fsdp_config.fsdp_backward_prefetch_policy",
                                     "fsdp_config.fsdp_cpu_ram_efficient_loading",
                                     "fsdp_config.fsdp_forward_prefetch",
                                     "fsdp_config.fsdp_ignored_modules",
                                     "fsdp_config.fsdp_min_num_params",
                                     "fsdp_config.fsdp_state_dict_type",
                                     "fsdp_config.fsdp_sync_module_states",
                                     "fsdp_config.fsdp_transformer_layer_cls_to_wrap",
                                     "fsdp_config.fsdp_use_orig_params"});

inline bool is_accelerate(const Document& document) {
  return std::ranges::any_of(document.entries(), [](const Entry& entry) {
    return entry.key == "distributed_type" || entry.key == "compute_environment" ||
           entry.key == "num_processes" || is_within(entry.key, "deepspeed_config") ||
           is_within(entry.key, "fsdp_config");
  });
}

/// What would have run a file, and so whose defaults hold.
enum class Launch : std::uint8_t {
  deepspeed,
  /// DeepSpeed under accelerate, set up by a DeepSpeed file.
  accelerate_file,
  /// DeepSpeed under accelerate, set up by the launcher file alone.
  accelerate_settings,
  /// DDP or FSDP.
  pytorch,
  one_process,
};

class AccelerateFile {
 public:
  /// Adds to `target` what the file says, and what the DeepSpeed file that it points to says.
  AccelerateFile(const Document& document, ConfigKeys& target, Config& config)
      : file_(document.file()), target_(target), config_(config) {
    for (const Entry& entry : document.entries()) own_.add(with_fsdp_prefix(entry));
    // -1 leaves the number to the command line.
    for (const Entry& entry : own_.all("num_processes")) {
      if (finite_number(entry) != -1) pass_on("num_processes", ranks_key);
    }
    read_precision();
    const Setting<Kind> kind = own_.get("distributed_type", as_kind);
    if (!kind.value)
      fail<FileError>("{} has no distributed_type. Add one, such as DEEPSPEED", file_);
    if (kind.value == Kind::deepspeed) {
      read_deepspeed();
    } else if (kind.value == Kind::fsdp) {
      read_fsdp(kind.source);
    } else {
      if (kind.value == Kind::none) launch_ = Launch::one_process;
      set_nearest_stage(0, "plain data parallelism", kind.source);
    }
    read_mesh();
    require_no_parallelism(own_, "parallelism_config.parallelism_config_tp_size", "tensor");
    require_no_parallelism(own_, "parallelism_config.parallelism_config_cp_size", "context");
    require_no_parallelism(own_, "parallelism_config.parallelism_config_sp_size", "sequence");
    require_no_parallelism(own_, "tp_config.tp_size", "tensor");

    std::vector<std::string_view> inert;
    if (kind.value != Kind::deepspeed) inert.emplace_back("deepspeed_config");
    if (kind.value != Kind::fsdp) inert.emplace_back("fsdp_config");
    inert.insert(inert.end(), inert_accelerate_keys.begin(), inert_accelerate_keys.end());
    own_.report_rest(inert, config_, "accelerate", [](std::string_view key) {
      return !is_within(key, "deepspeed_config") && !is_within(key, "fsdp_config");
    });
  }

  [[nodiscard]] Launch launch() const { return launch_; }

 private:
  enum class Kind : std::uint8_t { none, ddp, deepspeed, fsdp };

  /// The launcher adds the prefix that older files lack.
  static Entry with_fsdp_prefix(Entry entry) {
    constexpr std::string_view section = "fsdp_config.";
    if (entry.key.starts_with(section) && !entry.key.starts_with("fsdp_config.fsdp"))
      entry.key.insert(section.size(), "fsdp_");
    return entry;
  }

  static Kind as_kind(const Entry& entry) {
    if (lower_case(entry.text).starts_with("multi_")) return Kind::ddp;
    // A YAML 1.1 writer turns a bare NO into false.
    return one_of<Kind>(entry,
                        {{"deepspeed", Kind::deepspeed},
                         {"fsdp", Kind::fsdp},
                         {"no", Kind::none},
                         {"false", Kind::none}},
                        "but shardopt does only what DEEPSPEED, FSDP, MULTI_GPU and NO do");
  }

  /// The numbers are those of PyTorch's ShardingStrategy.
  static int as_strategy_stage(const Entry& entry) {
    return one_of<int>(entry,
                       {{"full_shard", 3},
                        {"1", 3},
                        {"true", 3},
                        {"shard_grad_op", 2},
                        {"2", 2},
                        {"false", 2},
                        {"no_shard", 0},
                        {"3", 0},
                        {"hybrid_shard", 3},
                        {"4", 3},
                        {"hybrid_shard_zero2", 2},
                        {"_hybrid_shard_zero2", 2},
                        {"5", 2}},
                       "but must be a sharding strategy, such as FULL_SHARD");
  }

  /// Of a key that is there with and without its prefix, the launcher takes the later.
  std::optional<Entry> last(std::string_view key) {
    const std::vector<Entry> entries = own_.all(key);
    return entries.empty() ? std::nullopt : std::optional(entries.back());
  }

  void note_no_effect(const std::optional<Entry>& entry, std::string_view reason) {
    if (entry) config_.notes.push_back(formatted("{} has no effect {}", entry->source, reason));
  }

  void pass_on(std::string_view key, std::string_view as) {
    for (const Entry& entry : own_.all(key))
      target_.add({std::string(as), entry.text, entry.source});
  }

  /// The launcher takes a section's keys for its own flags, so that one there wins.
  void read_precision() {
    std::optional<Entry> chosen = last("mixed_precision");
    if (const std::optional<Entry> inner = last("deepspeed_config.mixed_precision")) {
      note_no_effect(chosen, "beside " + inner->source);
      chosen = inner;
    }
    const std::optional<Entry> retired = last("fp16");
    if (chosen) {
      target_.add({std::string(precision_key), chosen->text, chosen->source});
      note_no_effect(retired, "beside " + chosen->source);
    } else if (retired && as_flag(*retired)) {
      target_.add({std::string(precision_key), "fp16", retired->source});
      config_.notes.push_back(retired->source +
                              " is a retired form, and was read as mixed_precision");
    }
  }

  void read_deepspeed() {
    pass_on("deepspeed_config.zero_stage", stage_key);
    pass_on("deepspeed_config.gradient_accumulation_steps", "gradient_accumulation_steps");
    pass_on("deepspeed_config.gradient_clipping", "gradient_clipping");
    pass_on("deepspeed_config.offload_optimizer_device", state_offload_key);
    pass_on("deepspeed_config.offload_param_device", weight_offload_key);
    pass_on("deepspeed_config.offload_optimizer_nvme_path", state_path_key);
    pass_on("deepspeed_config.offload_param_nvme_path", weight_path_key);
    const std::optional<Entry> pointer = last("deepspeed_config.deepspeed_config_file");
    const bool has_file = pointer && lower_case(pointer->text) != "none";
    launch_ = has_file ? Launch::accelerate_file : Launch::accelerate_settings;
    if (!has_file) return;
    for (const Entry& entry : target_.entries()) {
      if (entry.key == ranks_key) continue;
      config_.notes.push_back(
          entry.source +
          " was read, though accelerate would refuse it beside a deepspeed_config_file");
    }
    follow(*pointer);
  }

  void follow(const Entry& pointer) {
    const Path beside = Path(file_).parent_path() / pointer.text;
    const Path path = is_there(beside) ? beside : Path(pointer.text);
    if (!is_there(path)) {
      refuse(pointer,
             formatted(
                 "but there is no such file beside {} or in the working folder. Correct the path",
                 file_));
    }
    if (std::error_code error;
        is_there(pointer.text) && !std::filesystem::equivalent(path, pointer.text, error)) {
      config_.notes.push_back(
          formatted("{} was taken as {}, but accelerate would read the file of that name in the "
                    "working folder",
                    pointer.source, path.string()));
    }
    const Document document = read_document(path);
    if (!is_deepspeed(document) || is_accelerate(document))
      refuse(pointer, "but that is no DeepSpeed config");
    for (const Entry& entry : document.entries()) target_.add(entry);
  }

  /// FSDP 1 has a sharding strategy, and FSDP 2 a flag. accelerate's questionnaire writes either as
  /// reshard_after_forward.
  void read_fsdp(const std::string& source) {
    const int version = own_.get("fsdp_config.fsdp_version", as_whole<int, 1, 2>).value.value_or(1);
    const std::optional<Entry> strategy = last("fsdp_config.fsdp_sharding_strategy");
    const std::optional<Entry> reshard = last("fsdp_config.fsdp_reshard_after_forward");
    const bool is_flag = reshard && flag_in(*reshard).has_value();
    if (version == 2) note_no_effect(strategy, "in FSDP 2, which has reshard_after_forward");
    if (version == 1 && strategy) {
      note_no_effect(reshard, "beside " + strategy->source);
      set_nearest_stage(as_strategy_stage(*strategy), "FSDP", strategy->source);
      read_hybrid(*strategy);
    } else if (version == 2 && reshard && is_flag) {
      set_nearest_stage(as_flag(*reshard) ? 3 : 2, "FSDP", reshard->source);
    } else if (reshard && !is_flag) {
      const int stage = as_strategy_stage(*reshard);
      set_nearest_stage(stage, "FSDP", reshard->source);
      read_hybrid(*reshard);
      if (version == 1 && stage != 3) {
        config_.notes.push_back(reshard->source +
                                " was read, though accelerate 1.13 overlooks it and shards fully");
      }
    } else {
      if (reshard && !as_flag(*reshard)) note_no_effect(reshard, "without fsdp_version: 2");
      set_nearest_stage(3, "FSDP", source);
    }
    if (const std::optional<Entry> offload = last("fsdp_config.fsdp_offload_params")) {
      for (const std::string_view key : {state_offload_key, weight_offload_key})
        target_.add({std::string(key), as_flag(*offload) ? "cpu" : "none", offload->source});
    }
  }

  /// FSDP 1 shards within each machine. accelerate's num_processes counts those of all machines.
  void read_hybrid(const Entry& strategy) {
    const std::string name = lower_case(strategy.text);
    if (name.find("hybrid") == std::string::npos && name != "4" && name != "5") return;
    const Setting<int> ranks = target_.get(ranks_key, as_whole<int>);
    const Setting<int> machines = own_.get("num_machines", as_whole<int>);
    if (ranks.value && machines.value && *ranks.value % *machines.value != 0) {
      refuse(strategy, formatted("but {} processes do not fill {} machines evenly", *ranks.value,
                                 *machines.value));
    }
    const int size = ranks.value && machines.value ? *ranks.value / *machines.value : 0;
    target_.add({std::string(shard_size_key), std::to_string(size), strategy.source});
  }

  /// FSDP 2 has a mesh of replicas by shards.
  void read_mesh() {
    const Setting<int> replicas =
        own_.get("parallelism_config.parallelism_config_dp_replicate_size", as_whole<int>);
    const Setting<int> shards =
        own_.get("parallelism_config.parallelism_config_dp_shard_size", as_whole<int>);
    if (replicas.value.value_or(1) == 1) return;
    const Setting<int> ranks = target_.get(ranks_key, as_whole<int>);
    if (ranks.value && *ranks.value != std::int64_t{*replicas.value} * shards.value.value_or(1)) {
      fail<FileError>("{} is {}, but {} replicas of {} shards are not {} processes",
                      replicas.source, *replicas.value, *replicas.value, shards.value.value_or(1),
                      *ranks.value);
    }
    target_.add({std::string(shard_size_key), std::to_string(shards.value.value_or(1)),
                 shards.value ? shards.source : replicas.source});
  }

  void set_nearest_stage(int stage, std::string_view kind, const std::string& source) {
    target_.add({std::string(stage_key), std::to_string(stage), source});
    config_.notes.push_back(
        formatted("{} asks for {}. The nearest ZeRO stage is {}", source, kind, stage));
  }

  std::string file_;
  Launch launch_ = Launch::pytorch;
  ConfigKeys own_;
  ConfigKeys& target_;
  Config& config_;
};

}  // namespace shardopt::detail::config
