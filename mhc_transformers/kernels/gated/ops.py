"""The gated read as a differentiable operator, with the pending writes and the `grad_anchor` of `kernels/ops.py`.

The operator keeps no tensor of its own that has the streams' size: the backward computes U and G again.
"""

from functools import cache
from types import ModuleType
from typing import Any

import torch
from torch import Tensor

from ..gradients import disable_autocast, first_order
from ..ops import make_kernel_layout, register_operator
from ..spec import count_gated_logits


@cache
def import_launchers() -> ModuleType:
    from . import launch

    return launch


def create_read_outputs(
    x: Tensor,
    writes: list[Tensor],
    gain: Tensor,
    read_gain: Tensor,
    down: Tensor,
    up: Tensor,
    write: Tensor | None,
    gate_eps: float,
    value_eps: float | None,
    operand_dtype: torch.dtype,
    is_decoding: bool,
    dtype: torch.dtype,
) -> list[Tensor]:
    """Return the empty read, post, mean squares and logits, and with two pending writes the streams to store."""
    *lead, n, channels = x.shape
    token_count, width = x.numel() // (n * channels), count_gated_logits(n, down.shape[0])
    outputs = [
        x.new_empty(*lead, channels, dtype=dtype),
        gain.new_empty(token_count, n),
        gain.new_empty(token_count, n),
        x.new_empty(1 if is_decoding else n, token_count, width, dtype=operand_dtype),
    ]
    return [*outputs, x.new_empty(x.shape)] if len(writes) == 4 else outputs


def gated_read(
    x: Tensor,
    writes: list[Tensor],
    gain: Tensor,
    read_gain: Tensor,
    down: Tensor,
    up: Tensor,
    write: Tensor | None,
    gate_eps: float,
    value_eps: float | None,
    operand_dtype: torch.dtype,
    is_decoding: bool,
    dtype: torch.dtype,
) -> list[Tensor]:
    """`read_gain` [n, C] is every constant factor of the read. `value_eps` is None where V is X itself."""
    parameters, settings = (gain, read_gain, down, up, write), (gate_eps, value_eps, operand_dtype, is_decoding)
    outputs = create_read_outputs(x, writes, *parameters, *settings, dtype)
    with disable_autocast(x):
        import_launchers().GatedLauncher(x, *parameters, *settings).run_forward(x, tuple(writes), *outputs)
    return outputs


def gated_read_backward(
    x: Tensor,
    writes: list[Tensor],
    last_write: list[Tensor],
    gain: Tensor,
    read_gain: Tensor,
    down: Tensor,
    up: Tensor,
    write: Tensor | None,
    saved: list[Tensor],
    grads: list[Tensor],
    gate_eps: float,
    value_eps: float | None,
    operand_dtype: torch.dtype,
) -> list[Tensor]:
    """Return the gradients of the streams, of the parameters and of `last_write`.

    Args:
        writes: What is still pending on `x`. Unlike `last_write`, it is empty if the forward stored the streams.
        saved: The forward's mean squares and logits.
        grads: Of the next streams, the read and post.
    """
    launcher = import_launchers().GatedLauncher(x, gain, read_gain, down, up, write, gate_eps, value_eps, operand_dtype)
    grads = [make_kernel_layout(grads[0]), grads[1].contiguous(), grads[2].contiguous()]
    with disable_autocast(x):
        return launcher.run_backward(x, tuple(writes), tuple(last_write), *saved, *grads)


def create_backward_outputs(x: Tensor, writes: list[Tensor], last_write: list[Tensor], *rest: Any) -> list[Tensor]:
    return [t.new_empty(t.shape) for t in (x, *rest[:5], *last_write) if t is not None]


run_read = register_operator(gated_read, create_read_outputs)
run_read_backward = register_operator(gated_read_backward, create_backward_outputs)


class Read(torch.autograd.Function):
    """Returns the next grad_anchor, then `create_read_outputs`. Of the writes, only the last gets a gradient here."""

    @staticmethod
    def forward(ctx: Any, settings: tuple, x: Tensor, grad_anchor: Tensor, *tensors: Any) -> tuple[Tensor, ...]:
        parameters, writes = tensors[:5], list(tensors[5:])
        hidden_states, post, *kept = run_read(x, writes, *parameters, *settings)
        ctx.settings, ctx.dtype, ctx.write_count = settings[:3], settings[-1], len(writes) // 2
        ctx.save_for_backward(kept[2] if len(writes) == 4 else x, *kept[:2], *parameters, *writes[-2:])
        ctx.mark_non_differentiable(*kept)
        ctx.set_materialize_grads(False)
        return x.new_empty_strided(x.shape, (0,) * x.ndim), hidden_states, post, *kept

    @staticmethod
    @first_order
    def backward(ctx: Any, g: Tensor | None, dout: Tensor | None, dpost: Tensor | None, *_: Any) -> tuple:
        x, mean_squares, logits, *tensors = ctx.saved_tensors
        parameters, last_write, shape = tensors[:5], tensors[5:], (*x.shape[:-2], x.shape[-1])
        grads = [
            x.new_zeros(shape).unsqueeze(-2).expand(x.shape) if g is None else g,
            x.new_zeros(shape, dtype=ctx.dtype) if dout is None else dout,
            torch.zeros_like(mean_squares) if dpost is None else dpost,
        ]
        writes = last_write if ctx.write_count == 1 else []
        dx, *found = run_read_backward(x, writes, last_write, *parameters, [mean_squares, logits], grads, *ctx.settings)
        count = 4 if parameters[4] is None else 5
        skipped = [None] * (5 - count + 2 * max(0, ctx.write_count - 1))
        return None, None, dx, *found[:count], *skipped, *found[count:]
