distributed_type: DEEPSPEED  # or FSDP
deepspeed_config: &settings
  zero_stage: 2
  gradient_accumulation_steps: 4
  offload_optimizer_device: cpu
fsdp_config: {fsdp_sharding_strategy: FULL_SHARD, fsdp_offload_params: true}
mixed_precision: 'bf16'
num_processes: 2
tpu_env: [*settings]
