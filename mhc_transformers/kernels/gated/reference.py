"""The maths of the gated residual in PyTorch, for n streams of C channels and a rank R.

    U_i  = gain_i ⊙ X_i / rms(X_i)
    G    = σ(up · silu(down · vec(U) / n))        post = 2σ(write · vec(U) / n)
    y    = F(read_scale · mean_i(G_i ⊙ gain_i ⊙ V_i))
    X'_i = X_i + post_i y

V_i is the sublayer's RMSNorm of X_i, or else X_i itself. In Qwen's module V_i = X_i / rms(X_i), and `read_scale` = 1.
"""

from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn.functional import linear, silu

from ..reference import rms_norm
from ..state import cast


class GatedParameters(NamedTuple):
    gain: Tensor  # [n·C]
    down: Tensor  # [R, n·C]
    up: Tensor  # [n·C, R]
    write: Tensor | None  # [n, n·C]. The read that ends a stack has none.
    eps: float  # in rms(X_i)
    read_scale: float


def compute_gates(x: Tensor, p: GatedParameters) -> tuple[Tensor, Tensor]:
    """Return G, of shape `[..., n, C]`, and `post`, of shape `[..., n]`, in the dtype of the streams `x`."""
    n = x.shape[-2]
    u = rms_norm(x, None, p.eps, 0.0).flatten(-2) * cast(p.gain, x.dtype)
    gates = linear(silu(linear(u, cast(p.down, x.dtype)) / n), cast(p.up, x.dtype)).sigmoid().view(x.shape)
    if p.write is None:
        return gates, torch.ones_like(x[..., 0])
    return gates, 2 * (linear(u, cast(p.write, x.dtype)) / n).sigmoid()


def mix_values(values: Tensor, gates: Tensor, p: GatedParameters) -> Tensor:
    """Return the sublayer's input, of shape `[..., C]`, from V and G."""
    return (gates * cast(p.gain, gates.dtype).view(gates.shape[-2:]) * values).mean(-2) * p.read_scale
