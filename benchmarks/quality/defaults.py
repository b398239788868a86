"""How `pretrain`'s defaults fare at other widths and batches, beside the settings that a user would try next."""

import sysconfig
from dataclasses import replace
from pathlib import Path

from mhc_transformers.training.initialization import EMBEDDING_STD
from mhc_transformers.training.pretrain import compute_default_learning_rate

from .ledger import Ledger
from .runs import Run
from .tables import table


def setting(data: Path | None) -> Run:
    """By default the data is the standard library's top-level modules."""
    return Run(data or Path(sysconfig.get_path("stdlib")), 600, 16, 128, layers=4, embedding_std=EMBEDDING_STD)


def study(ledger: Ledger, base: Run) -> list[str]:
    """Sizes are multiples of the base's width and batch. The larger batch tries only the rate."""
    rows = []
    for wider, larger in ((1, 1), (2, 1), (4, 1), (2, 4)):
        width, batch = wider * base.width, larger * base.batch
        rate = compute_default_learning_rate(width, batch * base.length)
        run = replace(base, width=width, batch=batch, learning_rate=rate)
        runs = {
            "Plain": run,
            "Half the rate": replace(run, learning_rate=rate / 2),
            "Twice the rate": replace(run, learning_rate=rate * 2),
            "Embeddings of 0.02": replace(run, embedding_std=0.02),
            "With mHC": replace(run, mixing="birkhoff"),
        }
        losses = [f"{found['loss']:.3f}" for found in ledger.results([*runs.values()][: 5 if larger == 1 else 3])]
        rows.append([width, batch * base.length, rate, *losses, *[""] * (len(runs) - len(losses))])
    return [table(["Width", "Tokens in a step", "Rate", *runs], rows)]
