"""A run's gradient norms before clipping, and their spikes."""

import math
from typing import Any

import numpy
from numpy.lib.stride_tricks import sliding_window_view

SPIKE_FACTOR, SPIKE_WINDOW = 3, 20
MAX_POINTS = 200


def summarize_gradient_norms(norms: list[float]) -> dict[str, Any]:
    """Return the `spike_count`, and the `maxima` over intervals of `interval` steps.

    A spike is a norm above `SPIKE_FACTOR` times the median of the `SPIKE_WINDOW` steps before it. Norms that are not
    finite, as in the steps that float16's loss scaling skips, are left out.
    """
    values, spike_count = numpy.array([norm for norm in norms if math.isfinite(norm)]), 0
    if len(values) > SPIKE_WINDOW:
        medians = numpy.median(sliding_window_view(values[:-1], SPIKE_WINDOW), axis=1)
        spike_count = int((values[SPIKE_WINDOW:] > SPIKE_FACTOR * medians).sum())
    interval = max(1, math.ceil(len(values) / MAX_POINTS))
    maxima = [float(f"{values[start : start + interval].max():.4g}") for start in range(0, len(values), interval)]
    return {"spike_count": spike_count, "interval": interval, "maxima": maxima}
