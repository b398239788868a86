"""mhc-transformers' kernels against its float64 oracle, forward and backward, for each case on standard input.

    echo "sm_90 hidden=576 tokens=1,17,130 dtype=bfloat16" | PYTHONPATH=tests python -m tools.ptxrun.mhc_cases

Beside each relative error is that of the PyTorch backend on the same inputs. `Case` lists the keys.
"""

import copy
import itertools
import sys
from collections.abc import Iterator
from typing import Any, NamedTuple
from unittest import mock

import oracle
import torch
import triton

from . import Fault, install, mhc


class Case(NamedTuple):
    hidden: int = 576
    tokens: int = 17
    dtype: str = "bfloat16"
    y: str = ""  # the sublayers' dtype, if it is not the streams'
    n: int = 4
    mixing: str = "birkhoff"
    norm: str = "llama"
    depth: int = 3  # 3 reads through 0, 1 and 2 pending writes; 2 and 4 also store through 2
    shared: int = 0  # 1 starts from broadcast streams
    processors: int = 0  # fewer than the target has make the same builds loop more often, around their pipelines
    spread: int = 1  # of the logits


def cases(words: list[str]) -> Iterator[Case]:
    options = dict(word.split("=") for word in words)
    for values in itertools.product(*(text.split(",") for text in options.values())):
        yield Case(**{key: int(v) if v.isdigit() else v for key, v in zip(options, values, strict=True)})


def poisoned(allocate: Any) -> Any:
    return lambda *args, **kwargs: allocate(*args, **kwargs).fill_(float("nan"))


def compare(case: Case) -> tuple[bool, str]:
    dtype, y_dtype = getattr(torch, case.dtype), getattr(torch, case.y or case.dtype)
    errors, expected = [], {}
    for backend in ("triton", "torch"):
        torch.manual_seed(0)
        settings = {"hc_mult": case.n, "hc_mixing": case.mixing, "hc_backend": backend, "spread": case.spread}
        norm = None if case.norm == "none" else case.norm
        stack = oracle.Stack(case.hidden, case.depth, norm, dtype, y_dtype, **settings)
        x = torch.randn(case.tokens, 1 if case.shared else case.n, case.hidden).to(dtype).expand(-1, case.n, -1)
        dout, wide = torch.randn(x.shape).to(dtype), copy.deepcopy(stack).double()
        expected = expected or oracle.gradients(wide.oracle, wide, x.double(), dout)
        with (
            mock.patch.object(torch.Tensor, "new_empty", poisoned(torch.Tensor.new_empty)),
            mock.patch.object(torch, "empty_like", poisoned(torch.empty_like)),
        ):
            found = oracle.gradients(stack, stack, x, dout)
        errors.append({name: oracle.error(found[name], expected[name]) for name in expected})
    tolerance = max(oracle.TOLERANCE[dtype], oracle.TOLERANCE[y_dtype])
    passed = all(e < tolerance * (4 if "scale" in name else 1) for name, e in errors[0].items())
    columns = []
    for kind in dict.fromkeys(map(family, expected)):
        ours, theirs = (torch.tensor([e for name, e in each.items() if family(name) == kind]).max() for each in errors)
        columns.append(f"{kind} {ours:.1e}/{theirs:.1e}")
    return passed, "  ".join(columns)


def family(name: str) -> str:
    return "norm" if name.startswith("norms") else name.rpartition(".")[2]


def main() -> None:
    failures = 0
    for target, *words in filter(None, map(str.split, sys.stdin)):
        for case in cases(words):
            gpu = install(target)
            gpu.device = gpu.device._replace(processors=case.processors or gpu.device.processors)
            mhc.admit_cpu_tensors()
            try:
                passed, text = compare(case)
            except (Fault, triton.OutOfResources) as fault:
                passed, text = False, f"{type(fault).__name__}: {fault}"
            failures += not passed
            name = " ".join(f"{key}={getattr(case, key)}" for key in (word.split("=")[0] for word in words))
            undefined = sorted({run.name for run in gpu.launches if run.traffic["harmless_undefined_reads"]})
            notes = f"{len(gpu.launches)} launches" + f", harmless undefined reads in {undefined}" * bool(undefined)
            print(f"{'ok  ' if passed else 'FAIL'} {target} {name}: {text}  ({notes})", flush=True)
    sys.exit(bool(failures))


if __name__ == "__main__":
    main()
