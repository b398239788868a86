"""The `TrainingArguments` of `finetune` and `pretrain`. Each one that is given either applies or is refused."""

import math
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch
from accelerate import ParallelismConfig
from transformers import TrainingArguments

from .evaluation import SCORING
from .recording import FIELD_NAMES, RecordedArguments
from .tensor_parallel import get_parallelism_config

REFUSED_FIELDS = {
    "resume_from_checkpoint": "to resume a run, repeat its command without it",
    **dict.fromkeys(("output_dir", "eval_on_start", "prediction_loss_only", *SCORING), "the command sets it itself"),
    **dict.fromkeys(
        ("eval_do_concat_batches", "eval_accumulation_steps", "eval_use_gather_object", "include_for_metrics"),
        "each held-out batch is scored as it arrives",
    ),
    "length_column_name": "the lengths are those of the windows",
}
# Fields that have one valid value, and the cause.
FIXED_VALUES = {
    "ignore_data_skip": (False, "a resumed run would get other batches than an uninterrupted one"),
    "dataloader_in_order": (True, "a resumed run would get other batches than an uninterrupted one"),
    "logging_nan_inf_filter": (False, "a loss that is not finite stops the run"),
    "do_train": (True, "the command trains"),
    "do_eval": (True, "the command scores the held-out data"),
    "do_predict": (False, "the command has no test set. Use `mhc eval`"),
}
POSITIVE_FIELDS = (
    *("per_device_train_batch_size", "per_device_eval_batch_size", "gradient_accumulation_steps"),
    *("num_train_epochs", "eval_steps", "save_steps", "logging_steps"),
)
NON_NEGATIVE_FIELDS = (
    *("learning_rate", "weight_decay", "warmup_steps", "max_grad_norm", "label_smoothing_factor", "eval_delay"),
    *("dataloader_num_workers", "neftune_noise_alpha", "save_total_limit", "seed", "data_seed"),
)
FIXED_SCHEDULES = ("linear", "constant", "constant_with_warmup")
PARALLEL_SIZES = ("tp_size", "dp_shard_size", "dp_replicate_size")
ADAMW = ("adamw_torch", "adamw_torch_fused")


def is_checkpointed(args: Any) -> bool:
    return bool(args.gradient_checkpointing or getattr(args, "activation_checkpointing", False))


# Fields that Trainer ignores unless a condition holds: their names, the condition, and its description.
REQUIREMENTS: tuple[tuple[tuple[str, ...], Callable[[Any], Any], str], ...] = (
    (
        ("hub_model_id", "hub_private_repo", "hub_strategy", "hub_always_push", "hub_revision"),
        lambda args: args.push_to_hub,
        "--push-to-hub",
    ),
    (
        ("run_name", "project", "trackio_space_id", "trackio_bucket_id", "trackio_static_space_id"),
        lambda args: args.report_to,
        "--report-to",
    ),
    (("gradient_checkpointing_kwargs", "activation_checkpointing_kwargs"), is_checkpointed, "--gradient-checkpointing"),
    (("liger_kernel_config",), lambda args: args.use_liger_kernel, "--use-liger-kernel"),
    (("fsdp_config",), lambda args: args.fsdp, "--fsdp"),
    (("optim_args", "optim_target_modules"), lambda args: args.optim not in ADAMW, "an --optim that takes it"),
    (
        ("lr_scheduler_kwargs",),
        lambda args: args.lr_scheduler_type not in FIXED_SCHEDULES,
        "an --lr-scheduler-type that takes it",
    ),
    (("warmup_steps",), lambda args: args.lr_scheduler_type != "constant", "an --lr-scheduler-type that warms up"),
    (("num_train_epochs",), lambda args: args.max_steps < 0, "no --max-steps, which overrides it"),
    (("save_steps",), lambda args: args.save_strategy == "steps", "--save-strategy steps"),
    (("logging_steps",), lambda args: args.logging_strategy == "steps", "--logging-strategy steps"),
    (("eval_delay",), lambda args: args.eval_strategy != "no", "--eval-strategy"),
    (
        ("metric_for_best_model", "greater_is_better"),
        lambda args: args.eval_strategy != "no",
        "--eval-strategy",
    ),
    (
        ("dataloader_persistent_workers", "dataloader_prefetch_factor", "dataloader_multiprocessing_context"),
        lambda args: args.dataloader_num_workers,
        "--dataloader-num-workers",
    ),
)


def format_option(name: str) -> str:
    return f"--{name.replace('_', '-')}"


def require_valid_fields(given: dict[str, Any], muon: bool) -> None:
    """Check the names and the ranges of the `given` fields."""
    for name, value in given.items():
        option = format_option(name)
        if name not in FIELD_NAMES:
            raise ValueError(f"{name} is neither an option of this command nor a field of TrainingArguments.")
        if name in REFUSED_FIELDS:
            raise ValueError(f"{option} can't be set: {REFUSED_FIELDS[name]}.")
        if name in FIXED_VALUES and value != FIXED_VALUES[name][0]:
            raise ValueError(f"{option} can't be {value}: {FIXED_VALUES[name][1]}.")
        if value is None:
            continue
        if (name in POSITIVE_FIELDS or (name == "max_steps" and value != -1)) and not 0 < value < math.inf:
            raise ValueError(f"{option} must be above 0, not {value}.")
        if name in NON_NEGATIVE_FIELDS and not 0 <= value < math.inf:
            raise ValueError(f"{option} must be finite and not negative, not {value}.")
        if muon and name == "deepspeed":
            raise ValueError("--muon needs whole matrices, and --deepspeed flattens them. Leave one of them out.")
        if muon and name.startswith("optim"):
            raise ValueError(f"--muon replaces the optimizer, so {option} has no effect. Leave one of them out.")


def get_machine_defaults(given: dict[str, Any]) -> dict[str, Any]:
    on_gpu = torch.cuda.is_available() and not given.get("use_cpu")
    return {
        "bf16": on_gpu and torch.cuda.is_bf16_supported(including_emulation=False) and not given.get("fp16"),
        "use_cpu": not torch.accelerator.is_available(),
        "dataloader_pin_memory": on_gpu,
    }


def create_training_arguments(output: Path, defaults: dict[str, Any], given: dict[str, Any]) -> TrainingArguments:
    """Return the arguments for `given` fields that have passed `require_valid_fields`."""
    if isinstance(sizes := given.get("parallelism_config"), dict):
        if unknown := sorted(sizes.keys() - PARALLEL_SIZES):
            raise ValueError(f"--parallelism-config takes {', '.join(PARALLEL_SIZES)}, not {unknown[0]}.")
        given = given | {"parallelism_config": ParallelismConfig(**sizes)}
    args = RecordedArguments(str(output), **get_machine_defaults(given) | defaults | given | SCORING)
    if (config := get_parallelism_config(args)) and config.cp_size * config.sp_size > 1:
        raise ValueError(
            "The commands weight their loss by whole sequences, so they take no cp_size or sp_size. Use tp_size, which "
            "shards the streams by token too, or train with MHCTrainer."
        )
    for names, condition, description in REQUIREMENTS:
        if (name := next((name for name in names if given.get(name)), None)) and not condition(args):
            raise ValueError(f"{format_option(name)} would have no effect: it needs {description}.")
    return args
