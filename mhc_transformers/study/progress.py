"""How many of a study's runs are left, and how long they will take."""

import statistics
from collections.abc import Mapping

from .plan import Plan, Result, has_diverged

RunSeconds = dict[tuple[str, str], float]  # the time of one run, by the names of a model and an arm


def measure_run_seconds(plan: Plan, results: Mapping[str, Result]) -> RunSeconds:
    """Return the median time of each arm that has finished runs."""
    times: dict[tuple[str, str], list[float]] = {}
    for task in plan.list_tasks(results):
        if (result := results.get(task.spec.key)) and not has_diverged(result):
            times.setdefault((task.model.name, task.arm_name), []).append(result["wall_seconds"])
    return {key: statistics.median(values) for key, values in times.items()}


def measure_progress(plan: Plan, results: Mapping[str, Result], estimates: RunSeconds) -> tuple[int, int, float]:
    """Return the number of finished runs, that of the others, and the seconds that one worker needs for those."""
    run_seconds = estimates | measure_run_seconds(plan, results)
    counts = {(model.name, arm): pair for model in plan.models for arm, pair in plan.count_runs(model, results).items()}
    seconds = sum(open_count * run_seconds.get(key, 0) for key, (_, open_count) in counts.items())
    return sum(pair[0] for pair in counts.values()), sum(pair[1] for pair in counts.values()), seconds


def format_duration(seconds: float) -> str:
    if seconds < 90:
        return f"{seconds:.0f} s"
    return f"{seconds / 60:.0f} min" if seconds < 90 * 60 else f"{seconds / 3600:.1f} h"
