"""A study as one HTML file, with its plots inside it."""

from importlib.resources import files
from typing import Any

import jinja2
import matplotlib
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.lines import Line2D
from matplotlib.ticker import EngFormatter, NullFormatter

from ..diagnostics.page import create_figure, encode_data_url
from .analysis import COMPARISONS
from .tables import LEGEND, create_cost_table, create_difference_table, describe_method, list_caveats

Arms = dict[str, dict[str, Any]]
BASELINE_COLOUR, MAX_COLUMNS = "0.35", 4


def get_colours(arms: Arms) -> dict[str, str]:
    return {name: f"C{index - 1}" if index else BASELINE_COLOUR for index, name in enumerate(arms)}


def add_legend(figure: Figure, colours: dict[str, str]) -> None:
    lines = [Line2D([], [], color=colour) for colour in colours.values()]
    figure.legend(lines, list(colours), loc="outside lower center", ncols=MAX_COLUMNS, frameon=False)


def create_arm_axes(arms: Arms, **options: Any) -> tuple[Figure, list[Axes]]:
    """Return a figure with one titled plot for each arm."""
    row_count, column_count = -(-len(arms) // MAX_COLUMNS), min(len(arms), MAX_COLUMNS)
    figure = create_figure(0.5 + 2.1 * row_count)
    grid = list(figure.subplots(row_count, column_count, squeeze=False, sharey=True, **options).flat)
    for axes, name in zip(grid, arms, strict=False):
        axes.set_title(name, fontsize=10)
    for axes in grid[len(arms) :]:
        axes.remove()
    return figure, grid[: len(arms)]


def get_error_bar(summary: dict[str, Any], suffix: str) -> tuple[float, float]:
    """Return the difference and the radius of its interval. A diverged run gives NaN, which is not drawn."""
    difference, interval = summary[f"difference{suffix}"], summary[f"confidence_interval{suffix}"]
    return (float("nan"), 0) if difference is None else (difference, interval[1] - difference if interval else 0)


def plot_intervals(arms: Arms) -> Figure:
    names, colours = list(arms)[1:], get_colours(arms)
    figure = create_figure(1.2 + 0.35 * len(names))
    for axes, (suffix, title) in zip(figure.subplots(1, 3, sharey=True), COMPARISONS.items(), strict=True):
        for row, name in enumerate(names):
            difference, radius = get_error_bar(arms[name], suffix)
            axes.errorbar(difference, row, xerr=radius, fmt="o", capsize=4, color=colours[name])
        axes.axvline(0, color=BASELINE_COLOUR, linewidth=0.8)
        axes.set(title=f"At {title}", yticks=range(len(names)), yticklabels=names, ylim=(len(names) - 0.5, -0.5))
        axes.locator_params("x", nbins=5)
    figure.supxlabel("loss minus the baseline's; left is better", fontsize=10)
    return figure


def plot_curves(arms: Arms) -> Figure:
    figure, colours = create_figure(4), get_colours(arms)
    by_tokens, by_seconds = figure.subplots(1, 2, sharey=True)
    for index, (name, summary) in enumerate(arms.items()):
        for curve in filter(None, summary["curve"]):
            tokens, seconds, losses = zip(*curve[len(curve) // 4 :], strict=True)  # the first losses flatten the rest
            by_tokens.plot(tokens, losses, color=colours[name], linewidth=1)
            by_seconds.plot(seconds, losses, color=colours[name], linewidth=1)
        for curve in filter(None, summary["baseline_at_equal_time"]["curve"] if index else ()):
            by_seconds.plot(*curve[-1][1:], "x", color=BASELINE_COLOUR)
    by_tokens.set(xlabel="tokens", ylabel="held-out loss")
    by_tokens.xaxis.set_major_formatter(EngFormatter())
    by_seconds.set(xlabel="seconds of training")
    add_legend(figure, colours)
    return figure


def plot_searches(arms: Arms) -> Figure:
    figure, grid = create_arm_axes(arms, sharex=True)
    trials = [trial for summary in arms.values() for trial in summary["trials"]]
    stds, rates = (sorted({trial[key] for trial in trials}) for key in ("embedding_std", "learning_rate"))
    colours = {std: f"C{index}" for index, std in enumerate(stds)}
    for axes, summary in zip(grid, arms.values(), strict=True):
        for std in stds:
            losses = {t["learning_rate"]: t["loss"] for t in summary["trials"] if t["embedding_std"] == std}
            finite = sorted(rate for rate in losses if losses[rate] is not None)
            axes.plot(finite, [losses[rate] for rate in finite], ".-", color=colours[std])
            for rate in losses.keys() - finite:
                axes.plot(rate, 0.95, "x", color=colours[std], transform=axes.get_xaxis_transform())
            if std == summary["embedding_std"] and (best := summary["learning_rate"]) in finite:
                axes.plot(best, losses[best], "o", markersize=10, fillstyle="none", color="black")
        axes.set_xscale("log")
        axes.set_xticks(ticks := rates[:: -(-len(rates) // 4)], [f"{rate:.2g}" for rate in ticks])
        axes.xaxis.set_minor_formatter(NullFormatter())
        axes.tick_params(labelbottom=True)
    add_legend(figure, {f"embedding std {std:g}": colour for std, colour in colours.items()})
    return figure


def plot_gradient_norms(arms: Arms) -> Figure:
    figure, grid = create_arm_axes(arms)
    for axes, summary in zip(grid, arms.values(), strict=True):
        for norms in filter(None, summary["gradient_norms"]):
            steps = [norms["interval"] * (index + 1) for index in range(len(norms["maxima"]))]
            axes.plot(steps, norms["maxima"], linewidth=0.8)
        axes.set_yscale("log")
        axes.yaxis.set_major_formatter("{x:g}")
        axes.yaxis.set_minor_formatter(NullFormatter())
    figure.supxlabel("step", fontsize=10)
    return figure


def plot_scaling(arms_by_model: list[Arms]) -> Figure:
    figure, colours = create_figure(3.6), get_colours(arms_by_model[0])
    baseline_name = next(iter(colours))
    del colours[baseline_name]
    sizes = [arms[baseline_name]["parameter_count"] or float("nan") for arms in arms_by_model]
    for axes, (suffix, title) in zip(figure.subplots(1, 3), COMPARISONS.items(), strict=True):
        for name, colour in colours.items():
            differences, radii = zip(*(get_error_bar(arms[name], suffix) for arms in arms_by_model), strict=True)
            axes.errorbar(sizes, differences, radii, fmt="o-", capsize=3, color=colour)
        axes.axhline(0, color=BASELINE_COLOUR, linewidth=0.8)
        axes.set(title=f"At {title}", xlabel="the baseline's parameters", xscale="log")
        axes.set_xticks([size for size in sizes if size > 0])
        axes.xaxis.set_major_formatter(EngFormatter(places=1))
        axes.xaxis.set_minor_formatter(NullFormatter())
    add_legend(figure, colours)
    return figure


def render_page(study: dict[str, Any]) -> str:
    configs = {name: config["arms"] for name, config in study["configs"].items()}
    plotters = {
        "intervals": plot_intervals,
        "curves": plot_curves,
        "searches": plot_searches,
        "norms": plot_gradient_norms,
    }
    with matplotlib.rc_context({"text.parse_math": False}):  # names are users' text
        sections = {
            name: {plot: encode_data_url(plotter(arms)) for plot, plotter in plotters.items()}
            | {
                "arms": arms,
                "differences": create_difference_table(arms, len(configs) > 1),
                "costs": create_cost_table(arms),
            }
            for name, arms in reversed(configs.items())
        }
        scaling = encode_data_url(plot_scaling(list(configs.values()))) if len(configs) > 1 else None
    template = jinja2.Environment(autoescape=True).from_string(
        (files(__package__) / "page.html.jinja").read_text("utf-8")
    )
    return template.render(
        sections=sections, scaling=scaling, method=describe_method(study), legend=LEGEND, caveats=list_caveats(study)
    )
