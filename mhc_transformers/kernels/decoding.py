"""What the one-launch reads share. In decoding, the host's time per read decides the speed."""

from collections.abc import Callable

import torch
from torch import Tensor
from torch.compiler import is_dynamo_compiling
from torch.fx.experimental.symbolic_shapes import statically_known_true

from .invariance import is_batch_invariant
from .spec import MAX_DECODE_TOKENS, Norm, Parameters, Spec

MAX_EAGER_STATES = 8
eager_states: dict[tuple, "DecodeState"] = {}


class DecodeState:
    """Belongs to streams of one shape, dtype and device, on one CUDA stream or in one CUDA graph.

    Attributes:
        counters: For `ops.decode`.
        plans: By `get_plan_key`, a `Spec` and the function from `ops.plan_decode`, for reads that have been checked.
    """

    def __init__(self, x: Tensor) -> None:
        self.counters = x.new_zeros(2 * MAX_DECODE_TOKENS, dtype=torch.int32)
        self.plans: dict[tuple | None, tuple[Spec, Callable]] = {}


def get_decode_state(x: Tensor) -> DecodeState | None:
    """Return None if the streams `x` [..., n, C] need two launches. ROCm may start programs out of order."""
    is_large = statically_known_true(x.numel() > MAX_DECODE_TOKENS * x.shape[-2] * x.shape[-1])
    if is_large or torch.is_grad_enabled() or torch.version.hip or is_batch_invariant():
        return None
    if (
        torch.compiler.is_compiling()
        or type(x) is not Tensor
        or (x.is_cuda and torch.cuda.is_current_stream_capturing())
    ):
        return DecodeState(x)  # graphs may replay at the same time, so they share no counters
    key = (x.shape, x.dtype, x.device, x.is_cuda and torch.cuda.current_stream(x.device).cuda_stream)
    if (state := eager_states.get(key)) is None:
        if len(eager_states) >= MAX_EAGER_STATES:
            eager_states.clear()
        state = eager_states[key] = DecodeState(x)
    return state


def get_plan_key(x: Tensor, writes: tuple[Tensor, ...], p: Parameters, norm: Norm | None) -> tuple | None:
    """Return all that can differ between two reads with one `DecodeState`, or None if the read can't have a plan.

    It can't under the compiler, or if a tensor needs a copy or is not aligned to 16 bytes.
    """
    if is_dynamo_compiling():
        return None
    weight, bias, scale, mixing, iters, variant = p
    gain = weight if norm is None or norm.weight is None else norm.weight
    if not weight.dtype is bias.dtype is scale.dtype is torch.float32:
        return None
    if not (weight.is_contiguous() and bias.is_contiguous() and scale.is_contiguous() and gain.is_contiguous()):
        return None
    addresses = x.data_ptr() | weight.data_ptr() | bias.data_ptr() | scale.data_ptr() | gain.data_ptr()
    key = (mixing, iters, variant, norm and norm[1:], gain is weight or gain.dtype, x.stride(-2))
    for y in writes[::2]:
        addresses |= y.data_ptr()
        key += (y.dtype,)  # type: ignore[assignment]
    return None if addresses % 16 else key
