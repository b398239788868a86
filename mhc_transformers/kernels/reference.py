"""The maths of mHC in PyTorch: the definition of every equation, and what the PyTorch backend runs.

    z    = scale[part] · weight · vec(X) / rms(X) + bias
    pre  = σ(z_pre)     post = 2σ(z_post)     res = make_doubly_stochastic(sinkhorn(mat(z_res)ᵀ))
    y    = F(Σ_i pre_i X_i)
    X'_i = Σ_j res_ij X_j + post_i y

In single-pass mHC, F reads with the `pre` of the connection before. `Variant` has the ε of other models.

T tokens, n streams, C channels, K logits. The streams `x` are [T, n, C] and float32. Per-token values put the token
last, so that their small sums vectorise: z is [K, T] and res is [n, n, T].
"""

from typing import NamedTuple

import torch
from torch import Tensor

from .arrays import COLUMNS, ROWS, Array, at_least, largest, library, per_logit, sigmoid, summing, total
from .invariance import is_batch_invariant, needs_fixed_order
from .spec import Variant, get_logit_slices

LOWEST = -3.0e38


class Coefficients(NamedTuple):
    pre: Array  # [n, T]
    post: Array  # [n, T]
    res: Array  # [n, n, T], or None for the identity
    stages: list[Array]  # Sinkhorn's matrix after each normalisation


def project(x: Tensor, weight: Tensor) -> tuple[Tensor, Tensor]:
    """weight · vec(X) as [K, T], and ‖vec(X)‖ as [T]."""
    rows = x.flatten(1)
    raw = (weight[:, None] * rows).sum(2) if needs_fixed_order() else torch.nn.functional.linear(weight, rows)
    return raw, torch.linalg.vector_norm(x, dim=(1, 2))


def normalise(raw: Array, length: Array, width: int, eps: float) -> tuple[Array, Array]:
    """From what `project` returns: weight · vec(X) / rms(X), and 1 / rms(X)."""
    inv_rms = (length * length / width + eps) ** -0.5
    return raw * inv_rms, inv_rms


def coefficients(
    proj: Array, bias: Array, scale: Array, n: int, mixing: str, iters: int, variant: Variant
) -> Coefficients:
    z = proj * per_logit(scale, n, len(bias)) + bias[:, None]
    (pre, post, flows), res = get_logit_slices(n), None
    stages: list[Array] = []
    if mixing != "identity":
        res = z[flows].reshape(n, n, -1).swapaxes(0, 1)  # the stored logit [j, i] is the flow from j to i
    if mixing == "unconstrained":
        return Coefficients(z[pre], z[post], res, stages)
    if res is not None:
        stages = sinkhorn(res, iters, variant.eps)
        res = stages[-1].reshape(res.shape)
        if mixing == "birkhoff":
            res = make_doubly_stochastic(res)
    gates = sigmoid(z[: post.stop])
    return Coefficients(
        add_epsilon(gates[pre], variant.eps),
        add_epsilon(variant.magnitude * gates[post], variant.post_eps),
        res,
        stages,
    )


def add_epsilon(a: Array, eps: float) -> Array:
    return a + eps if eps else a


def sinkhorn(z: Array, iters: int, eps: float) -> list[Array]:
    """Normalise the columns of exp(z), then the rows, `iters` times. Returns every stage.

    The first round is in the log domain. After it every sum lies in [1/n², n], so no ε is needed.
    DeepSeek-V4 has one all the same.
    """
    xp, square = library(z), z.shape
    shape, column_sums, row_sums = summing(z)
    z = at_least(z - largest(z, COLUMNS), LOWEST).reshape(shape)
    m = xp.exp(z)
    sums = column_sums(m)
    by_columns = m / sums
    if eps:
        m = by_columns + eps
    else:
        z = (z - xp.log(sums)).reshape(square)
        m = xp.exp(z - largest(z, ROWS)).reshape(shape)
    m = m / add_epsilon(row_sums(m), eps)
    stages = [by_columns, m]
    for _ in range(iters - 1):
        by_columns = m / add_epsilon(column_sums(m), eps)
        m = by_columns / add_epsilon(row_sums(by_columns), eps)
        stages += by_columns, m
    return stages


def make_doubly_stochastic(m: Array) -> Array:
    """Make m, whose rows sum to 1, doubly stochastic: M / k + (1 − c / k) / n, for column sums c and k = max c."""
    c = total(m, COLUMNS)
    k = largest(c, ROWS)
    return (m + (k - c) / len(m)) / k


def read(x: Tensor, pre: Tensor) -> Tensor:
    """Σ_i pre_i X_i as [T, 1, C], for pre [T, 1, n]."""
    return weighted_sums(pre, x)


def rms_norm(u: Tensor, weight: Tensor | None, eps: float, offset: float) -> Tensor:
    """The sublayer's norm, where the kernels apply it."""
    u = u * torch.rsqrt(u.square().mean(-1, keepdim=True) + eps)
    return u if weight is None else u * (weight.to(u.dtype) + offset)


def write(x: Tensor, y: Tensor, post: Tensor, res: Tensor | None, differences: bool) -> Tensor:
    """Σ_j res_ij X_j + post_i y, for y [T, 1, C], post [T, n, 1] and res [T, n, n].

    Where rows sum to 1, mixing `differences` from X_0 is the same, and keeps equal streams equal to the last bit.
    """
    if res is None:
        return torch.addcmul(x, post, y)
    mixed = weighted_sums(res, x - x[:, :1]).add_(x[:, :1]) if differences else weighted_sums(res, x)
    return mixed.addcmul_(post, y)


def weighted_sums(weights: Tensor, x: Tensor) -> Tensor:
    """weights @ x for each token. Spelled out, the compiler fuses it with its neighbours."""
    if torch.compiler.is_compiling() or is_batch_invariant():
        return (weights[..., None] * x[:, None]).sum(2)
    return torch.bmm(weights, x)
