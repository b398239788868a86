"""FSDP2, whose mixed precision would gather the connections in 16 bits."""

import dataclasses
import sys
from collections.abc import Iterable
from typing import Any

from torch import nn

from .native import needs_float32
from .plan import UnsupportedModelError


def has_dtype_override() -> bool:
    """Return whether this PyTorch can exempt some parameters of a group from its mixed precision."""
    fsdp = sys.modules.get("torch.distributed.fsdp")  # some builds have none
    return hasattr(getattr(fsdp, "MixedPrecisionPolicy", None), "param_dtype_override_fn")


def needs_separate_groups(model: nn.Module) -> bool:
    """Return whether connections can't share their layer's group, whose trained parameters must have one dtype."""
    return not has_dtype_override() or len({p.dtype for p in model.parameters() if p.requires_grad}) > 1


def exempt_connections(policy: Any, modules: Iterable[nn.Module]) -> Any:
    """Return a `MixedPrecisionPolicy` like `policy`, under which the connections in `modules` keep their dtype."""
    owners = (module for root in modules for module in root.modules() if needs_float32(module))
    exempt_ids, given = {id(p) for owner in owners for p in owner.parameters()}, policy.param_dtype_override_fn
    if not exempt_ids:
        return policy
    return dataclasses.replace(
        policy, param_dtype_override_fn=lambda p: p.dtype if id(p) in exempt_ids else given and given(p)
    )


def require_exact_gathering(model: Any) -> None:
    """Raise UnsupportedModelError if `model` is sharded, and FSDP2 would round a connection's parameter."""
    groups = (m._get_fsdp_state()._fsdp_param_group for m in model.modules() if hasattr(m, "_get_fsdp_state"))
    for group in filter(None, groups):
        for parameter in (p for p in group.fsdp_params if needs_float32(p._module_info.module)):
            dtype = (parameter if has_dtype_override() else group).mp_policy.param_dtype
            if dtype not in (None, parameter.sharded_param.dtype):
                raise UnsupportedModelError(
                    f"FSDP2 would gather this model's connections in {dtype}. Import mhc_transformers before the "
                    "model is sharded, and use a PyTorch that has param_dtype_override_fn, such as 2.16."
                )
