"""The gated read in PyTorch, and on the kernels."""

import operator
from typing import Any

import torch
from torch import Tensor

from .. import reference as mhc_reference
from ..gradients import disable_autocast
from ..spec import Norm, Spec
from ..state import cast
from ..triton_streams import TritonStreams
from . import ops
from .reference import GatedParameters, compute_gates, mix_values


def get_write_spec(x: Any) -> Spec:
    return Spec(operator.index(x.shape[-2]), operator.index(x.shape[-1]), "identity", 1)


def read_in_pytorch(
    x: Tensor, p: GatedParameters, norm: Any, dtype: torch.dtype, arithmetic: torch.dtype
) -> tuple[Tensor, Tensor]:
    """Return the sublayer's input, and `post` as `[T, n]`."""
    wide = cast(x, torch.promote_types(x.dtype, arithmetic))
    if isinstance(norm, Norm):
        values, dtype = mhc_reference.rms_norm(wide, *norm[:3]), norm.dtype
    elif norm is not None:
        values = norm(cast(x, dtype).flatten(-3, -2).contiguous()).view(x.shape)  # with the dimensions of its own input
        dtype = values.dtype
    with disable_autocast(x):
        gates, post = compute_gates(wide, p)
        return cast(mix_values(wide if norm is None else values, gates, p), dtype), post.reshape(-1, x.shape[-2])


def select_operand_dtype(streams: TritonStreams, p: GatedParameters, dtype: torch.dtype) -> torch.dtype:
    """Return the dtype of the matrix products. For few tokens, casting the weights would cost more than it saves."""
    if streams.is_decoding():
        return p.down.dtype
    device_type = "cpu" if streams.x.is_meta else streams.x.device.type
    return torch.get_autocast_dtype(device_type) if torch.is_autocast_enabled(device_type) else dtype


def read_in_triton(
    streams: TritonStreams, p: GatedParameters, norm: Norm | None, dtype: torch.dtype, operand_dtype: Any = None
) -> tuple[Tensor, TritonStreams]:
    x, writes, spec = streams.x, streams.writes, get_write_spec(streams)
    gain = cast(p.gain, torch.float32).view(spec.n, spec.channels)
    read_gain = gain * (p.read_scale / spec.n)
    if norm is not None and norm.weight is not None:
        read_gain = read_gain * (cast(norm.weight, torch.float32) + norm.offset)
    operand_dtype = operand_dtype or select_operand_dtype(streams, p, dtype)
    eps, dtype = (None, dtype) if norm is None else (norm.eps, norm.dtype)
    settings = (p.eps, eps, operand_dtype, streams.is_decoding(), dtype)
    parameters = (gain.contiguous(), read_gain, p.down, p.up, p.write)
    if torch.is_grad_enabled():
        anchor, hidden_states, post, *kept = ops.Read.apply(settings, x, streams.grad_anchor, *parameters, *writes)
    else:
        anchor, (hidden_states, post, *kept) = None, ops.run_read(x, list(writes), *parameters, *settings)
    if len(writes) == 4:
        x, writes = kept[-1], ()
    return hidden_states, type(streams)(x, x if anchor is None else anchor, writes, post, spec, streams.decode_state)
