"""Choosing the backend for a tensor of streams."""

from importlib.util import find_spec

import torch
from torch import Tensor

from . import gradients, ops
from .self_check import AutoStreams, CheckedStreams
from .spec import MAX_TRITON_STREAMS
from .streams import Streams
from .torch_streams import PreciseStreams, TorchStreams

TRITON_DTYPES = (torch.float32, torch.bfloat16, torch.float16)
HAS_TRITON = find_spec("triton") is not None
GPUS = {"cuda"}  # the device types that compiled kernels take. ROCm's is "cuda" too.


def wrap_streams(x: Tensor, backend: str, mixing: str, precise: bool = False) -> Streams:
    """Wrap a tensor [..., n, C] for the backend that `backend` names."""
    if backend == "triton" or (backend == "auto" and x.device.type in GPUS):
        obstacle = get_unsupported_reason(x, mixing)
        if obstacle is None:
            return (CheckedStreams if backend == "triton" else AutoStreams).of(x)
        if backend == "triton":
            raise RuntimeError(f'hc_backend="triton" can\'t run: {obstacle}. Use "auto" or "torch".')
    return (PreciseStreams if precise and not x.is_mps else TorchStreams).of(x)


def get_unsupported_reason(x: Tensor, mixing: str) -> str | None:
    """Why there are no kernels for this case, if there are none."""
    if mixing == "unconstrained":
        return 'hc_mixing="unconstrained" has no kernels'
    if not torch.compiler.is_compiling() and gradients.is_traced():
        return "the kernels take no torch.func transforms"
    if x.shape[-2] > MAX_TRITON_STREAMS:
        return f"the kernels take at most {MAX_TRITON_STREAMS} streams"
    if x.dtype not in TRITON_DTYPES:
        return f"the kernels take float32, bfloat16 and float16, not {x.dtype}"
    return get_unsupported_device_reason(x.device)


@torch.compiler.assume_constant_result
def get_unsupported_device_reason(device: torch.device) -> str | None:
    if not HAS_TRITON:
        return "Triton is not installed (PyTorch's GPU builds for Linux bring it)"
    if device.type == "cuda" and not torch.version.hip and torch.cuda.get_device_capability(device) < (8, 0):
        return "the kernels need an Ampere GPU or a later one"
    if device.type not in GPUS and not ops.import_launchers().INTERPRETED:
        return "the tensors are not on a GPU, and TRITON_INTERPRET=1 was not set before the kernels' first use"
    return None
