"""Which norms the kernels may apply in place of calling them.

Transformers copies its RMSNorm into each family, with small differences, and a name proves nothing. So each class is
tried once on known values.
"""

import re
from functools import cache
from typing import Any

import torch
from torch import Tensor, nn

from . import reference
from .hooks import get_forward_function, has_hooks
from .isolation import run_isolated
from .spec import Norm

EPS_NAMES = ("variance_epsilon", "eps", "epsilon")
LIGER = "liger_kernel.transformers.rms_norm"
TRIAL_EPS = 0.03
Attributes = tuple[tuple[str, Any], ...]
Description = tuple[str, float, torch.dtype]  # the name of a norm's ε, what it adds to its weight, its output's dtype
_descriptions: dict[tuple, Description | None] = {}


def find_eps_name(module: nn.Module) -> str | None:
    for name in EPS_NAMES:
        if isinstance(getattr(module, name, None), float):
            return name
    return None


def may_be_fusable(module: nn.Module) -> bool:
    """Whether `module` looks like a norm. If `fusable` then refuses it, the connection calls it."""
    return not module._modules and find_eps_name(module) is not None


def get_fusable_norm(module: nn.Module, channels: int, dtype: torch.dtype) -> Norm | None:
    """`module` as the kernels' norm for inputs of `dtype`, or None if it has to be called."""
    if module._modules or has_hooks(module):
        return None
    weight, forward = module._parameters.get("weight"), get_forward_function(module)
    weight = getattr(module, "weight", None) if weight is None else weight
    if forward is None or (weight is not None and (not isinstance(weight, Tensor) or weight.shape != (channels,))):
        return None
    facts = (forward, channels, None if weight is None else weight.dtype, dtype)
    found = _describe(module, *facts) if torch.compiler.is_compiling() else _get_description(module, facts)
    return None if found is None else Norm(weight, getattr(module, found[0]), found[1], found[2])


def _get_description(module: nn.Module, facts: tuple) -> Description | None:
    """Return `_describe(module, *facts)` from a cache, whose key has every attribute that the answer depends on."""
    cls: Any = type(module)
    key = (cls, *facts, *map(module.__dict__.get, _get_deciding_names(cls)))
    try:
        return _descriptions[key]
    except (KeyError, TypeError):  # a TypeError is from an attribute that is not hashable
        found = _describe(module, *facts)
    if all(value is None or isinstance(value, (int, float, str, tuple)) for value in key[1 + len(facts) :]):
        _descriptions[key] = found
    return found


@cache
def _get_deciding_names(cls: Any) -> tuple[str, ...]:
    return tuple(
        {*_list_referenced_names(cls), *EPS_NAMES, "offset", "hc_offset", "_kernel_repo"} - {"forward", "weight"}
    )


def _describe(
    module: Any, forward: Any, channels: int, weight_dtype: torch.dtype | None, dtype: torch.dtype
) -> Description | None:
    if (name := find_eps_name(module)) is None:
        return None
    if forward.__module__ == LIGER:  # it runs only on a GPU, so it can't be tried, but it states its settings
        return name, float(module.offset), dtype
    if hasattr(module, "hc_offset"):  # vLLM's, which the plugin has described
        return name, module.hc_offset, dtype
    if forward is not type(module).forward and "_kernel_repo" not in module.__dict__:
        return None  # a patch. A Hub kernel stands for the class's own `forward`.
    found = _get_behavior(type(module), name, _get_attributes(module), channels, weight_dtype, dtype)
    return None if found is None else (name, found[0], found[1])


def _get_attributes(module: nn.Module) -> Attributes:
    """The plain values that the class's `forward` may consult, such as a group size."""
    found: list[tuple[str, Any]] = []
    for name in _get_attribute_names(type(module)):  # torch 2.11 can't compile a loop over the module's own `__dict__`
        if name in module.__dict__ or name in module._parameters:
            value = getattr(module, name)
            if value is None or isinstance(value, (int, float, str, tuple)):
                found.append((name, value))
    return tuple(found)


@torch.compiler.assume_constant_result
def _get_attribute_names(cls: Any) -> tuple[str, ...]:
    return _list_referenced_names(cls)


@cache
def _list_referenced_names(cls: type[nn.Module]) -> tuple[str, ...]:
    """The public names in the class's code. If its `forward` needs any other, the trial fails and it isn't fused."""
    names = {"training"}
    for base in cls.__mro__[: cls.__mro__.index(nn.Module)]:
        for name, member in vars(base).items():
            code = getattr(member, "__code__", None)
            names.update([name, *code.co_names, *code.co_consts] if code else [name])
    return tuple(sorted(name for name in names - {*EPS_NAMES} if type(name) is str and re.match(r"[a-z]\w*$", name)))


@torch.compiler.assume_constant_result
def _get_behavior(cls: Any, *arguments: Any) -> tuple[float, torch.dtype] | None:
    return _get_cached_behavior(cls, cls.forward, *arguments)


@cache
def _get_cached_behavior(cls: type[nn.Module], forward: Any, *arguments: Any) -> tuple[float, torch.dtype] | None:
    """`forward` is part of the key, since a library may patch the class later."""
    try:
        return run_isolated(lambda: _probe_norm(cls, *arguments))
    except Exception:  # it needs more than a weight and plain values, or a GPU: not a norm that the kernels know
        return None


def _probe_norm(
    cls: type[nn.Module],
    eps: str,
    attributes: Attributes,
    channels: int,
    weight_dtype: torch.dtype | None,
    dtype: torch.dtype,
) -> tuple[float, torch.dtype] | None:
    """If `cls` is an RMSNorm: what it adds to its weight, and the dtype that it returns."""
    values = torch.randn(5, channels, generator=torch.Generator().manual_seed(0), dtype=torch.float32) + 0.5
    x = values[1:] * values.new_tensor([[0.01], [0.3], [5.0], [3000.0]])  # from far below ε to past any clamp
    weight = None if weight_dtype is None else values[0]

    def call(x: Tensor, weight: Tensor | None) -> Tensor:
        norm = cls.__new__(cls)
        nn.Module.__init__(norm)
        vars(norm).update(attributes, weight=weight, **{eps: TRIAL_EPS})
        with torch.random.fork_rng([]):
            return norm.forward(x[None].clone())[0]

    found = call(x, weight)
    for offset in (0.0, 1.0):
        expected = reference.rms_norm(x, weight, TRIAL_EPS, offset)
        if found.shape == expected.shape and torch.allclose(found, expected, rtol=1e-4, atol=1e-5):
            return offset, call(x.to(dtype), None if weight is None else weight.to(weight_dtype)).dtype
    return None
