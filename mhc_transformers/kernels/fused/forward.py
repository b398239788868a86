"""The two forward kernels of a boundary. `tilings.py` has the legend of sizes."""

import triton
import triton.language as tl

from .layouts import in_dot_order, interleaved_rows, lane_sums, stacked
from .sinkhorn import add_epsilon, entries, from_logits, make_doubly_stochastic, sinkhorn_stages
from .tiles import (
    channel_cols,
    column,
    load,
    load_earlier_pre,
    load_pending_coefs,
    logit_scales,
    norm_gain,
    rebuild,
    sigmoid,
    store,
    token_rows,
    weighted_sum,
    within,
)


@triton.jit(do_not_specialize=["T", "splits"])
def project_kernel(
    x_ptr: tl.tensor,
    writes: tl.tuple,
    weight_ptr: tl.tensor,
    stored_ptr: tl.tensor,
    u_ptr: tl.tensor,
    partial_ptr: tl.tensor,
    T: tl.tensor,
    splits: tl.tensor,
    C: tl.constexpr,
    N: tl.constexpr,
    M: tl.constexpr,
    SHARED: tl.constexpr,
    K: tl.constexpr,
    KP: tl.constexpr,
    NP: tl.constexpr,
    STRIDE: tl.constexpr,
    SINGLE: tl.constexpr,
    PRECISION: tl.constexpr,
    RUN: tl.constexpr,
    BT: tl.constexpr,
    BC: tl.constexpr,
    STAGES: tl.constexpr,
) -> None:
    """Apply the pending writes to a share of the channels; then store the streams, project them, or read them.

    A tile's row is half a cache line. The `splits` programs of a block take tiles in turn, so that they ask memory for
    neighbouring halves at the same time.

    `partial` [splits, T, KP] gets weight · vec(X) in its first K columns and Σ X² in column K. `u` is a single pass's
    read, before its norm, and otherwise the mean of the streams.
    """
    rows = token_rows(tl.program_id(0) // splits, BT)
    live = rows < T
    split = tl.program_id(0) % splits
    k = tl.arange(0, KP)[None, :]
    proj = tl.zeros((BT, KP), tl.float32)
    squares = tl.zeros((BT, BC // RUN), tl.float32)
    pending_coefs = load_pending_coefs(writes, rows, live, N * M, STRIDE)
    if u_ptr is not None and SINGLE:
        pre = load_earlier_pre(writes, rows, live, N, STRIDE)
    for step in tl.range(split, (C + BC - 1) // BC, splits, num_stages=STAGES, disable_licm=True):
        cols = channel_cols(step * BC, BC, RUN)
        if weight_ptr is not None:
            stream, channel = tl.arange(0, NP * BC)[None, :] // BC, step * BC + tl.arange(0, NP * BC)[None, :] % BC
            logit = tl.arange(0, KP)[:, None]
            weight = load(weight_ptr + (logit * N + stream) * C + channel, (logit < K) & (stream < N) & (channel < C))
            weight = tl.trans(in_dot_order(weight, RUN))
        x = rebuild(x_ptr, writes, pending_coefs, rows, cols, live, C, N, M, SHARED, True)[0]
        if stored_ptr is not None:
            for i in tl.static_range(N):
                store(stored_ptr + rows * (N * C) + cols + i * C, x[i], within(live, cols, C))
        if u_ptr is not None:
            u = weighted_sum(pre, x, N) if SINGLE else weighted_sum((1.0,) * N, x, N) / N
            store(u_ptr + rows * C + cols, u, within(live, cols, C))
        if weight_ptr is not None:
            squares += lane_sums(weighted_sum(x, x, N), RUN)
            streams = interleaved_rows(in_dot_order(stacked(x, NP), RUN), 2)
            proj = tl.dot(streams, weight, proj, input_precision=PRECISION)
    if weight_ptr is not None:
        proj = interleaved_rows(proj, BT // 16)
        proj = tl.where(k == K, tl.sum(squares, 1, keep_dims=True), proj)
        tl.store(partial_ptr + (split.to(tl.int64) * T + rows) * KP + k, proj, mask=live & (k <= K))


@triton.jit
def sum_splits(
    ptrs: tl.tensor, mask: tl.tensor, splits: tl.tensor, stride: tl.tensor, SPLITS: tl.constexpr
) -> tl.tensor:
    """Add the partial sums in a fixed order. With SPLITS > 0, `ptrs` is one token's row and all are loaded at once."""
    if SPLITS > 0:
        split = tl.arange(0, SPLITS)[:, None]
        total = tl.sum(tl.load(ptrs + split * stride, mask=mask & (split < splits), other=0.0), 0, keep_dims=True)
    else:
        total = tl.zeros(ptrs.shape, tl.float32)
        counts = tl.where(mask, splits, 0)
        for start in range(0, splits, 8):  # eight loads wait together
            for split in tl.static_range(8):
                total += tl.load(ptrs, mask=start + split < counts, other=0.0)
                ptrs += stride
    return total


@triton.jit
def normalised_projection(
    partial_ptr: tl.tensor,
    rows: tl.tensor,
    T: tl.tensor,
    splits: tl.tensor,
    WIDTH: tl.constexpr,
    K: tl.constexpr,
    KP: tl.constexpr,
    NORM_EPS: tl.constexpr,
    SPLITS: tl.constexpr,
) -> tl.tuple:
    """weight · vec(X) / rms(X) as [tokens, KP], and 1 / rms(X)."""
    k = tl.arange(0, KP)[None, :]
    total = sum_splits(partial_ptr + rows * KP + k, (rows < T) & (k <= K), splits, T.to(tl.int64) * KP, SPLITS)
    inv_rms = tl.rsqrt(column(total, K) / WIDTH + NORM_EPS)
    return total * inv_rms, inv_rms


@triton.jit(do_not_specialize=["T", "splits", "first_program"])
def read_kernel(
    x_ptr: tl.tensor,
    writes: tl.tuple,
    partial_ptr: tl.tensor,
    bias_ptr: tl.tensor,
    scale_ptr: tl.tensor,
    norm_ptr: tl.tensor,
    eps: tl.tensor,
    offset: tl.tensor,
    out_ptr: tl.tensor,
    coefs_ptr: tl.tensor,
    proj_ptr: tl.tensor,
    counters_ptr: tl.tensor,
    T: tl.tensor,
    splits: tl.tensor,
    first_program: tl.tensor,
    C: tl.constexpr,
    N: tl.constexpr,
    M: tl.constexpr,
    SHARED: tl.constexpr,
    K: tl.constexpr,
    KP: tl.constexpr,
    NP: tl.constexpr,
    ITERS: tl.constexpr,
    BIRKHOFF: tl.constexpr,
    STRIDE: tl.constexpr,
    SINGLE: tl.constexpr,
    NORM_EPS: tl.constexpr,
    EPS: tl.constexpr,
    MAGNITUDE: tl.constexpr,
    POST_EPS: tl.constexpr,
    RUN: tl.constexpr,
    BT: tl.constexpr,
    BC: tl.constexpr,
    BS: tl.constexpr,
    SPLITS: tl.constexpr,
) -> None:
    """Programs from `first_program` on compute `coefs` for BS tokens each; the last ones read BT whole tokens each.

    The read needs only `pre`, so Sinkhorn's latency hides behind it in the same launch.
    `proj` [T, KP] keeps the normalised projection, with 1 / rms(X) in column K, for the backward.
    In a single pass, `x_ptr` is the read that `project_kernel` made, and its own 1 / rms goes to column K + 1.
    With no `partial`, a checkpoint repeats the read: `proj` is an input, and every program reads.
    With `counters`, each program first waits for the `splits` programs of `decode_kernel` that project its token.
    """
    k, program = tl.arange(0, KP)[None, :], tl.program_id(0) - first_program
    scale, bias = logit_scales(scale_ptr, k, N), load(bias_ptr + k, k < K)
    if counters_ptr is not None:
        while tl.atomic_add(counters_ptr + program, 0, sem="acquire") < splits:
            pass
        tl.store(counters_ptr + program, 0)
    if partial_ptr is not None and program < (T + BS - 1) // BS:
        tokens = token_rows(program, BS)
        saved, inv_rms = normalised_projection(partial_ptr, tokens, T, splits, N * C, K, KP, NORM_EPS, SPLITS)
        logits, coefs = saved * scale + bias, coefs_ptr + tokens * STRIDE
        if M > 1:
            entry, real, place, kept = entries(N, NP, M)
            z = tl.gather(logits, tl.broadcast_to(tl.where(real, 2 * N + entry, 0), (BS, NP * NP)), 1)
            res = sinkhorn_stages(from_logits(tl.where(real, z, 0.0), NP), N, ITERS, EPS)[2 * ITERS - 1]
            if BIRKHOFF:
                res = make_doubly_stochastic(res, N)
            tl.store(coefs + place, res.reshape(BS, NP * NP), mask=(tokens < T) & real & kept)
        if proj_ptr is not None:
            tl.store(proj_ptr + tokens * KP + k, tl.where(k == K, inv_rms, saved), mask=(tokens < T) & (k <= K))
        own = sigmoid(logits)
        tl.store(
            coefs + (k - N) * M, add_epsilon(MAGNITUDE * own, POST_EPS), mask=(tokens < T) & (k >= N) & (k < 2 * N)
        )
        if SINGLE:
            tl.store(coefs + N * M + k, add_epsilon(own, EPS), mask=(tokens < T) & (k < N))
    else:
        rows = token_rows(tl.num_programs(0) - 1 - tl.program_id(0), BT)  # the last tokens may still be in the cache
        live = rows < T
        if not SINGLE:
            pending_coefs = load_pending_coefs(writes, rows, live, N * M, STRIDE)
            if partial_ptr is None:
                proj = load(proj_ptr + rows * KP + k, live & (k < N))
            else:
                proj = normalised_projection(partial_ptr, rows, T, splits, N * C, K, KP, NORM_EPS, SPLITS)[0]
            gate = add_epsilon(sigmoid(proj * scale + bias), EPS)
            pre: tl.tuple = ()
            for s in tl.static_range(N):
                pre += (column(gate, s),)
        u: tl.tuple = ()
        squares = tl.zeros((BT, BC), tl.float32)
        for part in tl.static_range((C + BC - 1) // BC):  # unrolled, so that u can stay in registers until its norm
            cols = channel_cols(part * BC, BC, RUN)
            if SINGLE:
                u += (load(x_ptr + rows * C + cols, within(live, cols, C)),)
            else:
                x = rebuild(x_ptr, writes, pending_coefs, rows, cols, live, C, N, M, SHARED, True)[0]
                u += (weighted_sum(pre, x, N),)
            squares += u[part] * u[part]
        if eps is not None:
            inv_norm = tl.rsqrt(tl.sum(squares, 1, keep_dims=True) / C + eps)
            if SINGLE and proj_ptr is not None:
                tl.store(proj_ptr + rows * KP + K + 1, inv_norm, mask=live)
        for part in tl.static_range(len(u)):
            cols = channel_cols(part * BC, BC, RUN)
            out = u[part] if eps is None else u[part] * inv_norm * norm_gain(norm_ptr, offset, cols, C)
            store(out_ptr + rows * C + cols, out, within(live, cols, C))
