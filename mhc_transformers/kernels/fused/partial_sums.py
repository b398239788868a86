"""Adding up the backward's partial sums, in a fixed order and in one launch."""

import triton
import triton.language as tl

from .tiles import store


@triton.jit
def add_rows(
    source: tl.tensor,
    target: tl.tensor,
    rows: tl.tensor,
    size: tl.tensor,
    block: tl.tensor,
    R: tl.constexpr,
    W: tl.constexpr,
) -> None:
    """W columns of `target` [size] get the sum of `source` [rows, size], R rows at a time."""
    cols = block.to(tl.int64) * W + tl.arange(0, W)
    total = tl.zeros((R, W), tl.float32)
    for start in tl.range(0, rows, R, loop_unroll_factor=4):
        row = start + tl.arange(0, R)[:, None]
        total += tl.load(source + row.to(tl.int64) * size + cols[None, :], (row < rows) & (cols < size)[None, :], 0.0)
    store(target + cols, tl.sum(total, 0), cols < size)


@triton.jit(do_not_specialize=["T", "programs", "groups", "slices"])
def partial_sums_kernel(
    small: tl.tuple,
    weight: tl.tuple,
    norm: tl.tuple,
    coefs: tl.tuple,
    T: tl.tensor,
    programs: tl.tensor,
    groups: tl.tensor,
    slices: tl.tensor,
    C: tl.constexpr,
    N: tl.constexpr,
    STRIDE: tl.constexpr,
    K: tl.constexpr,
    R: tl.constexpr,
    W: tl.constexpr,
    NARROW: tl.constexpr,
) -> None:
    """Each of the four gradients is (partial sums, total), or () if there is none. They take the programs in turn."""
    block = tl.program_id(0)
    if len(weight) > 0:
        if block < tl.cdiv(K + 3, NARROW):
            add_rows(small[0], small[1], programs, K + 3, block, R * W // NARROW, NARROW)
        block -= tl.cdiv(K + 3, NARROW)
        if block >= 0 and block < tl.cdiv(K * N * C, W):
            add_rows(weight[0], weight[1], groups, K * N * C, block, R, W)
        block -= tl.cdiv(K * N * C, W)
    if len(norm) > 0:
        if block >= 0 and block < tl.cdiv(C, W):
            add_rows(norm[0], norm[1], groups, C, block, R, W)
        block -= tl.cdiv(C, W)
    if len(coefs) > 0 and block >= 0:
        add_rows(coefs[0], coefs[1], slices, T.to(tl.int64) * STRIDE, block, R, W)
