"""One build of the gated kernels on a few random tokens, beside the PyTorch reference."""

from typing import NamedTuple

import torch
from torch import Tensor

from ..decoding import DecodeState
from ..self_check import TOKENS, compare_results
from ..spec import Norm
from ..triton_streams import TritonStreams
from .backends import get_write_spec, read_in_pytorch, read_in_triton
from .reference import GatedParameters


class Build(NamedTuple):
    device: torch.device
    n: int
    channels: int
    rank: int
    dtype: torch.dtype
    is_shared: bool  # the streams are one vector, broadcast
    write_dtypes: tuple[torch.dtype, ...]
    has_norm: bool
    read_dtype: torch.dtype
    operand_dtype: torch.dtype
    is_decoding: bool
    has_backward: bool


def find_fault(build: Build) -> str | None:
    dtypes = (build.dtype, *build.write_dtypes, build.read_dtype, build.operand_dtype)
    return compare_results(build.device, dtypes, lambda is_reference: compute_results(build, is_reference))


def compute_results(build: Build, is_reference: bool) -> dict[str, Tensor]:
    """Return the outputs and gradients of one read, in float64 on the CPU. The inputs depend only on `build`."""
    generator, (_, n, channels, rank, *_) = torch.Generator().manual_seed(0), build
    inputs: dict[str, Tensor] = {}

    def create_random(*shape: int, dtype: torch.dtype = torch.float32, std: float = 1.0, name: str = "") -> Tensor:
        t = (std * torch.randn(shape, generator=generator, dtype=torch.float32)).to(dtype)
        t = t.double() if is_reference else t.to(build.device)
        return inputs.setdefault(name, t.requires_grad_(build.has_backward)) if name else t

    x = create_random(TOKENS, 1 if build.is_shared else n, channels, dtype=build.dtype).expand(-1, n, -1)
    anchor, writes = inputs.setdefault("the streams", x.clone().requires_grad_(build.has_backward)), []
    for index, dtype in enumerate(build.write_dtypes, 1):
        is_last = index == len(build.write_dtypes)
        writes += [create_random(TOKENS, channels, dtype=dtype, name="y" * is_last)]
        writes += [create_random(TOKENS, n, name="post" * is_last)]
    p = GatedParameters(
        create_random(n * channels, name="gain"),
        create_random(rank, n * channels, std=(n / channels) ** 0.5, name="down"),
        create_random(n * channels, rank, std=rank**-0.5, name="up"),
        create_random(n, n * channels, std=(n / channels) ** 0.5, name="write"),
        0.1,
        2.0,
    )
    norm = Norm(create_random(channels, name="the norm"), 0.3, 1.0, build.read_dtype) if build.has_norm else None
    state = DecodeState(x) if build.is_decoding else None
    streams = TritonStreams(x, anchor, tuple(writes), None, get_write_spec(x), state)
    with torch.set_grad_enabled(build.has_backward):
        if is_reference:
            current, norm = streams.in_pytorch().tensor(), norm and norm._replace(dtype=torch.float64)
            hidden_states, post = read_in_pytorch(current, p, norm, torch.float64, torch.float64)
        else:
            hidden_states, opened = read_in_triton(streams, p, norm, build.read_dtype, build.operand_dtype)
            current, post = opened.grad_anchor, opened.post()
    outputs = {"the read": hidden_states, "post": post}
    if len(writes) == 4:
        outputs["the stored streams"] = current if is_reference else opened.x
    if build.has_backward:
        roots = [hidden_states, post, current]
        given = [create_random(*t.shape, dtype=torch.bfloat16).to(t) for t in roots]
        with torch.autograd.set_multithreading_enabled(False):  # the device's own thread may be waiting for this one
            grads = torch.autograd.grad(roots, list(inputs.values()), given)
        outputs |= {f"the gradient of {name}": grad for name, grad in zip(inputs, grads, strict=True)}
    return {name: t.detach().cpu().double() for name, t in outputs.items()}
