"""Which `TrainingArguments` a run may write to its files. Text can hold a token or a local path, so it is opt-in."""

import dataclasses
import json
import re
from typing import Any

import xxhash
from transformers import TrainingArguments

FIELD_DEFAULTS = {field.name: field.default for field in dataclasses.fields(TrainingArguments)}
FIELD_NAMES = frozenset(FIELD_DEFAULTS)
# Fields that don't affect the weights, and so may change when a run resumes.
INERT_FIELDS = re.compile(
    r"(log|logging|eval|save|hub|ddp|do)_\w+|dataloader_(?!drop_last)\w+|(gradient|activation)_checkpointing\w*"
    r"|per_device_eval_batch_size|[bf][fp]16_full_eval|disable_tqdm|push_to_hub|enable_jit_checkpoint|local_rank"
    r"|include_num_input_tokens_seen|skip_memory_metrics|torch_empty_cache_steps|use_cache|length_column_name"
    r"|ignore_data_skip|restore_callback_states_from_checkpoint"
)
# Text fields that affect the weights. The first are saved as they are; the second may be paths, and are hashed.
SAVED_TEXT_FIELDS = frozenset(
    {
        *("optim", "optim_args", "optim_target_modules", "lr_scheduler_type", "lr_scheduler_kwargs"),
        *("torch_compile_backend", "torch_compile_mode", "liger_kernel_config"),
        *("train_sampling_strategy", "length_column_name"),
    }
)
HASHED_TEXT_FIELDS = frozenset({"accelerator_config", "deepspeed", "fsdp", "fsdp_config", "parallelism_config"})
HASH_PREFIX = "xxh3:"


def filter_recorded_fields(fields: dict[str, Any]) -> dict[str, Any]:
    """Return `fields` without the `TrainingArguments` that may not be saved. Filtering twice changes nothing."""
    recorded = {}
    for name, value in fields.items():
        if name not in FIELD_NAMES or name in SAVED_TEXT_FIELDS or value is None or isinstance(value, int | float):
            recorded[name] = value
        elif name in HASHED_TEXT_FIELDS:
            text = str(value)
            recorded[name] = (
                text if text.startswith(HASH_PREFIX) else HASH_PREFIX + xxhash.xxh3_64_hexdigest(text.encode())
            )
    return recorded


class RecordedArguments(TrainingArguments):
    """Trainer pickles its arguments into `training_args.bin`, and its loggers write `to_dict()`. Both are filtered."""

    def to_dict(self) -> dict[str, Any]:
        return filter_recorded_fields(super().to_dict())

    def __getstate__(self) -> dict[str, Any]:
        return self.to_dict()


def select_identity(settings: dict[str, Any], defaults: dict[str, Any]) -> dict[str, Any]:
    """Return the recorded `settings` that affect the weights, and differ from their defaults.

    Args:
        defaults: The command's own, which take precedence over those of `TrainingArguments`.
    """
    defaults = json.loads(json.dumps(FIELD_DEFAULTS | defaults, default=str))
    return {
        name: value
        for name, value in filter_recorded_fields(settings).items()
        if not INERT_FIELDS.fullmatch(name) and value != defaults.get(name)
    }
