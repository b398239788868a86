"""Building a kernel with the first tile that fits the device, and launching that build with little overhead."""

import logging
from collections.abc import Callable, Iterator
from contextlib import contextmanager, nullcontext
from functools import cache
from typing import Any, NamedTuple

import torch
import triton
from torch import Tensor

from ..spec import GatedSpec, Spec
from .layouts import INTERPRETED
from .tilings import Case, Tile, get_constants, list_tiles

logger = logging.getLogger("mhc_transformers")
# From a tile, and the number of programs that the device runs at once: the grid, and the arguments that are left.
Prepare = Callable[[Tile, int], tuple[tuple[int, int, int], tuple]]


class Build(NamedTuple):
    name: str  # the kernel's, without "_kernel"
    binary: Any  # the compiled kernel, or under the interpreter the kernel itself
    tile: Tile
    get_constants: tuple  # the kernel's last arguments
    programs: int  # that the device runs at once


class Launch(NamedTuple):
    """A build with its grid. It can run on any arguments that have the `signature` for which it was planned."""

    build: Build
    device: torch.device
    grid: tuple[int, int, int]
    rest: tuple  # the arguments from `prepare`


def interpret_triton_library() -> None:
    """Interpret Triton's own functions too, such as `tl.sum`. Transformers imports it before most scripts can ask."""
    from triton.runtime.interpreter import InterpretedFunction

    wrap_function = cache(InterpretedFunction)
    triton.JITFunction.__call__ = lambda self, *args, **kwargs: wrap_function(self.fn)(*args, **kwargs)


if INTERPRETED and isinstance(triton.language.sum, triton.JITFunction):
    interpret_triton_library()
builds: dict[tuple, Build] = {}
_announced: set[tuple] = set()


def launch(kernel: Any, spec: Spec | GatedSpec, device: torch.device, given: tuple, prepare: Prepare) -> tuple:
    """Run `kernel` on the `given` arguments and then those of `prepare`, which are returned."""
    if (build := builds.get(get_build_key(kernel, spec, device, given))) is None:  # always, if a tensor is unaligned
        given = align_tensors(given)
        planned = plan_launch(kernel, spec, device, given, prepare)
    else:
        planned = Launch(build, device, *prepare(build.tile, build.programs))
    run(*planned, given)
    return planned.rest


def align_tensors(arguments: tuple) -> tuple:
    """Copy each input that isn't aligned to 16 bytes, as a view into a flat buffer may be. Outputs always are.

    Triton would build another kernel for it, which is slower and which the self-check has not run.
    """

    def copy_storage(t: Tensor) -> Tensor:
        span = 1 + sum([(size - 1) * stride for size, stride in zip(t.shape, t.stride(), strict=True)])
        return t.detach().as_strided((span,), (1,)).clone().as_strided(t.shape, t.stride())

    return tuple(
        [
            copy_storage(a)
            if isinstance(a, Tensor) and a.data_ptr() % 16
            else align_tensors(a)
            if type(a) is tuple
            else a
            for a in arguments
        ]
    )


def get_build_key(kernel: Any, spec: Spec | GatedSpec, device: torch.device, given: tuple) -> tuple:
    return kernel.fn, spec, device, is_shared(given[0]), signature(given)


def plan_launch(kernel: Any, spec: Spec | GatedSpec, device: torch.device, given: tuple, prepare: Prepare) -> Launch:
    key = get_build_key(kernel, spec, device, given)
    if (build := builds.get(key)) is None:
        with torch.cuda.device(device) if device.type == "cuda" else nullcontext():
            build = builds[key] = build_first_fitting_tile(kernel, spec, given, prepare)
    return Launch(build, device, *prepare(build.tile, build.programs))


def run(build: Build, device: torch.device, grid: tuple[int, int, int], rest: tuple, given: tuple) -> None:
    """Call the build's launcher directly, as Inductor does. Triton's own call costs as much again."""
    _, binary, _, constants, _ = build
    index = device.index
    if INTERPRETED.value:
        binary[grid](*given, *rest, *constants)
    elif index is not None and index != torch.cuda.current_device():
        with torch.cuda.device(index):  # Triton uses the current device, which under a device map is another
            run(build, device, grid, rest, given)
    else:
        stream, metadata = triton.runtime.driver.active.get_current_stream(index), binary.packed_metadata
        binary.run(*grid, stream, binary.function, metadata, None, None, None, *given, *rest, *constants)


def signature(arguments: tuple) -> tuple:
    """All that Triton specialises on. The kernels' integers are exempt.

    On ROCm, it compiles 32-bit offsets for a storage below 2 GiB.
    """
    return tuple(
        [
            (a.dtype, a.data_ptr() % 16 == 0, torch.version.hip and a.untyped_storage().size() < 1 << 31)
            if isinstance(a, Tensor)
            else signature(a)
            if type(a) is tuple
            else type(a)
            for a in arguments
        ]
    )


def is_shared(x: Any) -> bool:
    return isinstance(x, Tensor) and x.ndim > 1 and x.stride(-2) == 0


def build_first_fitting_tile(kernel: Any, spec: Spec | GatedSpec, given: tuple, prepare: Prepare) -> Build:
    """The first tiling within the device's shared memory and registers, or failing that the one that spills least."""
    named = dict(zip(kernel.arg_names, given, strict=False))
    x, writes = named.get("x_ptr"), named.get("writes", ())
    target = None if INTERPRETED else triton.runtime.driver.active.get_current_target()
    amd = target is not None and target.backend == "hip"
    has_dependent_launch = target is not None and not amd and target.arch >= 90
    dtype = torch.float32 if x is None else x.dtype
    case = Case(spec, dtype, tuple(y.dtype for y in writes[::2]), is_shared(x), amd, has_dependent_launch)
    name, fitting, refusal = kernel.fn.__name__.removesuffix("_kernel"), [], None
    for tile in list_tiles(kernel.fn.__name__, case):
        values = get_constants(case) | tile
        arguments = (*given, *prepare(tile, 1)[1])
        last = tuple(values[argument] for argument in kernel.arg_names[len(arguments) :])
        if INTERPRETED:
            return Build(name, kernel, tile, last, 2)
        options = {option: value for option, value in tile.items() if option.islower()}
        with log_first_compilation(spec):
            # Fused multiply-adds are off by default from Triton 3.10.
            binary = kernel.warmup(*arguments, *last, grid=(1,), enable_fp_fusion=True, **options)
        try:
            binary[1, 1, 1]  # loads it
        except triton.OutOfResources as error:
            refusal = error
            continue
        fitting.append(Build(name, binary, tile, last, count_resident_programs(binary)))
        if not binary.n_spills:
            break
    if not fitting:
        raise RuntimeError(f"No tile of {kernel.fn.__name__} fits this GPU") from refusal
    return min(fitting, key=lambda build: build.binary.n_spills)


def count_resident_programs(binary: Any) -> int:
    driver = triton.runtime.driver.active
    device = driver.utils.get_device_properties(driver.get_current_device())
    threads = binary.metadata.num_warps * device["warpSize"]
    by_registers = device["max_num_regs"] // (threads * triton.cdiv(max(1, binary.n_regs), 8) * 8)
    by_memory = (device["max_shared_mem"] + 1024) // (binary.metadata.shared + 1024)  # CUDA keeps 1 KiB of each
    return device["multiprocessor_count"] * max(1, min(by_registers, by_memory, 2048 // threads))


@contextmanager
def log_first_compilation(spec: Spec | GatedSpec) -> Iterator[None]:
    """Say, once for each shape, why the first call is slow. Builds found in Triton's cache pass in silence."""
    knobs = triton.knobs.compilation
    earlier = knobs.listener

    def listener(**event: Any) -> None:
        if not event["cache_hit"] and spec[:2] not in _announced:
            _announced.add(spec[:2])
            logger.warning(
                f"Compiling the connections' Triton kernels for {spec.n} streams of {spec.channels} channels. "
                "This takes up to a minute, and Triton keeps them for later runs."
            )
        if earlier is not None:
            earlier(**event)

    knobs.listener = listener
    try:
        yield
    finally:
        knobs.listener = earlier
