"""PyTorch's FSDP2. Accelerate, Transformers and users' loops create its policies, and exempt no parameter."""

import inspect
from types import ModuleType
from typing import Any

from ..modeling.fsdp import exempt_connections, has_dtype_override
from .patching import wrap_function


def create_parameter_group(original: Any, *args: Any, **kwargs: Any) -> None:
    given = inspect.signature(original).bind(*args, **kwargs).arguments
    original(**given | {"mp_policy": exempt_connections(given["mp_policy"], given["modules"])})


def patch_library(fsdp: ModuleType) -> None:
    if has_dtype_override():
        wrap_function(fsdp._fully_shard._fsdp_param_group.FSDPParamGroup, "__init__", create_parameter_group)
