"""The forward kernels of the gated read. `tilings.py` has the legend of sizes, and `gated/reference.py` the equations.

A pending write is (y, post). `logits` [PARTS, T, P] holds shares of down · vec(U) | write · vec(U), to be added up.
"""

import triton
import triton.language as tl

from .backward_streams import multiply_accumulate
from .tiles import load, rounded, sigmoid, store, token_rows, within


@triton.jit
def get_tile_indices(T: tl.tensor, C: tl.constexpr, BT: tl.constexpr, BC: tl.constexpr) -> tl.tuple:
    """Return this program's rows and columns, and masks of the rows and the tile. Neighbours share their tokens."""
    SLICES: tl.constexpr = (C + BC - 1) // BC
    rows, cols = token_rows(tl.program_id(0) // SLICES, BT), tl.program_id(0) % SLICES * BC + tl.arange(0, BC)[None, :]
    return rows, cols, rows < T, within(rows < T, cols, C)


@triton.jit
def load_outputs(writes: tl.tuple, offsets: tl.tensor, mask: tl.tensor) -> tl.tuple:
    """Return each pending y, in its own dtype."""
    outputs: tl.tuple = ()
    for w in tl.static_range(0, len(writes), 2):
        outputs += (tl.load(writes[w] + offsets, mask, 0.0),)
    return outputs


@triton.jit
def load_stream(
    x_ptr: tl.tensor,
    writes: tl.tuple,
    outputs: tl.tuple,
    stream: tl.tensor,
    rows: tl.tensor,
    cols: tl.tensor,
    live: tl.tensor,
    C: tl.constexpr,
    N: tl.constexpr,
    SHARED: tl.constexpr,
) -> tl.tensor:
    """Return one stream after the pending writes, rounded as if each write had been stored."""
    x = load(x_ptr + (rows if SHARED else rows * N + stream) * C + cols, within(live, cols, C))
    for w in tl.static_range(len(outputs)):
        post = load(writes[2 * w + 1] + rows * N + stream, live)
        x = rounded(post * outputs[w].to(tl.float32) + x, x_ptr.dtype.element_ty)
    return x


@triton.jit
def multiply_tiles(
    left_ptrs: tl.tensor,
    live: tl.tensor,
    right_ptrs: tl.tensor,
    in_range: tl.tensor,
    DEPTH: tl.constexpr,
    RIGHT_STRIDE: tl.constexpr,
    BK: tl.constexpr,
    PRECISION: tl.constexpr,
) -> tl.tensor:
    """Return Σ_k left[row, k] · right[k · RIGHT_STRIDE, column], from pointers to k = 0 with their masks."""
    total = tl.zeros((left_ptrs.shape[0], right_ptrs.shape[1]), tl.float32)
    for start in range(0, DEPTH, BK):
        k = start + tl.arange(0, BK)
        left = tl.load(left_ptrs + k[None, :], within(live, k[None, :], DEPTH), 0.0)
        right_mask = in_range if DEPTH % BK == 0 else in_range & (k[:, None] < DEPTH)
        total = multiply_accumulate(
            left, tl.load(right_ptrs + k[:, None] * RIGHT_STRIDE, right_mask, 0.0), total, PRECISION
        )
    return total


@triton.jit
def compute_read_gates(
    activations_ptr: tl.tensor,
    up_ptr: tl.tensor,
    stream: tl.tensor,
    rows: tl.tensor,
    cols: tl.tensor,
    live: tl.tensor,
    C: tl.constexpr,
    R: tl.constexpr,
    BK: tl.constexpr,
    PRECISION: tl.constexpr,
) -> tl.tensor:
    weight_ptrs = up_ptr + (stream * C + cols) * R
    return sigmoid(multiply_tiles(activations_ptr + rows * R, live, weight_ptrs, cols < C, R, 1, BK, PRECISION))


@triton.jit
def invert_rms(mean_squares: tl.tensor, eps: tl.tensor) -> tl.tensor:
    return tl.full(mean_squares.shape, 1.0, tl.float32) if eps is None else tl.rsqrt(mean_squares + eps)


@triton.jit
def load_logit_shares(
    logits_ptr: tl.tensor, rows: tl.tensor, k: tl.tensor, T: tl.tensor, P: tl.constexpr, PARTS: tl.constexpr
) -> tl.tuple:
    """Return the shares, and their sum."""
    shares: tl.tuple = ()
    total = tl.zeros((rows.shape[0], k.shape[1]), tl.float32)
    for part in tl.static_range(PARTS):
        shares += (load(logits_ptr + (part * T.to(tl.int64) + rows) * P + k, (rows < T) & (k < P)),)
        total += shares[part]
    return shares, total


@triton.jit(do_not_specialize=["T"])
def gated_normalize_kernel(
    x_ptr: tl.tensor,
    writes: tl.tuple,
    gain_ptr: tl.tensor,
    eps: tl.tensor,
    stored_ptr: tl.tensor,
    u_ptr: tl.tensor,
    mean_squares_ptr: tl.tensor,
    T: tl.tensor,
    C: tl.constexpr,
    N: tl.constexpr,
    SHARED: tl.constexpr,
    BT: tl.constexpr,
    BC: tl.constexpr,
) -> None:
    """Apply the pending writes to whole tokens, and store U, each stream's mean square and perhaps the streams."""
    rows, cols, live, mask = get_tile_indices(T, C, BT, BC)
    outputs = load_outputs(writes, rows * C + cols, mask)
    for stream in range(N):
        x = load_stream(x_ptr, writes, outputs, stream, rows, cols, live, C, N, SHARED)
        offsets = (rows * N + stream) * C + cols
        if stored_ptr is not None:
            store(stored_ptr + offsets, x, mask)
        mean_squares = tl.sum(x * x, 1, keep_dims=True) / C
        tl.store(mean_squares_ptr + rows * N + stream, mean_squares, live)
        store(u_ptr + offsets, x * invert_rms(mean_squares, eps) * load(gain_ptr + stream * C + cols, cols < C), mask)


@triton.jit(do_not_specialize=["T"])
def gated_activate_kernel(
    logits_ptr: tl.tensor,
    activations_ptr: tl.tensor,
    post_ptr: tl.tensor,
    T: tl.tensor,
    N: tl.constexpr,
    R: tl.constexpr,
    P: tl.constexpr,
    PARTS: tl.constexpr,
    BT: tl.constexpr,
    BK: tl.constexpr,
) -> None:
    """Add up the logits, and store their SiLU as `activations` [T, R] and their doubled sigmoid as `post` [T, N]."""
    rows = token_rows(tl.program_id(0), BT)
    for start in range(0, P, BK):
        k = start + tl.arange(0, BK)[None, :]
        z = load_logit_shares(logits_ptr, rows, k, T, P, PARTS)[1] / N
        store(activations_ptr + rows * R + k, z * sigmoid(z), (rows < T) & (k < R))
        tl.store(post_ptr + rows * N + (k - R), 2.0 * sigmoid(z), (rows < T) & (k >= R) & (k < R + N))


@triton.jit(do_not_specialize=["T"])
def gated_mix_kernel(
    x_ptr: tl.tensor,
    writes: tl.tuple,
    activations_ptr: tl.tensor,
    up_ptr: tl.tensor,
    read_gain_ptr: tl.tensor,
    mean_squares_ptr: tl.tensor,
    value_eps: tl.tensor,
    out_ptr: tl.tensor,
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
    """Compute a tile of each stream's gates, and store the sum of the gated values."""
    rows, cols, live, mask = get_tile_indices(T, C, BT, BC)
    total = tl.zeros((BT, BC), tl.float32)
    for stream in tl.range(N, disable_licm=True):  # tiles that are the same for each stream come from the cache again
        gates = compute_read_gates(activations_ptr, up_ptr, stream, rows, cols, live, C, R, BK, PRECISION)
        outputs = load_outputs(writes, rows * C + cols, mask)
        x = load_stream(x_ptr, writes, outputs, stream, rows, cols, live, C, N, SHARED)
        values = x * invert_rms(load(mean_squares_ptr + rows * N + stream, live), value_eps)
        total += gates * load(read_gain_ptr + stream * C + cols, cols < C) * values
    store(out_ptr + rows * C + cols, total, mask)
