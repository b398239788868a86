"""Whether bfloat16 streams cost any loss. The stack is deep, where a small write can round away."""

from dataclasses import replace
from pathlib import Path

from mhc_transformers.training.pretrain import compute_default_learning_rate

from . import defaults
from .ledger import Ledger
from .runs import Run
from .tables import spread, table

SEEDS = (1, 2, 3)


def setting(data: Path | None) -> Run:
    return replace(defaults.setting(data), layers=24, steps=300, mixing="birkhoff", split="report")


def study(ledger: Ledger, base: Run) -> list[str]:
    base = replace(base, learning_rate=compute_default_learning_rate(base.width, base.batch * base.length))
    runs = [replace(base, stream_dtype=dtype, seed=seed) for seed in SEEDS for dtype in ("auto", "bfloat16")]
    losses = [found["loss"] for found in ledger.results(runs)]
    columns = {"Float32 streams": losses[::2], "Bfloat16 streams": losses[1::2]}
    columns["Difference"] = [narrow - wide for wide, narrow in zip(*columns.values(), strict=True)]
    return [table(list(columns), [map(spread, columns.values())])]
