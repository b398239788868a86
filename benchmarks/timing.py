"""Timing contenders side by side, and printing the results as Markdown."""

import fcntl
import os
import platform
import statistics
import time
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from importlib.metadata import version

import torch
from torch.profiler import ProfilerActivity, profile

DEVICE = "cuda" if torch.cuda.is_available() else "cpu"
# Benchmarks that `benchmarks.gpu` starts side by side hold this file's lock: shared to compile, and exclusive to time.
LOCK_FILE = open(os.environ["BENCHMARK_LOCK"], "a") if "BENCHMARK_LOCK" in os.environ else None  # noqa: SIM115


def set_lock(operation: int) -> None:
    if LOCK_FILE is not None:
        fcntl.flock(LOCK_FILE, operation)


set_lock(fcntl.LOCK_SH)


@contextmanager
def reserve_device() -> Iterator[None]:
    """Wait until every other benchmark has ended, or waits here too."""
    synchronize()
    torch.cuda.empty_cache()
    set_lock(fcntl.LOCK_EX)
    yield
    synchronize()
    torch.cuda.empty_cache()
    set_lock(fcntl.LOCK_UN)


def capture_graph(run: Callable[[], object]) -> Callable[[], object]:
    run()
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        run()
    return lambda keep=run: graph.replay()  # the graph reads the tensors that `run` holds


def synchronize() -> None:
    if DEVICE == "cuda":
        torch.cuda.synchronize()


def seconds(run: Callable[[], object], calls: int = 1) -> float:
    synchronize()
    start = time.perf_counter()
    for _ in range(calls):
        run()
    synchronize()
    return (time.perf_counter() - start) / calls


def race(contenders: dict[str, Callable[[], object]], rounds: int = 7, burst: float = 0.1) -> dict[str, float]:
    """Median seconds per call. Contenders take turns, after a warm-up, so that drift touches all alike."""
    calls = {}
    for name, run in contenders.items():
        run()
        calls[name] = max(1, round(burst / seconds(run)))
    samples = [{name: seconds(run, calls[name]) for name, run in contenders.items()} for _ in range(rounds)]
    return {name: statistics.median(sample[name] for sample in samples) for name in contenders}


def kernel_seconds(run: Callable[[], object], calls: int = 3) -> float:
    """The time that a call's kernels take on the GPU, which is what is left if the host keeps ahead."""
    with profile(activities=[ProfilerActivity.CUDA], acc_events=True) as recorded:
        seconds(run, calls)
    return sum(event.device_time_total for event in recorded.key_averages()) / calls / 1e6


def describe_hardware() -> str:
    name = torch.cuda.get_device_name() if DEVICE == "cuda" else f"{os.cpu_count()} {platform.machine()} cores"
    return f"{name}; torch {torch.__version__}; transformers {version('transformers')}"


def markdown_row(cells: Iterable[object]) -> str:
    return "| " + " | ".join(map(str, cells)) + " |"


def row(cells: Iterable[object]) -> None:
    rounded = (format(cell, ".0f" if cell >= 100 else ".3g") if isinstance(cell, float) else cell for cell in cells)
    print(markdown_row(rounded), flush=True)


def header(*names: str) -> None:
    print()
    row(names)
    row(["---"] * len(names))
