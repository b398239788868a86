"""The reference with its gradients written out, for eager PyTorch. Under `torch.compile` autograd derives them.

Autograd would allocate a stream-sized gradient for each use of the streams and add them up. Here `EagerRead` hands the
streams on to `EagerWrite`, which passes the gradient of the *next* streams straight back. `EagerRead` multiplies that
by resᵀ, into the one new buffer, and adds its own terms there. Neither writes into a gradient that it was handed.
"""

import functools
from collections.abc import Callable
from contextlib import nullcontext
from typing import Any

import numpy
import torch
from torch import Tensor

from . import reference
from .arrays import COLUMNS, ROWS, Array, largest, library, per_logit, summing
from .invariance import is_batch_invariant
from .scalar_code import generate_coefficient_function
from .spec import Variant, get_logit_slices

NUMPY_LIMIT = 1024 * 4**4  # tokens · n⁴ up to which NumPy's quicker dispatch wins
SCALAR_LIMIT = 600  # n² · Sinkhorn's rounds up to which one token is quicker still in Python floats
Rules = tuple[str, int, Variant]  # mixing, Sinkhorn's rounds and the variant


def disable_autocast(t: Tensor | torch.device) -> Any:
    kind = (t.device if isinstance(t, Tensor) else t).type
    kind = "cpu" if kind == "meta" else kind
    return torch.autocast(kind, enabled=False) if torch.is_autocast_enabled(kind) else nullcontext()


def is_traced() -> bool:
    """Whether the compiler or a `torch.func` transform is running, either of which derives its own gradients."""
    return torch.compiler.is_compiling() or torch._C._are_functorch_transforms_active()


def first_order(backward: Callable) -> Callable:
    """PyTorch's `once_differentiable` lets some second derivatives come out wrong, with no error."""

    @functools.wraps(backward)
    def checked(ctx: Any, *grads: Any) -> Any:
        if torch.is_grad_enabled() and not torch.compiler.is_compiling():
            raise RuntimeError(
                "A connection's backward can't take create_graph=True. For second derivatives, use torch.func."
            )
        return backward(ctx, *grads)

    return checked


def should_use_numpy(x: Tensor) -> bool:
    """Whether to compute the coefficients of these streams in NumPy. Autograd must be off."""
    if is_traced() or type(x) is not Tensor or not x.is_cpu or is_batch_invariant():
        return False
    return 0 < x.shape[0] * x.shape[1] ** 4 <= NUMPY_LIMIT


def token_first(a: Array, rows: int, columns: int) -> Tensor:
    """[..., T] as a contiguous tensor [T, rows, columns]."""
    if type(a) is numpy.ndarray:
        return torch.from_numpy(a.reshape(rows * columns, -1).T.copy().reshape(-1, rows, columns))
    return a.movedim(-1, 0).reshape(a.shape[-1], rows, columns).contiguous()


def per_token(raw: Array, length: Array, bias: Array, scale: Array, n: int, channels: int, rules: Rules) -> tuple:
    proj, inv_rms = reference.normalise(raw, length, n * channels, rules[2].norm_eps)
    return proj, inv_rms, reference.coefficients(proj, bias, scale, n, *rules)


quietly = numpy.errstate(all="ignore")  # PyTorch overflows to infinity without a warning, and NumPy should too
per_token_quietly = quietly(per_token)


def read(x: Tensor, weight: Tensor, bias: Tensor, scale: Tensor, earlier: Tensor | None, rules: Rules) -> tuple:
    """The sublayer's input, read with an `earlier` pre if there is one; pre, post and res; what the backward needs."""
    _, n, channels = x.shape
    raw, length = reference.project(x, weight)
    if should_use_numpy(x):
        both = torch.cat((bias, scale)).numpy()  # a copy, because FSDP can't free a parameter that NumPy has seen
        kept = per_token_quietly(raw.numpy(), length.numpy(), both[:-3], both[-3:], n, channels, rules)
    else:
        kept = per_token(raw, length, bias, scale, n, channels, rules)
    pre, post, res, _ = kept[2]
    pre = token_first(pre, 1, n)
    u = reference.read(x, pre if earlier is None else earlier)
    return u, pre, token_first(post, n, 1), None if res is None else token_first(res, n, n), kept


def read_one_token(
    x: Tensor, weight: Tensor, bias: Tensor, scale: Tensor, earlier: Tensor | None, rules: Rules
) -> tuple:
    """Return what `read` returns, with nothing for a backward if `x` is one token on a CPU."""
    tokens, n, channels = x.shape
    if tokens != 1 or n * n * rules[1] > SCALAR_LIMIT or not should_use_numpy(x):
        return read(x, weight, bias, scale, earlier, rules)
    raw, length = reference.project(x, weight)
    compute_coefficients = generate_coefficient_function(n, channels, *rules)
    try:
        values = compute_coefficients(raw.view(-1).tolist(), length.tolist(), bias.tolist(), scale.tolist())
    except ArithmeticError:
        return read(x, weight, bias, scale, earlier, rules)
    array = numpy.array(values, numpy.float32 if x.itemsize == 4 else numpy.float64).reshape(1, -1, n)
    pre, post = torch.from_numpy(array[:, :1]), torch.from_numpy(array[:, 1, :, None])
    res = torch.from_numpy(array[:, 2:]) if len(values) > 2 * n else None
    return reference.read(x, pre if earlier is None else earlier), pre, post, res, None


def doubly_stochastic_backward(dres: Array, m: Array) -> Array:
    """Tied largest columns share the gradient of k."""
    n, c = len(m), m.sum(COLUMNS, keepdims=True)
    k = largest(c, ROWS)
    dk = -(dres * (m - c / n)).sum((0, 1), keepdims=True) / k
    tied = library(c).sign(c - k) + 1
    dc = tied * dk / tied.sum(ROWS, keepdims=True) - dres.sum(COLUMNS, keepdims=True) / n
    return (dres + dc) / k


def sinkhorn_backward(dm: Array, stages: Array, eps: float) -> Array:
    """In the log domain every normalisation is a log-softmax, so the unrolled gradient needs no division."""
    shape, *sums = summing(dm)
    d = dm.reshape(shape) * stages[-1]
    for step, stage in reversed(list(enumerate(stages))):
        if eps and not step:
            d *= stage / (stage + eps)
        d -= stage * sums[step % 2](d)
    return d.reshape(dm.shape)


@quietly
def per_token_backward(
    rules: Rules, scale: Array, proj: Array, inv_rms: Array, pre: Array, post: Array, stages: Array, *grads: Array
) -> tuple[Array, ...]:
    """From dpre, dpost and dres: the gradient of weight · vec(X), that of rms(X) over rms(X), dbias and dscale."""
    xp, n = library(proj), len(pre)
    dpre, dpost, *dres = grads
    mixing, _, variant = rules
    if mixing != "unconstrained":
        pre, post = reference.add_epsilon(pre, -variant.eps), reference.add_epsilon(post, -variant.post_eps)
        dpre, dpost = dpre * pre * (1 - pre), dpost * post * (1 - post / variant.magnitude)
    if mixing == "birkhoff":
        dres = [doubly_stochastic_backward(dres[0], stages[-1].reshape(dres[0].shape))]
    if len(stages):
        dres = [sinkhorn_backward(dres[0], stages, variant.eps)]
    dz = xp.concatenate([dpre, dpost, *(d.swapaxes(0, 1).reshape(n * n, d.shape[-1]) for d in dres)])
    dproj, along = dz * per_logit(scale, n, len(dz)), (dz * proj).sum(1)
    dscale = xp.stack([along[part].sum() for part in get_logit_slices(n)])
    return dproj * inv_rms, -(dproj * proj).sum(0) * inv_rms * inv_rms, dz.sum(1), dscale


class EagerRead(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, x: Tensor, weight: Tensor, bias: Tensor, scale: Tensor, earlier: Tensor | None, rules: Rules
    ) -> tuple:
        u, *coefficients, (proj, inv_rms, (pre, post, _, stages)) = read(x, weight, bias, scale, earlier, rules)
        stacked = numpy.array(stages) if type(proj) is numpy.ndarray or not stages else torch.stack(stages)
        # As tensors, so that checkpointing and offloading see them.
        small = scale.clone(), *map(torch.as_tensor, (proj, inv_rms, pre, post, stacked))
        ctx.save_for_backward(x, weight, coefficients[2], earlier, *small)
        ctx.rules = rules
        return x.view_as(x), u, *coefficients

    @staticmethod
    @first_order
    def backward(ctx: Any, g: Tensor, du: Tensor, dpre: Tensor, dpost: Tensor, dres: Tensor | None) -> tuple:
        x, weight, res, earlier, *small = ctx.saved_tensors
        tokens, n, channels = x.shape
        pre, du = small[3].T.unsqueeze(2) if earlier is None else earlier.mT, du.contiguous()
        with disable_autocast(x):
            dread = torch.bmm(du, x.mT)
            small += (dread if earlier is None else dpre).reshape(tokens, n).T, dpost.reshape(tokens, n).T
            small += [] if dres is None else [dres.permute(1, 2, 0).contiguous()]
            found = per_token_backward(ctx.rules, *([t.numpy() for t in small] if should_use_numpy(x) else small))
            d_raw_logits, radial, dbias, dscale = map(torch.as_tensor, found)
            dx = g.clone(memory_format=torch.contiguous_format) if res is None else torch.bmm(res.mT, g)
            dx.view(tokens, n * channels).addmm_(d_raw_logits.T, weight)
            dx.addcmul_(radial.view(tokens, 1, 1), x, value=1 / (n * channels)).addcmul_(pre, du)
            dweight = torch.mm(d_raw_logits, x.flatten(1)) if ctx.needs_input_grad[1] else None
        return dx, dweight, dbias, dscale, None if earlier is None else dread, None


class EagerWrite(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, y: Tensor, post: Tensor, res: Tensor | None, differences: bool) -> Tensor:
        ctx.save_for_backward(None if res is None else x, y, post)
        return reference.write(x, y, post, res, differences)

    @staticmethod
    @first_order
    def backward(ctx: Any, g: Tensor) -> tuple:
        x, y, post = ctx.saved_tensors
        g = g.contiguous()
        with disable_autocast(g):
            dres = None if x is None else torch.bmm(g, x.mT)
            return g, torch.bmm(post.mT, g), torch.bmm(y, g.mT).mT, dres, None
