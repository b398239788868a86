"""A worker, which trains a study's runs one after another, and the processes that run several workers."""

import os
import pickle
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from contextlib import ExitStack
from pathlib import Path
from typing import Any

import torch

from ..checkpoints.output_directory import remove_path
from ..data.summary import log_on_main_process
from .journal import RUNS, Journal
from .plan import Plan, has_diverged
from .progress import RunSeconds, format_duration, measure_progress
from .stored_corpus import load_corpus
from .training import Setup, train_run

POLL_SECONDS = 0.5
WORKER_CODE = "from mhc_transformers.study.workers import serve_call; serve_call()"


def run_worker(setup: Setup, plan: Plan, run_seconds: RunSeconds, worker_count: int) -> None:
    """Train until every run of `plan` has finished, here or in another worker."""
    journal, corpus = Journal(setup.directory), load_corpus(setup.directory)
    while True:
        results = journal.read_results()
        if not (tasks := [task for task in plan.list_tasks(results) if task.spec.key not in results]):
            return
        with journal.claim_task(tasks) as claim:
            if claim is None:
                time.sleep(POLL_SECONDS)
                continue
            (task, trial), start_time = claim, time.perf_counter()
            result = train_run(setup, corpus, task, directory := setup.directory / RUNS / task.spec.key)
            journal.finish_trial(trial, result | {"wall_seconds": time.perf_counter() - start_time})
            remove_path(directory)
        finished_count, open_count, seconds = measure_progress(plan, journal.read_results(), run_seconds)
        loss = result["report_loss" if task.spec.seed_index else "tuning_loss"]
        log_on_main_process(
            f"[{finished_count}/{finished_count + open_count}, {format_duration(seconds / worker_count)} left] "
            f"{f'{task.model.name}: ' * (len(plan.models) > 1)}{task.description}: "
            f"{'diverged' if has_diverged(result) else f'loss {loss:.4f}'}"
        )


def list_gpus(uses_cpu: bool) -> list[str]:
    """Return the values of `CUDA_VISIBLE_DEVICES` that select each visible GPU."""
    count, visible = 0 if uses_cpu else torch.cuda.device_count(), os.environ.get("CUDA_VISIBLE_DEVICES")
    return visible.split(",")[:count] if visible else list(map(str, range(count)))


def create_environments(worker_count: int | None, gpus: list[str]) -> list[dict[str, str]]:
    """Return each worker's environment variables. Only a single worker that may use this process has none."""
    worker_count = max(1, len(gpus)) if worker_count is None else worker_count
    thread_count, limit = torch.get_num_threads(), len(gpus) or os.cpu_count() or 1
    if not 1 <= worker_count <= limit:
        raise ValueError(
            f"workers must be from 1 to {limit}, the number of {'GPUs' if gpus else 'CPU cores'}, not {worker_count}. "
            "Workers that share a device would distort each other's times."
        )
    if worker_count == 1 and len(gpus) <= 1:
        return [{}]
    threads = {"OMP_NUM_THREADS": str(max(1, thread_count // worker_count))}
    return [threads | ({"CUDA_VISIBLE_DEVICES": gpus[index]} if gpus else {}) for index in range(worker_count)]


def serve_call() -> None:
    """Run the pickled call on standard input, and pickle its value or its exception into the file `sys.argv[1]`."""
    function, arguments = pickle.load(sys.stdin.buffer)
    try:
        outcome = function(*arguments)
    except (ValueError, OSError, torch.OutOfMemoryError) as error:
        outcome = error
    Path(sys.argv[1]).write_bytes(pickle.dumps(outcome))


def call_in_workers(environments: list[dict[str, str]], function: Callable, *arguments: Any) -> Any:
    """Call `function` in a process for each of `environments`, and return the value from any that completes.

    Unlike `multiprocessing`, this imports no script of the caller, and sets the variables before PyTorch loads.
    """
    if environments == [{}]:
        return function(*arguments)
    with ExitStack() as stack:
        directory, processes = Path(stack.enter_context(tempfile.TemporaryDirectory())), []
        (directory / "call").write_bytes(pickle.dumps((function, arguments)))
        for index, environment in enumerate(environments):
            command = [sys.executable, "-c", WORKER_CODE, str(directory / str(index))]
            call_file = stack.enter_context((directory / "call").open("rb"))
            processes.append(subprocess.Popen(command, stdin=call_file, stdout=2, env=os.environ | environment))
            stack.enter_context(processes[-1])
            stack.callback(processes[-1].terminate)
        statuses = [process.wait() for process in processes]
        outcomes = [pickle.loads((directory / str(i)).read_bytes()) for i, status in enumerate(statuses) if status == 0]
    if values := [outcome for outcome in outcomes if not isinstance(outcome, Exception)]:
        return values[0]
    raise next(
        iter(outcomes), OSError(f"Every worker ended early, with status {statuses}. Repeat the command to resume.")
    )
