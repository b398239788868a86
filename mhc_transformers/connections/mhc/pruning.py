"""mHC's parameters for fewer streams. The new coefficients are pre · up, down · post and down · res · up."""

from typing import Any

import torch
from torch import Tensor

from ...kernels import reference
from ...kernels.spec import Variant, get_logit_slices

TINY = 1e-9
LARGEST_PRE, SCALED_PRE = 0.95, 0.8


def project_coefficients(logits: Tensor, basis: Any, config: Any) -> Tensor:
    """Return the new pre | post | res of one token's `logits`, in the order of the stored logits."""
    rules = (len(basis.up), config.hc_mixing, config.hc_sinkhorn_iters, Variant())
    pre, post, res, _ = reference.coefficients(logits[:, None], torch.zeros_like(logits), logits.new_ones(3), *rules)
    flows = [] if res is None else [(basis.down @ res[..., 0] @ basis.up).T.flatten()]
    return torch.cat([pre[:, 0] @ basis.up, basis.down @ post[:, 0], *flows])


def project_parameters(values: dict[str, Tensor], mean_logits: Tensor, basis: Any, config: Any) -> dict[str, Tensor]:
    """Return parameters that match the float64 `values` exactly at `mean_logits`, and to first order around them."""
    count = len(basis.down)
    largest = float(project_coefficients(mean_logits, basis, config)[:count].max())
    factor = SCALED_PRE / largest if largest > LARGEST_PRE else 1  # a gate stays below 1, and the norm undoes this

    def project_logits(logits: Tensor) -> Tensor:
        coefficients = project_coefficients(logits, basis, config)
        if config.hc_mixing == "unconstrained":
            return coefficients
        pre, post, res = (coefficients[part] for part in get_logit_slices(count))
        return torch.cat([(factor * pre).logit(TINY), (post / 2).logit(TINY), res.clamp_min(TINY).log()])

    slopes: Any = torch.autograd.functional.jacobian(project_logits, mean_logits, vectorize=True)
    weight = values["weight"].unflatten(1, (len(basis.up), -1))
    return {
        "weight": torch.einsum("lk,kic,ia->lac", slopes, weight, basis.up).flatten(1),
        "bias": project_logits(mean_logits) + slopes @ (values["bias"] - mean_logits),
        "scale": values["scale"],
    }
