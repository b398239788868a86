"""A study's tables and caveats, and their Markdown form."""

import re
from typing import Any

from .analysis import COMPARISONS, compute_mean_loss

Table = list[list[str]]  # the first row is the header
UNKNOWN = "–"
LEGEND = (
    "Differences are the arm's held-out loss minus the baseline's, so a negative one is a gain. Brackets hold the 95% "
    "interval over paired seeds."
)


def format_number(value: float | None, style: str) -> str:
    return UNKNOWN if value is None else format(value, style).replace("-", "−")


def format_difference(summary: dict[str, Any], suffix: str) -> str:
    difference, interval = summary[f"difference{suffix}"], summary[f"confidence_interval{suffix}"]
    if difference is None:
        return "a run diverged"
    bounds = f" [{', '.join(format_number(bound, '+.3f') for bound in interval)}]" if interval else ""
    return format_number(difference, "+.3f") + bounds


def create_difference_table(arms: dict[str, Any], has_sizes: bool) -> Table:
    table = [["Arm", "Loss", *(f"At {name}" for name in COMPARISONS.values()), *["Compute to match"] * has_sizes]]
    for index, (name, summary) in enumerate(arms.items()):
        differences = [format_difference(summary, suffix) if index else "" for suffix in COMPARISONS]
        multiplier = [format_number(summary["compute_multiplier"], ".3g") if index else ""] * has_sizes
        table.append([name, format_number(compute_mean_loss(summary), ".3f"), *differences, *multiplier])
    return table


def create_cost_table(arms: dict[str, Any]) -> Table:
    columns = {
        "learning_rate": ("Learning rate", "g"),
        "embedding_std": ("Embedding std", "g"),
        "parameter_count": ("Parameters", ","),
        "tokens_per_second": ("Tokens per second", ",.0f"),
        "peak_memory_gib": ("Peak memory, GiB", ".3g"),
    }
    table = [["Arm", *(title for title, _ in columns.values()), "Gradient spikes"]]
    for name, summary in arms.items():
        spike_count = sum(norms["spike_count"] for norms in summary["gradient_norms"] if norms)
        cells = [format_number(summary[key], style) for key, (_, style) in columns.items()]
        table.append([name, *cells, str(spike_count)])
    return table


def list_caveats(study: dict[str, Any]) -> list[str]:
    caveats = []
    for config_name, config in study["configs"].items():
        location = f" on {config_name}" * (len(study["configs"]) > 1)
        if names := [name for name, summary in config["arms"].items() if summary["is_on_edge"]]:
            caveats.append(
                f"The search{location} ended on an edge of its grid for {', '.join(names)}. Raise --max-trials."
            )
        for name, summary in config["arms"].items():
            count, widened = summary["parameter_count"], summary["baseline_at_equal_parameters"]["parameter_count"]
            if count and widened and abs(widened / count - 1) > 0.02:
                caveats.append(f"At equal parameters{location}, {name} has {count:,} and the baseline {widened:,}.")
    if study["seeds"] < 3:
        caveats.append("Fewer than three seeds give a wide interval, or none. Raise --seeds; finished runs are reused.")
    if len(study["devices"]) > 1:
        caveats.append("The runs used different devices, so their times can't be compared.")
    token_counts = [
        count or 0
        for config in study["configs"].values()
        for summary in config["arms"].values()
        for count in summary["baseline_at_equal_time"]["tokens"]
    ]
    if (passes := max(token_counts) / study["corpus_tokens"]) > 1:
        caveats.append(
            f"The longest run made {passes:.1f} passes over the data. Repeats are worth less than new tokens."
        )
    return caveats


def describe_method(study: dict[str, Any]) -> str:
    trial_counts = sorted(
        {len(arm["trials"]) for config in study["configs"].values() for arm in config["arms"].values()}
    )
    return (
        f"{study['run_count']} runs on {study['data']}, with a budget of {study['max_tokens']:,.0f} tokens, on "
        f"{', '.join(study['devices']) or 'no device'}. Each arm had {' or '.join(map(str, trial_counts))} tuning "
        f"trial(s) and {study['seeds']} seed(s)."
    )


def escape_markdown(text: str) -> str:
    return re.sub(r"[\\`*<>|&#$]|\[(?![+−])|(?<!\w)_", r"\\\g<0>", " ".join(text.splitlines()))


def format_markdown_table(table: Table) -> str:
    rows = [table[0], ["---"] * len(table[0]), *table[1:]]
    return "\n".join(f"| {' | '.join(map(escape_markdown, row))} |" for row in rows)


def format_markdown(study: dict[str, Any]) -> str:
    blocks, has_sizes = [], len(study["configs"]) > 1
    for config_name, config in study["configs"].items():
        arms = config["arms"]
        verdicts = [f"- {escape_markdown(summary['verdict'])}" for summary in arms.values() if "verdict" in summary]
        tables = (create_difference_table(arms, has_sizes), create_cost_table(arms))
        blocks += [f"## {escape_markdown(config_name)}", *map(format_markdown_table, tables), "\n".join(verdicts)]
    return "\n\n".join([*blocks, *map(escape_markdown, [f"{LEGEND} {describe_method(study)}", *list_caveats(study)])])
