"""The studies' figures."""

from pathlib import Path

import numpy
from matplotlib.figure import Figure

from .evidence import Arm

TARGET = -0.021  # the mHC paper's gain


def differences(panels: dict[str, tuple[Arm, list[Arm]]], path: Path) -> None:
    rows = [len(arms) + 1 for _, arms in panels.values()]
    figure = Figure((8, 0.9 + 0.32 * sum(rows)), layout="constrained")
    axes = figure.subplots(len(panels), sharex=True, squeeze=False, height_ratios=rows)[:, 0]
    for ax, (title, (baseline, arms)) in zip(axes, panels.items(), strict=True):
        for row, arm in enumerate(arms):
            values = arm.differences(baseline)
            ax.barh(row, numpy.mean(values), 0.6, color="#6baed6" if arm.run.mixing else "#bdbdbd")
            ax.plot(values, [row] * len(values), "k.")
        ax.axvline(0, color="black", linewidth=0.8)
        ax.axvline(TARGET, color="#d95f02", linestyle="--")
        ax.set(title=title, yticks=range(len(arms)), yticklabels=[arm.name for arm in arms])
        ax.invert_yaxis()
    axes[-1].set_xlabel(
        "Held-out loss minus the tuned baseline's\nLeft is better. Dots: seeds. Dashed: the paper's gain"
    )
    figure.savefig(path, dpi=110)
