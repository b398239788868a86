"""Before the kernels' first use, each build is run on a few random tokens and compared with the PyTorch backend.

A build is what Triton specialises on, so nothing is compiled here that the model would not need. The verdict depends on
the build alone, so a checkpoint's second forward pass takes the same path as its first.
"""

import logging
from collections.abc import Callable
from contextlib import nullcontext
from typing import Any, NamedTuple

import torch
from torch import Tensor

from . import ops
from .decoding import DecodeState
from .isolation import run_isolated
from .read_cache import ReadCache
from .spec import Norm, Parameters, Spec, coefs_width, logit_count
from .streams import Streams
from .triton_streams import TritonStreams

TOKENS = 37  # whole tiles and a ragged one
# Several times the rounding error of a sound build, relative to a result's size.
TOLERANCE = {torch.float32: 2e-3, torch.float16: 2e-2, torch.bfloat16: 6e-2}
logger = logging.getLogger("mhc_transformers")
verdicts: dict[tuple, str | None] = {}
_reported: set[tuple] = set()


class Build(NamedTuple):
    device: torch.device
    spec: Spec
    dtype: torch.dtype
    shared: bool  # the streams are one vector, broadcast
    writes: tuple[torch.dtype, ...]
    backward: bool
    read: (
        tuple | bool
    )  # for a read, () or the dtypes of its norm's weight and result; for a store, whether it collapses
    mode: str  # a read is "plain", or in one launch ("decode"), or a checkpoint's that is "repeated"


class CheckedStreams(TritonStreams):
    """`hc_backend="triton"`: a build that fails its check raises."""

    __slots__ = ()
    raises = True

    def _read_with(self, spec: Spec, p: Parameters, norm: Norm | None) -> tuple[Tensor, Streams]:
        read = () if norm is None else (None if norm.weight is None else norm.weight.dtype, norm.dtype)
        if self.is_decoding():  # a compiled graph may get more tokens later
            modes: tuple[str, ...] = ("decode", "plain") if torch.compiler.is_compiling() else ("decode",)
        else:
            modes = ("plain",) if self.read_cache is None else ("plain", "repeated")
        for mode in modes:
            if not self._is_sound(spec, read, mode):
                return self.in_pytorch()._read(p, norm)
        return TritonStreams._read_with(self, spec, p, norm)

    def _stored(self, collapsed: bool) -> Tensor:
        if self._is_sound(self.spec, collapsed, "plain"):
            return TritonStreams._stored(self, collapsed)
        return self.in_pytorch()._collapse() if collapsed else self.in_pytorch()._tensor()

    def _is_sound(self, spec: Spec, read: tuple | bool, mode: str) -> bool:
        writes = tuple([y.dtype for y in self.writes[::2]])
        shared = False if self.x.stride(-2) else True  # noqa: SIM211 (only a branch makes a symbolic stride a constant)
        backward = torch.is_grad_enabled()
        return is_sound(self.raises, self.x.device, *spec, self.dtype, shared, writes, backward, read, mode)


class AutoStreams(CheckedStreams):
    """`hc_backend="auto"`: a build that fails its check is left to PyTorch."""

    __slots__ = ()
    raises = False


@torch.compiler.assume_constant_result
def is_sound(raises: bool, *key: Any) -> bool:
    """`key` is a `Build` with its spec flattened, as the compiler passes only plain constants."""
    return check_build(raises, key, lambda: find_fault(Build(key[0], Spec(*key[1:6]), *key[6:])))


def check_build(raises: bool, key: tuple, find_build_fault: Callable[[], str | None]) -> bool:
    """Return whether a build may run. Its `key` starts with the device, the stream count and the channel count."""
    if key not in verdicts:
        if key[0].type == "cuda" and torch.cuda.is_current_stream_capturing():
            if not raises:  # a check would wait for the GPU, which ends a capture
                log_fallback(
                    key, "a CUDA graph is being captured before their first use; call the model once beforehand"
                )
            return raises
        verdicts[key] = run_isolated(find_build_fault) if is_compiled() else None
    if (fault := verdicts[key]) is None:
        return True
    if raises:
        raise RuntimeError(f'hc_backend="triton" can\'t run: {fault}. Use "auto" or "torch".')
    log_fallback(key, fault)
    return False


def is_compiled() -> bool:
    """Triton's interpreter runs the source as it is, which the tests have checked."""
    return not ops.import_launchers().INTERPRETED


def log_fallback(key: tuple, fault: str) -> None:
    device, n, channels = shape = key[:3]
    if shape not in _reported:
        _reported.add(shape)
        where = f"{n} streams of {channels} channels on {device}"
        logger.warning(f"mHC runs PyTorch in place of its Triton kernels for {where}, which is slower: {fault}.")


def find_fault(build: Build) -> str | None:
    def compute_side(is_reference: bool) -> dict[str, Tensor]:
        if is_reference:
            return compute_results(build, Tensor.double, TritonStreams.in_pytorch)
        return compute_results(build, lambda t: t.to(build.device), lambda streams: streams)

    dtypes = (build.dtype, *build.writes, *(build.read if isinstance(build.read, tuple) else ()))
    return compare_results(build.device, dtypes, compute_side)


def compare_results(
    device: torch.device, dtypes: tuple, compute_side: Callable[[bool], dict[str, Tensor]]
) -> str | None:
    """Return how the kernels' results differ from the reference's, or None. `compute_side(True)` gives the latter."""
    with torch.cuda.device(device) if device.type == "cuda" else nullcontext():
        try:
            found = compute_side(False)
        except torch.OutOfMemoryError:
            raise  # no verdict on the kernels
        except Exception as error:
            return f"the kernels don't build or launch ({type(error).__name__}: {str(error).strip()[-300:]})"
    tolerance = max(TOLERANCE.get(dtype, 0) for dtype in dtypes)
    for name, value in compute_side(True).items():
        distance = (found[name] - value).norm() / value.norm().clamp_min(1.0)
        if not distance <= tolerance:
            return f"the kernels disagree with the PyTorch reference ({name} is off by {distance:.1%})"
    return None


def compute_results(
    build: Build, place: Callable[[Tensor], Tensor], on_backend: Callable[[TritonStreams], Streams]
) -> dict[str, Tensor]:
    """The outputs and gradients of one read or store, in float64 on the CPU. The inputs depend only on `build`."""
    generator, (n, channels, *rules) = torch.Generator().manual_seed(0), build.spec
    inputs: dict[str, Tensor] = {}

    def random(*shape: int, dtype: torch.dtype = torch.float32, std: float = 1.0, name: str = "") -> Tensor:
        t = place((std * torch.randn(shape, generator=generator, dtype=torch.float32)).to(dtype))
        return inputs.setdefault(name, t.requires_grad_()) if name and build.backward else t

    x = random(TOKENS, 1 if build.shared else n, channels, dtype=build.dtype).expand(-1, n, -1)
    grad_anchor, writes = inputs.setdefault("the streams", x.clone().requires_grad_(build.backward)), []
    for index, dtype in enumerate(build.writes, 1):
        last = index == len(build.writes)
        writes.append(random(TOKENS, channels, dtype=dtype, name="y" * last))
        writes.append(random(TOKENS, coefs_width(build.spec), std=0.5, name="the coefficients" * last))

    with torch.set_grad_enabled(build.backward):
        state = DecodeState(x) if build.mode == "decode" else None
        cache = ReadCache() if build.mode == "repeated" else None
        streams = on_backend(TritonStreams(x, grad_anchor, tuple(writes), None, build.spec, state, cache))
        outputs = {}
        if isinstance(build.read, tuple):
            k, norm = logit_count(n, build.spec.mixing), None
            weight = random(k, n * channels, std=(n * channels) ** -0.5, name="weight")
            p = Parameters(weight, random(k, name="bias"), random(3, std=0.5, name="scale"), *rules)  # type: ignore[arg-type]
            if build.read:
                weight_dtype, dtype = build.read
                gain = None if weight_dtype is None else random(channels, dtype=weight_dtype, name="the norm")
                norm = Norm(gain, 0.1, 1.0, dtype)
            if cache is not None and isinstance(streams, TritonStreams):  # the first pass
                cache.take_stored_streams = streams.read(p, norm)[1].x.detach  # type: ignore[attr-defined]
                cache.start_pass()
            outputs["the read"], streams = streams.read(p, norm)
            streams += random(TOKENS, channels, dtype=build.dtype)
            streams = move_to_cpu(streams) if isinstance(streams, TritonStreams) else streams
        if build.read is not True:
            outputs["the next streams"] = streams.tensor()
        if build.read is True or (build.read is not False and streams.single_pass):
            outputs["the next read"] = streams.collapse()
    if build.backward:
        given = [random(*t.shape, dtype=torch.bfloat16).to(t) for t in outputs.values()]
        with torch.autograd.set_multithreading_enabled(False):  # the device's own thread may be waiting for this one
            grads = torch.autograd.grad(list(outputs.values()), list(inputs.values()), given)
        outputs |= {f"the gradient of {name}": grad for name, grad in zip(inputs, grads, strict=True)}
    return {name: t.detach().cpu().double() for name, t in outputs.items()}


def move_to_cpu(streams: TritonStreams) -> Streams:
    """A read's coefficients are judged by the write that they make, and that write needs no kernel."""
    x, grad_anchor, *writes = (t.cpu().double() for t in (streams.x, streams.grad_anchor, *streams.writes))
    return TritonStreams(x, grad_anchor, tuple(writes), None, streams.spec).in_pytorch()
