"""The kernels compile for GPUs that aren't here. Each case takes its own process, without the interpreter."""

import json

import pytest
from helpers import python
from oracle import needs_triton

pytestmark = [needs_triton, pytest.mark.slow]
KERNELS = {"project", "read", "read_backward", "coefficients_backward", "streams_backward", "partial_sums"}


def built(options):
    command = ("-m", "benchmarks.compiled", "--json", "--stored-only", *options.split())
    rows = json.loads(python(*command, TRITON_INTERPRET=None).stdout)
    assert {row["kernel"] for row in rows} == KERNELS | (set() if "gfx" in options else {"decode"})
    assert all(row["atomics"] == (row["kernel"] == "decode") for row in rows)  # its counters, and no sum
    return rows


@pytest.mark.parametrize(
    "options",
    [
        "--target sm_90 --dtypes bfloat16 --hidden 7168",
        "--target sm_90 --dtypes float32+bfloat16",
        "--target sm_80 --dtypes float32",  # the most shared memory, for what the device has
        "--target sm_100 --dtypes bfloat16",  # pipelines inline assembly
    ],
)
def test_no_spills_and_wide_loads(options):
    rows = built(options)
    assert not [row for row in rows if row["spills"] or row["narrow_loads"]]
    assert all(row["wide_loads"] for row in rows if row["kernel"] != "coefficients_backward")


def test_the_gated_kernels_build_without_spills_or_atomics():
    options = "--variant gated --target sm_90 --dtypes bfloat16 --hidden 2048 --json --stored-only"
    rows = json.loads(python("-m", "benchmarks.compiled", *options.split(), TRITON_INTERPRET=None).stdout)
    assert len({row["kernel"] for row in rows if row["kernel"].startswith("gated")}) == 7
    assert not [row for row in rows if row["spills"] or row["atomics"]]


@pytest.mark.parametrize(
    "options",
    [
        "--target gfx942 --dtypes bfloat16 --depth 2",
        "--target sm_89 --hidden 576 --dtypes float32+bfloat16",
        "--target sm_120 --hidden 100 --dtypes float16 --hc-mult 3 --hc-mixing sinkhorn --depth 1",
        "--target sm_80 --hidden 64 --dtypes bfloat16 --hc-mult 8 --hc-mixing identity --no-norm --depth 1",
    ],
)
def test_other_builds(options):
    assert built(options)
