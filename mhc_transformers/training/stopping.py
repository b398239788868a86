"""Teaching a base model to stop at a chat template's end of a turn, which it has never seen."""

from dataclasses import dataclass
from typing import Any

import numpy
import torch

from ..data.windows import Windows


@torch.no_grad()
def has_untrained_rows(model: Any, tokens: list[int]) -> bool:
    """Whether any of their rows in the head is about zero, or about another's. Pretraining leaves unused rows so."""
    head = model.get_output_embeddings().weight
    norms = torch.cat([rows.float().norm(dim=1) for rows in head.split(4096)])
    for token in tokens:
        cosines = (head @ head[token]).float() / (norms * norms[token])
        if norms[token] < 0.01 * norms.median() or (cosines > 0.99).sum() > 1:
            return True
    return False


def find_trainable_tokens(
    model: Any, tokenizer: Any, windows: Windows, known: list[int]
) -> dict[str, list[int]] | None:
    """LoRA's `trainable_token_indices`: the rows of the template's control tokens, if its stop token is new."""
    if not windows.stops or ({*windows.stops} <= {*known} and not has_untrained_rows(model, windows.stops)):
        return None
    added = numpy.array([*tokenizer.added_tokens_decoder])
    seen = numpy.concatenate([windows[number]["input_ids"] for number in range(min(len(windows), 1000))])
    tokens = sorted({*windows.stops, *numpy.intersect1d(added, seen).tolist()})
    tables = model.get_input_embeddings(), model.get_output_embeddings()
    tables = tables[: 1 if tables[0].weight is tables[1].weight else 2]  # PEFT follows a tie by itself
    return {name: tokens for name, module in model.named_modules() if module in tables}


@dataclass(frozen=True)
class AppendEosDataset:
    """Windows in which the end token follows a new stop token.

    An adapter is loaded with its base's generation config, so it can stop only at a token that the base stops at.
    """

    windows: Windows
    new_stops: list[int]
    end: int
    length: int

    def __len__(self) -> int:
        return len(self.windows)

    def __getitem__(self, number: int) -> dict[str, numpy.ndarray]:
        window = self.windows[number]
        if window["labels"][-1] in self.new_stops and len(window["labels"]) < self.length:
            return {key: numpy.append(values, self.end) for key, values in window.items()}
        return window
