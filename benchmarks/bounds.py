"""Lower bounds on the time of each stream-sized kernel on an H100, from its compiled code. Needs no GPU.

    python -m benchmarks.bounds [--hidden 2048 4096 7168] [--dtype bfloat16] [--variant single-pass]

One program of each launch is executed by `tools/ptxrun`, which counts its loop's turns and its passes over shared
memory. Instructions are counted in the SASS. DRAM moves each tensor once. A kernel can only run at the speed of memory
if its other two bounds lie well below that one.
"""

import argparse
import math
from collections.abc import Callable
from typing import NamedTuple
from unittest import mock

import torch
import triton
from torch.utils._pytree import tree_leaves

from mhc_transformers.kernels import ops
from mhc_transformers.kernels.fused import builds
from mhc_transformers.kernels.spec import Spec, coefs_width
from tools import ptxrun

from . import sass
from .compiled import VARIANTS
from .timing import header, row

TOKENS, N = 8192, 4
BYTES_PER_SECOND, PROCESSORS, SCHEDULERS, HERTZ = 3e12, 132, 4, 1.755e9
STREAM_SIZED = ("project", "read", "read_backward", "norm_backward", "streams_backward")


class Bounds(NamedTuple):
    kernel: str
    warps: int  # resident on a processor
    spills: int
    instructions: float  # for each channel of each token
    dram: float  # seconds, as the next two
    issue: float
    shared: float


def measure(call: Callable[[], object], hidden: int) -> list[Bounds]:
    """The bounds of the stream-sized kernels that `call` launches."""
    found = []

    def sampled(build: builds.Build, device: torch.device, grid: tuple, rest: tuple, given: tuple) -> None:
        arguments = (given, rest)
        name, programs = build.name, math.prod(grid)
        if name not in STREAM_SIZED:
            return
        moved = sum(t.zero_().nbytes for t in tree_leaves(arguments) if isinstance(t, torch.Tensor))
        run(build, device, grid, rest, given)
        launch = gpu.launches[-1]
        each, aside = sass.issued(build.binary.asm["cubin"], max(launch.visits.values(), default=0) / launch.warps)
        mixers = TOKENS // build.tile["BS"] if name == "read" else 0  # the programs that run Sinkhorn instead
        instructions = (each * (programs - mixers) + aside * mixers) * launch.warps
        cycles = (instructions / SCHEDULERS, launch.traffic["wavefronts"] * programs)
        resources = (build.programs // PROCESSORS * launch.warps, build.binary.n_spills)
        times = (moved / BYTES_PER_SECOND, *(count / PROCESSORS / HERTZ for count in cycles))
        found.append(Bounds(name, *resources, 32 * instructions / TOKENS / hidden, *times))

    run = builds.run
    with ptxrun.gpu("sm_90", sample=1) as gpu, mock.patch.object(builds, "run", sampled):
        call()
    return found


def boundary(
    hidden: int, pending: int, dtypes: list[torch.dtype], backward: bool, variant: str
) -> Callable[[], object]:
    """A read through `pending` writes, or its backward. No count depends on the values."""
    spec = Spec(N, hidden, "sinkhorn" if variant == "deepseek-v4" else "birkhoff", 20, VARIANTS[variant])
    x, coefs = torch.empty(TOKENS, N, hidden, dtype=dtypes[0]), torch.empty(TOKENS, coefs_width(spec))
    writes = [torch.empty(TOKENS, hidden, dtype=dtypes[-1]), coefs] * pending
    parameters = (torch.empty(24, N * hidden), torch.empty(24), torch.empty(3), torch.empty(hidden, dtype=x.dtype))
    inputs, settings = (x, writes, *parameters), (*spec[2:], 1e-6, 0.0)
    out, *saved = ops.create_read_outputs(*inputs, *settings, x.dtype)
    if backward:
        saved += [out] * (variant == "single-pass")
        return lambda: ops.read_backward(*inputs, saved, [x, out, coefs], *settings)
    return lambda: ops.read(*inputs, *settings, x.dtype)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--hidden", nargs="+", type=int, default=[2048, 4096, 7168])
    parser.add_argument("--dtype", nargs="+", default=["bfloat16"], help="the streams', then y's if it differs")
    parser.add_argument("--variant", choices=VARIANTS, default="paper")
    args = parser.parse_args()
    dtypes = [getattr(torch, name) for name in args.dtype]
    print(f"Triton {triton.__version__}; {TOKENS} tokens; {' and '.join(args.dtype)}")
    header("Hidden", "Kernel", "Pending writes", "Warps", "Spills", "Instructions", "DRAM, µs", "Issue", "Shared")
    for hidden in args.hidden:
        for backward in (False, True):
            for pending in (1, 2):
                for b in measure(boundary(hidden, pending, dtypes, backward, args.variant), hidden):
                    shares = (f"{bound / b.dram:.0%}" for bound in (b.issue, b.shared))
                    row([hidden, b.kernel, pending, b.warps, b.spills, b.instructions, b.dram * 1e6, *shares])


if __name__ == "__main__":
    main()
