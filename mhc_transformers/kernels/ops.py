"""The Triton path as differentiable operators. Triton is imported at the first call.

The streams at a boundary are stored streams `x` plus up to two pending `writes`, a flat list of (y, coefs). They are
stored again only at every second boundary, which saves both traffic and activation memory.

Autograd follows a `grad_anchor`, a tensor with the streams' shape and no data. A read's anchor gets the gradient of the
*next* streams, before the product with resᵀ, and the read's backward applies that product. So the streams have one
consumer and their gradient is written once. `TritonStreams` keeps this convention away from all other code.
"""

import math
from collections.abc import Callable
from functools import cache
from operator import index
from types import ModuleType
from typing import Any

import torch
from torch import Tensor

from .gradients import first_order
from .spec import MAX_DECODE_TOKENS, Spec, coefs_width, decode_variant, projection_width

Gradients = tuple[Tensor | None, ...]


@cache
def import_launchers() -> ModuleType:
    from .fused import launch

    return launch


def create_spec(x: Tensor, mixing: str, iters: int, variant: str) -> Spec:
    shape = x.shape
    return Spec(index(shape[-2]), index(shape[-1]), mixing, iters, variant)


@cache
def get_row_widths(spec: Spec) -> tuple[int, int]:
    return coefs_width(spec), projection_width(spec)


def make_kernel_layout(x: Tensor) -> Tensor:
    """Streams as the kernels take them: contiguous, or one contiguous vector broadcast, which is then read once."""
    return x[..., :1, :].contiguous().expand(x.shape) if x.stride(-2) == 0 else x.contiguous()


def create_read_outputs(
    x: Tensor,
    writes: list[Tensor],
    weight: Tensor,
    bias: Tensor,
    scale: Tensor,
    norm: Tensor | None,
    mixing: str,
    iters: int,
    variant: str,
    eps: float | None,
    offset: float,
    dtype: torch.dtype,
) -> list[Tensor]:
    """Empty read, coefs and proj, and with two pending writes the streams to store."""
    *lead, n, c = x.shape
    tokens, (coefs, proj) = x.numel() // (n * c), get_row_widths(create_spec(x, mixing, iters, variant))
    outputs = [x.new_empty(*lead, c, dtype=dtype), weight.new_empty(tokens, coefs), weight.new_empty(tokens, proj)]
    return [*outputs, x.new_empty(*lead, n, c)] if len(writes) == 4 else outputs


def read(
    x: Tensor,
    writes: list[Tensor],
    weight: Tensor,
    bias: Tensor,
    scale: Tensor,
    norm: Tensor | None,
    mixing: str,
    iters: int,
    variant: str,
    eps: float | None,
    offset: float,
    dtype: torch.dtype,
) -> list[Tensor]:
    """`eps` is None where there is no norm. `dtype` is the read's."""
    outputs = create_read_outputs(x, writes, weight, bias, scale, norm, mixing, iters, variant, eps, offset, dtype)
    import_launchers().read(
        create_spec(x, mixing, iters, variant), x, tuple(writes), (weight, bias, scale), (norm, eps, offset), outputs
    )
    return outputs


def repeat_read(
    x: Tensor, writes: list[Tensor], parameters: tuple, settings: tuple, outputs: list[Tensor]
) -> list[Tensor]:
    """Return what `read` returns, given its `outputs` after the first. Eager only, for a checkpoint's second pass."""
    *rules, eps, offset, dtype = settings
    outputs = [x.new_empty((*x.shape[:-2], x.shape[-1]), dtype=dtype), *(t.detach() for t in outputs)]
    import_launchers().read(
        create_spec(x, *rules), x, tuple(writes), parameters[:3], (parameters[3], eps, offset), outputs, True
    )
    return outputs


def decode(
    counters: Tensor,
    x: Tensor,
    writes: list[Tensor],
    weight: Tensor,
    bias: Tensor,
    scale: Tensor,
    norm: Tensor | None,
    mixing: str,
    iters: int,
    variant: str,
    eps: float | None,
    offset: float,
    dtype: torch.dtype,
) -> list[Tensor]:
    """Return the outputs of `read` without proj, in one launch for up to MAX_DECODE_TOKENS tokens.

    `counters` holds 2 · MAX_DECODE_TOKENS zeros in int32, before the call and after it.
    """
    parameters = (weight, bias, scale, norm)
    settings = (mixing, iters, variant, eps, offset, dtype)
    if math.prod(x.shape[:-2]) > MAX_DECODE_TOKENS:  # a compiled graph with a dynamic token count
        return drop_projection(read(x, writes, weight, bias, scale, norm, *settings))
    x, pending, parameters = import_launchers().builds.align_tensors((x, tuple(writes), parameters))
    return plan_decode(counters, x, pending, parameters, settings)(x, pending, *parameters)


def plan_decode(counters: Tensor, x: Tensor, writes: tuple, parameters: tuple, settings: tuple) -> Callable:
    """Return `decode` as a function of x, writes and the four parameters, for tensors like these."""
    out, coefs, _, *stored = create_read_outputs(x, writes, *parameters, *settings)  # type: ignore[arg-type]
    constants, streams = (*settings[3:5], counters), stored[0] if stored else None
    launch = import_launchers().plan_decode(
        create_spec(x, *settings[:3]), (x, writes, *parameters, *constants, out, coefs, streams)
    )

    def run_plan(*inputs: Any) -> list[Tensor]:
        outputs = [
            torch.empty_like(out),
            torch.empty_like(coefs),
            None if streams is None else torch.empty_like(streams),
        ]
        launch((*inputs, *constants, *outputs))
        return outputs[:2] if streams is None else outputs  # type: ignore[return-value]

    return run_plan


def drop_projection(outputs: list[Tensor]) -> list[Tensor]:
    return outputs[:2] + outputs[3:]


def read_backward(
    x: Tensor,
    writes: list[Tensor],
    weight: Tensor,
    bias: Tensor,
    scale: Tensor,
    norm: Tensor | None,
    saved: list[Tensor],
    grads: list[Tensor],
    mixing: str,
    iters: int,
    variant: str,
    eps: float | None,
    offset: float,
) -> list[Tensor]:
    """dX, dweight, dbias | dscale, then dy and dcoefs if there is a write, then dnorm if the norm has a weight."""
    grads = [make_kernel_layout(grads[0]), grads[1].contiguous(), grads[2].contiguous()]
    inputs = (x, tuple(writes), (weight, bias, scale), (norm, eps, offset))
    found = import_launchers().read_backward(create_spec(x, mixing, iters, variant), *inputs, saved, grads)
    return [found[name] for name in ("x", "weight", "small", "y", "coefs", "norm") if name in found]


def create_read_backward_outputs(
    x: Tensor, writes: list[Tensor], weight: Tensor, bias: Tensor, scale: Tensor, norm: Tensor | None, *_: Any
) -> list[Tensor]:
    return [
        *(t.new_empty(t.shape) for t in (x, weight)),
        weight.new_empty(weight.shape[0] + 3),
        *(t.new_empty(t.shape) for t in writes[-2:]),
        *([] if norm is None else [norm.new_empty(norm.shape)]),
    ]


def create_store_output(x: Tensor, writes: list[Tensor], mixing: str, variant: str, collapsed: bool) -> Tensor:
    return x.new_empty((*x.shape[:-2], x.shape[-1]) if collapsed else x.shape)


def store(x: Tensor, writes: list[Tensor], mixing: str, variant: str, collapsed: bool) -> Tensor:
    """The streams after their pending writes, or those `collapsed`: by a single pass's last `pre`, else averaged."""
    out = create_store_output(x, writes, mixing, variant, collapsed)
    targets = (None, out) if collapsed else (out, None)
    import_launchers().project(create_spec(x, mixing, 1, variant), x, tuple(writes), None, *targets)
    return out


def store_backward(
    x: Tensor, writes: list[Tensor], g: Tensor, mixing: str, variant: str, collapsed: bool
) -> list[Tensor]:
    """dy and dcoefs, then dX if that is not g itself."""
    grads = (None, g.contiguous()) if collapsed else (make_kernel_layout(g), None)
    found = import_launchers().streams_backward(create_spec(x, mixing, 1, variant), x, tuple(writes), *grads)
    return [found[name] for name in ("y", "coefs", "x") if name in found]


def create_store_backward_outputs(x: Tensor, writes: list[Tensor], *rest: Any) -> list[Tensor]:
    return [t.new_empty(t.shape) for t in (*writes[-2:], *[x] * rest[-1])]


def register_operator(function: Any, fake: Any) -> Any:
    """Register `function` as a custom op for the compiler. Eager calls skip the dispatcher's cost."""
    op = torch.library.custom_op(
        f"mhc::{function.__name__}", function, mutates_args=(), tags=(torch.Tag.needs_exact_strides,)
    )
    op.register_fake(fake)
    return lambda *args: op(*args) if torch.compiler.is_compiling() else function(*args)


run_read = register_operator(read, create_read_outputs)
run_decode = register_operator(decode, lambda _, *args: drop_projection(create_read_outputs(*args)))
run_read_backward = register_operator(read_backward, create_read_backward_outputs)
run_store = register_operator(store, create_store_output)
run_store_backward = register_operator(store_backward, create_store_backward_outputs)


class Read(torch.autograd.Function):
    """Returns the next grad_anchor, then `create_read_outputs`. Of the writes, only the last gets a gradient here.

    `cached` is None, or the outputs for `repeat_read`.
    """

    @staticmethod
    def forward(
        ctx: Any, settings: tuple, cached: list[Tensor] | None, x: Tensor, grad_anchor: Tensor, *tensors: Any
    ) -> tuple[Tensor, ...]:
        parameters, writes = tensors[:4], list(tensors[4:])
        if cached is None:
            out, coefs, *kept = run_read(x, writes, *parameters, *settings)
        else:
            out, coefs, *kept = repeat_read(x, writes, parameters, settings, cached)
        ctx.settings, ctx.dtype, ctx.written = settings[:-1], settings[-1], len(writes)
        normalised = [out] if decode_variant(settings[2]).single_pass and settings[3] is not None else []
        ctx.save_for_backward(x, *tensors, coefs, *kept, *normalised)  # the sublayer saves its input anyway
        ctx.mark_non_differentiable(*kept)
        ctx.set_materialize_grads(False)
        return x.new_empty_strided(x.shape, (0,) * x.ndim), out, coefs, *kept

    @staticmethod
    @first_order
    def backward(ctx: Any, g: Tensor | None, dout: Tensor | None, dcoefs: Tensor | None, *_: Any) -> Gradients:
        x, weight, bias, scale, norm, *rest = ctx.saved_tensors
        writes, saved = rest[: ctx.written], rest[ctx.written :]
        grads = [
            x.new_zeros(x.shape) if g is None else g,
            x.new_zeros((*x.shape[:-2], x.shape[-1]), dtype=ctx.dtype) if dout is None else dout,
            torch.zeros_like(saved[0]) if dcoefs is None else dcoefs,
        ]
        dx, dweight, small, *more = run_read_backward(x, writes, weight, bias, scale, norm, saved, grads, *ctx.settings)
        dnorm, dwrite = (None, more) if norm is None else (more[-1], more[:-1])
        return None, None, None, dx, dweight, small[:-3], small[-3:], dnorm, *[None] * (len(writes) - 2), *dwrite


class Store(torch.autograd.Function):
    """Apply the pending writes, giving a tensor with ordinary gradients."""

    @staticmethod
    def forward(ctx: Any, settings: tuple, x: Tensor, grad_anchor: Tensor, *writes: Tensor) -> Tensor:
        ctx.settings = settings
        ctx.save_for_backward(x, *writes)
        return run_store(x, list(writes), *settings)

    @staticmethod
    @first_order
    def backward(ctx: Any, g: Tensor) -> Gradients:
        x, *writes = ctx.saved_tensors
        mixing, variant, collapsed = ctx.settings
        if collapsed and not decode_variant(variant).single_pass:
            g, collapsed = broadcast_mean_gradient(g, x.shape[-2]), False
        dy, dcoefs, *dx = run_store_backward(x, writes, g, mixing, variant, collapsed)
        return None, None, dx[0] if dx else g, *[None] * (len(writes) - 2), dy, dcoefs


class Mean(torch.autograd.Function):
    """The mean of the streams, with its gradient broadcast. PyTorch would write a copy for each stream."""

    @staticmethod
    def forward(ctx: Any, x: Tensor) -> Tensor:
        ctx.n = x.shape[-2]
        return x.mean(-2)

    @staticmethod
    def backward(ctx: Any, g: Tensor) -> Tensor:
        return broadcast_mean_gradient(g, ctx.n)


def broadcast_mean_gradient(g: Tensor, n: int) -> Tensor:
    return (g / n).unsqueeze(-2).expand(*g.shape[:-1], n, -1)


class Rejoin(torch.autograd.Function):
    """Streams `x` that PyTorch wrote, from stored streams outside autograd. The anchor gets their gradient too."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, grad_anchor: Tensor) -> Tensor:
        return x.view_as(x)

    @staticmethod
    def backward(ctx: Any, g: Tensor) -> Gradients:
        return g, g
