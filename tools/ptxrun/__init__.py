"""Run the PTX that Triton compiles, on the CPU. Triton is imported only when a device is installed."""

import os
from collections.abc import Iterator
from contextlib import contextmanager
from typing import TYPE_CHECKING

from .faults import Fault, Misaligned, OutOfBounds, Race, Undefined, Unsupported

if TYPE_CHECKING:
    from .driver import Gpu

__all__ = ["Fault", "Misaligned", "OutOfBounds", "Race", "Undefined", "Unsupported", "gpu", "install"]


def install(target: str, sample: int | None = None) -> "Gpu":
    """From now on, Triton compiles for `target` and launches on CPU tensors."""
    import triton

    from .driver import Gpu

    if triton.knobs.runtime.interpret:
        raise RuntimeError("TRITON_INTERPRET is set, so Triton would not compile anything.")
    os.environ["TRITON_INTERPRET"] = "0"  # against a later setdefault
    device = Gpu(target, sample)
    triton.runtime.driver.set_active(device)
    return device


@contextmanager
def gpu(target: str, sample: int | None = None) -> Iterator["Gpu"]:
    import triton

    previous = triton.runtime.driver._active  # `active` would look for a real GPU
    try:
        yield install(target, sample)
    finally:
        triton.runtime.driver.set_active(previous)
