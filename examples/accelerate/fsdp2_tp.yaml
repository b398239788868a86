# One node, as two groups of four GPUs. A group shards each layer and the streams, and FSDP2 shards across the groups.
compute_environment: LOCAL_MACHINE
distributed_type: FSDP
mixed_precision: bf16
num_machines: 1
num_processes: 8
fsdp_config:
  fsdp_version: 2
  fsdp_auto_wrap_policy: TRANSFORMER_BASED_WRAP
  fsdp_reshard_after_forward: true
  fsdp_state_dict_type: FULL_STATE_DICT
  fsdp_cpu_ram_efficient_loading: false
parallelism_config:
  parallelism_config_tp_size: 4
  parallelism_config_dp_shard_size: 2
