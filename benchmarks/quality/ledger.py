"""Each finished run as a file, so that a study resumes, and several processes can share it."""

import dataclasses
import hashlib
import json
from pathlib import Path
from typing import Any

from filelock import FileLock, Timeout
from torch import nn

from mhc_transformers import HyperConnection, parameter_groups

from . import finetuning, pretraining
from .runs import Run

Result = dict[str, Any]


def train(run: Run) -> Result:
    return (finetuning if run.model else pretraining).train(run)


def settings(run: Run) -> dict[str, Any]:
    """The fields that differ from their defaults, so that a new field leaves finished runs valid."""
    return {f.name: getattr(run, f.name) for f in dataclasses.fields(run) if getattr(run, f.name) != f.default}


def identity(run: Run) -> dict[str, Any]:
    """A run with connections is a new run once the package's defaults for them change."""
    data = b"".join(path.read_bytes() for path in pretraining.files(run.data))
    found = settings(run) | {"data": hashlib.sha256(data).hexdigest()}
    if run.mixing:
        probe, backbone = HyperConnection(run.width, 0, hc_mixing=run.mixing), nn.Linear(8, 1)
        backbone.weight.requires_grad_(not run.lora_rank)  # its bias stands in for an adapter
        groups = parameter_groups(nn.Sequential(probe, backbone), run.learning_rate)
        rates = [] if run.plain_trainer else [group["lr"] for group in groups[-3:]]
        found["defaults"] = [float(f"{x:.4g}") for x in (*rates, *probe.scale.tolist(), probe.bias.norm().item())]
    return found


class Ledger:
    def __init__(self, directory: Path) -> None:
        self.directory = directory
        directory.mkdir(parents=True, exist_ok=True)

    def path(self, run: Run) -> Path:
        digest = hashlib.sha256(json.dumps(identity(run), sort_keys=True).encode()).hexdigest()
        return self.directory / f"{digest[:16]}.json"

    def finish(self, run: Run, wait: bool) -> None:
        path = self.path(run)
        if path.exists():
            return
        try:
            lock = FileLock(path.with_suffix(".lock")).acquire(blocking=wait)
        except Timeout:  # another process has this run
            return
        with lock:
            if not path.exists():
                result = train(run)
                path.with_suffix(".part").write_text(json.dumps({"run": identity(run)} | result))
                path.with_suffix(".part").replace(path)
                print(f"{result['loss']:.4f} in {result['seconds']:.0f} s: {settings(run)}", flush=True)

    def results(self, runs: list[Run]) -> list[Result]:
        """Train what is missing: first the runs that no other process has, and then wait for the rest."""
        for wait in (False, True):
            for run in runs:
                self.finish(run, wait)
        return [json.loads(self.path(run).read_text()) for run in runs]
