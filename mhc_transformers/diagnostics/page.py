"""A report as one HTML file, with its plots inside it."""

from __future__ import annotations

import base64
import io
import math
from importlib.resources import files
from pathlib import Path
from typing import Any

import jinja2
import numpy
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.ticker import MaxNLocator

SIGNATURE = b'<meta name="generator" content="mhc inspect">'
WIDTH = 10  # inches
MATRICES_PER_ROW = 16


def require_writable(path: Path) -> None:
    """Only an earlier report is ever replaced."""
    if not path.parent.is_dir():
        raise FileNotFoundError(f"There is no directory {path.parent} to write {path.name} in.")
    if path.exists():
        with path.open("rb") as file:
            start = file.read(1024)
        if start and SIGNATURE not in start:
            raise FileExistsError(f"{path} exists and is not an earlier report. Name another file.")


def create_figure(height: float) -> Figure:
    return Figure(figsize=(WIDTH, height), layout="constrained")


def compute_depths(report: Any) -> numpy.ndarray:
    """Each sublayer's layer, plus its share of the way through that layer."""
    layers = [int(sublayer["name"].partition(".")[0]) for sublayer in report.sublayers]
    return numpy.array([n + (index - layers.index(n)) / layers.count(n) for index, n in enumerate(layers)])


def label_layer_axis(axes: Axes) -> None:
    axes.set_xlabel("layer")
    axes.xaxis.set_major_locator(MaxNLocator(integer=True))


def plot_gains(report: Any) -> Figure:
    plot = create_figure(2.8)
    left, right = plot.subplots(1, 2)
    left.plot(compute_depths(report), report.column("forward_gain"), label="forward")
    left.plot(compute_depths(report), report.column("backward_gain"), "--", label="backward")
    top = numpy.nan_to_num([report.summary["forward_gain"], report.summary["backward_gain"]], nan=1, posinf=1).max()
    left.set(
        title="Gain of the product so far", **({"yscale": "log"} if top > 10 else {"ylim": (0.9, 1.1 * max(1, top))})
    )
    left.legend(frameon=False)
    right.plot(compute_depths(report), 100 * report.column("parted"), color="C2")
    right.set(
        title="How far the streams have parted", ylabel="% of their size", ylim=(0, max(0.1, right.get_ylim()[1]))
    )
    label_layer_axis(left)
    label_layer_axis(right)
    return plot


def share_plot(report: Any) -> Figure:
    plot = create_figure(3.6)
    for axes, kind in zip(plot.subplots(2, 1, sharex=True), ("read", "write"), strict=True):
        shares = report.column(f"{kind}_share").T
        n, starts = len(shares), compute_depths(report)
        reach = max(0.01, numpy.nan_to_num(numpy.abs(shares - 1 / n)).max())
        image = axes.pcolormesh(
            numpy.append(starts, int(starts[-1]) + 1),
            numpy.arange(n + 1) - 0.5,
            shares,
            cmap="RdBu_r",
            vmin=1 / n - reach,
            vmax=1 / n + reach,
            rasterized=True,
        )
        axes.set(
            title=f"Share of each {kind}", ylabel="stream", yticks=range(0, n, math.ceil(n / 4)), ylim=(n - 0.5, -0.5)
        )
        plot.colorbar(image, pad=0.01, aspect=8).ax.set_ylim(max(0, 1 / n - reach), 1 / n + reach)
    label_layer_axis(axes)
    return plot


def plot_matrices(report: Any) -> Figure:
    """All matrices in one image with gaps, since 160 axes would take seconds to draw."""
    matrices, names = report.column("res"), report.column("name")
    count, n, _ = matrices.shape
    columns = min(MATRICES_PER_ROW, count)
    rows, gap = math.ceil(count / columns), math.ceil(n / 4)
    across, down = n + gap, n + 2 * gap
    mosaic = numpy.full((rows * down, columns * across), numpy.nan)
    plot = create_figure(max(2.2, 0.6 + 7.4 * mosaic.shape[0] / mosaic.shape[1]))
    left, right = plot.subplots(1, 2, width_ratios=(5, 1))
    for index, matrix in enumerate(matrices):
        top, start = index // columns * down + 2 * gap, index % columns * across
        mosaic[top : top + n, start : start + n] = matrix
        left.text(start - 0.5, top - 0.7, names[index], fontsize=6.5)
    colours = {"cmap": "viridis", "vmin": 0, "vmax": 1, "interpolation": "nearest"}
    left.imshow(mosaic, **colours)
    left.set(title="Mixing matrix of each sublayer", anchor="N")
    left.set_axis_off()
    image = right.imshow(report.column("product")[-1], **colours)
    ticks = range(0, n, gap)
    right.set(title="Their product", xlabel="from", ylabel="to", xticks=ticks, yticks=ticks, anchor="N")
    plot.colorbar(image, cax=right.inset_axes((1.08, 0, 0.08, 1)))
    return plot


def plot_distances(report: Any) -> Figure:
    plot = create_figure(2.8)
    axes = plot.subplots()
    products = report.column("product")
    n = products.shape[1]
    axes.plot(compute_depths(report), report.column("from_identity"), ".-", label="each matrix, from the identity")
    axes.plot(compute_depths(report), report.column("from_uniform"), ".-", label="each matrix, from uniform")
    axes.plot(
        compute_depths(report),
        numpy.linalg.norm(products - 1 / n, axis=(1, 2)) / math.sqrt(n - 1),
        "--",
        label="product so far, from uniform",
    )
    axes.set(title="Between the identity and uniform", ylabel="distance", ylim=(0, max(1.05, axes.get_ylim()[1])))
    axes.legend(frameon=False, loc="center left", bbox_to_anchor=(1, 0.5))
    label_layer_axis(axes)
    return plot


def plot_scalar_metrics(report: Any) -> Figure:
    """Plot each metric that is one number for each sublayer, for a kind that has no plot of its gain."""
    row_count = math.ceil(len(report.scalar_metrics) / 3)
    plot = create_figure(2.4 * max(1, row_count))
    for index, key in enumerate(report.scalar_metrics, 1):
        axes = plot.add_subplot(row_count, 3, index)
        axes.plot(compute_depths(report), report.column(key), ".-")
        axes.set_title(key.replace("_", " "), parse_math=False)
        label_layer_axis(axes)
    return plot


def plot_source_shares(report: Any) -> Figure:
    plot = create_figure(3.2)
    axes, starts = plot.subplots(), compute_depths(report)
    shares = report.column("source_share").T
    shares = numpy.ma.masked_equal(shares[: max(1, shares.any(1).sum())], 0)  # a later block has no share yet
    edges = numpy.append(starts, int(starts[-1]) + 1), numpy.arange(len(shares) + 1) - 0.5
    plot.colorbar(axes.pcolormesh(*edges, shares, cmap="viridis", vmin=0, rasterized=True), pad=0.01)
    axes.set(title="Share of each source in a read", yticks=range(0, len(shares), math.ceil(len(shares) / 10)))
    axes.set_yticklabels([f"block {index:.0f}" if index else "embedding" for index in axes.get_yticks()])
    label_layer_axis(axes)
    return plot


# Each plot, and the metrics that it needs.
PLOTS = {
    "gain": (plot_gains, ("forward_gain", "backward_gain", "parted")),
    "shares": (share_plot, ("read_share", "write_share")),
    "sources": (plot_source_shares, ("source_share",)),
    "matrices": (plot_matrices, ("res", "product")),
    "distances": (plot_distances, ("product", "from_identity", "from_uniform")),
}


def encode_data_url(plot: Figure) -> str:
    file = io.BytesIO()
    plot.savefig(file, format="png", dpi=170, metadata={"Software": None})
    return "data:image/png;base64," + base64.b64encode(file.getvalue()).decode()


def render_page(report: Any) -> str:
    template = jinja2.Template(files(__package__).joinpath("page.html.jinja").read_text("utf-8"), autoescape=True)
    plots = {name: encode_data_url(draw(report)) for name, (draw, keys) in PLOTS.items() if report.has_metrics(*keys)}
    if "gain" not in plots:
        plots["metrics"] = encode_data_url(plot_scalar_metrics(report))
    return template.render(report=report, plots=plots)
