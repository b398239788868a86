"""DeepSpeed's ZeRO-3, under which a parameter is empty except while its module runs."""

import sys
from collections.abc import Iterator
from contextlib import contextmanager

import torch
from torch import Tensor
from transformers.integrations import deepspeed as integration


def is_partitioned(parameter: Tensor) -> bool:
    return hasattr(parameter, "ds_shape")


def get_full_shape(parameter: Tensor) -> torch.Size:
    return getattr(parameter, "ds_shape", parameter.shape)


@contextmanager
def suspend_zero3() -> Iterator[None]:
    """Build whole models, although Transformers has a ZeRO-3 config or DeepSpeed's `zero.Init` is active."""
    if not integration.is_deepspeed_zero3_enabled():
        yield
        return
    config, integration._hf_deepspeed_config_weak_ref = integration._hf_deepspeed_config_weak_ref, None
    partitioning = sys.modules.get("deepspeed.runtime.zero.partition_parameters")
    if partitioning:
        partitioning.shutdown_init_context()
    try:
        yield
    finally:
        integration._hf_deepspeed_config_weak_ref = config
        if partitioning:
            partitioning.restore_init_context()
