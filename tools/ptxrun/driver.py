"""A Triton driver whose device is the executor. Everything up to the launch is Triton's own code."""

import os
import re
import struct
import subprocess
import tempfile
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import torch
import triton
from triton.backends.compiler import GPUTarget
from triton.runtime.cache import get_cache_manager

from . import execute
from .counters import Launch
from .faults import Fault, Unsupported
from .memory import Global
from .values import encode, width


class Device(NamedTuple):
    capability: int
    processors: int
    shared: int  # bytes for one program; a processor has 1 KiB more
    clock_khz: int
    memory_clock_khz: int
    bus_bits: int


DEVICES = {
    "sm_80": Device(80, 108, 163 << 10, 1_410_000, 1_593_000, 5120),  # A100
    "sm_89": Device(89, 128, 99 << 10, 2_520_000, 10_501_000, 384),  # RTX 4090
    "sm_90": Device(90, 132, 227 << 10, 1_980_000, 2_619_000, 5120),  # H100 SXM
}
MAX_GRID = (2**31 - 1, 65535, 65535)


def flattened(signature: Sequence[Any], values: Sequence[Any]) -> Iterator[tuple[str, Any]]:
    for kind, value in zip(signature, values, strict=True):
        if isinstance(kind, tuple):
            yield from flattened(kind, value)
        elif kind != "constexpr":
            yield kind, value


def packed(kind: str, value: Any) -> bytes:
    if kind[0] == "*":
        return struct.pack("Q", value.data_ptr() if hasattr(value, "data_ptr") else value or 0)
    if re.fullmatch(r"fp\d+|bf16", kind):
        return encode(np.array([value], np.float64), kind.replace("fp", "f")).tobytes()
    if re.fullmatch(r"[iu]\d+", kind):
        size = max(1, width(kind.replace("i", "s")) // 8)
        return (int(value) % 256**size).to_bytes(size, "little")
    raise Unsupported(f"an argument of type {kind}")


def extent(tensor: Any) -> tuple[int, int]:
    tensor = tensor if isinstance(tensor, torch.Tensor) else tensor.base
    if tensor.device.type != "cpu":
        raise Fault(f"an argument is on {tensor.device}")
    storage = tensor.untyped_storage()
    return storage.data_ptr(), storage.data_ptr() + storage.nbytes()


class Launcher:
    def __init__(self, source: Any, metadata: Any) -> None:
        if metadata.num_ctas != 1 or metadata.global_scratch_size or metadata.profile_scratch_size:
            raise Unsupported(f"{metadata.name} needs clusters or scratch memory")
        files = get_cache_manager(metadata.hash).get_group(f"{source.name[:150]}.json")
        self.ptx = next(Path(path).read_text() for name, path in files.items() if name.endswith(".ptx"))
        self.signature, self.metadata = list(source.signature.values()), metadata

    def __call__(self, x: int, y: int, z: int, stream: int, registers: int, *rest: Any) -> None:
        gpu, metadata, grid = triton.runtime.driver.active, self.metadata, (x, y, z)
        arguments = list(flattened(self.signature, rest[4:]))  # after two kinds of metadata and two hooks
        if any(not 0 <= size <= limit for size, limit in zip(grid, MAX_GRID, strict=True)):
            raise Fault(f"{metadata.name}: a GPU refuses the grid {grid}")
        if x * y * z == 0:
            return
        memory = Global({extent(value) for _, value in arguments if hasattr(value, "data_ptr")} - {(0, 0)})
        values = [packed(*argument) for argument in arguments] + [bytes(8)] * 2  # two null scratch pointers
        gpu.launches.append(Launch(metadata.name, grid, metadata.num_warps, metadata.shared, registers, metadata.hash))
        execute.load(gpu.rewrite(self.ptx)).launch(gpu.launches[-1], values, memory, gpu.sample)


class Gpu:
    """`launches` records what ran. `rewrite` edits each kernel's PTX, to plant a fault.

    With `sample`, only that many programs of a grid run, evenly spread: for counting, not for values.
    """

    launcher_cls = Launcher

    def __init__(self, target: str, sample: int | None = None) -> None:
        self.target, self.device, self.sample, self.utils = target, DEVICES[target], sample, self
        self.launches: list[Launch] = []
        self.rewrite: Callable[[str], str] = lambda ptx: ptx

    def get_current_target(self) -> GPUTarget:
        return GPUTarget("cuda", self.device.capability, 32)

    def get_current_device(self) -> int:
        return self.device.capability  # Triton keeps compiled kernels and limits by device

    def get_current_stream(self, device: int | None = None) -> int:
        return 0

    def get_active_torch_device(self) -> torch.device:
        return torch.device("cpu")

    def get_device_properties(self, device: int | None) -> dict[str, int]:
        return {
            "max_shared_mem": self.device.shared, "multiprocessor_count": self.device.processors,
            "max_num_regs": 65536, "warpSize": 32, "mem_bus_width": self.device.bus_bits,
            "sm_clock_rate": self.device.clock_khz, "mem_clock_rate": self.device.memory_clock_khz,
        }  # fmt: skip

    def get_benchmarker(self) -> Callable[..., list[float]]:
        """With no clock, an autotuner gets the number of instructions."""

        def benchmark(call: Callable[[], Any], quantiles: Sequence[float], **_: Any) -> list[float]:
            start = len(self.launches)
            call()
            return [sum(launch.instructions.total() for launch in self.launches[start:])] * len(quantiles)

        return benchmark

    def load_binary(self, name: str, cubin: bytes, shared: int, device: int) -> tuple[str, int, int, int, int]:
        """A module, a function (here its register count), registers, spilled words and the most threads."""
        usage = dump(cubin, "-res-usage")
        registers, stack = (int(re.findall(rf"{key}:(\d+)", usage)[0]) for key in ("REG", "STACK"))
        return name, registers, registers, stack // 4, min(1024, 32 * warps_that_fit(registers))

    def unload_module(self, module: str) -> None:
        pass


def dump(cubin: bytes, option: str) -> str:
    """What the `cuobjdump` that comes with Triton prints."""
    tools = triton.knobs.nvidia
    with tempfile.NamedTemporaryFile(suffix=".cubin") as file:
        file.write(cubin)
        file.flush()
        environment = os.environ | {"NVDISASM_PATH": str(Path(tools.nvdisasm.path).parent)}
        return subprocess.check_output([tools.cuobjdump.path, option, file.name], text=True, env=environment)


def warps_that_fit(registers: int) -> int:
    """Each quarter of a processor has 16,384 registers, given out 256 at a time."""
    return 4 * (16384 // (256 * -(-registers // 8)))
