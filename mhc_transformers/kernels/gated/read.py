"""The gated read of `Streams`, on their backend."""

import operator
from typing import Any

import torch
from torch import Tensor

from ..ops import make_kernel_layout
from ..self_check import CheckedStreams, check_build
from ..spec import Norm
from ..streams import Streams
from ..torch_streams import TorchStreams
from ..triton_streams import TritonStreams
from .backends import get_write_spec, read_in_pytorch, read_in_triton, select_operand_dtype
from .reference import GatedParameters
from .self_check import Build, find_fault


def read_gated_streams(streams: Streams, p: GatedParameters, norm: Any, dtype: torch.dtype) -> tuple[Tensor, Streams]:
    """Return the sublayer's input, of shape `[..., C]`, and the open streams.

    Args:
        norm: What gives V: a `Norm`, a function that only PyTorch can run, or None.
        dtype: That of the sublayer's input before its norm.
    """
    streams._require_closed()
    if not isinstance(streams, TritonStreams):
        x = streams.tensor()
        hidden_states, post = read_in_pytorch(x, p, norm, dtype, getattr(streams, "arithmetic", torch.float32))
        return hidden_states, TorchStreams.opened(x, post.unsqueeze(-1), None, False)
    if norm is not None and not isinstance(norm, Norm):
        x = streams.tensor()
    elif not isinstance(streams, CheckedStreams) or is_sound(
        streams.raises, *create_build_key(streams, p, norm, dtype)
    ):
        return read_in_triton(streams, p, norm, dtype)
    else:
        x = streams.in_pytorch().tensor()
    hidden_states, post = read_in_pytorch(x, p, norm, dtype, torch.float32)
    return hidden_states, type(streams)(
        make_kernel_layout(x.detach()), x, (), post, get_write_spec(x), streams.decode_state
    )


def create_build_key(streams: TritonStreams, p: GatedParameters, norm: Norm | None, dtype: torch.dtype) -> tuple:
    """Return the fields of a `Build`, as the compiler passes only plain constants."""
    is_shared = False if streams.x.stride(-2) else True  # noqa: SIM211 (a branch makes a symbolic stride a constant)
    return (
        *(streams.x.device, *get_write_spec(streams)[:2], operator.index(p.down.shape[0]), streams.dtype, is_shared),
        tuple([y.dtype for y in streams.writes[::2]]),
        *(norm is not None, dtype if norm is None else norm.dtype, select_operand_dtype(streams, p, dtype)),
        *(streams.is_decoding(), torch.is_grad_enabled()),
    )


@torch.compiler.assume_constant_result
def is_sound(raises: bool, *key: Any) -> bool:
    return check_build(raises, (*key, "gated"), lambda: find_fault(Build(*key)))
