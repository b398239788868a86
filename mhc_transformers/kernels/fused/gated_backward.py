"""The backward kernels of the gated read, in the order in which they run. `gated_forward.py` describes the tensors.

A tile's sums over its tokens go to `column_sums` [blocks, N, C], and those over its channels to `row_sums`
[slices, T, N]. No sum is atomic.
"""

import triton
import triton.language as tl

from .backward_streams import multiply_accumulate
from .gated_forward import (
    compute_read_gates,
    get_tile_indices,
    invert_rms,
    load_logit_shares,
    load_outputs,
    load_stream,
    multiply_tiles,
)
from .tiles import load, narrow, sigmoid, store, token_rows, within


@triton.jit
def store_column_sums(
    sums_ptr: tl.tensor,
    tile: tl.tensor,
    part: tl.tensor,
    stream: tl.tensor,
    cols: tl.tensor,
    C: tl.constexpr,
    N: tl.constexpr,
) -> None:
    tl.store(sums_ptr + (part.to(tl.int64) * N + stream) * C + cols, tl.sum(tile, 0, keep_dims=True), cols < C)


@triton.jit
def store_row_sums(
    sums_ptr: tl.tensor,
    tile: tl.tensor,
    stream: tl.tensor,
    rows: tl.tensor,
    T: tl.tensor,
    C: tl.constexpr,
    N: tl.constexpr,
) -> None:
    part = (tl.program_id(0) % tl.cdiv(C, tile.shape[1])).to(tl.int64)
    tl.store(sums_ptr + (part * T + rows) * N + stream, tl.sum(tile, 1, keep_dims=True), rows < T)


@triton.jit(do_not_specialize=["T"])
def gated_mix_backward_kernel(
    x_ptr: tl.tensor,
    writes: tl.tuple,
    activations_ptr: tl.tensor,
    up_ptr: tl.tensor,
    read_gain_ptr: tl.tensor,
    mean_squares_ptr: tl.tensor,
    value_eps: tl.tensor,
    dout_ptr: tl.tensor,
    dgates_ptr: tl.tensor,
    column_sums_ptr: tl.tensor,
    row_sums_ptr: tl.tensor,
    T: tl.tensor,
    C: tl.constexpr,
    N: tl.constexpr,
    R: tl.constexpr,
    SHARED: tl.constexpr,
    PRECISION: tl.constexpr,
    BT: tl.constexpr,
    BC: tl.constexpr,
    BK: tl.constexpr,
) -> None:
    """Store the gradient of the gates' logits. The sums are the gradient of `read_gain`, and ⟨dV_i, V_i⟩."""
    rows, cols, live, mask = get_tile_indices(T, C, BT, BC)
    for stream in tl.range(N, disable_licm=True):
        gates = compute_read_gates(activations_ptr, up_ptr, stream, rows, cols, live, C, R, BK, PRECISION)
        outputs = load_outputs(writes, rows * C + cols, mask)
        x = load_stream(x_ptr, writes, outputs, stream, rows, cols, live, C, N, SHARED)
        mean_squares, offsets = load(mean_squares_ptr + rows * N + stream, live), (rows * N + stream) * C + cols
        terms = load(dout_ptr + rows * C + cols, mask) * gates * x
        terms *= tl.where(live, invert_rms(mean_squares, value_eps), 0.0)
        store_column_sums(column_sums_ptr, terms, tl.program_id(0) // tl.cdiv(C, BC), stream, cols, C, N)
        terms *= load(read_gain_ptr + stream * C + cols, cols < C)
        store_row_sums(row_sums_ptr, terms, stream, rows, T, C, N)
        store(dgates_ptr + offsets, terms * (1.0 - gates), mask)


@triton.jit(do_not_specialize=["T"])
def gated_logits_backward_kernel(
    logits_ptr: tl.tensor,
    dactivations_ptr: tl.tensor,
    dpost_ptr: tl.tensor,
    value_sums_ptr: tl.tensor,
    mean_squares_ptr: tl.tensor,
    gate_eps: tl.tensor,
    value_eps: tl.tensor,
    dlogits_ptr: tl.tensor,
    radial_ptr: tl.tensor,
    T: tl.tensor,
    C: tl.constexpr,
    N: tl.constexpr,
    R: tl.constexpr,
    P: tl.constexpr,
    BT: tl.constexpr,
    BK: tl.constexpr,
) -> None:
    """Store `dlogits` [T, P], and `radial` [T, N]: the gradient through rms(X_i) is −radial_i · X_i.

    ⟨dU_i, U_i⟩ is the product of `dlogits` with stream i's share of the logits, so it needs no pass over the streams.
    """
    rows = token_rows(tl.program_id(0), BT)
    live = rows < T
    gate_sums = (tl.zeros((BT, 1), tl.float32),) * N
    for start in range(0, P, BK):
        k = start + tl.arange(0, BK)[None, :]
        shares, total = load_logit_shares(logits_ptr, rows, k, T, P, N)
        z = total / N
        gate = sigmoid(z)
        dlogits = load(dactivations_ptr + rows * R + k, live & (k < R)) * gate * (1.0 + z * (1.0 - gate))
        dlogits += load(dpost_ptr + rows * N + (k - R), live & (k >= R) & (k < R + N)) * 2.0 * gate * (1.0 - gate)
        dlogits /= N
        store(dlogits_ptr + rows * P + k, dlogits, live & (k < P))
        updated: tl.tuple = ()
        for i in tl.static_range(N):
            updated += (gate_sums[i] + tl.sum(dlogits * shares[i], 1, keep_dims=True),)
        gate_sums = updated
    for i in tl.static_range(N):
        mean_squares = load(mean_squares_ptr + rows * N + i, live)
        radial = gate_sums[i] / (mean_squares + gate_eps)
        if value_eps is not None:
            radial += load(value_sums_ptr + rows * N + i, live) / (mean_squares + value_eps)
        tl.store(radial_ptr + rows * N + i, radial / C, live)


@triton.jit(do_not_specialize=["T"])
def gated_weights_backward_kernel(
    x_ptr: tl.tensor,
    writes: tl.tuple,
    gain_ptr: tl.tensor,
    mean_squares_ptr: tl.tensor,
    gate_eps: tl.tensor,
    dlogits_ptr: tl.tensor,
    weights_ptr: tl.tensor,
    dweights_ptr: tl.tensor,
    dgain_ptr: tl.tensor,
    T: tl.tensor,
    C: tl.constexpr,
    N: tl.constexpr,
    P: tl.constexpr,
    SHARED: tl.constexpr,
    PRECISION: tl.constexpr,
    BT: tl.constexpr,
    BC: tl.constexpr,
    BK: tl.constexpr,
    STAGES: tl.constexpr,
) -> None:
    """Sum a tile of dlogitsᵀ · U over one group of tokens, into `dweights` [groups, P, N·C]. U is formed in registers.

    Neighbouring programs take other logits of the same channels, so the streams come from memory once.
    `dgain` [groups, tiles of logits, N·C] gets this tile's share of the gradient of `gain`.
    """
    LOGIT_TILES: tl.constexpr = (P + BK - 1) // BK
    k = tl.program_id(0) % LOGIT_TILES * BK + tl.arange(0, BK)
    cols = tl.program_id(0) // LOGIT_TILES * BC + tl.arange(0, BC)[None, :]
    stream, group = tl.program_id(1), tl.program_id(2)
    total = tl.zeros((BK, BC), tl.float32)
    for block in tl.range(group, (T + BT - 1) // BT, tl.num_programs(2), num_stages=STAGES):
        rows = token_rows(block, BT)
        live = rows < T
        outputs = load_outputs(writes, rows * C + cols, within(live, cols, C))
        x = load_stream(x_ptr, writes, outputs, stream, rows, cols, live, C, N, SHARED)
        x *= tl.where(live, invert_rms(load(mean_squares_ptr + rows * N + stream, live), gate_eps), 0.0)
        dlogits = tl.load(dlogits_ptr + rows * P + k[None, :], live & (k[None, :] < P), 0.0)
        total = multiply_accumulate(tl.trans(dlogits), narrow(x, dlogits.dtype), total, PRECISION)
    offsets, mask = k[:, None] * (N * C) + stream * C + cols, (k[:, None] < P) & (cols < C)
    gain = load(gain_ptr + stream * C + cols, cols < C)
    tl.store(dweights_ptr + group.to(tl.int64) * (P * N * C) + offsets, total * gain, mask)
    part = group * LOGIT_TILES + tl.program_id(0) % LOGIT_TILES
    store_column_sums(dgain_ptr, total * load(weights_ptr + offsets, mask), part, stream, cols, C, N)


@triton.jit(do_not_specialize=["distinct", "T"])
def gated_streams_backward_kernel(
    x_ptr: tl.tensor,
    writes: tl.tuple,
    activations_ptr: tl.tensor,
    up_ptr: tl.tensor,
    read_gain_ptr: tl.tensor,
    mean_squares_ptr: tl.tensor,
    value_eps: tl.tensor,
    dout_ptr: tl.tensor,
    gain_ptr: tl.tensor,
    gate_eps: tl.tensor,
    g_ptr: tl.tensor,
    distinct: tl.tensor,
    dlogits_ptr: tl.tensor,
    weights_ptr: tl.tensor,
    radial_ptr: tl.tensor,
    last_write: tl.tuple,
    dx_ptr: tl.tensor,
    dy_ptr: tl.tensor,
    row_sums_ptr: tl.tensor,
    T: tl.tensor,
    C: tl.constexpr,
    N: tl.constexpr,
    R: tl.constexpr,
    P: tl.constexpr,
    SHARED: tl.constexpr,
    PRECISION: tl.constexpr,
    BT: tl.constexpr,
    BC: tl.constexpr,
    BK: tl.constexpr,
) -> None:
    """Store dX and dy. The sums are the gradient of the last write's post.

    g is the gradient of the next streams. Unless it is `distinct` (1, else 0), it is one vector, broadcast.
    """
    rows, cols, live, mask = get_tile_indices(T, C, BT, BC)
    dy = tl.zeros((BT, BC), tl.float32)
    for stream in tl.range(N, disable_licm=True):
        mean_squares = load(mean_squares_ptr + rows * N + stream, live)
        dx = compute_read_gates(activations_ptr, up_ptr, stream, rows, cols, live, C, R, BK, PRECISION)
        dx *= load(dout_ptr + rows * C + cols, mask) * load(read_gain_ptr + stream * C + cols, cols < C)
        dx *= tl.where(live, invert_rms(mean_squares, value_eps), 0.0)
        du = multiply_tiles(
            dlogits_ptr + rows * P, live, weights_ptr + stream * C + cols, cols < C, P, N * C, BK, PRECISION
        )
        dx += (
            du * tl.where(live, invert_rms(mean_squares, gate_eps), 0.0) * load(gain_ptr + stream * C + cols, cols < C)
        )
        last_outputs = load_outputs(last_write, rows * C + cols, mask)
        x = load_stream(x_ptr, writes, last_outputs if len(writes) > 0 else (), stream, rows, cols, live, C, N, SHARED)
        dx -= load(radial_ptr + rows * N + stream, live) * x
        dx += load(g_ptr + (rows * (1 + distinct * (N - 1)) + distinct * stream) * C + cols, mask)
        store(dx_ptr + (rows * N + stream) * C + cols, dx, mask)
        if len(last_write) > 0:
            dy += load(last_write[1] + rows * N + stream, live) * dx
            store_row_sums(row_sums_ptr, dx * last_outputs[0].to(tl.float32), stream, rows, T, C, N)
    if len(last_write) > 0:
        store(dy_ptr + rows * C + cols, dy, mask)
