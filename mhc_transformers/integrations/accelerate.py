"""Accelerate 1.15 to 1.16."""

from importlib import import_module
from types import ModuleType
from typing import Any

from torch import nn

from ..connections import Connection
from ..modeling.fsdp import needs_separate_groups
from .patching import wrap_function


def create_wrap_policy(original: Any, plugin: Any, model: nn.Module) -> Any:
    """Add a group for each connection if it needs one. Accelerate has upcast the trained weights by now."""
    is_group = original(plugin, model)
    if not needs_separate_groups(model):
        return is_group
    return lambda module: isinstance(module, Connection) or bool(is_group and is_group(module))


def patch_library(fsdp_utils: ModuleType) -> None:
    # With FSDP2 and tensor parallelism, Accelerate imports this class, which Transformers has removed. It uses the
    # class only for parameters that are not DTensors, and `apply_sequence_parallel` leaves none.
    vars(import_module("transformers.integrations.tensor_parallel")).setdefault("ReplicateParallel", None)
    wrap_function(fsdp_utils, "fsdp2_prepare_auto_wrap_policy", create_wrap_policy)
