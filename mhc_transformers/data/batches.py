"""Windows as a model's inputs: padded, or packed."""

from bisect import bisect_left, insort
from collections.abc import Iterable, Sequence
from typing import Any

import numpy
import torch

from .layouts import IGNORED

Example = dict[str, numpy.ndarray]


def pad_rows(rows: Iterable[numpy.ndarray], value: int) -> torch.Tensor:
    return torch.nn.utils.rnn.pad_sequence(list(map(torch.as_tensor, rows)), batch_first=True, padding_value=value)


def collate_examples(batch: list[Example]) -> dict[str, Any]:
    """Pad on the right. The padding is unscored and nothing attends to it, so any id serves."""
    inputs: dict[str, Any] = {
        key: pad_rows((e[key] for e in batch), IGNORED if key == "labels" else 0) for key in batch[0]
    }
    if "position_ids" in inputs:  # Transformers tells rows apart by their positions, if there is no mask and no cache
        return inputs | {"use_cache": False}
    return inputs | {"attention_mask": pad_rows((numpy.ones_like(example["input_ids"]) for example in batch), 0)}


def compute_token_losses(outputs: torch.Tensor | tuple, labels: torch.Tensor) -> torch.Tensor:
    """The negative log-likelihood of each label after the first, [B, T − 1]."""
    logits = next(t for t in (outputs if isinstance(outputs, tuple) else (outputs,)) if getattr(t, "ndim", 0) == 3)
    targets = labels[:, 1 : logits.shape[1]].to(logits.device)  # Trainer may have padded the labels further
    rows = zip(logits, targets, strict=True)
    return torch.stack([torch.nn.functional.cross_entropy(row[:-1].float(), t, reduction="none") for row, t in rows])


def concatenate_examples(examples: Sequence[Example]) -> Example:
    return {key: numpy.concatenate([example[key] for example in examples]) for key in examples[0]}


def collate_flat(batch: list[Example]) -> dict[str, Any]:
    """FlashAttention tells packed rows apart only in a batch of one."""
    return collate_examples([concatenate_examples(batch)] if "position_ids" in batch[0] else batch)


class PackedDataset:
    """Whole windows side by side in packs of at most `length`, by best-fit decreasing. Each counts positions from 0."""

    def __init__(self, windows: Any, lengths: numpy.ndarray, length: int) -> None:
        self.windows, self.packs = windows, list[list[int]]()
        rooms: list[int] = []  # the distinct amounts of room left, in order
        packs_with: dict[int, list[list[int]]] = {}
        for number in numpy.argsort(-lengths, kind="stable").tolist():
            size = int(lengths[number])
            if (at := bisect_left(rooms, size)) == len(rooms):
                room, pack = length, list[int]()
                self.packs.append(pack)
            else:
                room, pack = rooms[at], packs_with[rooms[at]].pop()
                if not packs_with[room]:
                    del rooms[at]
            pack.append(number)
            if not packs_with.setdefault(room - size, []):
                insort(rooms, room - size)
            packs_with[room - size].append(pack)

    def __len__(self) -> int:
        return len(self.packs)

    def __getitem__(self, number: int) -> Example:
        examples = [self.windows[index] for index in self.packs[number]]
        return concatenate_examples(
            [example | {"position_ids": numpy.arange(len(example["labels"]))} for example in examples]
        )
