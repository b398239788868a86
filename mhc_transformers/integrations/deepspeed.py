"""DeepSpeed 0.20. ZeRO-1 and ZeRO-2 cast every parameter to 16 bits, and keep float32 master weights in shards.

So a connection computes with a whole float32 copy of its master weights, and passes its gradients to the 16-bit
parameters that DeepSpeed reduces.
"""

from types import ModuleType
from typing import Any

import torch
from torch import Tensor, nn

from ..modeling.native import needs_float32
from ..modeling.subclassing import add_mixin
from .patching import set_temporarily, wrap_function


class WithMasterWeights:
    """Mixed into a connection's class. Its passes and its `state_dict` have `hc_master_weights`."""

    hc_master_weights: dict[str, Tensor]

    def forward(self: Any, *args: Any, **kwargs: Any) -> Any:
        own = self._parameters
        exact = {name: values + (own[name] - own[name].detach()) for name, values in self.hc_master_weights.items()}
        with set_temporarily(self, "_parameters", own | exact):
            return super().forward(*args, **kwargs)  # type: ignore[misc]

    def _apply(self: Any, *args: Any, **kwargs: Any) -> Any:
        super()._apply(*args, **kwargs)  # type: ignore[misc]
        self.hc_master_weights = {n: t.to(self._parameters[n].device) for n, t in self.hc_master_weights.items()}
        return self

    def _save_to_state_dict(self, destination: dict, prefix: str, keep_vars: bool) -> None:
        super()._save_to_state_dict(destination, prefix, keep_vars)  # type: ignore[misc]
        destination.update({prefix + name: values for name, values in self.hc_master_weights.items()})

    def _load_from_state_dict(self, state_dict: dict, prefix: str, *args: Any, **kwargs: Any) -> None:
        super()._load_from_state_dict(state_dict, prefix, *args, **kwargs)  # type: ignore[misc]
        for name, values in self.hc_master_weights.items():
            values.copy_(state_dict.get(prefix + name, values))


def list_master_weights(model: nn.Module) -> list[tuple[Any, Tensor]]:
    """Return each parameter that the optimizer has master weights of, with its float32 copy."""
    modules: Any = (module for module in model.modules() if isinstance(module, WithMasterWeights))
    pairs = ((m._parameters[name], values) for m in modules for name, values in m.hc_master_weights.items())
    return [(parameter, values) for parameter, values in pairs if hasattr(parameter, "_hp_mapping")]


def scatter_master_weights(model: nn.Module) -> None:
    """DeepSpeed creates its master weights from the rounded parameters."""
    for parameter, values in list_master_weights(model):
        parameter.set_full_hp_param(values)


def gather_master_weights(model: nn.Module) -> None:
    """This takes one collective, where DeepSpeed's `safe_get_full_fp32_param` takes one for each parameter."""
    if not (pairs := list_master_weights(model)):
        return
    sizes = [values.numel() for _, values in pairs]
    total = pairs[0][1].new_zeros(sum(sizes))
    for (parameter, _), part in zip(pairs, total.split(sizes), strict=True):
        if (mapping := parameter._hp_mapping) is not None:
            address = mapping.lp_fragment_address
            part.narrow(0, address.start, address.numel).copy_(mapping.get_hp_fragment().detach())
    torch.distributed.all_reduce(total, group=pairs[0][0]._dp_group)
    for (_, values), part in zip(pairs, total.split(sizes), strict=True):
        values.copy_(part.view(values.shape))


def create_engine(original: Any, engine: Any, args: Any, model: nn.Module, *rest: Any, **kwargs: Any) -> None:
    exact = {
        module: {name: t.clone() for name, t in module.state_dict().items() if t.dtype == torch.float32}
        for module in model.modules()
        if needs_float32(module)
    }
    original(engine, args, model, *rest, **kwargs)
    for module, tensors in exact.items() if engine.zero_optimization_stage() in (1, 2) else ():
        if rounded := {name: p for name, p in module.named_parameters(recurse=False) if p.itemsize < 4}:
            copies = {name: tensors[name].to(p.device) for name, p in rounded.items() if name in tensors}
            add_mixin(module, WithMasterWeights, hc_master_weights=copies)
    scatter_master_weights(model)


def step_engine(original: Any, engine: Any, *args: Any, **kwargs: Any) -> Any:
    result = original(engine, *args, **kwargs)
    if engine.was_step_applied():
        gather_master_weights(engine.module)
    return result


def load_checkpoint(original: Any, engine: Any, *args: Any, **kwargs: Any) -> Any:
    result = original(engine, *args, **kwargs)
    scatter_master_weights(engine.module)
    return result


def patch_library(engine: ModuleType) -> None:
    for name, wrapper in {"__init__": create_engine, "step": step_engine, "load_checkpoint": load_checkpoint}.items():
        wrap_function(engine.DeepSpeedEngine, name, wrapper)  # type: ignore[arg-type]
