"""An mHC run beside its plain baseline, as a table and a plot."""

import io
from pathlib import Path
from typing import Any

import numpy
from matplotlib.figure import Figure

from ..checkpoints.output_directory import RECORD, list_entries, write_atomically
from ..data.windows import Windows
from .evaluation import compute_standard_error

ARMS = ("plain", "mhc")
PAGE, PLOT = "comparison.md", "comparison.png"
COLUMNS = {
    "tokens": ("Tokens", ","),
    "plain_loss": ("Plain, loss", ".4f"),
    "mhc_loss": ("mHC, loss", ".4f"),
    "loss_difference": ("mHC minus plain", "+.4f"),
    "difference_standard_error": ("Standard error", ".4f"),
    "plain_seconds": ("Plain, s", ".1f"),
    "mhc_seconds": ("mHC, s", ".1f"),
}
CAVEAT = (
    "The error is that of the held-out rows. Seeds differ by more, so repeat a close result with other --seed values."
)


def pair_curves(results: dict[str, dict], held_out: Windows) -> list[dict[str, float]]:
    curves = {arm: found["curve"] for arm, found in results.items()}
    rows, sizes = [], held_out.index["scored"]
    baseline = {point["tokens"]: point for point in curves["plain"]}
    for ours in (point for point in curves["mhc"] if point["tokens"] in baseline):
        plain = baseline[ours["tokens"]]
        differences = numpy.subtract(ours["window_losses"], plain["window_losses"])
        error = compute_standard_error(numpy.repeat(differences / numpy.maximum(sizes, 1), sizes), held_out)
        row = {
            f"{arm}_{key}": point[key]
            for arm, point in (("plain", plain), ("mhc", ours))
            for key in ("loss", "seconds")
        }
        difference = {"loss_difference": ours["loss"] - plain["loss"], "difference_standard_error": error}
        rows.append({"tokens": ours["tokens"]} | row | difference)
    return rows


def format_table(rows: list[dict[str, Any]]) -> str:
    lines = [[title for title, _ in COLUMNS.values()], ["---"] * len(COLUMNS)]
    lines += [[format(row[key], style) for key, (_, style) in COLUMNS.items()] for row in rows]
    return "\n".join(f"| {' | '.join(cells)} |" for cells in lines) + f"\n\n{CAVEAT}"


def plot_comparison(rows: list[dict[str, Any]]) -> bytes:
    column = {key: [row[key] for row in rows[1:] or rows] for key in COLUMNS}  # the first loss would flatten the rest
    figure = Figure((12, 3.6), layout="constrained")
    by_tokens, by_time, gap = figure.subplots(1, 3)
    for arm, label, colour in (("plain", "Plain", "0.4"), ("mhc", "mHC", "C0")):
        by_tokens.plot(column["tokens"], column[f"{arm}_loss"], ".-", color=colour, label=label)
        by_time.plot(column[f"{arm}_seconds"], column[f"{arm}_loss"], ".-", color=colour)
    gap.errorbar(column["tokens"], column["loss_difference"], column["difference_standard_error"], fmt=".-", capsize=3)
    gap.axhline(0, color="0.4", linewidth=0.8)
    by_tokens.set(xlabel="Tokens", ylabel="Held-out loss")
    by_time.set(xlabel="Seconds of training", ylabel="Held-out loss")
    gap.set(xlabel="Tokens", ylabel="mHC minus plain, ± standard error")
    by_tokens.legend()
    figure.savefig(file := io.BytesIO(), format="png", dpi=110)
    return file.getvalue()


def format_page(rows: list[dict[str, Any]]) -> bytes:
    return f"![Held-out loss]({PLOT})\n\n{format_table(rows)}\n".encode()


def is_written(directory: Path, rows: list[dict[str, Any]]) -> bool:
    return (directory / PAGE).is_file() and (directory / PAGE).read_bytes() == format_page(rows)


def write_comparison(directory: Path, rows: list[dict[str, Any]]) -> None:
    write_atomically(directory / PLOT, plot_comparison(rows))
    write_atomically(directory / PAGE, format_page(rows))


def require_only_comparison(directory: Path) -> None:
    """The page and the plot are ours only if both arms have run there."""
    has_runs = all((directory / arm / RECORD).is_file() for arm in ARMS)
    if directory.exists() and (not directory.is_dir() or list_entries(directory) - {*ARMS, *(PAGE, PLOT) * has_runs}):
        raise FileExistsError(
            f"{directory} holds something other than a comparison. Name a new directory; nothing was changed."
        )
