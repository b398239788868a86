"""Liger-Kernel 0.8, which picks its patches by `model_type`."""

from types import ModuleType
from typing import Any

from .patching import use_source_config, wrap_function


def apply_liger_kernels(original: Any, model: Any, **kwargs: Any) -> None:
    with use_source_config(model):
        original(model, **kwargs)


def patch_library(monkey_patch: ModuleType) -> None:
    wrap_function(monkey_patch, "_apply_liger_kernel_to_instance", apply_liger_kernels)
