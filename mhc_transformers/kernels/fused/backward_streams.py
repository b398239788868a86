"""The stream-sized half of a boundary's backward.

`tilings.py` has the legend of sizes, and `backward_tokens.py` that of `token_stats`.

This kernel uses nearly every register, and the order of its steps keeps it from spilling.
 `python -m benchmarks.bounds` shows what a change costs.
"""

import triton
import triton.language as tl

from .backward_tokens import KAPPA, PRE, RADIAL, R
from .layouts import add_stacked, fold_row_sums, lane_sums, stacked
from .tiles import (
    INTERPRETED,
    channel_cols,
    load,
    load_each,
    load_earlier_pre,
    load_numbers,
    load_pending_coefs,
    narrow,
    norm_gain,
    rebuild,
    store,
    token_rows,
    weighted_sum,
    within,
)


@triton.jit
def cast_operand(tile: tl.tensor, PRECISION: tl.constexpr) -> tl.tensor:
    return narrow(tile, tl.bfloat16) if PRECISION == "bf16" else tile


@triton.jit
def multiply_accumulate(a: tl.tensor, b: tl.tensor, total: tl.tensor, PRECISION: tl.constexpr) -> tl.tensor:
    if INTERPRETED:  # its bfloat16 dot returns garbage
        a, b = a.to(tl.float32), b.to(tl.float32)
    return tl.dot(a, b, total, input_precision=None if PRECISION == "bf16" else PRECISION)


@triton.jit
def apply_transposed_res(g: tl.tuple, coefs: tl.tuple, N: tl.constexpr, M: tl.constexpr) -> tl.tuple:
    """resᵀ · g. Where rows of `res` sum to 1, stream 0 gets what the others leave."""
    streams: tl.tuple = ()
    for j in tl.static_range(1, M):
        streams += (weighted_sum(coefs[j::M], g, N),)
    if M == N:
        first = g[0]
        for i in tl.static_range(1, N):
            first += g[i]
        for j in tl.static_range(1, N):
            first -= streams[j - 1]
        streams = (first,) + streams
    return streams


@triton.jit
def store_row_sums(ptrs: tl.tensor, tiles: tl.tuple, live: tl.tensor, MOST: tl.constexpr) -> None:
    """Store the sum of each tile's rows, one after another from `ptrs` [tokens, 1], in groups of at most MOST."""
    LANES: tl.constexpr = tiles[0].shape[1]
    if MOST > LANES or (MOST > 1 and 2 * len(tiles) <= MOST):
        store_row_sums(ptrs, tiles, live, MOST // 2)
    else:
        sums = tl.sum(fold_row_sums(tiles, 0, MOST).reshape(ptrs.shape[0], LANES // MOST, MOST), 1)
        entry = tl.arange(0, MOST)[None, :]
        store(ptrs + entry, sums, live & (entry < len(tiles)))
        if len(tiles) > MOST:
            store_row_sums(ptrs + MOST, tiles[MOST:], live, MOST)


@triton.jit(do_not_specialize=["T", "distinct"])
def streams_backward_kernel(
    x_ptr: tl.tensor,
    writes: tl.tuple,
    g_ptr: tl.tensor,
    dout_ptr: tl.tensor,
    weight_ptr: tl.tensor,
    norm_ptr: tl.tensor,
    eps: tl.tensor,
    offset: tl.tensor,
    coefs_ptr: tl.tensor,
    token_stats_ptr: tl.tensor,
    d_raw_logits_ptr: tl.tensor,
    dx_ptr: tl.tensor,
    dy_ptr: tl.tensor,
    dweight_ptr: tl.tensor,
    dnorm_ptr: tl.tensor,
    dcoefs_ptr: tl.tensor,
    T: tl.tensor,
    distinct: tl.tensor,
    C: tl.constexpr,
    N: tl.constexpr,
    M: tl.constexpr,
    SHARED: tl.constexpr,
    K: tl.constexpr,
    KP: tl.constexpr,
    NP: tl.constexpr,
    STRIDE: tl.constexpr,
    SINGLE: tl.constexpr,
    GRADIENT_PRECISION: tl.constexpr,
    RUN: tl.constexpr,
    BT: tl.constexpr,
    BC: tl.constexpr,
    STAGES: tl.constexpr,
) -> None:
    """A program owns a slice of channels, and loops over one group's share of the tokens.

    With a read (`weight_ptr`), g is the gradient of the *next* streams, and the pass forms dX, dweight and dnorm.
    Without one, g is dX. Unless it is `distinct` (1, else 0), g is one vector, broadcast.
    With neither, `dout` is the gradient of a single pass's last read.

    dX gives dy and dcoefs of the last pending write, which in a single pass include dpre. dcoefs is a partial sum
    per slice, and dweight and dnorm are partial sums per group.
    """
    P: tl.constexpr = GRADIENT_PRECISION
    AT_ONCE: tl.constexpr = 16 if STAGES > 1 else 4
    FOLD: tl.constexpr = 32 if C % RUN == 0 else 1  # otherwise no thread holds a whole run, which the folding needs
    cols = channel_cols(tl.program_id(0) * BC, BC, RUN)
    stream, channel = tl.arange(0, NP * BC)[:, None] // BC, tl.program_id(0) * BC + tl.arange(0, NP * BC)[:, None] % BC
    k = tl.arange(0, KP)[None, :]
    dweight = tl.zeros((NP * BC, KP), tl.float32)
    dnorm = tl.zeros((BT, BC), tl.float32)
    if weight_ptr is not None:
        weight = cast_operand(
            load(weight_ptr + (k * N + stream) * C + channel, (k < K) & (stream < N) & (channel < C)), P
        )
        gain = norm_gain(norm_ptr, offset, cols, C)

    blocks = (T + BT - 1) // BT
    for turn in tl.range(tl.program_id(1), blocks, tl.num_programs(1), num_stages=STAGES, disable_licm=True):
        rows = token_rows(blocks - 1 - turn, BT)  # the last tokens may still be in the cache
        live = rows < T
        mask = within(live, cols, C)
        if g_ptr is not None:
            dx = load_each(g_ptr + rows * ((1 + distinct * (N - 1)) * C) + cols, distinct * C, mask, N)
        if weight_ptr is not None:
            d_raw_logits = tl.load(d_raw_logits_ptr + rows * KP + k, live & (k < K), 0.0)
            through_logits = tl.trans(multiply_accumulate(weight, tl.trans(d_raw_logits), None, P))
            if M > 1:
                dx = apply_transposed_res(dx, load_numbers(coefs_ptr + rows * STRIDE, live, N * M, AT_ONCE), N, M)
            dx = add_stacked(dx, through_logits, NP)
        pending_coefs = load_pending_coefs(writes, rows, live, N * M, STRIDE, AT_ONCE)
        x, terms = rebuild(x_ptr, writes, pending_coefs, rows, cols, live, C, N, M, SHARED, False)
        if weight_ptr is not None:
            token_stats = load_numbers(token_stats_ptr + rows * (2 * N + 4), live, PRE if SINGLE else PRE + N, AT_ONCE)
            r, c, kappa = token_stats[R], token_stats[RADIAL], token_stats[KAPPA]
        if dout_ptr is not None:
            pre = load_earlier_pre(writes, rows, live, N, STRIDE) if SINGLE else token_stats[PRE:]
            du = load(dout_ptr + rows * C + cols, mask)
            if eps is not None:
                u = weighted_sum(pre, x, N)
                du *= r
                dnorm += du * u
                du = du * gain - c * u
            whole: tl.tuple = ()
            operands: tl.tuple = ()
            for i in tl.static_range(N):
                whole += (pre[i] * du if g_ptr is None else dx[i] + pre[i] * du - kappa * x[i],)
                operands += (cast_operand(x[i], P),)
                store(dx_ptr + rows * (N * C) + cols + i * C, whole[i], mask)
            dx = whole
        if len(writes) > 0:
            post: tl.tuple = ()
            dcoefs: tl.tuple = ()
            for i in tl.static_range(N):
                post += (pending_coefs[len(pending_coefs) - (N - i) * M],)
                for j in tl.static_range(M):
                    dcoefs += (lane_sums(dx[i] * terms[j], RUN),)
            for i in tl.static_range(N if SINGLE else 0):
                dcoefs += (tl.zeros((BT, BC // RUN), tl.float32) if dout_ptr is None else lane_sums(du * x[i], RUN),)
            store(dy_ptr + rows * C + cols, weighted_sum(post, dx, N), mask)
            store_row_sums(dcoefs_ptr + (tl.program_id(0).to(tl.int64) * T + rows) * STRIDE, dcoefs, live, FOLD)
        if weight_ptr is not None:
            dweight = multiply_accumulate(tl.trans(stacked(operands, NP)), d_raw_logits, dweight, P)

    if weight_ptr is not None:
        # The same channels, in a form that the compiler can't share with those above and keep across the loop.
        first, group = tl.minimum(tl.program_id(0), tl.num_programs(0)) * BC, tl.program_id(1).to(tl.int64)
        channel = first + tl.arange(0, NP * BC)[:, None] % BC
        targets, real = dweight_ptr + group * (K * N * C) + stream * C + channel, (stream < N) & (channel < C)
        tl.store(targets + k * (N * C), dweight, mask=real & (k < K))
        if norm_ptr is not None:
            channels = first + tl.arange(0, BC)
            tl.store(dnorm_ptr + group * C + channels, tl.sum(dnorm, 0), mask=channels < C)
