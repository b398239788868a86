"""What else runs when a module is called. The kernels may skip a call, or put off a result, that nothing sees."""

from collections.abc import Callable
from types import MethodType

from torch import nn

_global_hooks = nn.modules.module
# Transformers leaves these on a model after one call that records outputs. They do nothing in other calls.
RECORDERS = "transformers.utils.output_capturing"
FSDP = "torch.distributed.fsdp."


def has_hooks(module: nn.Module, but: tuple[str, ...] = ()) -> bool:
    """Whether any hook runs with `module`, apart from those defined in the packages that `but` names."""
    if _global_hooks._global_forward_hooks or _global_hooks._global_forward_pre_hooks:
        return True
    if module._backward_hooks or module._backward_pre_hooks:
        return True
    if not (module._forward_hooks or module._forward_pre_hooks):
        return False
    for hook in (*module._forward_hooks.values(), *module._forward_pre_hooks.values()):
        if not str(getattr(hook, "__module__", None)).startswith(but):
            return True
    return False


def get_forward_function(module: nn.Module) -> Callable | None:
    """The function that a call runs, or None if something is wrapped around it, as offloading is."""
    if "forward" not in module.__dict__:
        return type(module).forward
    bound = module.forward
    return bound.__func__ if isinstance(bound, MethodType) and bound.__self__ is module else None


def is_watched(module: nn.Module, but: tuple[str, ...] = ()) -> bool:
    """Whether a call runs anything but the class's own `forward`, and the hooks that `but` allows."""
    if "forward" not in module.__dict__:
        return has_hooks(module, but)
    return has_hooks(module, but) or get_forward_function(module) is not type(module).forward
