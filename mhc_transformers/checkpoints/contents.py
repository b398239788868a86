"""A checkpoint's tensors, unread, beside a model without weights that says what each is for."""

from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any, NamedTuple

import torch
from torch import Tensor

from .source import silence_load_report
from .tensors import LazyTensor, get_tensor_bytes, open_weights
from .weights import list_weight_files


def load_names(source: object, model_class: Any, config: Any, tensors: dict[str, LazyTensor]) -> tuple[Any, dict]:
    """Load the tensors' names and shapes into a model on the meta device. Returns it, and Transformers' report."""
    with silence_load_report(source):
        return model_class.from_pretrained(
            None,
            config=config,
            state_dict={name: stored.meta for name, stored in tensors.items()},
            device_map="meta",
            use_kernels=False,
            output_loading_info=True,
            ignore_mismatched_sizes=True,
        )


def read_tensor(stored: LazyTensor) -> Tensor:
    data, done = torch.empty(stored.meta.nbytes, dtype=torch.uint8), 0
    for piece in stored.pieces():
        data.numpy().data[done : (done := done + len(piece))] = piece
    return data.view(stored.meta.dtype).view(stored.meta.shape)


def create_lazy_tensor(shape: Any, dtype: torch.dtype, compute: Callable[[], Tensor]) -> LazyTensor:
    def pieces() -> Iterator[memoryview]:
        yield get_tensor_bytes(compute().to(dtype))

    return LazyTensor(torch.empty(shape, dtype=dtype, device="meta"), pieces)


def cast_lazy_tensor(stored: LazyTensor, dtype: torch.dtype) -> LazyTensor:
    return (
        stored
        if stored.meta.dtype == dtype
        else create_lazy_tensor(stored.meta.shape, dtype, lambda: read_tensor(stored))
    )


class CheckpointTensors(NamedTuple):
    shards: list[dict[str, LazyTensor]]

    @classmethod
    def of(cls, directory: Path) -> "CheckpointTensors":
        return cls([open_weights(path) for path in list_weight_files(directory)])

    @property
    def tensors(self) -> dict[str, LazyTensor]:
        return {name: stored for shard in self.shards for name, stored in shard.items()}

    def replace_tensors(self, changes: dict[str, LazyTensor | None]) -> "CheckpointTensors":
        """None removes a tensor. New ones go to the last file."""
        *first, last = self.shards
        shards: list[Any] = [*first, dict.fromkeys(sorted(changes.keys() - self.tensors.keys())) | last]
        chosen = ({name: changes.get(name, stored) for name, stored in shard.items()} for shard in shards)
        return CheckpointTensors(
            [kept for shard in chosen if (kept := {n: t for n, t in shard.items() if t is not None})]
        )
