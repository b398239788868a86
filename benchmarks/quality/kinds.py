"""At `pretrain`'s defaults: mHC with the initial values that its paper publishes, and the adaptive kind's counts."""

from dataclasses import replace
from pathlib import Path

from mhc_transformers.training.pretrain import compute_default_learning_rate

from . import defaults
from .ledger import Ledger
from .runs import Run
from .tables import spread, table

SEEDS = (1, 2, 3)
BASELINE = "mHC"
ARMS: dict[str, dict] = {
    "Plain": {},
    BASELINE: {"mixing": "birkhoff"},
    "mHC, the paper's initial values": {"mixing": "birkhoff", "has_published_values": True},
    "Adaptive": {"settings": (("hc_kind", "adaptive"),)},
}


def setting(data: Path | None) -> Run:
    return replace(defaults.setting(data), split="report")


def study(ledger: Ledger, base: Run) -> list[str]:
    base = replace(base, learning_rate=compute_default_learning_rate(base.width, base.batch * base.length))
    results = {name: ledger.results([replace(base, seed=s, **fields) for s in SEEDS]) for name, fields in ARMS.items()}
    losses = {name: [result["loss"] for result in found] for name, found in results.items()}
    rows = []
    for name, found in results.items():
        differences = [
            "" if name == other else spread([a - b for a, b in zip(losses[name], losses[other], strict=True)], "+")
            for other in ("Plain", BASELINE)
        ]
        counts = [result["mean_stream_count"] for result in found if "mean_stream_count" in result]
        rows.append(
            [name, spread(losses[name]), *differences, f"{found[0]['trainable']:,}", counts and spread(counts) or ""]
        )
    return [table(["Model", "Loss", "Minus plain", f"Minus {BASELINE}", "Parameters", "Mean stream count"], rows)]
