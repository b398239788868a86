"""Whether the setting that won the study on prose also beats `pretrain`'s defaults on code, in a longer run."""

from dataclasses import replace

from mhc_transformers.training.pretrain import compute_default_learning_rate

from .defaults import setting as setting
from .ledger import Ledger
from .runs import Run
from .tables import table

STUDY_EMBEDDING_STD = 0.033


def study(ledger: Ledger, base: Run) -> list[str]:
    rows = []
    for width in (base.width, 2 * base.width):
        rate = compute_default_learning_rate(width, base.batch * base.length)
        default = replace(base, width=width, learning_rate=rate)
        smaller = replace(default, embedding_std=STUDY_EMBEDDING_STD)
        results = ledger.results([default, smaller, replace(smaller, learning_rate=2 * rate)])
        rows.append([width, *(f"{result['loss']:.3f}" for result in results)])
    return [table(["Width", "Defaults", f"Embeddings of {STUDY_EMBEDDING_STD}", "And twice the rate"], rows)]
