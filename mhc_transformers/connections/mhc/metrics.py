"""The measurements of mHC's coefficients, which docs/inspecting.md defines."""

import math

import torch
from torch import Tensor

from ...kernels import Parameters, arrays, reference
from ...kernels.spec import decode_variant
from ..metrics import TINY, compute_stream_metrics

SATURATION_MARGIN = 0.01  # a gate this close to 0 or 1 has a twenty-fifth of its largest slope
MAXIMIZED_METRICS = ("row_sum", "column_sum", "forward_gain", "backward_gain", "sinkhorn_error")


def compute_mhc_metrics(x: Tensor, p: Parameters, earlier: dict[str, Tensor] | None) -> dict[str, Tensor]:
    """Return each measurement for each token of the streams `x`, of shape `[T, n, C]`.

    Args:
        earlier: The previous connection's measurements, whose `product` this one's `res` extends.
    """
    (token_count, n, channels), variant = x.shape, decode_variant(p.variant)
    raw, length = reference.project(x, p.weight.float())
    proj, _ = reference.normalise(raw.double(), length.double(), n * channels, variant.norm_eps)
    rules = (p.mixing, p.iters, variant)
    pre, post, res, stages = reference.coefficients(proj, p.bias.double(), p.scale.double(), n, *rules)
    eye, zeros = torch.eye(n, dtype=proj.dtype, device=x.device), proj.new_zeros(token_count)
    pre, post, res = pre.T, post.T, eye.expand(token_count, n, n) if res is None else res.permute(2, 0, 1)
    product = res if earlier is None else res @ earlier["product"].to(x.device)
    is_saturated = (torch.cat([pre, post / variant.magnitude], 1) - 0.5).abs() > 0.5 - SATURATION_MARGIN
    return compute_stream_metrics(x) | {
        "row_sum": res.abs().sum(2).amax(1),
        "column_sum": res.abs().sum(1).amax(1),
        "forward_gain": product.abs().sum(2).amax(1),
        "backward_gain": product.abs().sum(1).amax(1),
        "sinkhorn_error": (stages[-1].sum(arrays.COLUMNS) - 1).abs().amax(0) if stages else zeros,
        # The distance between the identity and the uniform matrix is √(n − 1).
        "from_identity": torch.linalg.matrix_norm(res - eye) / math.sqrt(n - 1),
        "from_uniform": torch.linalg.matrix_norm(res - 1 / n) / math.sqrt(n - 1),
        "read_share": pre.abs() / pre.abs().sum(1, keepdim=True).clamp_min(TINY),
        "write_share": post.abs() / post.abs().sum(1, keepdim=True).clamp_min(TINY),
        "saturated": zeros if p.mixing == "unconstrained" else is_saturated.double().mean(1),
        "write_gate": post.mean(1),
        "logits": (proj * arrays.per_logit(p.scale.double(), n, len(proj))).T + p.bias.double(),
        "res": res,
        "product": product,
        "coefficients": torch.cat([pre, post, res.flatten(1)], 1),
    }
