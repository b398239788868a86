"""Batch invariance: a token's result has the same bits in every batch, with gradients or without."""

import os
from collections.abc import Callable
from functools import cache
from typing import Any

import torch
from torch import Tensor

BLOCK_TOKENS = 32


@cache
def read_environment_flag() -> bool:
    """This is vLLM's own switch, so that one variable covers a rollout and its training step."""
    return os.environ.get("VLLM_BATCH_INVARIANT") == "1"


@torch.compiler.assume_constant_result
def is_batch_invariant() -> bool:
    return read_environment_flag()


def needs_fixed_order() -> bool:
    """Return whether eager PyTorch must avoid BLAS, whose result for a row depends on the row's position."""
    return is_batch_invariant() and not torch.compiler.is_compiling()


def apply_to_tokens(function: Callable, token_indices: tuple[int, ...], *args: Any) -> Any:
    """Return `function(*args)`, which under batch invariance is computed on equal blocks of tokens.

    Eager PyTorch picks its order of summation by the tensors' shapes.

    Args:
        token_indices: Those of the `args` that are None or have a token on their first axis, as all results must.
    """
    if not needs_fixed_order():
        return function(*args)
    token_count = len(args[0])
    blocks = {
        index: torch.nn.functional.pad(args[index], (0, 0, 0, 0, 0, -token_count % BLOCK_TOKENS)).split(BLOCK_TOKENS)
        for index in token_indices
        if args[index] is not None
    }
    results = [
        function(*(blocks[index][block] if index in blocks else arg for index, arg in enumerate(args)))
        for block in range(len(blocks[0]))
    ]

    def join_blocks(parts: Any) -> Tensor | None:
        return torch.cat(parts)[:token_count] if isinstance(parts[0], Tensor) else None

    return join_blocks(results) if isinstance(results[0], Tensor) else [*map(join_blocks, zip(*results, strict=True))]
