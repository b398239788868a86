"""Build every variant of every kernel for GPUs that aren't here, and report what each takes.

    python -m benchmarks.compiled [--target sm_90 ...] [--dtypes float32+bfloat16 ...] [--hidden 4096 ...]

The package's own launchers run on meta tensors, so they choose tiles as they would on the device. Exits with 1 if a
kernel doesn't build or fit. `make matrix` runs it with each supported Triton.
"""

import argparse
import itertools
import json
import logging
import multiprocessing
import os
import re
import sys
from concurrent.futures import ProcessPoolExecutor
from functools import partial
from typing import Any

import torch
import triton
from triton.backends.compiler import GPUTarget

from mhc_transformers.kernels import Norm, Parameters, decoding
from mhc_transformers.kernels.fused import builds
from mhc_transformers.kernels.gated import GatedParameters, read_gated_streams
from mhc_transformers.kernels.spec import PAPER, SINGLE_PASS, Variant, logit_count
from mhc_transformers.kernels.triton_streams import TritonStreams
from tools.ptxrun.driver import Gpu

from .timing import header, row

TARGETS = {  # with the KiB of shared memory for one program
    "sm_80": (GPUTarget("cuda", 80, 32), 163),
    "sm_89": (GPUTarget("cuda", 89, 32), 99),
    "sm_90": (GPUTarget("cuda", 90, 32), 227),
    "sm_100": (GPUTarget("cuda", 100, 32), 227),
    "sm_120": (GPUTarget("cuda", 120, 32), 99),
    "gfx942": (GPUTarget("hip", "gfx942", 64), 64),
}
DTYPES = ["bfloat16", "float16", "float32", "float32+bfloat16", "bfloat16+float32"]
VARIANTS = {"paper": PAPER, "single-pass": SINGLE_PASS, "deepseek-v4": Variant(eps=1e-6).encoded(), "gated": PAPER}


class AbsentGPU(Gpu):
    """Compiles and loads kernels under a device's limits, and launches nothing."""

    def __init__(self, name: str) -> None:
        super().__init__("sm_90")
        self.name, (self.architecture, kibibytes) = name, TARGETS[name]
        self.device = self.device._replace(shared=kibibytes << 10)
        self.launcher_cls = lambda *_: lambda *_: None

    def get_current_target(self) -> GPUTarget:
        return self.architecture

    def get_current_device(self) -> str:
        return self.name

    def get_device_properties(self, device: Any) -> dict[str, int]:
        return super().get_device_properties(device) | {"warpSize": self.architecture.warp_size}

    def load_binary(self, name: str, binary: bytes, shared: int, device: Any) -> tuple:
        if self.architecture.backend == "cuda":
            return super().load_binary(name, binary, shared, device)
        registers, stack = (amd_number(binary, key) for key in (b".vgpr_count", b".private_segment_fixed_size"))
        return name, name, registers, stack // 4, 1024


def amd_number(binary: bytes, key: bytes) -> int:
    """An AMD binary's metadata is MessagePack: a small number is one byte, and a larger one follows its length."""
    first, *rest = binary.partition(key)[2][:5]
    return first if first < 0x80 else int.from_bytes(bytes(rest[: 1 << first - 0xCC]))


def exercise(tokens: int, hidden: int, dtypes: list[torch.dtype], args: argparse.Namespace) -> None:
    """Forward and backward, from stored and from broadcast streams. A depth of 3 reaches every variant."""

    def empty(*shape: int, dtype: torch.dtype = torch.float32) -> torch.Tensor:
        return torch.empty(shape, dtype=dtype, device="meta", requires_grad=True)

    n, k = args.hc_mult, logit_count(args.hc_mult, args.hc_mixing)
    variant = VARIANTS[args.variant]
    parameters = Parameters(empty(k, n * hidden), empty(k), empty(3), args.hc_mixing, 20, variant)
    norm = None if args.no_norm else Norm(empty(hidden, dtype=dtypes[0]), 1e-6, 0.0, dtypes[0])
    if args.variant == "gated":
        width, rank = n * hidden, hidden // 8
        gated = GatedParameters(empty(width), empty(rank, width), empty(width, rank), empty(n, width), 1e-6, 2.0)

    def read_streams(streams: TritonStreams) -> tuple:
        if args.variant == "gated":
            return read_gated_streams(streams, gated, norm, dtypes[-1])
        return streams.read(parameters, norm)

    for stored in (n,) if args.stored_only else (n, 1):
        streams = TritonStreams.of(empty(tokens, stored, hidden, dtype=dtypes[0]).expand(-1, n, -1))
        for _ in range(args.depth):
            h, streams = read_streams(streams)
            streams = streams + h.to(dtypes[-1])
            streams.tensor().sum().backward(retain_graph=True)
            if streams.single_pass:
                streams.collapse().sum().backward(retain_graph=True)
        with torch.no_grad():  # decoding
            streams = TritonStreams.of(empty(min(tokens, 99), stored, hidden, dtype=dtypes[0]).expand(-1, n, -1))
            for _ in range(args.depth if args.decoding else 0):
                h, streams = read_streams(streams)
                streams = streams + h.to(dtypes[-1])


def describe(build: builds.Build) -> dict[str, Any]:
    binary, ptx = build.binary, build.binary.asm.get("ptx", "")
    return {
        "kernel": build.name,
        "tile": "×".join(str(build.tile[size]) for size in ("BT", "BC") if size in build.tile),
        "shared": binary.metadata.shared,
        "registers": binary.n_regs,
        "spills": binary.n_spills,
        "wide_loads": len(re.findall(r"ld\.global\S*\.v4\.b32|cp\.async\.cg\.shared\.global.*0x10", ptx)),
        "narrow_loads": len(re.findall(r"ld\.global\S*\.b16", ptx)),
        "atomics": len(re.findall(r"\b(?:atom|red)\.global", ptx)),
    }


def build_all(args: argparse.Namespace, case: tuple[str, str, int]) -> list[dict[str, Any]] | str:
    """The builds of one target, dtype and width, or why there are none."""
    target, dtypes, hidden = case
    logging.getLogger("mhc_transformers").setLevel(logging.ERROR)
    triton.runtime.driver.set_active(AbsentGPU(target))
    builds.builds.clear()
    decoding.eager_states.clear()
    counts = set()
    try:
        for tokens in (8192, 1, 17):
            args.decoding = TARGETS[target][0].backend == "cuda"
            exercise(tokens, hidden, [getattr(torch, name) for name in dtypes.split("+")], args)
            counts.add(len(builds.builds))
    except Exception as error:  # whatever the compiler raises is this case's result
        return f"{error!r:.1000}"
    return list(map(describe, builds.builds.values())) if len(counts) == 1 else "a new token count recompiles"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--target", nargs="+", choices=TARGETS, default=list(TARGETS))
    parser.add_argument("--dtypes", nargs="+", default=DTYPES, help="the streams', and after a + y's if it differs")
    parser.add_argument("--hidden", nargs="+", type=int, default=[4096])
    parser.add_argument("--hc-mult", type=int, default=4)
    parser.add_argument("--hc-mixing", help="default: birkhoff, and sinkhorn for deepseek-v4")
    parser.add_argument("--variant", choices=VARIANTS, default="paper")
    parser.add_argument("--depth", type=int, default=3)
    parser.add_argument("--no-norm", action="store_true")
    parser.add_argument("--stored-only", action="store_true", help="leave out the variants for broadcast streams")
    parser.add_argument("--jobs", type=int, default=os.cpu_count())
    parser.add_argument("--json", action="store_true", help="a line with every build, for each case")
    args = parser.parse_args()
    args.hc_mixing = args.hc_mixing or ("sinkhorn" if args.variant == "deepseek-v4" else "birkhoff")

    cases, failed = list(itertools.product(args.target, args.dtypes, args.hidden)), False
    if not args.json:
        header("Triton", "Target", "Dtypes", "Hidden", "Builds", "Most shared bytes", "Spilled words", "Backward tiles")
    with ProcessPoolExecutor(min(args.jobs, len(cases)), multiprocessing.get_context("spawn")) as pool:
        for case, found in zip(cases, pool.map(partial(build_all, args), cases), strict=True):
            if isinstance(found, str):
                failed = True
                row([triton.__version__, *case, f"failed: {found}"])
            elif args.json:
                print(json.dumps(found))
            else:
                spills = ", ".join(f"{each['kernel']} {each['spills']}" for each in found if each["spills"])
                tiles = ", ".join(
                    sorted({each["tile"] for each in found if each["kernel"].endswith("streams_backward")})
                )
                row([triton.__version__, *case, len(found), max(each["shared"] for each in found), spills or 0, tiles])
    sys.exit(failed)


if __name__ == "__main__":
    main()
