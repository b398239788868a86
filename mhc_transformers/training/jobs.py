"""What `finetune` and `pretrain` share: the data, and a run from claiming its directory to publishing it."""

import re
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from datetime import datetime
from pathlib import Path
from typing import Any

import torch
from transformers import TrainingArguments

from ..checkpoints.loading import Checkpoint
from ..checkpoints.output_directory import STAGE, lock_directory, publish_stage, wrap_write_errors
from ..checkpoints.source import is_multimodal
from ..data.held_out import drop_identical_windows, drop_overlap, split_eval_windows
from ..data.layouts import require_options_applied
from ..data.splits import TRAINING
from ..data.summary import describe_data, format_token_count_warning, format_token_counts, log_on_main_process
from ..data.windows import Records, Windows, read_checkpoint_windows
from ..diagnostics.callback import MHCCallback
from ..diagnostics.report import DEFAULT_MAX_LOSS_INCREASE
from ..integrations.transformers import preserve_use_cache, use_default_generation_config
from .checked import CheckedTrainer, require_finite
from .evaluation import extract_scores, get_ignored_output_keys, sort_longest_first
from .runs import CheckpointManifestCallback, Run
from .saving import round_to, save_weights, undo_rounding

Scores = dict[str, Any]


def read_data(
    checkpoint: Checkpoint,
    data: Any,
    eval_data: Any,
    length: int,
    today: datetime,
    version: int,
    records: Records | None = None,
) -> tuple[Windows, Windows]:
    """Return the training and the held-out windows, for a run that began `today` with the defaults of `version`.

    Args:
        records: The part of `data` to tokenize. By default all of it.
    """
    options: dict[str, Any] = {"today": today, "trims_after_end": version > 1}
    found = [read_checkpoint_windows(checkpoint, data, length, splits=TRAINING, records=records, **options)]
    if eval_data is not None:
        found.append(read_checkpoint_windows(checkpoint, eval_data, length, **options))
    require_options_applied([data, eval_data], [windows.statistics for windows in found])
    train, held_out = split_eval_windows(*found) if eval_data is None else drop_identical_windows(*found)
    if version > 1:
        train, held_out = drop_overlap(train, held_out, length, checkpoint.tokenizer.all_special_ids)
    read = (line for windows in found for line in describe_data(windows, checkpoint.tokenizer))
    log_on_main_process(
        *read,
        format_token_counts("Training", train),
        format_token_counts("Held out", held_out),
        *format_token_count_warning(held_out),
    )
    return train, sort_longest_first(held_out)


def may_have_unused_parameters(model: Any) -> bool:
    """DDP fails on a parameter without a gradient, unless it is told to look for them."""
    names = (name for name, parameter in model.named_parameters() if parameter.requires_grad)
    return is_multimodal(model.config) or any(re.search(r"indexer|compressor|experts\.0\.", name) for name in names)


@contextmanager
def open_run(run: Run, args: TrainingArguments, model: Any) -> Iterator[str | None]:
    """Holds the run's directory, and yields the checkpoint to resume from. `model` is without its adapter."""
    if args.ddp_find_unused_parameters is None:
        args.ddp_find_unused_parameters = may_have_unused_parameters(model)
    with ExitStack() as stack, preserve_use_cache(model), use_default_generation_config(model):
        with args.main_process_first(local=False):
            if args.process_index == 0:
                stack.enter_context(lock_directory(run.directory))
                run.begin()
            resume = run.find_latest_checkpoint()
        if resume:
            log_on_main_process(f"Resuming from {resume}.")
            if run.version == 1:
                log_on_main_process(
                    "An earlier release began this run, so it keeps that release's defaults. See the changelog."
                )
        elif "results" in run.read_unfinished_record():
            log_on_main_process(f"{run.directory} has no checkpoint to go on from, so training starts at step 0.")
        args.eval_on_start = resume is None  # a checkpoint's log has the first score
        yield resume


def score_as_saved(trainer: CheckedTrainer, dtype: Any, may_widen: bool) -> tuple[dict[str, float], Any]:
    """Return the held-out scores of the weights as they will be saved, and the dtype to save them in.

    Args:
        dtype: What the weights are rounded to, or None for an adapter.
        may_widen: Keep float32 if rounding to a 16-bit `dtype` raises the loss.
    """

    def compute_scores() -> dict[str, float]:
        return extract_scores(trainer.evaluate(ignore_keys=get_ignored_output_keys(trainer.model)))

    exact = compute_scores() if may_widen and dtype.itemsize < 4 else None
    values = [] if dtype is None else round_to(trainer.model, dtype, keeps_values=exact is not None)
    scores = compute_scores()
    if exact is None or not scores["loss"] - exact["loss"] > DEFAULT_MAX_LOSS_INCREASE:
        return scores, dtype
    undo_rounding(trainer.model, dtype, values)
    name = str(dtype).removeprefix("torch.")
    log_on_main_process(
        f"Rounding to {name} would raise the held-out loss from {exact['loss']:.4f} to {scores['loss']:.4f}, so the "
        "output is float32."
    )
    return exact, torch.float32


def train_and_score(
    trainer: CheckedTrainer, tokenizer: Any, run: Run, resume: str | None, dtype: Any = None, may_widen: bool = False
) -> tuple[Scores, Any]:
    """Return the held-out scores before and after, and the dtype from `score_as_saved`."""
    trainer.add_callback(CheckpointManifestCallback(trainer.accelerator, tokenizer, run))
    if trainer.args.report_to:
        trainer.add_callback(MHCCallback(trainer))
    try:
        trainer.train(resume, ignore_keys_for_eval=get_ignored_output_keys(trainer.model))
        before = extract_scores(next(entry for entry in trainer.state.log_history if "eval_tokens" in entry))
        after, dtype = score_as_saved(trainer, dtype, may_widen)
        require_finite(after["loss"], "on the held-out data")
        if after["loss"] == before["loss"]:
            raise FloatingPointError(
                f"{trainer.state.global_step} step(s) changed nothing, so nothing was saved. "
                "Raise the learning rate, or train for longer than the warm-up."
            )
    except FloatingPointError:
        if run.directory.is_dir():  # on any rank: the others may not have seen the loss
            run.update_record(diverged=True)
        raise
    if after["loss"] > before["loss"]:
        log_on_main_process(
            "The held-out loss rose: this model is worse than it began. Try a lower rate, or fewer steps."
        )
    return {"before": before, "after": after}, dtype


def publish_run(trainer: CheckedTrainer, run: Run, dtype: Any, complete: Callable[[Path], None], **record: Any) -> None:
    """`complete` adds the other files to the directory that has the weights."""
    trainer.finish_checkpoint_uploads()
    with wrap_write_errors(run.directory):
        save_weights(trainer, run.directory / STAGE, dtype)
        if trainer.args.process_index == 0:
            complete(run.directory / STAGE)
            publish_stage(run.directory)
            run.finish(**record)
    trainer.accelerator.wait_for_everyone()
    trainer.upload_output()
