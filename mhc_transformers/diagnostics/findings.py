"""The findings of an inspection. Each applies to any kind of connection that has the metrics it needs."""

from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy

IDENTICAL = 1e-5  # of the streams' size; float32 rounding alone parts them by about 1e-6
MERGED = 0.1  # of the way from uniform to the identity
UNUSED = 0.1  # of an even share
DEAD = 1e-7  # standard deviation between tokens
MOSTLY_SATURATED = 0.25
GAIN = 1.01
GAIN_METRICS = ("row_sum", "column_sum", "forward_gain", "backward_gain")
ENOUGH_TOKENS = 8  # to tell whether coefficients vary


class Finding(NamedTuple):
    code: str
    message: str
    remedy: str


def iterate_findings(sublayers: list[dict[str, Any]], finite_outputs: bool) -> Iterator[Finding]:
    m = {key: numpy.array([sublayer[key] for sublayer in sublayers]) for key in sublayers[0]}
    if m["non_finite"].any() or not finite_outputs:
        place = f"at sublayer {m['name'][m['non_finite'].argmax()]}" if m["non_finite"].any() else "after the last read"
        yield Finding(
            "non_finite",
            f"Values are not finite, first {place}.",
            "Go back to an earlier checkpoint, lower the learning rate, and prefer bfloat16 to float16.",
        )
        return  # nothing after that sublayer means anything
    if m["narrow"].any():
        yield Finding(
            "cast_to_16_bits",
            f"{m['narrow'].sum()} connections are, or once were, in 16 bits, where small updates round away.",
            "Load with dtype=, which leaves them float32, and don't cast the checkpoint's tensors.",
        )
    if (gain := max((m[key].max() for key in GAIN_METRICS if key in m), default=0)) > GAIN:
        yield Finding(
            "gain_above_one",
            f"Mixing amplifies the signal or its gradient by up to {gain:.4g} times.",
            'Use hc_mixing="birkhoff", whose gain is exactly 1.',
        )
    if m["trained"].any():
        yield from iterate_training_findings(m)


def iterate_training_findings(m: dict[str, numpy.ndarray]) -> Iterator[Finding]:
    """Faults that a new conversion would show too, without being broken."""
    if "parted" in m and m["parted"].max() < IDENTICAL:
        yield Finding(
            "streams_identical",
            "The connections were trained, but the streams are still identical, so they add nothing.",
            "Train longer or raise hc_learning_rate. Each connection must start with one leading stream, as ours do.",
        )
    if "from_uniform" in m and (merged := (m["from_uniform"] < MERGED).mean()) > 0.5:
        yield Finding(
            "streams_merged",
            f"{merged:.0%} of the sublayers average the streams, which erases what sets them apart.",
            'Lower hc_learning_rate, keep weight decay off bias (MHCTrainer does), or use hc_mixing="identity".',
        )
    for verb, key in (("read", "read_share"), ("written", "write_share")):
        if key in m and (unused := numpy.flatnonzero(m[key].max(0) < UNUSED / m[key].shape[1]).tolist()):
            yield Finding(
                "stream_unused",
                f"Stream {', '.join(map(str, unused))} is hardly {verb} by any sublayer.",
                "Lower hc_learning_rate, or convert with a smaller hc_mult.",
            )
    if "variation" in m and m["variation"].max() < DEAD and m["tokens"].max() >= ENOUGH_TOKENS:
        yield Finding(
            "dynamic_path_dead",
            "Every token gets the same coefficients: the dynamic path is dead.",
            "Check that weight is trained, with hc_weight_learning_rate above 0, and that scale is not 0.",
        )
    if "saturated" in m and (saturated := m["saturated"].mean()) > MOSTLY_SATURATED:
        yield Finding(
            "gates_saturated",
            f"{saturated:.0%} of the gates are stuck fully open or shut, where they get almost no gradient.",
            "Lower hc_learning_rate, hc_scale_learning_rate and hc_weight_learning_rate.",
        )
