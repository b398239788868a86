"""Reading a checkpoint of FP8 or FP4 blocks as the unquantized model that it stands for."""

import copy
import functools
from typing import Any

import torch
from torch import Tensor

from .contents import CheckpointTensors, create_lazy_tensor, read_tensor
from .tensors import LazyTensor

SCALE_NAMES = ("scale", "weight_scale_inv")  # DeepSeek-V4's, and DeepSeek-V3's
VALUES_PER_BYTE = {torch.float8_e4m3fn: 1, torch.int8: 2}


def has_fp8_blocks(config: Any) -> bool:
    settings = getattr(config, "quantization_config", None)
    return isinstance(settings, dict) and settings.get("quant_method") == "fp8" and "weight_block_size" in settings


def dequantize_weight(weight: LazyTensor, scale: LazyTensor) -> Tensor:
    from transformers.integrations.finegrained_fp8 import Fp8Dequantize

    return Fp8Dequantize(None)._dequantize_one(read_tensor(weight), read_tensor(scale), torch.float32)


def dequantize_checkpoint(config: Any, contents: CheckpointTensors) -> tuple[Any, CheckpointTensors]:
    """Return both without quantization. Where the scales are powers of two, as V4's are, bfloat16 is exact."""
    tensors, config = contents.tensors, copy.deepcopy(config)
    changes: dict[str, LazyTensor | None] = {}
    for key, weight in tensors.items():
        if weight.meta.dtype not in VALUES_PER_BYTE:
            continue
        scale_keys = (key.removesuffix("weight") + name for name in SCALE_NAMES)
        if (scale_key := next((name for name in scale_keys if name in tensors), None)) is None:
            raise ValueError(f"{key} is quantized, and the checkpoint has no scale for it.")
        shape = (*weight.meta.shape[:-1], weight.meta.shape[-1] * VALUES_PER_BYTE[weight.meta.dtype])
        compute = functools.partial(dequantize_weight, weight, tensors[scale_key])
        changes |= {key: create_lazy_tensor(shape, config.dtype or torch.bfloat16, compute), scale_key: None}
    for name in ("quantization_config", "expert_dtype"):
        vars(config).pop(name, None)
    return config, contents.replace_tensors(changes)
