"""Results as Markdown."""

from collections.abc import Iterable

import numpy

from ..timing import markdown_row
from .evidence import Arm


def table(header: list[str], rows: Iterable[Iterable[object]]) -> str:
    return "\n".join(markdown_row(row) for row in (header, ["---"] * len(header), *rows))


def spread(values: list[float], sign: str = "") -> str:
    """The mean, and the standard deviation over seeds where there are several."""
    return f"{numpy.mean(values):{sign}.3f}" + (f" ± {numpy.std(values, ddof=1):.3f}" if len(values) > 1 else "")


def comparison(baseline: Arm, others: list[Arm]) -> str:
    rows = [
        (
            arm.name,
            f"{arm.run.learning_rate:g}",
            len(arm.results),
            spread(arm.values("loss")),
            "" if arm is baseline else spread(arm.differences(baseline), "+"),
            f"{arm.results[0]['trainable']:,}",
            f"{arm.ratio('seconds', baseline):.2f}",
        )
        for arm in (baseline, *others)
    ]
    return table(["Model", "Rate", "Seeds", "Loss", "Difference", "Trained parameters", "Time"], rows)


def grids(arms: list[Arm]) -> str:
    def cells(arm: Arm) -> str:
        points = sorted((run.learning_rate, loss) for run, loss in arm.grid.items())
        return "; ".join(f"{rate:g}: {loss:.3f}" for rate, loss in points)

    return table(["Tuned", "Setting: loss on the choosing split"], ((a.name, cells(a)) for a in arms if a.grid))
