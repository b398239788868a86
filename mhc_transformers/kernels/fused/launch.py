"""Grids and buffers for the kernels. `tilings.py` has the legend of sizes.

Every tensor is contiguous, except for streams that are one vector broadcast.
"""

from collections.abc import Callable
from functools import cache

import torch
from torch import Tensor

from ..invariance import is_batch_invariant
from ..spec import Spec, decode_variant, projection_width
from . import builds
from .backward_streams import streams_backward_kernel
from .backward_tokens import coefficients_backward_kernel, norm_backward_kernel, read_backward_kernel
from .builds import launch
from .decode import decode_kernel
from .forward import project_kernel, read_kernel
from .layouts import INTERPRETED as INTERPRETED
from .partial_sums import partial_sums_kernel
from .tilings import Tile, get_gradient_dtype

SPLITS, INVARIANT_SPLITS = range(2, 33, 2), range(8, 9)  # even, for whole cache lines
Affine = tuple[Tensor | None, float | None, float]  # a norm's weight, its ε (None for no norm) and its offset


def cdiv(a: int, b: int) -> int:
    return -(-a // b)


def create_scratch(like: Tensor, *shape: int) -> Tensor:
    return like.new_empty(*shape, dtype=torch.float32)


@cache
def choose_share_count(across: int, length: int, counts: range, programs: int) -> int:
    """Into which of `counts` shares to cut loops of `length` turns, of which there are `across`, to finish soonest.

    The device runs `programs` at once. Starting and ending one costs about as much as two turns.
    """
    count = min(counts, key=lambda count: cdiv(across * count, programs) * (cdiv(length, count) + 2))
    return max(1, min(count, length))


def project(
    spec: Spec,
    x: Tensor,
    writes: tuple[Tensor, ...],
    weight: Tensor | None,
    stored: Tensor | None,
    u: Tensor | None,
    width: int = 0,
) -> Tensor:
    """Run the first forward pass. Returns the partial sums [splits, T, width], if there is a `weight`."""
    tokens = x.numel() // (spec.n * spec.channels)

    def prepare(tile: Tile, programs: int) -> tuple:
        blocks, chunks = cdiv(tokens, tile["BT"]), cdiv(spec.channels, tile["BC"])
        splits = choose_share_count(blocks, chunks, INVARIANT_SPLITS if is_batch_invariant() else SPLITS, programs)
        partial = None if weight is None else create_scratch(x, splits, tokens, width)
        return (blocks * splits, 1, 1), (partial, tokens, splits)

    return launch(project_kernel, spec, x.device, (x, writes, weight, stored, u), prepare)[0]


def read(
    spec: Spec,
    x: Tensor,
    writes: tuple[Tensor, ...],
    parameters: tuple[Tensor, ...],
    norm: Affine,
    outputs: list[Tensor],
    is_repeated: bool = False,
) -> None:
    """From weight, bias and scale, fill `outputs`: the read, coefs, proj and, if it is there, the stored streams.

    If the read `is_repeated`, all but the first of `outputs` are filled already, so nothing is projected.
    """
    weight, bias, scale = parameters
    out, coefs, proj, *stored = outputs
    tokens, width = proj.shape
    u, partial = get_single_pass_buffer(spec, x, out), None
    readers = 0 if u is out and norm[1] is None else tokens
    if not is_repeated:
        partial = project(spec, x, writes, weight, stored[0] if stored else None, u, width)
    elif u is not None:
        project(spec, x, writes, None, None, u)
    if stored or u is not None:
        x, writes = stored[0] if u is None else u, ()

    def prepare(tile: Tile, _: int) -> tuple:
        mixers, splits = (0, 0) if partial is None else (cdiv(tokens, tile["BS"]), partial.shape[0])
        return (mixers + cdiv(readers, tile["BT"]), 1, 1), (tokens, splits, 0)

    launch(read_kernel, spec, x.device, (x, writes, partial, bias, scale, *norm, out, coefs, proj, None), prepare)


def get_single_pass_buffer(spec: Spec, x: Tensor, out: Tensor) -> Tensor | None:
    """Return where a single pass's projection puts the read before its norm: `out`, if that has the streams' dtype."""
    if not decode_variant(spec.variant).single_pass:
        return None
    return out if out.dtype == x.dtype else x.new_empty(out.shape)


def plan_decode(spec: Spec, arguments: tuple) -> Callable[[tuple], None]:
    """Return a function that launches `decode_kernel` on `arguments`, or on others of the same shapes and signature.

    `arguments` are the kernel's, from `x_ptr` to `stored_ptr`.
    """
    x, *_, out, coefs, _ = arguments
    tokens, u = coefs.shape[0], get_single_pass_buffer(spec, x, out)
    is_in_place = u is out

    def prepare(tile: Tile, _: int) -> tuple:
        splits = min(tile["SPLITS"], cdiv(spec.channels, tile["BC"]))
        partial = create_scratch(x, splits, tokens, projection_width(spec))
        return (cdiv(tokens, tile["BT"]) * splits + 2 * tokens, 1, 1), (partial, tokens, splits)

    planned = builds.plan_launch(decode_kernel, spec, x.device, (*arguments, u), prepare)
    return lambda arguments: builds.run(*planned, (*arguments, arguments[-3] if is_in_place else u))


def streams_backward(
    spec: Spec,
    x: Tensor,
    writes: tuple[Tensor, ...],
    g: Tensor | None,
    dout: Tensor | None,
    read: tuple = (None,) * 7,
    dsmall: Tensor | None = None,
) -> dict[str, Tensor]:
    """Run the large backward pass. After a read, `read` is the kernel's arguments from weight to d_raw_logits."""
    tokens, (weight, norm) = x.numel() // (spec.n * spec.channels), read[:2]
    dx = None if dout is None else x.new_empty(*x.shape)
    dy = torch.empty_like(writes[-2]) if writes else None

    def prepare(tile: Tile, programs: int) -> tuple:
        slices = cdiv(spec.channels, tile["BC"])
        groups = choose_share_count(
            slices, cdiv(tokens, tile["BT"]), range(1, cdiv(2 * programs, slices) + 1), programs
        )
        dweight = None if weight is None else create_scratch(x, groups, *weight.shape)
        dnorm = None if norm is None else create_scratch(x, groups, spec.channels)
        dcoefs = create_scratch(x, slices, *writes[-1].shape) if writes else None
        return (slices, groups, 1), (dweight, dnorm, dcoefs, tokens, int(g is not None and g.stride(-2) != 0))

    dweight, dnorm, dcoefs, *_ = launch(
        streams_backward_kernel, spec, x.device, (x, writes, g, dout, *read, dx, dy), prepare
    )
    whole = {name: grad for name, grad in (("x", dx), ("y", dy)) if grad is not None}
    partial = {"small": dsmall, "weight": dweight, "norm": dnorm, "coefs": dcoefs}
    return whole | reduce_partial_sums(spec, x.device, tokens, partial, torch.float32 if norm is None else norm.dtype)


def reduce_partial_sums(
    spec: Spec, device: torch.device, tokens: int, partial: dict[str, Tensor | None], norm_dtype: torch.dtype
) -> dict[str, Tensor]:
    """Each of `partial` summed over its first axis."""
    totals = {
        name: sums.new_empty(*sums.shape[1:], dtype=norm_dtype if name == "norm" else torch.float32)
        for name, sums in partial.items()
        if sums is not None
    }
    programs, groups, _, slices = [0 if sums is None else sums.shape[0] for sums in partial.values()]

    def prepare(tile: Tile, _: int) -> tuple:
        blocks = sum([cdiv(t.numel(), tile["NARROW" if name == "small" else "W"]) for name, t in totals.items()])
        return (blocks, 1, 1), (tokens, programs, groups, slices)

    pairs = tuple([() if sums is None else (sums, totals[name]) for name, sums in partial.items()])
    launch(partial_sums_kernel, spec, device, pairs, prepare)
    return totals


def read_backward(
    spec: Spec,
    x: Tensor,
    writes: tuple[Tensor, ...],
    parameters: tuple[Tensor, ...],
    norm: Affine,
    saved: list[Tensor],
    grads: list[Tensor],
) -> dict[str, Tensor]:
    """The gradients of `read`, by input. `grads` are of streams, read and coefs.

    `saved` is its later outputs, and last a single pass's normalised read.
    """
    weight, bias, scale = parameters
    coefs, proj, *more = saved
    g, dout, dcoefs = grads
    tokens = proj.shape[0]
    token_stats = create_scratch(x, tokens, 2 * spec.n + 4)
    d_raw_logits = torch.empty_like(proj, dtype=get_gradient_dtype([t.dtype for t in (x, *writes)]))

    def by_tokens(tile: Tile, _: int) -> tuple:
        return (cdiv(tokens, tile["BT"]), 1, 1), (tokens,)

    def by_matrices(tile: Tile, _: int) -> tuple:
        programs = cdiv(tokens, tile["BS"])
        return (programs, 1, 1), (create_scratch(x, programs, weight.shape[0] + 3), tokens)

    if not decode_variant(spec.variant).single_pass:
        source = (more[0], ()) if more else (x, writes)
        launch(read_backward_kernel, spec, x.device, (*source, dout, proj, bias, scale, *norm, token_stats), by_tokens)
    elif norm[1] is not None:
        launch(norm_backward_kernel, spec, x.device, (proj, more[-1], dout, token_stats), by_tokens)
    dsmall, _ = launch(
        coefficients_backward_kernel,
        spec,
        x.device,
        (dcoefs, proj, bias, scale, token_stats, d_raw_logits),
        by_matrices,
    )
    return streams_backward(spec, x, writes, g, dout, (weight, *norm, coefs, token_stats, d_raw_logits), dsmall)
