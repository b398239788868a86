"""The connection alone, beside its peers, per sublayer.

    python -m benchmarks.connection [--toy]

On a GPU: the Triton backend in bfloat16, with the norm. Exits with 1 if a peer did not run.
On a CPU: the PyTorch backend in float32, eager and compiled, without a norm.
`--toy` runs the GPU's contenders at tiny sizes, under TRITON_INTERPRET=1 if need be, to show that the script works.
"""

import argparse
import math
import sys
from collections.abc import Callable

import torch

from . import peers
from .timing import DEVICE, describe_hardware, header, kernel_seconds, race, reserve_device, row

GPU_SHAPES = [(8192, 768), (8192, 2048), (8192, 4096), (8192, 7168)]
TOY_SHAPES = [(33, 64)]
OURS = {"ours": {}, "ours, single-pass": {"hc_single_pass": True}}
CPU_SHAPES = [(1, 576), (1, 4096), (16, 576), (131, 896), (512, 576), (1021, 2560), (2048, 2048)]


def gpu_contenders(x: torch.Tensor, depth: int, names: list[str], missing: list[str]) -> dict:
    """A peer that does not run is added to `missing`, and the others still race."""

    def entry(cls: type[peers.Stack], has_ligers_norm: bool = False, **settings: object) -> Callable[[], object]:
        # A whole stack of the eager module would take most of the GPU's memory, so it runs two at a time.
        own = 2 if cls is peers.DeepSeek else depth
        stack = cls(x.shape[-1], own, x.dtype, **settings)
        run = peers.step((peers.replace_norms_with_ligers(stack) if has_ligers_norm else stack).to(DEVICE), x, True)
        run()
        torch.cuda.empty_cache()
        return run if own == depth else lambda: [run() and None for _ in range(depth // own)]

    found = {}
    for name in names:
        if name in OURS:
            found[name] = entry(peers.Stack, hc_backend="triton", **OURS[name])
            continue
        try:
            found[name] = entry(peers.PEERS[name])
            if not issubclass(peers.PEERS[name], peers.DeepSeek):
                found[f"{name}, Liger's norm"] = entry(peers.PEERS[name], True)
        except Exception as error:
            missing.append(f"{name} did not run at {list(x.shape)}: {error!r:.600}")
    return found


def cpu_contenders(x: torch.Tensor, depth: int, backward: bool, compiled: bool) -> dict:
    def entry(cls: type[peers.Stack], compiled: bool = False, **settings: str) -> object:
        return peers.step(cls(x.shape[-1], depth, x.dtype, norm=False, **settings), x, backward, compiled)

    found = {"ours": entry(peers.Stack), "ours, identity": entry(peers.Stack, hc_mixing="identity")}
    return (
        found
        | ({"ours, compiled": entry(peers.Stack, True)} if compiled else {})
        | {"DeepSeek-V4": entry(peers.DeepSeek)}
    )


def speedup(times: dict[str, float], name: str) -> str:
    fastest = min((time for peer, time in times.items() if not peer.startswith("ours")), default=math.nan)
    return f"{fastest / times[name]:.2f}x"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--toy", action="store_true")
    parser.add_argument("--no-compile", action="store_true", help="on a CPU, leave out torch.compile")
    parser.add_argument("--only", nargs="+", choices=[*OURS, *peers.PEERS], help="the kernels' contenders")
    parser.add_argument("--shape", nargs=2, type=int, action="append", metavar=("TOKENS", "HIDDEN"))
    parser.add_argument("--depth", type=int, help="sublayers, an even number (default: 16 on a GPU, else 2)")
    args = parser.parse_args()
    kernels = DEVICE == "cuda" or args.toy
    shapes = args.shape or (TOY_SHAPES if args.toy else GPU_SHAPES if kernels else CPU_SHAPES)
    dtype = torch.bfloat16 if DEVICE == "cuda" else torch.float16 if kernels else torch.float32
    depth = args.depth or (16 if DEVICE == "cuda" and not args.toy else 2)
    names = args.only or [*OURS, *(["DeepSeek-V4"] if args.toy else peers.PEERS)]
    missing: list[str] = []
    on_gpu = ["Kernels alone, ms", "Against the fastest peer"] if DEVICE == "cuda" else []
    print(f"{describe_hardware()}; {dtype}; {depth} sublayers")
    header("Tokens", "Hidden", "Pass", "Implementation", "ms", "Against the fastest peer", *on_gpu)
    for tokens, hidden in shapes:
        torch.compiler.reset()
        backward = kernels or tokens > 1
        x = torch.randn(1, tokens, peers.N, hidden, dtype=dtype, device=DEVICE)
        if kernels:
            contenders = gpu_contenders(x, depth, names, missing)
        else:
            contenders = cpu_contenders(x, depth, backward, not args.no_compile)
        with reserve_device():
            peers.clear_tuning()
            clocks = [race(contenders, rounds=1 if args.toy else 7)]
            clocks += [{name: kernel_seconds(run) for name, run in contenders.items()}] if on_gpu else []
        for name in contenders:
            cells = [cell for times in clocks for cell in (times[name] / depth * 1e3, speedup(times, name))]
            row([tokens, hidden, "forward + backward" if backward else "forward", name, *cells])
    sys.exit("\n".join(missing) or None)


if __name__ == "__main__":
    main()
