"""One run of a study, which is one call of `pretrain`."""

import gc
import logging
import math
import platform
import sys
import tempfile
import time
from collections.abc import Iterator
from contextlib import contextmanager, redirect_stderr, redirect_stdout
from dataclasses import dataclass, replace
from io import StringIO
from pathlib import Path
from typing import Any

import numpy
import torch

from ..checkpoints.loading import open_checkpoint
from ..training.corpus import Corpus
from ..training.extension import ExtendableRun
from ..training.pretrain import pretrain, resolve_source_and_settings
from ..training.schedule import CURVE_POINTS, UNKNOWN_STEPS
from .memory import measure_cpu_memory
from .plan import Result, Task
from .stored_corpus import find_report_half, load_corpus
from .widening import widen_config

CHECKPOINT_COUNT, MAX_SAVE_STEPS = 5, 500
TIMED_STEPS, TIMED_WINDOWS = 8, 2
EVALUATION_COST = 1 / 3  # of a training step, for each token
DIVERGED = {"tuning_loss": None, "report_loss": None}


@dataclass(frozen=True)
class Setup:
    """What all runs of a study share.

    Attributes:
        arguments: Keyword arguments of `pretrain`.
    """

    directory: Path
    max_tokens: int
    max_length: int
    sequences_per_step: int
    first_seed: int
    hc_backend: str
    arguments: dict[str, Any]

    @property
    def step_count(self) -> int:
        return math.ceil(self.max_tokens / (self.sequences_per_step * self.max_length))

    def call_pretrain(self, config: Any, corpus: Corpus, output: Path, options: dict[str, Any]) -> dict[str, Any]:
        """Run `pretrain`, and release the compiled code and the memory that it leaves.

        Only the kernels' warnings are shown, since a kernel that PyTorch replaces changes the times.
        """
        backend = {} if options.get("plain") else {"hc_backend": self.hc_backend}
        options = {"max_length": self.max_length, "disable_tqdm": True} | backend | self.arguments | options
        logger, handler = logging.getLogger("mhc_transformers"), logging.StreamHandler(sys.stderr)
        logger.addHandler(handler)
        try:
            with redirect_stdout(StringIO()), redirect_stderr(StringIO()):
                return pretrain(config, corpus, output, **options)
        finally:
            logger.removeHandler(handler)
            if torch.cuda.is_initialized():
                torch.compiler.reset()
                gc.collect()
                torch.cuda.empty_cache()


def describe_device(setup: Setup) -> str:
    if torch.cuda.is_available() and not setup.arguments.get("use_cpu"):
        return torch.cuda.get_device_name()
    accelerator = None if setup.arguments.get("use_cpu") else torch.accelerator.current_accelerator(True)
    return str(accelerator or f"{torch.get_num_threads()} {platform.machine()} CPU thread(s)")


@contextmanager
def open_config(task: Task) -> Iterator[str]:
    """Yield the name of the task's config, which is a temporary directory if the config is widened."""
    if task.spec.parameter_count is None:
        yield task.model.config
        return
    checkpoint = open_checkpoint(task.model.config)
    source = resolve_source_and_settings(checkpoint, {}, has_baseline=True)[0]
    with tempfile.TemporaryDirectory() as directory:
        widen_config(source, task.spec.parameter_count).save_pretrained(directory)
        checkpoint.tokenizer.save_pretrained(directory)
        yield directory


def summarize_run(results: dict[str, Any], corpus: Corpus) -> Result:
    """Return the losses on each half of the held-out data. A run that ends no better than it began has diverged."""
    if not results["after"]["loss"] < results["before"]["loss"]:
        return DIVERGED
    is_reported, sizes = find_report_half(corpus.held_out), corpus.held_out.index["scored"]

    def compute_loss(point: dict[str, Any], mask: numpy.ndarray) -> float:
        return float(numpy.array(point["window_losses"])[mask].sum() / sizes[mask].sum())

    last = results["curve"][-1]
    return {
        "tuning_loss": compute_loss(last, ~is_reported),
        "report_loss": compute_loss(last, is_reported),
        "curve": [[point["tokens"], point["seconds"], compute_loss(point, is_reported)] for point in results["curve"]],
        **{name: last[name] for name in ("tokens", "seconds")},
        **{name: results[name] for name in ("parameter_count", "flops_per_token", "gradient_norms")},
        **results.get("throughput", {}),
    }


def train_run(setup: Setup, corpus: Corpus, task: Task, directory: Path) -> Result:
    """Train the run in `directory`, or resume it."""
    spec = task.spec
    options = spec.options | {"learning_rate": spec.learning_rate, "embedding_std": spec.embedding_std}
    options |= {"max_seconds": spec.max_seconds} if spec.max_seconds else {"max_tokens": setup.max_tokens}
    options |= {"seed": setup.first_seed + spec.seed_index}
    if not spec.seed_index or spec.parameter_count:  # the report draws no curve of these
        options |= {"eval_steps": UNKNOWN_STEPS}
    if not setup.arguments.keys() & {"save_steps", "save_strategy"}:
        options |= {"save_steps": min(MAX_SAVE_STEPS, math.ceil(setup.step_count / CHECKPOINT_COUNT))}
    try:
        with open_config(task) as config:
            results = ExtendableRun(directory).read_record().get("results")
            results = results or setup.call_pretrain(config, corpus, directory, options)
    except FloatingPointError:
        return DIVERGED
    result = summarize_run(results, corpus) | {"device": describe_device(setup)}
    if spec.seed_index == 1 and not (spec.max_seconds or spec.parameter_count or "peak_memory_gib" in result):
        batch_size = setup.sequences_per_step // setup.arguments.get("gradient_accumulation_steps", 1)
        with redirect_stderr(StringIO()):
            result["peak_memory_gib"] = measure_cpu_memory(directory, batch_size, setup.max_length)
    return result


def estimate_run_seconds(setup: Setup, runs: list[tuple[str, dict[str, Any]]]) -> list[float]:
    """Return the time of a whole run of each config and arm's options, from a trial of `TIMED_STEPS` steps."""
    corpus, tokens_per_step = load_corpus(setup.directory), setup.sequences_per_step * setup.max_length
    sample = corpus._replace(held_out=replace(corpus.held_out, index=corpus.held_out.index[:TIMED_WINDOWS]))
    work_tokens = setup.step_count * tokens_per_step + EVALUATION_COST * corpus.held_out.scored * (CURVE_POINTS + 3) / 2
    trial_options = {"max_tokens": TIMED_STEPS * tokens_per_step, "eval_steps": UNKNOWN_STEPS, "warmup_steps": 0}
    estimates = []
    for config, options in runs:
        with tempfile.TemporaryDirectory() as directory:
            start_time = time.perf_counter()
            try:
                results = setup.call_pretrain(config, sample, Path(directory), options | trial_options)
            except FloatingPointError:  # the arm's own learning rates diverge
                estimates.append(time.perf_counter() - start_time)
                continue
            setup_seconds = time.perf_counter() - start_time - results["curve"][-1]["seconds"]
        estimates.append(setup_seconds + work_tokens / results["throughput"]["tokens_per_second"])
    return estimates
