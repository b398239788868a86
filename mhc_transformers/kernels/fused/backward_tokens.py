"""The per-token half of a boundary's backward. `tilings.py` has the legend of sizes.

These kernels and the pass over the streams hand on a few numbers per token in `token_stats` [T, 2N + 4]:

    r | c | κ | unused | pre (N) | dpre (N)

With g the gradient of the normalised read and w the norm's weight, du = r·g·w − c·u.
The gradient through rms(X) is −κ·X. A single pass keeps pre and dpre in `coefs` and its gradient instead.
"""

import triton
import triton.language as tl

from .layouts import lane_sums
from .sinkhorn import add_epsilon, doubly_stochastic_backward, entries, from_logits, sinkhorn_backward, sinkhorn_stages
from .tiles import (
    channel_cols,
    gates,
    load,
    load_numbers,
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

R, RADIAL, KAPPA, PRE = map(tl.constexpr, (0, 1, 2, 4))  # where r, c, κ and pre lie


@triton.jit(do_not_specialize=["T"])
def read_backward_kernel(
    x_ptr: tl.tensor,
    writes: tl.tuple,
    dout_ptr: tl.tensor,
    proj_ptr: tl.tensor,
    bias_ptr: tl.tensor,
    scale_ptr: tl.tensor,
    norm_ptr: tl.tensor,
    eps: tl.tensor,
    offset: tl.tensor,
    token_stats_ptr: tl.tensor,
    T: tl.tensor,
    C: tl.constexpr,
    N: tl.constexpr,
    M: tl.constexpr,
    SHARED: tl.constexpr,
    KP: tl.constexpr,
    EPS: tl.constexpr,
    RUN: tl.constexpr,
    BT: tl.constexpr,
    BC: tl.constexpr,
) -> None:
    """Reduce over the channels: dpre_i = ⟨du, X_i⟩, and the norm's r and c."""
    rows = token_rows(tl.program_id(0), BT)
    live = rows < T
    proj = load_numbers(proj_ptr + rows * KP, live, N)
    pre: tl.tuple = ()
    along_g = (tl.zeros((BT, BC // RUN), tl.float32),) * N  # ⟨g·w, X_i⟩
    along_u = (tl.zeros((BT, BC // RUN), tl.float32),) * N  # ⟨u, X_i⟩
    for i in tl.static_range(N):
        pre += (add_epsilon(sigmoid(proj[i] * tl.load(scale_ptr) + tl.load(bias_ptr + i)), EPS),)
    pending_coefs = load_pending_coefs(writes, rows, live, N * M, N * M)
    for start in range(0, C, BC):
        cols = channel_cols(start, BC, RUN)
        x = rebuild(x_ptr, writes, pending_coefs, rows, cols, live, C, N, M, SHARED, False)[0]
        g = load(dout_ptr + rows * C + cols, within(live, cols, C))
        if eps is not None:
            g *= norm_gain(norm_ptr, offset, cols, C)
            along_u = add_products(along_u, weighted_sum(pre, x, N), x, N, RUN)
        along_g = add_products(along_g, g, x, N, RUN)

    token_stats = token_stats_ptr + rows * (2 * N + 4)
    dpre = sum_channels(along_g, N)
    if eps is not None:
        ux = sum_channels(along_u, N)
        r = tl.rsqrt(tl.maximum(weighted_sum(pre, ux, N), 0.0) / C + eps)
        c = weighted_sum(pre, dpre, N) * r * r * r / C
        tl.store(token_stats + R, r, mask=live)
        tl.store(token_stats + RADIAL, c, mask=live)
    for i in tl.static_range(N):
        tl.store(token_stats + PRE + i, pre[i], mask=live)
        tl.store(token_stats + PRE + N + i, dpre[i] if eps is None else r * dpre[i] - c * ux[i], mask=live)


@triton.jit(do_not_specialize=["T"])
def norm_backward_kernel(
    proj_ptr: tl.tensor,
    out_ptr: tl.tensor,
    dout_ptr: tl.tensor,
    token_stats_ptr: tl.tensor,
    T: tl.tensor,
    C: tl.constexpr,
    N: tl.constexpr,
    K: tl.constexpr,
    KP: tl.constexpr,
    RUN: tl.constexpr,
    BT: tl.constexpr,
    BC: tl.constexpr,
) -> None:
    """A single pass's r and c, without the streams: the normalised read is r·w·u, so ⟨g·w, u⟩ = ⟨g, read⟩ / r."""
    rows = token_rows(tl.program_id(0), BT)
    live = rows < T
    along = tl.zeros((BT, BC), tl.float32)
    for start in tl.range(0, C, BC, loop_unroll_factor=4):
        cols = channel_cols(start, BC, RUN)
        mask = within(live, cols, C)
        along += load(out_ptr + rows * C + cols, mask) * load(dout_ptr + rows * C + cols, mask)
    r, token_stats = load(proj_ptr + rows * KP + K + 1, live), token_stats_ptr + rows * (2 * N + 4)
    tl.store(token_stats + R, r, mask=live)
    tl.store(token_stats + RADIAL, tl.sum(along, 1, keep_dims=True) * r * r / C, mask=live)


@triton.jit
def sum_channels(tiles: tl.tuple, N: tl.constexpr) -> tl.tuple:
    sums: tl.tuple = ()
    for i in tl.static_range(N):
        sums += (tl.sum(tiles[i], 1, keep_dims=True),)
    return sums


@triton.jit
def add_products(totals: tl.tuple, factor: tl.tensor, x: tl.tuple, N: tl.constexpr, RUN: tl.constexpr) -> tl.tuple:
    updated: tl.tuple = ()
    for i in tl.static_range(N):
        updated += (totals[i] + lane_sums(factor * x[i], RUN),)
    return updated


@triton.jit(do_not_specialize=["T"])
def coefficients_backward_kernel(
    dcoefs_ptr: tl.tensor,
    proj_ptr: tl.tensor,
    bias_ptr: tl.tensor,
    scale_ptr: tl.tensor,
    token_stats_ptr: tl.tensor,
    d_raw_logits_ptr: tl.tensor,
    dsmall_ptr: tl.tensor,
    T: tl.tensor,
    C: tl.constexpr,
    N: tl.constexpr,
    M: tl.constexpr,
    K: tl.constexpr,
    KP: tl.constexpr,
    NP: tl.constexpr,
    ITERS: tl.constexpr,
    BIRKHOFF: tl.constexpr,
    STRIDE: tl.constexpr,
    SINGLE: tl.constexpr,
    EPS: tl.constexpr,
    MAGNITUDE: tl.constexpr,
    BS: tl.constexpr,
) -> None:
    """From dpre and dcoefs to `d_raw_logits` [T, KP], the gradient of weight · vec(X), and to κ.

    `dsmall` [programs, K + 3] gets this program's share of dbias | dscale.
    """
    rows = token_rows(tl.program_id(0), BS)
    live = rows < T
    k = tl.arange(0, KP)[None, :]
    token_stats = token_stats_ptr + rows * (2 * N + 4)
    dsmall_ptr += tl.program_id(0).to(tl.int64) * (K + 3)
    is_pre, is_gate = k < N, k < 2 * N
    proj = load(proj_ptr + rows * KP + k, live & is_gate)
    inv_rms = load(proj_ptr + rows * KP + K, live)

    gate = gates(proj, bias_ptr, scale_ptr, N)
    dcoefs = dcoefs_ptr + rows * STRIDE
    dpre = load(dcoefs + N * M + k if SINGLE else token_stats + PRE + N + k, live & is_pre)
    dz = (dpre + MAGNITUDE * load(dcoefs + (k - N) * M, live & is_gate & (k >= N))) * gate * (1.0 - gate)
    dproj = dz * logit_scales(scale_ptr, k, N)
    store(d_raw_logits_ptr + rows * KP + k, dproj * inv_rms, live & is_gate)
    tl.store(dsmall_ptr + k, tl.sum(dz, 0, keep_dims=True), mask=is_gate)
    tl.store(dsmall_ptr + K, tl.sum(tl.where(is_pre, dz * proj, 0.0)))
    tl.store(dsmall_ptr + K + 1, tl.sum(tl.where(is_pre, 0.0, dz * proj)))
    radial = tl.sum(dproj * proj, 1, keep_dims=True)

    if M > 1:
        entry, real, place, kept = entries(N, NP, M)
        inside, logit = live & real, 2 * N + entry
        scale = tl.load(scale_ptr + 2)
        res_proj = load(proj_ptr + rows * KP + logit, inside)
        stages = sinkhorn_stages(from_logits(res_proj * scale + load(bias_ptr + logit, real), NP), N, ITERS, EPS)
        dres = load(dcoefs + place, inside & kept).reshape(BS, NP, NP)
        if BIRKHOFF:
            dres = doubly_stochastic_backward(dres, stages[2 * ITERS - 1], N)
        res_dz = tl.where(
            inside, sinkhorn_backward(dres, stages, ITERS, EPS).permute(0, 2, 1).reshape(BS, NP * NP), 0.0
        )
        store(d_raw_logits_ptr + rows * KP + logit, res_dz * scale * inv_rms, inside)
        tl.store(dsmall_ptr + logit, tl.sum(res_dz, 0, keep_dims=True), mask=real)
        dscale = tl.sum(res_dz * res_proj, 1, keep_dims=True)
        tl.store(dsmall_ptr + K + 2, tl.sum(dscale))
        radial += dscale * scale
    else:
        tl.store(dsmall_ptr + K + 2, 0.0)
    tl.store(token_stats + KAPPA, radial * inv_rms * inv_rms / (N * C), mask=live)
