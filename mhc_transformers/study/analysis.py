"""From a study's runs to the content of `study.json`: differences, intervals, verdicts and scaling."""

import math
import statistics
from collections.abc import Mapping, Sequence
from typing import Any

import numpy
import scipy.stats

from .arms import Arm
from .plan import ArmRuns, Model, Plan, Result, create_spec, has_diverged

CONFIDENCE = 0.95
BETTER, WORSE, UNDECIDED = "better", "worse", "not distinguishable"
# Each comparison's suffix in `study.json`, and its name.
COMPARISONS = {"": "equal tokens", "_at_equal_time": "equal time", "_at_equal_parameters": "equal parameters"}


def compute_interval(differences: Sequence[float]) -> list[float] | None:
    """Return Student's interval for the mean of paired differences, or None for a single one."""
    if len(differences) < 2:
        return None
    quantile = float(scipy.stats.t.ppf((1 + CONFIDENCE) / 2, len(differences) - 1))
    radius = quantile * statistics.stdev(differences) / math.sqrt(len(differences))
    return [statistics.fmean(differences) + sign * radius for sign in (-1, 1)]


def compare_runs(ours: list[Result], theirs: list[Result]) -> dict[str, Any]:
    """A side on which more seeds diverge is worse. The difference is then unknown."""
    our_failures, their_failures = (sum(map(has_diverged, results)) for results in (ours, theirs))
    if our_failures or their_failures:
        outcome = UNDECIDED if our_failures == their_failures else WORSE if our_failures > their_failures else BETTER
        return {"difference": None, "confidence_interval": None, "outcome": outcome}
    differences = [our["report_loss"] - their["report_loss"] for our, their in zip(ours, theirs, strict=True)]
    interval = compute_interval(differences)
    outcome = UNDECIDED if not interval or interval[0] <= 0 <= interval[1] else WORSE if interval[0] > 0 else BETTER
    return {"difference": statistics.fmean(differences), "confidence_interval": interval, "outcome": outcome}


def join_words(words: list[str]) -> str:
    return " and ".join(filter(None, [", ".join(words[:-1]), words[-1]]))


def format_verdict(name: str, baseline_name: str, summary: dict[str, Any]) -> str:
    groups: dict[str, list[str]] = {}
    for suffix, comparison in COMPARISONS.items():
        groups.setdefault(summary[f"outcome{suffix}"], []).append(comparison.removeprefix("equal "))
    clauses = [f"{outcome} at equal {join_words(names)}" for outcome, names in groups.items()]
    has_divergence = any(summary[f"difference{suffix}"] is None for suffix in COMPARISONS)
    ending = ", counting runs that diverged" * has_divergence
    return f"Against {baseline_name}, {name} is {', and '.join(clauses)}{ending}."


def compute_median(results: list[Result], key: str) -> Any:
    values = [result[key] for result in results if key in result]
    return statistics.median(values) if values else None


def summarize_seeds(results: list[Result]) -> dict[str, Any]:
    lists = {name: [result.get(name) for result in results] for name in ("tokens", "seconds", "curve")}
    losses = [result["report_loss"] for result in results]
    parameter_count = next((result["parameter_count"] for result in results if "parameter_count" in result), None)
    return {"losses": losses, "parameter_count": parameter_count, **lists}


def summarize_arm(model: Model, arm: Arm, runs: ArmRuns, baseline: ArmRuns) -> dict[str, Any]:
    summary = {"learning_rate": runs.chosen.learning_rate, "embedding_std": runs.chosen.embedding_std}
    summary |= summarize_seeds(runs.seeds)
    for suffix, others in zip(COMPARISONS, (baseline.seeds, runs.equal_time, runs.equal_parameters), strict=True):
        summary |= {f"{key}{suffix}": value for key, value in compare_runs(runs.seeds, others).items()}
    specs = {point: create_spec(model, arm, point) for point in runs.search.losses}
    return summary | {
        **{key: compute_median(runs.seeds, key) for key in ("tokens_per_second", "peak_memory_gib", "flops_per_token")},
        "gradient_norms": [result.get("gradient_norms") for result in runs.seeds],
        "baseline_at_equal_time": summarize_seeds(runs.equal_time),
        "baseline_at_equal_parameters": summarize_seeds(runs.equal_parameters),
        "is_on_edge": runs.search.is_on_edge,
        "trials": [
            {"learning_rate": specs[point].learning_rate, "embedding_std": specs[point].embedding_std}
            | {"loss": loss if math.isfinite(loss) else None}
            for point, loss in runs.search.losses.items()
        ],
    }


def compute_mean_loss(summary: dict[str, Any]) -> float | None:
    return None if None in summary["losses"] else statistics.fmean(summary["losses"])


def add_compute_multipliers(arms_by_model: list[dict[str, Any]], baseline_name: str) -> None:
    """Give each arm the factor by which the baseline's FLOPs must grow, through its size, to reach the arm's loss.

    The factor follows a power law through the baseline's sizes. It is None unless the baseline's loss falls with size.
    """
    baselines = [arms[baseline_name] for arms in arms_by_model]
    points = {summary["flops_per_token"]: loss for summary in baselines if (loss := compute_mean_loss(summary))}
    slope = numpy.polyfit(numpy.log([*points]), numpy.log([*points.values()]), 1)[0] if len(points) > 1 else 0
    for arms in arms_by_model:
        reference = compute_mean_loss(arms[baseline_name])
        for summary in arms.values():
            loss, summary["compute_multiplier"] = compute_mean_loss(summary), None
            if loss and reference and slope < 0 and abs(exponent := math.log(loss / reference) / slope) < 700:
                summary["compute_multiplier"] = math.exp(exponent)


def analyze_study(plan: Plan, results: Mapping[str, Result]) -> dict[str, Any]:
    """Return the `arms` of the largest model, and under `configs` those of every model from the smallest on."""
    baseline_name, configs = plan.arms[0].name, {}
    for model in plan.models:
        runs = plan.collect_runs(model, results, [])
        arms = {arm.name: summarize_arm(model, arm, runs[arm.name], runs[baseline_name]) for arm in plan.arms}
        for arm in plan.arms[1:]:
            arms[arm.name]["verdict"] = format_verdict(arm.name, baseline_name, arms[arm.name])
        configs[model.name] = arms
    configs = dict(sorted(configs.items(), key=lambda item: item[1][baseline_name]["parameter_count"] or 0))
    add_compute_multipliers(list(configs.values()), baseline_name)
    used = [results[task.spec.key] for task in plan.list_tasks(results)]
    return {
        "arms": list(configs.values())[-1],
        "configs": {name: {"arms": arms} for name, arms in configs.items()},
        "run_count": len(used),
        "worker_seconds": sum(result["wall_seconds"] for result in used),
        "devices": sorted({result["device"] for result in used if "device" in result}),
    }
