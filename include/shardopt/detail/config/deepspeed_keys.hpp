#pragma once

// The keys of DeepSpeed 0.20 that are known, retired or refused.

#include <algorithm>
#include <array>
#include <string>
#include <string_view>
#include <utility>
#include <vector>

#include "shardopt/detail/config/config_keys.hpp"

namespace shardopt::detail::config {

/// They tune or watch DeepSpeed's own machinery, concern the model or the data, or ask for less
/// precision than shardopt keeps.
inline constexpr auto inert_deepspeed_keys =
    std::to_array<std::string_view>({"activation_checkpointing",
                                     "aio",
                                     "amp",
                                     "autotuning",
                                     "checkpoint",
                                     "comet",
                                     "comms_config",
                                     "comms_logger",
                                     "communication_data_type",
                                     "compile",
                                     "compression_training",
                                     "csv_monitor",
                                     "curriculum_learning",
                                     "data_efficiency",
                                     "data_types",
                                     "dataloader_drop_last",
                                     "datastates",
                                     "disable_allgather",
                                     "dump_state",
                                     "eigenvalue",
                                     "elasticity",
                                     "expert_parallel",
                                     "flops_profiler",
                                     "gradient_predivide_factor",
                                     "graph_harvesting",
                                     "hybrid_engine",
                                     "log_level",
                                     "managed_gradient_accumulation",
                                     "memory_breakdown",
                                     "monitor_config",
                                     "nebula",
                                     "pipeline",
                                     "prescale_gradients",
                                     "progressive_layer_drop",
                                     "seq_parallel_communication_data_type",
                                     "sparse_attention",
                                     "sparse_gradients",
                                     "steps_per_print",
                                     "tensor_parallel",
                                     "tensorboard",
                                     "timers",
                                     "torch_autocast",
                                     "use_data_before_expert_parallelism",
                                     "vocabulary_size",
                                     "wall_clock_breakdown",
                                     "wandb",
                                     "weight_quantization",
                                     "zero_allow_untested_optimizer",
                                     "zero_force_ds_cpu_optimizer",
                                     "bf16.bf16_optimizer_states",
                                     "bf16.check_grad_overflow",
                                     "bf16.immediate_grad_update",
                                     "fp16.auto_cast",
                                     "fp16.fp16_master_weights_and_grads",
                                     "optimizer.legacy_fusion",
                                     "zero_optimization.allgather_bucket_size",
                                     "zero_optimization.allgather_partitions",
                                     "zero_optimization.compute_grad_norm",
                                     "zero_optimization.contiguous_gradients",
                                     "zero_optimization.cpu_offload_use_pin_memory",
                                     "zero_optimization.elastic_checkpoint",
                                     "zero_optimization.enable_sanity_checks",
                                     "zero_optimization.ignore_unused_parameters",
                                     "zero_optimization.leaf_module",
                                     "zero_optimization.legacy_stage1",
                                     "zero_optimization.load_from_fp32_weights",
                                     "zero_optimization.log_trace_cache_warnings",
                                     "zero_optimization.memory_efficient_linear",
                                     "zero_optimization.mics_hierarchical_params_gather",
                                     "zero_optimization.overlap_comm",
                                     "zero_optimization.override_module_apply",
                                     "zero_optimization.parameter_alignment",
                                     "zero_optimization.pipeline_loading_checkpoint",
                                     "zero_optimization.reduce_bucket_size",
                                     "zero_optimization.reduce_scatter",
                                     "zero_optimization.retain_gpu_grad_partition_until_step",
                                     "zero_optimization.round_robin_gradients",
                                     "zero_optimization.save_muon_momentum_buffer_in_memory",
                                     "zero_optimization.stage3_allgather_sequential",
                                     "zero_optimization.stage3_gather_16bit_weights_on_model_save",
                                     "zero_optimization.stage3_gather_fp16_weights_on_model_save",
                                     "zero_optimization.stage3_max_live_parameters",
                                     "zero_optimization.stage3_max_reuse_distance",
                                     "zero_optimization.stage3_model_persistence_threshold",
                                     "zero_optimization.stage3_module_granularity_threshold",
                                     "zero_optimization.stage3_param_persistence_threshold",
                                     "zero_optimization.stage3_prefetch_bucket_size",
                                     "zero_optimization.stage3_use_all_reduce_for_fetch_params",
                                     "zero_optimization.sub_group_size",
                                     "zero_optimization.use_multi_rank_bucket_allreduce",
                                     "zero_optimization.zenflow",
                                     "zero_optimization.zero_quantized_gradients",
                                     "zero_optimization.zero_quantized_nontrainable_weights",
                                     "zero_optimization.zero_quantized_weights",
                                     "zero_optimization.zeropp_loco_param",
                                     "optimizer.params.foreach",
                                     "optimizer.params.fp32_optimizer_states",
                                     "optimizer.params.fused",
                                     "optimizer.params.ns_method",
                                     "optimizer.params.set_grad_none",
                                     "zero_optimization.offload_optimizer.buffer_count",
                                     "zero_optimization.offload_optimizer.cpuadam_cores_perc",
                                     "zero_optimization.offload_optimizer.fast_init",
                                     "zero_optimization.offload_optimizer.nvme_path",
                                     "zero_optimization.offload_optimizer.pin_memory",
                                     "zero_optimization.offload_optimizer.pipeline_read",
                                     "zero_optimization.offload_optimizer.pipeline_write",
                                     "zero_optimization.offload_optimizer.ratio",
                                     "zero_optimization.offload_optimizer.super_offload",
                                     "zero_optimization.offload_param.buffer_count",
                                     "zero_optimization.offload_param.buffer_size",
                                     "zero_optimization.offload_param.max_in_cpu",
                                     "zero_optimization.offload_param.nvme_path",
                                     "zero_optimization.offload_param.pin_memory"});

inline constexpr std::string_view stage_key = "zero_optimization.stage";
inline constexpr std::string_view state_offload_key = "zero_optimization.offload_optimizer.device";
inline constexpr std::string_view state_path_key = "zero_optimization.offload_optimizer.nvme_path";
inline constexpr std::string_view weight_path_key = "zero_optimization.offload_param.nvme_path";
inline constexpr std::string_view weight_offload_key = "zero_optimization.offload_param.device";

inline bool is_deepspeed(const Document& document) {
  constexpr auto sections = std::to_array<std::string_view>(
      {"zero_optimization", "train_batch_size", "train_micro_batch_size_per_gpu",
       "gradient_accumulation_steps", "gradient_clipping", "optimizer", "scheduler", "fp16", "bf16",
       "bfloat16"});
  return std::ranges::any_of(document.entries(), [&](const Entry& entry) {
    return std::ranges::find(sections, entry.key.substr(0, entry.key.find('.'))) != sections.end();
  });
}

/// Whether DeepSpeed refuses an unknown key in this place. Elsewhere it passes over one.
inline bool is_checked_by_deepspeed(std::string_view key) {
  constexpr auto sections = std::to_array<std::string_view>(
      {"zero_optimization", "fp16", "bf16", "optimizer.params", "scheduler.params"});
  return std::ranges::any_of(sections,
                             [&](std::string_view section) { return is_within(key, section); });
}

inline void require_no_parallelism(ConfigKeys& keys, std::string_view size_key,
                                   std::string_view kind) {
  for (const Entry& entry : keys.all(size_key)) {
    if (!is_auto(entry) && as_number(entry) > 1)
      refuse(entry, formatted("but shardopt does not set up {} parallelism. Remove the key", kind));
  }
}

inline void rename_retired_keys(ConfigKeys& keys, std::vector<std::string>& notes) {
  const auto note = [&](const std::string& source, std::string_view key) {
    if (!source.empty())
      notes.push_back(formatted("{} is a retired form, and was read as {}", source, key));
  };
  note(keys.rename("bfloat16", "bf16", true), "a key of bf16");
  note(keys.rename("optimizer.params.max_grad_norm", "gradient_clipping"), "gradient_clipping");
  // These were flags, and what they became has a value for each.
  const auto replace_flag = [&](std::string_view old, std::string_view key, const char* on,
                                const char* off) {
    for (const Entry& entry : keys.all(old)) {
      if (is_auto(entry)) continue;
      keys.add({std::string(key), as_flag(entry) ? on : off, entry.source});
      note(entry.source, key);
    }
  };
  replace_flag("zero_optimization", stage_key, "1", "0");
  replace_flag("zero_optimization.cpu_offload", state_offload_key, "cpu", "none");
  replace_flag("zero_optimization.cpu_offload_param", weight_offload_key, "cpu", "none");

  constexpr std::string_view optional_prefix = "zero_optimization.stage3_";
  for (const std::string_view key : inert_deepspeed_keys) {
    if (key.starts_with(optional_prefix))
      keys.rename(formatted("zero_optimization.{}", key.substr(optional_prefix.size())), key);
  }
}

/// Ignoring one of these would train something else than the file asks for.
inline void refuse_unsupported(ConfigKeys& keys) {
  constexpr std::string_view no_autocast =
      "but shardopt has no autocast. Enable fp16 or bf16 instead";
  constexpr std::string_view models_own =
      "but shardopt changes neither the model nor its data. Remove the section";
  for (const auto& [key, reason] :
       {std::pair<std::string_view, std::string_view>("amp.enabled", no_autocast),
        {"torch_autocast.enabled", no_autocast},
        {"elasticity.enabled",
         "but shardopt does not choose the batch size. Remove the section, and give "
         "train_batch_size"},
        {"optimizer.params.maximize",
         "but shardopt minimizes. Remove the key, and negate the loss"},
        {"optimizer.params.amsgrad", "but shardopt has no AMSGrad. Remove the key"},
        {"zero_optimization.zero_quantized_nontrainable_weights",
         "but shardopt stores frozen weights exactly. Remove the key: zero_quantized_weights sends "
         "them in 8 bits too"},
        {"zero_optimization.zero_quantized_gradients",
         "but shardopt sends gradients unquantized. Remove the key"},
        {"progressive_layer_drop.enabled", models_own},
        {"curriculum_learning.enabled", models_own},
        {"data_efficiency.enabled", models_own},
        {"weight_quantization.enabled", models_own}}) {
    for (const Entry& entry : keys.all(key)) {
      if (!is_auto(entry) && as_flag(entry)) refuse(entry, reason);
    }
  }
  require_no_parallelism(keys, "tensor_parallel.autotp_size", "tensor");
  require_no_parallelism(keys, "tensor_parallel.tp.tp_size", "tensor");
  require_no_parallelism(keys, "sequence_parallel_size", "sequence");
  for (const Entry& entry : keys.all("gradient_allreduce_op")) {
    one_of<bool>(entry, {{"mean", true}},
                 "but shardopt averages. Remove the key, and pass step a weight of 1 / ranks");
  }
}

}  // namespace shardopt::detail::config
