"""What `prune` and `export` share: measuring a model, and writing a simpler one only if it is about as good."""

import math
import os
from collections.abc import Callable
from pathlib import Path
from typing import Any, NamedTuple

import torch
from accelerate import PartialState

from ..checkpoints.contents import CheckpointTensors
from ..checkpoints.dtypes import compute_in_float32
from ..checkpoints.loading import Checkpoint, open_checkpoint, require_base_used, resolve_max_length
from ..checkpoints.output_directory import check_directory_empty, remove_path, stage_directory
from ..checkpoints.tensor_names import TensorNames
from ..checkpoints.weights import get_local_directory
from ..data.summary import log_on_main_process, log_scoring_data
from ..data.windows import Windows, read_checkpoint_windows
from ..diagnostics.evaluation_loop import run_evaluation_loop
from ..diagnostics.measurements import MetricRecorder
from ..diagnostics.report import DEFAULT_MAX_LOSS_INCREASE
from ..modeling.native import has_native_mhc
from .merging import Merger
from .output import write_model


class CalibrationResult(NamedTuple):
    """A loaded model, which may be edited, and its measurements on the data."""

    model: Any
    contents: CheckpointTensors
    names: TensorNames
    checkpoint: Checkpoint
    sublayers: dict[Any, dict[str, Any]]  # by connection
    windows: Windows
    batch_size: int
    first_loss: float

    def loss(self) -> float:
        return run_evaluation_loop(self.model, self.windows, self.batch_size, "Scoring")


class ReducedModel(NamedTuple):
    contents: CheckpointTensors
    config: Any
    loss: float
    change: str  # for the card


def require_converted_text(checkpoint: Checkpoint) -> None:
    if has_native_mhc(checkpoint.config):
        raise ValueError(f"{checkpoint.name} has mHC of its own. Only a converted model can be pruned or exported.")
    checkpoint.require_connections()
    checkpoint.require_language_model()
    if len(checkpoint.config.plans) > 1:
        raise ValueError(f"{checkpoint.name} has connections in its vision stack too, which text can't measure.")


def load_for_scoring(checkpoint: Checkpoint) -> tuple[Any, MetricRecorder]:
    """Return the model in its saved dtype, and a recorder for it. On a CPU it computes in float32."""
    device = PartialState(cpu=not torch.accelerator.is_available()).device
    model = checkpoint.load(dtype="auto").to(device)
    recorder = MetricRecorder(model, images=False)
    if device.type == "cpu":
        compute_in_float32(model, recorder.layers)
    return model, recorder


def calibrate_model(checkpoint: Checkpoint, windows: Windows, batch_size: int) -> CalibrationResult:
    model, recorder = load_for_scoring(checkpoint)
    loss = run_evaluation_loop(model, windows, batch_size, "Measuring", recorder)
    checkpoint.require_finite(loss)
    sublayers = dict(zip(recorder.indices, recorder.collect(), strict=True))
    contents = CheckpointTensors.of(get_local_directory(checkpoint.base))
    return CalibrationResult(
        model, contents, TensorNames(model, contents.tensors), checkpoint, sublayers, windows, batch_size, loss
    )


def reduce_adapter(
    make: Callable[[CalibrationResult], ReducedModel],
    checkpoint: Checkpoint,
    directory: Path,
    windows: Windows,
    batch_size: int,
    max_loss_increase: float,
) -> tuple[float, ReducedModel]:
    """Merge into `directory`, in float32 if the base's dtype costs too much. Returns the adapter's own loss too."""
    merger = Merger(checkpoint)
    loss = run_evaluation_loop(load_for_scoring(checkpoint)[0], windows, batch_size, "Scoring the adapter")
    checkpoint.require_finite(loss)
    for dtype in dict.fromkeys((merger.base_dtype, torch.float32)):
        remove_path(directory)
        merger.write_model(directory, dtype)
        if (
            simpler := make(calibrate_model(open_checkpoint(directory), windows, batch_size))
        ).loss - loss <= max_loss_increase:
            if dtype != merger.base_dtype:
                log_on_main_process(
                    "The output is float32, since rounding to the base's dtype would raise the loss too far."
                )
            break
    return loss, simpler


def reduce_model(
    make: Callable[[CalibrationResult], ReducedModel],
    check: Callable[[Checkpoint], None],
    model: str | os.PathLike,
    output: str | os.PathLike,
    data: Any,
    *,
    max_loss_increase: float = DEFAULT_MAX_LOSS_INCREASE,
    max_length: int | None = None,
    batch_size: int = 4,
    base: Any = None,
    chat_template: Any = None,
) -> dict[str, float]:
    if math.isnan(max_loss_increase):
        raise ValueError("max_loss_increase must be a number.")
    if not isinstance(model, str | os.PathLike):
        raise ValueError("This takes a directory or a Hub id. Save the model first.")
    output = Path(output)
    check_directory_empty(output)
    checkpoint = open_checkpoint(model, base=base)
    require_base_used(base, [checkpoint])
    require_converted_text(checkpoint)
    check(checkpoint)
    reader = checkpoint.replace_chat_template(chat_template)
    windows = read_checkpoint_windows(reader, data, resolve_max_length(checkpoint.config, max_length))
    log_scoring_data(windows, checkpoint.tokenizer, data, chat_template)
    with stage_directory(output) as stage:
        merged = stage / ".merged"
        if checkpoint.adapter:
            before, simpler = reduce_adapter(make, checkpoint, merged, windows, batch_size, max_loss_increase)
        else:
            found = calibrate_model(checkpoint, windows, batch_size)
            before, simpler = found.first_loss, make(found)
        if not simpler.loss - before <= max_loss_increase:
            raise ValueError(
                f"The loss would rise from {before:.4f} to {simpler.loss:.4f}, by more than --max-loss-increase "
                f"({max_loss_increase:g}). Nothing was written."
            )
        change = f"{simpler.change}. Its loss on the calibration data went from {before:.4f} to {simpler.loss:.4f}"
        write_model(stage, checkpoint, simpler.contents, simpler.config, change)
        remove_path(merged)
    return {"loss_before": before, "loss_after": simpler.loss}
