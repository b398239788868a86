"""Writing a model's directory that works on its own."""

from pathlib import Path
from typing import Any

from ..checkpoints.auxiliary_files import (
    ORIGINAL_FILES,
    copy_adapter_licenses,
    copy_auxiliary_files,
    restore_originals,
    write_generation_config,
)
from ..checkpoints.cards import write_derived_card
from ..checkpoints.config_file import write_config
from ..checkpoints.contents import CheckpointTensors
from ..checkpoints.loading import Checkpoint
from ..checkpoints.output_directory import wrap_write_errors
from ..checkpoints.tokenizer_files import update_tokenizer_files
from ..checkpoints.weights import download_auxiliary_files, get_local_directory, write_weights


def require_unquantized(checkpoint: Checkpoint) -> None:
    if checkpoint.is_quantized:
        raise ValueError(f"{checkpoint.base} is quantized, so its weights can't be changed. Use the unquantized model.")


def write_model(directory: Path, checkpoint: Checkpoint, contents: CheckpointTensors, config: Any, change: str) -> None:
    """Write `contents` and `config` with the other files of `checkpoint`. `change` tells the card what was done."""
    source, is_converted = get_local_directory(checkpoint.base), config.model_type == "mhc"
    with wrap_write_errors(directory.parent):
        directory.mkdir(parents=True, exist_ok=True)
        write_weights(directory, contents.shards)
        copy_auxiliary_files(source, directory, excluded=() if is_converted else (ORIGINAL_FILES,))
        if not is_converted:
            restore_originals(source, directory)
        if checkpoint.adapter:
            copy_adapter_licenses(download_auxiliary_files(checkpoint.adapter), directory)
        write_config(directory, config, source)
        update_tokenizer_files(directory, checkpoint.tokenizer)
        if checkpoint.has_generation_config:
            write_generation_config(directory, checkpoint.generation)
        write_derived_card(directory, checkpoint.adapter, checkpoint.base, change, is_converted, checkpoint.head)
