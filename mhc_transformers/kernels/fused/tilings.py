"""Each kernel's compile-time arguments, and its tiles from the fastest to the smallest.

T tokens, N streams, C channels, K logits per token, M columns of `coefs`, whose row has STRIDE numbers.
KP and NP are K + 1 and N padded to powers of two. A tile is BT tokens by BC channels;
a thread holds RUN neighbouring channels of it. Sinkhorn takes BS tokens.
A loop has STAGES tiles in flight.
In `decode_kernel`, SPLITS bounds the number of partial sums, and the read's tile is READ_BC by READ_RUN.
SINGLE is single-pass mHC. SHARED streams are one vector broadcast, as the embeddings are.
In the gated kernels, R is the rank, P the padded number of logits, and BK the depth of a tile of a matrix product.
The token count sets only grids and loop bounds, so a new one never recompiles.
"""

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from triton import next_power_of_2 as padded

from ..spec import (
    GatedSpec,
    coefs_width,
    count_gated_logits,
    decode_variant,
    logit_count,
    projection_width,
    write_columns,
)

Tile = dict[str, Any]  # upper case names are the kernel's, and lower case ones the compiler's


class Case(NamedTuple):
    spec: Any  # a Spec or a GatedSpec
    dtype: torch.dtype  # of the streams
    writes: tuple[torch.dtype, ...]  # of each pending y
    shared: bool
    amd: bool
    has_dependent_launch: bool  # a kernel can start before its predecessor has ended, as from Hopper on


def get_gradient_dtype(dtypes: Sequence[torch.dtype]) -> torch.dtype:
    """What the backward multiplies in, from the dtypes of the streams and y. It is as coarse as the model's layers."""
    return torch.bfloat16 if torch.bfloat16 in dtypes else torch.float32


def get_gated_constants(case: Case) -> dict[str, Any]:
    n, channels, rank, operand_dtype, is_decoding = case.spec
    precision = "bf16" if operand_dtype.itemsize == 2 else "ieee" if case.amd else "tf32x3"  # "bf16" is the default
    sizes = {"C": channels, "N": n, "R": rank, "P": count_gated_logits(n, rank), "PARTS": 1 if is_decoding else n}
    return sizes | {"SHARED": case.shared, "PRECISION": precision}


def get_constants(case: Case) -> dict[str, Any]:
    if isinstance(case.spec, GatedSpec):
        return get_gated_constants(case)
    (n, c, mixing, iters, _), variant = case.spec, decode_variant(case.spec.variant)
    m, dtypes = write_columns(case.spec), (case.dtype, *case.writes)
    return {
        "C": c, "N": n, "M": m, "K": logit_count(n, mixing),
        "NP": padded(n), "KP": projection_width(case.spec),
        "STRIDE": coefs_width(case.spec), "SINGLE": variant.single_pass, "NORM_EPS": variant.norm_eps,
        "EPS": variant.eps, "MAGNITUDE": variant.magnitude, "POST_EPS": variant.post_eps,
        "ITERS": iters, "BIRKHOFF": mixing == "birkhoff", "SHARED": case.shared,
        "SPLITS": 0, "DEPENDENT_LAUNCH": case.has_dependent_launch,
        # TF32 holds 16-bit streams exactly; float32 streams get a float32 product.
        "PRECISION": "ieee" if case.amd else "tf32" if case.dtype.itemsize == 2 else "tf32x3",
        "GRADIENT_PRECISION": "bf16" if get_gradient_dtype(dtypes) == torch.bfloat16 else "ieee" if case.amd
        else "tf32" if torch.float16 in dtypes else "tf32x3",
    }  # fmt: skip


def get_widest_run(case: Case) -> int:
    """The channels in a thread's 16-byte load."""
    return 16 // max(dtype.itemsize for dtype in (case.dtype, *case.writes))


def limit_registers(tile: Tile, case: Case, *limits: int) -> list[Tile]:
    """`tile` under each limit on a thread's registers. The lower it is, the more programs run at once."""
    return [tile] if case.amd else [tile | {"maxnreg": limit} for limit in limits if limit * tile["num_warps"] <= 2048]


def project(case: Case) -> list[Tile]:
    """Four threads load a token's row, as `in_dot_order` expects. A tile's weights pass through registers too."""
    weights = padded(case.spec.n) * projection_width(case.spec)  # for each channel
    runs = [run for run in (8, 4) if run <= get_widest_run(case) and run * weights <= 1024] + [2]
    widest, *others = ({"BT": 64, "BC": 4 * run, "RUN": run, "STAGES": 1, "num_warps": 4} for run in runs)
    shapes = [] if case.amd or case.spec.n > 4 else [(64, 4) if len(case.writes) == 2 else (128, 3), (64, 3)]
    pipelined = [widest | {"BT": rows, "STAGES": stages, "num_warps": rows // 16} for rows, stages in shapes]
    return pipelined + limit_registers(widest, case, 168, 255) + others


def read(case: Case) -> list[Tile]:
    """A program holds whole tokens, at most 64 channels to a thread."""
    channels, run = padded(case.spec.channels), get_widest_run(case)
    warps = min(16, max(4, channels // 2048))
    width = min(channels, warps * 32 * run)
    tile = {"BT": warps * 32 * run // width, "BC": width, "RUN": run, "num_warps": warps}
    tile["BS"] = max(1, warps * 32 // padded(case.spec.n) ** 2)
    return limit_registers(tile, case, 128, 168, 255)


def decode(case: Case) -> list[Tile]:
    """Latency decides, so the projection has many programs of one tile each, and the read has one token each."""
    weights, run = padded(case.spec.n) * projection_width(case.spec), get_widest_run(case)  # for each channel
    options = {"launch_pdl": True} if case.has_dependent_launch else {}
    tiles = []
    for width, warps, registers in ((64, 4, 168), (32, 4, 168), (32, 8, 255), (16, 8, 255)):
        if width * weights <= 8192 or width == 16:
            tile = {"BT": 16, "BC": width, "RUN": min(run, width // (2 * warps)), "SPLITS": 64, "num_warps": warps}
            tile |= {"READ_BC": min(padded(case.spec.channels), warps * 32 * run), "READ_RUN": run}
            tiles += limit_registers(tile | options, case, registers)
    return tiles


def read_backward(case: Case) -> list[Tile]:
    """Few warps to a token, since each ends with sums across its lanes."""
    run = get_widest_run(case)
    width = max(16, min(padded(case.spec.channels), 64 * run))
    return [{"BT": 64 * run // width, "BC": width, "RUN": run, "num_warps": 2}]


def norm_backward(case: Case) -> list[Tile]:
    width = max(16, min(padded(case.spec.channels), 1024))
    return [{"BT": 1024 // width, "BC": width, "RUN": 8, "num_warps": 4}]


def coefficients_backward(case: Case) -> list[Tile]:
    return [{"BS": 256 // padded(case.spec.n) ** 2, "num_warps": warps} for warps in (4, 8)]


def streams_backward(case: Case) -> list[Tile]:
    """Three stages are the fewest that load one tile while another is computed. A thread holds one run of a tile."""
    shapes = [(64, 3), (64, 1), (32, 3), (16, 1)] if case.spec.n <= 4 else [(16, 1)]
    if case.spec.n <= 4 and case.spec.channels > 64:
        shapes.insert(0, (128, 3))  # each slice reads a token's coefficients again, and sums its gradients apart
    tiles = []
    for width, stages in shapes:
        run = min(get_widest_run(case), width // 8)
        if stages == 1 or not case.amd:
            tiles.append({"BT": 16, "BC": width, "RUN": run, "STAGES": stages, "num_warps": width // (2 * run)})
    return [limited for tile in tiles for limited in limit_registers(tile, case, 255)]


def partial_sums(case: Case) -> list[Tile]:
    tile = {"R": 2, "W": 512, "NARROW": 4, "num_warps": 4}
    return [tile, *limit_registers(tile, case, 128)]


def list_gated_tiles(kernel: str, case: Case) -> list[Tile]:
    n, channels, rank, operand_dtype, is_decoding = case.spec
    if kernel == "gated_normalize_kernel":  # a program holds one stream of whole tokens
        width = padded(channels)
        warp_counts = [count for count in (4, 8, 16) if width <= 1024 * count or count == 16]
        return [{"BT": max(1, 2048 // width), "BC": width, "num_warps": count} for count in warp_counts]
    if kernel in ("gated_activate_kernel", "gated_logits_backward_kernel"):
        return [{"BT": 4, "BK": 128, "num_warps": 4}]
    if kernel == "gated_weights_backward_kernel":  # the depth of its product is the tokens
        sizes = [(64, 128, 128, 3), (32, 128, 128, 3), (32, 64, 64, 3), (16, 64, 64, 1), (16, 16, 16, 1)]
        tiles = [
            {"BT": rows, "BC": width, "BK": min(logits, max(16, padded(rank + n))), "STAGES": stages, "num_warps": 8}
            for rows, width, logits, stages in sizes
        ]
        return [limited for tile in tiles for limited in limit_registers(tile, case, 255)]
    shapes = [(16, 32, 4)] if is_decoding else [(128, 64, 8), (64, 64, 8), (64, 32, 8), (32, 32, 4), (16, 16, 4)]
    depth = min(128 // operand_dtype.itemsize, max(16, padded(rank)))
    tiles = [
        {"BT": rows, "BC": width, "BK": depth, "num_warps": warps, "num_stages": 2 if case.amd else 3}
        for rows, width, warps in shapes
    ]
    return [limited for tile in tiles for limited in limit_registers(tile, case, 255)]


def list_tiles(kernel: str, case: Case) -> list[Tile]:
    if isinstance(case.spec, GatedSpec):
        return list_gated_tiles(kernel, case)
    backward = (read_backward, norm_backward, coefficients_backward, streams_backward, partial_sums)
    choices = (project, read, decode, *backward)
    return {f"{choice.__name__}_kernel": choice for choice in choices}[kernel](case)
