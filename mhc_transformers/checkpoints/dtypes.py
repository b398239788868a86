"""Changing a model's dtype as loading it in that dtype would."""

from typing import Any

import torch


def parse_dtype(dtype: Any) -> torch.dtype:
    found = getattr(torch, dtype, None) if isinstance(dtype, str) else dtype
    if not isinstance(found, torch.dtype) or not found.is_floating_point:
        raise ValueError(f"dtype must be a floating-point dtype, such as float32 or bfloat16, not {dtype!r}.")
    return found


def get_castable_parameters(model: Any, dtype: torch.dtype) -> dict[str, torch.nn.Parameter]:
    """All but those that the family, or a connection, keeps in float32."""
    kept = model._get_dtype_plan(dtype)
    named = model.named_parameters(remove_duplicate=False)
    return {name: p for name, p in named if p.is_floating_point() and not any(part in name for part in kept)}


def set_dtype(config: Any, dtype: torch.dtype) -> None:
    for name in config.sub_configs:
        if (part := getattr(config, name)) is not None:
            part.dtype = dtype
    config.dtype = dtype


def cast_parameters(model: Any, dtype: Any) -> Any:
    """`model.to` would also round the rotary frequencies."""
    dtype = parse_dtype(dtype)
    for parameter in get_castable_parameters(model, dtype).values():
        parameter.data = parameter.data.to(dtype)
    set_dtype(model.config, dtype)
    return model


def compute_in_float32(model: Any, layers: Any) -> None:
    """For inference. Each part's 16-bit weights are widened only while it runs, so memory holds no second copy."""
    narrow: dict[Any, dict[torch.nn.Parameter, torch.Tensor]] = {}

    def widen(module: Any, args: tuple) -> tuple:
        narrow[module] = {p: p.data for p in module.parameters() if p.dtype in (torch.bfloat16, torch.float16)}
        for parameter in narrow[module]:
            parameter.data = parameter.data.float()
        # Some families cast a head's input to the dtype that its weight had just before.
        return tuple(arg.float() if torch.is_tensor(arg) and arg.is_floating_point() else arg for arg in args)

    def restore(module: Any, *_: Any) -> None:
        for parameter, data in narrow.pop(module, {}).items():
            parameter.data = data

    inside = set(layers.modules())
    outside = (module for module in model.modules() if module not in inside)
    # An adapter's layer may read its base layer's weight without calling it.
    for module in (*layers, *(m for m in outside if not m._modules or "base_layer" in m._modules)):
        module.register_forward_pre_hook(widen)
        module.register_forward_hook(restore, always_call=True)
