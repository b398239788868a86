"""A boundary's forward in one launch, for the few tokens of a decoding step. `tilings.py` has the legend of sizes."""

import triton
import triton.language as tl
from triton.language.extra.cuda import gdc_launch_dependents, gdc_wait

from .forward import project_kernel, read_kernel

CACHE_LINE_BITS = tl.constexpr(1024)


@triton.jit
def prefetch_values(values_ptr: tl.tensor, SIZE: tl.constexpr, share: tl.tensor, share_count: tl.tensor) -> None:
    """Request one share of SIZE values into the L2 cache, which is safe even while an earlier kernel writes them."""
    LINE: tl.constexpr = CACHE_LINE_BITS // values_ptr.dtype.element_ty.primitive_bitwidth
    for start in range(share * 256, (SIZE + LINE - 1) // LINE, share_count * 256):
        line_ptrs = values_ptr + tl.minimum((start + tl.arange(0, 256)) * LINE, SIZE - 1)
        tl.inline_asm_elementwise("prefetch.global.L2 [$1]; mov.b32 $0, 0;", "=r,l", [line_ptrs], tl.int32, False, 1)


@triton.jit(do_not_specialize=["T", "splits"])
def decode_kernel(
    x_ptr: tl.tensor,
    writes: tl.tuple,
    weight_ptr: tl.tensor,
    bias_ptr: tl.tensor,
    scale_ptr: tl.tensor,
    norm_ptr: tl.tensor,
    eps: tl.tensor,
    offset: tl.tensor,
    counters_ptr: tl.tensor,
    out_ptr: tl.tensor,
    coefs_ptr: tl.tensor,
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
    ITERS: tl.constexpr,
    BIRKHOFF: tl.constexpr,
    STRIDE: tl.constexpr,
    SINGLE: tl.constexpr,
    NORM_EPS: tl.constexpr,
    EPS: tl.constexpr,
    MAGNITUDE: tl.constexpr,
    POST_EPS: tl.constexpr,
    PRECISION: tl.constexpr,
    DEPENDENT_LAUNCH: tl.constexpr,
    RUN: tl.constexpr,
    BT: tl.constexpr,
    BC: tl.constexpr,
    READ_RUN: tl.constexpr,
    READ_BC: tl.constexpr,
    SPLITS: tl.constexpr,
) -> None:
    """The first programs run `project_kernel`. The last 2·T wait for their token's sums, then run `read_kernel`.

    Each waiting program has a counter, which the `splits` programs that project its token increment, and which it
    resets to 0. Only the counters are atomic, so the sums keep their order. The wait relies on CUDA starting programs
    in the order of their indices, as CUB's scan does.
    """
    projector_count = tl.num_programs(0) - 2 * T
    if DEPENDENT_LAUNCH:
        if tl.program_id(0) < splits:
            prefetch_values(weight_ptr, K * N * C, tl.program_id(0), splits)
        if norm_ptr is not None and tl.program_id(0) == projector_count:
            prefetch_values(norm_ptr, C, 0, 1)
        gdc_wait()
        gdc_launch_dependents()
    if tl.program_id(0) < projector_count:
        project_kernel(
            x_ptr, writes, weight_ptr, stored_ptr, u_ptr, partial_ptr, T, splits,
            C, N, M, SHARED, K, KP, NP, STRIDE, SINGLE, PRECISION, RUN, BT, BC, 1,
        )  # fmt: skip
        tl.debug_barrier()
        lane = tl.arange(0, 2 * BT)
        token = tl.program_id(0) // splits * BT + lane % BT
        tl.atomic_add(counters_ptr + tl.where(lane < BT, token, 2 * T - 1 - token), 1, token < T, "release")
    else:
        IS_APPLIED: tl.constexpr = SINGLE or stored_ptr is not None  # the projection has applied the pending writes
        read_kernel(
            u_ptr if SINGLE else stored_ptr if IS_APPLIED else x_ptr, () if IS_APPLIED else writes,
            partial_ptr, bias_ptr, scale_ptr, norm_ptr, eps, offset, out_ptr, coefs_ptr, None, counters_ptr,
            T, splits, projector_count, C, N, M, SHARED and not IS_APPLIED, K, KP, NP, ITERS, BIRKHOFF, STRIDE, SINGLE,
            NORM_EPS, EPS, MAGNITUDE, POST_EPS, READ_RUN, 1, READ_BC, 1, SPLITS,
        )  # fmt: skip
