"""Peak memory of a training step on a CPU, where PyTorch keeps no statistics."""

import weakref
from pathlib import Path
from typing import Any

import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves
from transformers import AutoModelForCausalLM

STATE_COPIES = 3  # the weights and AdamW's two moments


class AllocationCounter(TorchDispatchMode):
    """Counts the bytes of the storages that operators create, for as long as each exists."""

    def __init__(self) -> None:
        super().__init__()
        self.byte_count = self.peak_byte_count = 0

    def add_bytes(self, byte_count: int) -> None:
        self.byte_count += byte_count
        self.peak_byte_count = max(self.peak_byte_count, self.byte_count)

    def __torch_dispatch__(self, function: Any, types: Any, args: tuple = (), kwargs: dict | None = None) -> Any:
        outputs = function(*args, **kwargs or {})
        inputs, results = (
            {tensor.untyped_storage() for tensor in tree_leaves(tree) if isinstance(tensor, torch.Tensor)}
            for tree in ((args, kwargs), outputs)
        )
        for storage in results - inputs:
            self.add_bytes(storage.nbytes())
            weakref.finalize(storage, self.add_bytes, -storage.nbytes())
        return outputs


def measure_cpu_memory(directory: Path, batch_size: int, length: int) -> float:
    """Return the GiB of the saved model's weights and optimizer state, and of one pass's tensors at their peak."""
    model = AutoModelForCausalLM.from_pretrained(directory).train()
    input_ids = torch.arange(batch_size * length).view(batch_size, length) % model.config.vocab_size
    with AllocationCounter() as counter:
        model(input_ids=input_ids, labels=input_ids, use_cache=False).loss.backward()
    return (counter.peak_byte_count + STATE_COPIES * sum(parameter.nbytes for parameter in model.parameters())) / 2**30
