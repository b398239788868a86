"""The rules of evidence: tune every arm alike on one split, then report on another split, with other seeds."""

import math
import statistics
from dataclasses import dataclass, replace
from typing import Any

from mhc_transformers.study.plan import LEARNING_RATE_FACTOR
from mhc_transformers.study.search import Point, replay_search

from .ledger import Ledger, Result
from .runs import Run

SEEDS = (1, 2, 3)  # tuning uses 0
MAX_TRIALS = 12


def tune_learning_rate(ledger: Ledger, run: Run) -> dict[Run, float]:
    """Return the loss of each run of `mhc study`'s search, around the learning rate of `run`."""

    def create_run(point: Point) -> Run:
        return replace(run, learning_rate=run.learning_rate * LEARNING_RATE_FACTOR ** point[0])

    def get_loss(point: Point) -> float:
        loss = ledger.results([create_run(point)])[0]["loss"]
        return loss if math.isfinite(loss) else math.inf

    return {create_run(point): loss for point, loss in replay_search(get_loss, 1, MAX_TRIALS).losses.items()}


@dataclass(frozen=True)
class Arm:
    name: str
    run: Run  # as chosen
    grid: dict[Run, float]  # empty if it was not tuned
    results: list[Result]  # one for each seed

    def values(self, key: str) -> list[Any]:
        return [result[key] for result in self.results]

    def ratio(self, key: str, baseline: "Arm") -> float:
        return statistics.median(self.values(key)) / statistics.median(baseline.values(key))

    def differences(self, baseline: "Arm") -> list[float]:
        """Seed by seed: a seed fixes the first weights and the order of the data for both."""
        return [ours - theirs for ours, theirs in zip(self.values("loss"), baseline.values("loss"), strict=False)]


def measure_arm(ledger: Ledger, name: str, run: Run, is_tuned: bool = False, seeds: int = len(SEEDS)) -> Arm:
    """A fine-tune is scored on twice as many tokens as its tuning is."""
    grid = tune_learning_rate(ledger, run) if is_tuned else {}
    run = min(grid, key=grid.__getitem__, default=run)
    repeats = [replace(run, seed=seed, split="report", scored=2 * run.scored) for seed in SEEDS[:seeds]]
    return Arm(name, run, grid, ledger.results(repeats))


def equal_time(ledger: Ledger, baseline: Arm, other: Arm, seeds: int = len(SEEDS)) -> Arm:
    """The baseline again, with as many steps as fit in the time that `other` took."""
    steps = round(baseline.run.steps * other.ratio("seconds", baseline))
    return measure_arm(
        ledger, f"{baseline.name}, equal time ({steps} steps)", replace(baseline.run, steps=steps), seeds=seeds
    )
