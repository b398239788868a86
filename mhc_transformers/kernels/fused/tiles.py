"""Device functions that the forward and backward kernels share.

A tile is [tokens, channels] in float32, and the n streams are a tuple of tiles, so that mixing them is plain
multiply-adds in registers. `rows` is [tokens, 1] and int64, `cols` is [1, channels], `live` masks the rows.

A write is stored per token as `coefs` [n, n]: column 0 is `post`, and column j > 0 is column j of `res`. Rows of `res`
sum to 1, so X'_i = X_0 + post_i y + Σ_{j>0} res_ij (X_j − X_0). With identity mixing, `coefs` is `post` alone.
Where an ε keeps the rows from summing to 1, `coefs` is [n, n + 1]: `post`, then all of `res`.
In a single pass the next read's `pre` follows, as n more numbers.
"""

import triton
import triton.language as tl
from triton.language.target_info import is_cuda

from .layouts import INTERPRETED, split_tiles

ROUND_BFLOAT16 = tl.constexpr(
    "{.reg .b32 p; cvt.rn.bf16x2.f32 p, $3, $2; shl.b32 $0, p, 16; and.b32 $1, p, 0xffff0000;}"
)
ROUND_FLOAT16 = tl.constexpr(
    "{.reg .b32 p; .reg .b16 a, b; cvt.rn.f16x2.f32 p, $3, $2;"
    " mov.b32 {a, b}, p; cvt.f32.f16 $0, a; cvt.f32.f16 $1, b;}"
)


@triton.jit
def token_rows(block: tl.tensor, BT: tl.constexpr) -> tl.tensor:
    return tl.cast(block, tl.int64) * BT + tl.arange(0, BT)[:, None]


@triton.jit
def channel_cols(start: tl.tensor, BC: tl.constexpr, RUN: tl.constexpr) -> tl.tensor:
    """Tensors of any dtype are loaded RUN channels to a thread, so that all have one layout."""
    return tl.max_contiguous(start + tl.arange(0, BC), RUN)[None, :]


@triton.jit
def within(live: tl.tensor, cols: tl.tensor, C: tl.constexpr) -> tl.tensor:
    """A tile's mask. Channels need none where tiles divide them."""
    return live if tl.constexpr(C) % cols.shape[1] == 0 else live & (cols < C)


@triton.jit
def load(ptrs: tl.tensor, mask: tl.tensor) -> tl.tensor:
    return tl.load(ptrs, mask=mask, other=0.0).to(tl.float32)


@triton.jit
def narrow(x: tl.tensor, dtype: tl.constexpr) -> tl.tensor:
    """Cast, rounding to nearest even."""
    if INTERPRETED and dtype == tl.bfloat16:  # the interpreter's own cast truncates
        bits = x.to(tl.uint32, bitcast=True)
        x = ((bits + 0x7FFF + ((bits >> 16) & 1)) >> 16 << 16).to(tl.float32, bitcast=True)
    return x.to(dtype)


@triton.jit
def rounded(x: tl.tensor, dtype: tl.constexpr) -> tl.tensor:
    """x as it would be read back after a store in `dtype`."""
    if dtype.primitive_bitwidth == 16 and not INTERPRETED and is_cuda():
        # Converting in pairs has several times the throughput of the compiler's choice.
        return tl.inline_asm_elementwise(
            ROUND_BFLOAT16 if dtype == tl.bfloat16 else ROUND_FLOAT16, "=r,=r,r,r", [x], tl.float32, True, 2
        )
    else:
        return narrow(x, dtype).to(tl.float32)


@triton.jit
def store(ptrs: tl.tensor, x: tl.tensor, mask: tl.tensor) -> None:
    tl.store(ptrs, narrow(x, ptrs.dtype.element_ty), mask=mask)


@triton.jit
def load_each(ptrs: tl.tensor, stride: tl.tensor, mask: tl.tensor, N: tl.constexpr) -> tl.tuple:
    tiles: tl.tuple = ()
    for i in tl.static_range(N):
        tiles += (tl.load(ptrs + i * stride, mask=mask, other=0.0).to(tl.float32),)
    return tiles


@triton.jit
def load_numbers(ptrs: tl.tensor, live: tl.tensor, COUNT: tl.constexpr, AT_ONCE: tl.constexpr = 4) -> tl.tuple:
    """COUNT consecutive float32 for each token, each as [tokens, 1], in as few loads as AT_ONCE allows.

    Every thread can load four by itself. More pay only in a pipeline, where they pass through shared memory.
    """
    SIZE: tl.constexpr = min(COUNT & -COUNT, AT_ONCE)
    numbers: tl.tuple = ()
    for start in tl.static_range(0, COUNT, SIZE):
        some = tl.load(ptrs[:, :, None] + (start + tl.arange(0, SIZE))[None, None, :], live[:, :, None], 0.0)
        numbers += split_tiles(some)
    return numbers


@triton.jit
def column(tile: tl.tensor, k: tl.constexpr) -> tl.tensor:
    return tl.sum(tl.where(tl.arange(0, tile.shape[1])[None, :] == k, tile, 0.0), 1, keep_dims=True)


@triton.jit
def weighted_sum(weights: tl.tuple, tiles: tl.tuple, N: tl.constexpr) -> tl.tensor:
    total = weights[0] * tiles[0]
    for i in tl.static_range(1, N):
        total += weights[i] * tiles[i]
    return total


@triton.jit
def accumulate(totals: tl.tuple, factor: tl.tensor, tiles: tl.tuple, N: tl.constexpr) -> tl.tuple:
    updated: tl.tuple = ()
    for i in tl.static_range(N):
        updated += (totals[i] + factor * tiles[i],)
    return updated


@triton.jit
def write_terms(x: tl.tuple, y: tl.tensor, N: tl.constexpr, M: tl.constexpr) -> tl.tuple:
    """What the M columns of `coefs` multiply: y, then X_j − X_0 or X_j."""
    terms: tl.tuple = (y,)
    for j in tl.static_range(1, M):
        terms += (x[j - 1] if M > N else x[j] - x[0],)
    return terms


@triton.jit
def load_pending_coefs(
    writes: tl.tuple,
    rows: tl.tensor,
    live: tl.tensor,
    SIZE: tl.constexpr,
    STRIDE: tl.constexpr,
    AT_ONCE: tl.constexpr = 4,
) -> tl.tuple:
    """The first SIZE entries of each pending `coefs`. `writes` is a flat tuple of (y, coefs) pointers."""
    pending_coefs: tl.tuple = ()
    for w in tl.static_range(1, len(writes), 2):
        pending_coefs += load_numbers(writes[w] + rows * STRIDE, live, SIZE, AT_ONCE)
    return pending_coefs


@triton.jit
def load_earlier_pre(
    writes: tl.tuple, rows: tl.tensor, live: tl.tensor, N: tl.constexpr, STRIDE: tl.constexpr
) -> tl.tuple:
    """What a single pass reads with: the last write's `pre`, or stream 0 if there is none."""
    if len(writes) > 0:
        return load_numbers(writes[len(writes) - 1] + rows * STRIDE + (STRIDE - N), live, N)
    else:
        return (tl.full(rows.shape, 1.0, tl.float32),) + (tl.zeros(rows.shape, tl.float32),) * (N - 1)


@triton.jit
def rebuild(
    x_ptr: tl.tensor,
    writes: tl.tuple,
    pending_coefs: tl.tuple,
    rows: tl.tensor,
    cols: tl.tensor,
    live: tl.tensor,
    C: tl.constexpr,
    N: tl.constexpr,
    M: tl.constexpr,
    SHARED: tl.constexpr,
    EXACT: tl.constexpr,
) -> tl.tuple:
    """Load stored streams and apply the pending writes. `pending_coefs` is from `load_pending_coefs`.

    Returns the streams, rounded as if each write had been stored, and the last write's terms. A gradient needs no EXACT
    copy, and spares the last rounding.
    """
    mask = within(live, cols, C)
    STORED: tl.constexpr = 1 if SHARED else N
    x = load_each(x_ptr + rows * (STORED * C) + cols, C, mask, STORED) * (N // STORED)
    terms: tl.tuple = ()
    for w in tl.static_range(len(writes) // 2):
        terms = write_terms(x, load(writes[2 * w] + rows * C + cols, mask), N, M)
        written: tl.tuple = ()
        for i in tl.static_range(N):
            stream = pending_coefs[(w * N + i) * M] * terms[0]
            if M <= N:
                stream += x[i] if M == 1 else x[0]
            for j in tl.static_range(1, M):
                stream += pending_coefs[(w * N + i) * M + j] * terms[j]
            written += (rounded(stream, x_ptr.dtype.element_ty) if EXACT or 2 * w + 2 < len(writes) else stream,)
        x = written
    return x, terms


@triton.jit
def norm_gain(norm_ptr: tl.tensor, offset: tl.tensor, cols: tl.tensor, C: tl.constexpr) -> tl.tensor:
    return 1.0 if norm_ptr is None else load(norm_ptr + cols, cols < C) + offset


@triton.jit
def logit_scales(scale_ptr: tl.tensor, k: tl.tensor, N: tl.constexpr) -> tl.tensor:
    return tl.load(scale_ptr + tl.minimum(k // N, 2))


@triton.jit
def sigmoid(z: tl.tensor) -> tl.tensor:
    return 1.0 / (1.0 + tl.exp(tl.minimum(-z, 88.0)))


@triton.jit
def gates(proj: tl.tensor, bias_ptr: tl.tensor, scale_ptr: tl.tensor, N: tl.constexpr) -> tl.tensor:
    """σ of a token's logits [tokens, KP]: columns 0..N make `pre`, and N..2N `post`."""
    k = tl.arange(0, proj.shape[1])[None, :]
    return sigmoid(proj * logit_scales(scale_ptr, k, N) + load(bias_ptr + k, k < 2 * N))
