"""Which runs a study needs, given those that have finished."""

import json
import math
from collections.abc import Mapping
from dataclasses import asdict, dataclass, replace
from functools import cached_property, partial
from typing import Any, NamedTuple

import xxhash

from .arms import Arm
from .search import Point, Search, replay_equal_searches

LEARNING_RATE_FACTOR, EMBEDDING_STD_FACTOR = 2, 3  # between neighbours on the grid
MIN_TRIALS = 5  # a point and its neighbours
PARAMETER_TOLERANCE = 0.005  # an arm that is larger by less needs no wider baseline
Result = dict[str, Any]  # from `train_run`


class Model(NamedTuple):
    """One of a study's configs, with the centre of its search."""

    name: str
    config: str
    config_hash: str
    learning_rate: float
    embedding_std: float


@dataclass(frozen=True)
class RunSpec:
    """All that tells one run of a study from another."""

    config_hash: str
    options: dict[str, Any]
    learning_rate: float
    embedding_std: float
    seed_index: int = 0  # tuning has 0
    replica: int = 0
    max_seconds: float | None = None  # in place of the study's tokens
    parameter_count: int | None = None  # that the config is widened to

    @cached_property
    def key(self) -> str:
        return xxhash.xxh3_64_hexdigest(json.dumps(asdict(self), sort_keys=True).encode())


class Task(NamedTuple):
    spec: RunSpec
    model: Model
    arm_name: str  # of the arm whose time or size the run takes
    description: str


class ArmRuns(NamedTuple):
    """An arm's results, with one for each seed in each list. An unfinished run is None."""

    search: Search
    chosen: RunSpec
    seeds: list[Any]
    equal_time: list[Any]  # the baseline's
    equal_parameters: list[Any]  # the baseline's


def has_diverged(result: Result) -> bool:
    return result["report_loss"] is None


def drop_repeated_tasks(tasks: list[Task]) -> list[Task]:
    unique: dict[str, Task] = {}
    for task in tasks:
        unique.setdefault(task.spec.key, task)
    return list(unique.values())


def create_spec(model: Model, arm: Arm, point: Point) -> RunSpec:
    learning_rate = model.learning_rate * LEARNING_RATE_FACTOR ** point[0]
    embedding_std = model.embedding_std * EMBEDDING_STD_FACTOR ** point[1]
    return RunSpec(model.config_hash, arm.options, float(f"{learning_rate:.4g}"), float(f"{embedding_std:.3g}"))


@dataclass
class Plan:
    models: list[Model]
    arms: list[Arm]
    seed_count: int
    max_trials: int

    def collect_runs(self, model: Model, results: Mapping[str, Result], tasks: list[Task]) -> dict[str, ArmRuns]:
        """Return each arm's runs, or nothing during the search. Every run that is known to be needed joins `tasks`."""

        def get_result(spec: RunSpec, arm: Arm, description: str) -> Any:
            tasks.append(Task(spec, model, arm.name, description))
            return results.get(spec.key)

        def get_tuning_loss(arm: Arm, point: Point) -> float | None:
            spec = create_spec(model, arm, point)
            description = f"{arm.name}, learning rate {spec.learning_rate:g}, embedding std {spec.embedding_std:g}"
            result = get_result(spec, arm, description)
            return result and (math.inf if has_diverged(result) else result["tuning_loss"])

        searches = replay_equal_searches([partial(get_tuning_loss, arm) for arm in self.arms], 2, self.max_trials)
        if any(search.pending for search in searches):
            return {}
        runs = {}
        for arm, search in zip(self.arms, searches, strict=True):
            runs[arm.name] = ArmRuns(search, create_spec(model, arm, search.best_point), [], [], [])
        baseline_name = self.arms[0].name
        baseline = runs[baseline_name]
        for seed_index in range(1, self.seed_count + 1):  # a seed's arms run close in time, under the same load
            for arm in self.arms:
                own, seed = runs[arm.name], f"seed {seed_index}"
                spec = replace(own.chosen, seed_index=seed_index, replica=arm.replica)
                own.seeds.append(result := get_result(spec, arm, f"{arm.name}, {seed}"))
                longer = wider = reference = baseline.seeds[-1]
                if own is not baseline and result and reference and not any(map(has_diverged, (result, reference))):
                    spec = replace(baseline.chosen, seed_index=seed_index)
                    description = f"{baseline_name} with the time of {arm.name}, {seed}"
                    longer = get_result(replace(spec, max_seconds=result["seconds"]), arm, description)
                    if (count := result["parameter_count"]) > (1 + PARAMETER_TOLERANCE) * reference["parameter_count"]:
                        description = f"{baseline_name} with the size of {arm.name}, {seed}"
                        wider = get_result(replace(spec, parameter_count=count), arm, description)
                own.equal_time.append(longer)
                own.equal_parameters.append(wider)
        return runs

    def list_tasks(self, results: Mapping[str, Result]) -> list[Task]:
        """Return the runs that are known to be needed, finished or not."""
        tasks: list[Task] = []
        for model in self.models:
            self.collect_runs(model, results, tasks)
        return drop_repeated_tasks(tasks)

    def count_runs(self, model: Model, results: Mapping[str, Result]) -> dict[str, tuple[int, int]]:
        """Return, for each arm, its finished runs and an estimate of the others. A longer search adds to those."""
        tasks: list[Task] = []
        runs, counts = self.collect_runs(model, results, tasks), {}
        unique = drop_repeated_tasks(tasks)
        for index, arm in enumerate(self.arms):
            specs = [task.spec for task in unique if task.arm_name == arm.name]
            runs_per_seed = 1 if index == 0 else 2 if arm.options == self.arms[0].options else 3
            if runs:
                own = runs[arm.name]
                unknown_count = (runs_per_seed - 1) * sum(not seed for seed in own.seeds)
            else:
                trial_count = 0 if arm.replica else min(MIN_TRIALS, self.max_trials)
                unknown_count = max(0, trial_count - len(specs)) + runs_per_seed * self.seed_count
            finished_count = sum(spec.key in results for spec in specs)
            counts[arm.name] = finished_count, len(specs) - finished_count + unknown_count
        return counts
