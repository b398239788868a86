"""Sinkhorn and the closing step on [tokens, NP, NP] tiles, and their gradients. NP is n padded to a power of two.

Axis 1 is i (to) and axis 2 is j (from). The padding is a block of its own on the diagonal: it is normalised like the
rest and never mixes with it.
"""

import triton
import triton.language as tl
from triton.language.target_info import is_cuda

from .layouts import INTERPRETED

LOWEST = tl.constexpr(-3.0e38)


@triton.jit
def add_epsilon(a: tl.tensor, EPS: tl.constexpr) -> tl.tensor:
    return a + EPS if EPS > 0 else a


@triton.jit
def divide_by_sums(m: tl.tensor, sums: tl.tensor) -> tl.tensor:
    """m / sums. The sums are far from float32's limits, and a division's range checks would double the latency."""
    if not INTERPRETED and is_cuda():
        return m * tl.inline_asm_elementwise("rcp.approx.ftz.f32 $0, $1;", "=r,r", [sums], tl.float32, True, 1)
    else:
        return m / sums


@triton.jit
def matrix_axes(NP: tl.constexpr) -> tl.tuple:
    return tl.arange(0, NP)[None, :, None], tl.arange(0, NP)[None, None, :]


@triton.jit
def entries(N: tl.constexpr, NP: tl.constexpr, M: tl.constexpr) -> tl.tuple:
    """For a token's padded matrix as one row: each entry's place among the logits, and whether it is real; then its
    place in `coefs`, and whether it has one.

    Loaded as a row, a matrix stays within one warp. Loaded as [tokens, NP, NP], it may be spread over several.
    """
    entry = tl.arange(0, NP * NP)[None, :]
    i, j = entry // NP, entry % NP
    logit = entry if N == NP else i * N + j
    return logit, (i < N) & (j < N), logit if M == N else i * M + j + 1, j + M > N


@triton.jit
def from_logits(row: tl.tensor, NP: tl.constexpr) -> tl.tensor:
    """The stored logit [j, i] is the flow from j to i."""
    return row.reshape(row.shape[0], NP, NP).permute(0, 2, 1)


@triton.jit
def sinkhorn_stages(z: tl.tensor, N: tl.constexpr, ITERS: tl.constexpr, EPS: tl.constexpr) -> tl.tuple:
    """The matrix after each normalisation: columns, rows, columns, ..., rows. The first round is in the log domain."""
    i, j = matrix_axes(z.shape[1])
    blocks = (i < N) == (j < N)
    z = tl.where(blocks, z, float("-inf"))
    z = tl.maximum(z - tl.max(z, 1, keep_dims=True), LOWEST)
    z -= tl.log(tl.sum(tl.exp(z), 1, keep_dims=True))
    m = tl.where(blocks, tl.exp(z) + EPS if EPS > 0 else tl.exp(z - tl.max(z, 2, keep_dims=True)), 0.0)
    m = divide_by_sums(m, add_epsilon(tl.sum(m, 2, keep_dims=True), EPS))
    stages: tl.tuple = (tl.exp(z), m)
    for step in tl.static_range(2, 2 * ITERS):
        m = divide_by_sums(m, add_epsilon(tl.sum(m, 1 + step % 2, keep_dims=True), EPS))
        stages += (m,)
    return stages


@triton.jit
def sinkhorn_backward(dm: tl.tensor, stages: tl.tuple, ITERS: tl.constexpr, EPS: tl.constexpr) -> tl.tensor:
    """In the log domain every normalisation is a log-softmax, so the unrolled gradient needs no division."""
    d = dm * stages[2 * ITERS - 1]
    for step in tl.static_range(2 * ITERS - 1, -1, -1):
        if step == 0 and EPS > 0:
            d *= stages[0] / (stages[0] + EPS)
        d -= stages[step] * tl.sum(d, 1 + step % 2, keep_dims=True)
    return d


@triton.jit
def column_sums(m: tl.tensor, N: tl.constexpr) -> tl.tuple:
    i, j = matrix_axes(m.shape[1])
    c = tl.sum(tl.where((i < N) & (j < N), m, 0.0), 1, keep_dims=True)
    return c, tl.max(c, 2, keep_dims=True)


@triton.jit
def make_doubly_stochastic(m: tl.tensor, N: tl.constexpr) -> tl.tensor:
    c, k = column_sums(m, N)
    return (m + (k - c) / N) / k


@triton.jit
def doubly_stochastic_backward(dres: tl.tensor, m: tl.tensor, N: tl.constexpr) -> tl.tensor:
    """`dres` is zero on the padding. Tied largest columns share the gradient of k."""
    c, k = column_sums(m, N)
    dk = -tl.sum(tl.sum(dres * (m - c / N), 1, keep_dims=True), 2, keep_dims=True) / k
    largest = (c == k).to(tl.float32)
    dc = largest * dk / tl.sum(largest, 2, keep_dims=True) - tl.sum(dres, 1, keep_dims=True) / N
    return (dres + dc) / k
