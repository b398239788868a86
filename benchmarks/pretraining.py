"""The speed of `pretrain` at its defaults.

    python -m benchmarks.pretraining [--arm plain mhc]

On a GPU: the throughput that it reports for a Llama of 124M parameters. On a CPU: a step of `pretrain --plain` beside
a step of a bare PyTorch loop on the same model.
"""

import argparse
import statistics
import tempfile
import time
from contextlib import ExitStack
from pathlib import Path
from typing import Any
from unittest import mock

import torch
from transformers import AutoConfig, AutoModelForCausalLM, Trainer

from mhc_transformers import pretrain
from mhc_transformers.training.schedule import COMPILING_STEPS, ProgressCallback
from mhc_transformers.training.throughput import format_throughput

from .models import llama_config
from .quality.pretraining import save_config
from .timing import DEVICE, describe_hardware, header, reserve_device, row, seconds

SHAPES = [(8, 64, 16, 128), (4, 256, 8, 256)]  # layers, width, batch, length
STEPS, GPU_STEPS = 40, 200
CORPUS = Path(torch.nn.__file__).parent / "modules/*.py"


def measure_on_gpu(directory: Path, arm: str, **options: object) -> dict[str, float]:
    config_directory, begin_step = save_config(directory / "config", 12, 768), ProgressCallback.on_step_begin
    llama_config("124M").save_pretrained(config_directory)

    def reserve_then_begin(progress: ProgressCallback, args: object, state: Any, *rest: object, **more: object) -> None:
        if state.global_step == COMPILING_STEPS:
            reservation.enter_context(reserve_device())
        begin_step(progress, args, state, *rest, **more)

    options |= {"plain": arm == "plain", "eval_steps": GPU_STEPS, "disable_tqdm": True}
    with ExitStack() as reservation, mock.patch.object(ProgressCallback, "on_step_begin", reserve_then_begin):
        return pretrain(config_directory, CORPUS, directory / "run", GPU_STEPS * 8 * 1024, **options)["throughput"]


def compare(directory: Path, layers: int, width: int, batch: int, length: int) -> tuple[float, float]:
    """Median seconds. The two take turns: a bare step runs before each of ours, which is the time between two."""
    config = save_config(directory / "config", layers, width)
    model = AutoModelForCausalLM.from_config(AutoConfig.from_pretrained(config)).to(DEVICE).train()
    optimizer, ids = (
        torch.optim.AdamW(model.parameters(), fused=True),
        torch.randint(256, (batch, length), device=DEVICE),
    )
    bare, marks, fetch = [], [], Trainer.get_batch_samples

    def bare_step() -> None:
        model(ids, labels=ids, use_cache=False).loss.backward()
        torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()
        optimizer.zero_grad()

    def in_turn(*args: object) -> object:
        marks.append(time.perf_counter())
        bare.append(seconds(bare_step))
        return fetch(*args)

    options = {"max_length": length, "per_device_train_batch_size": batch, "eval_steps": STEPS, "disable_tqdm": True}
    with mock.patch.object(Trainer, "get_batch_samples", in_turn):
        pretrain(
            config,
            CORPUS,
            directory / "run",
            STEPS * batch * length,
            plain=True,
            **options,
        )
    ours = [end - start - other for start, end, other in zip(marks, marks[1:], bare, strict=False)]
    return statistics.median(bare), statistics.median(ours)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--arm", nargs="+", choices=["plain", "mhc"], default=["plain", "mhc"])
    arms, found = parser.parse_args().arm, []
    if DEVICE == "cuda":
        for arm in arms:
            with tempfile.TemporaryDirectory() as directory:
                print(f"{describe_hardware()}; {arm}: {format_throughput(measure_on_gpu(Path(directory), arm))}")
        return
    for shape in SHAPES:
        with tempfile.TemporaryDirectory() as directory:
            found.append(compare(Path(directory), *shape))
    print(describe_hardware())
    header("Layers", "Width", "Batch", "Length", "Bare loop, ms", "pretrain, ms", "Ratio")
    for shape, (bare, ours) in zip(SHAPES, found, strict=True):
        row([*shape, bare * 1e3, ours * 1e3, ours / bare])


if __name__ == "__main__":
    main()
