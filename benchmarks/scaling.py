"""Counts for one rank of a sharded model, on a process group that moves no data.

TRITON_INTERPRET=1 python -m benchmarks.scaling
"""

import argparse
import gc
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any
from unittest import mock

import torch
from torch import Tensor, distributed, nn
from torch.distributed.fsdp import MixedPrecisionPolicy, fully_shard
from torch.testing._internal.distributed.fake_pg import FakeStore
from torch.utils._python_dispatch import TorchDispatchMode, _disable_current_modes

from mhc_transformers import Connection, apply_sequence_parallel, convert

from .timing import header, row
from .tiny import Hollow, replace_sublayers, tiny_model
from .traffic import TOKENS, Allocations, Meter, hollow_model

RANK_COUNTS = (1, 2, 4, 8)
COLLECTIVES = {"allgather": "all-gather", "reduce_scatter": "reduce-scatter", "allreduce": "all-reduce"}


@contextmanager
def create_fake_mesh(rank_count: int) -> Iterator[Any]:
    distributed.init_process_group("fake", store=FakeStore(), rank=0, world_size=rank_count)
    try:
        yield distributed.init_device_mesh("cpu", (rank_count,))
    finally:
        distributed.destroy_process_group()


def get_collective_name(operator_name: str) -> str | None:
    return next((name for part, name in COLLECTIVES.items() if part in operator_name), None)


class UncountedProduct(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor) -> Tensor:
        output = torch.empty_like(x)
        with _disable_current_modes():
            return output.fill_(1)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> Tensor:
        return grad


class RowwiseSublayer(Hollow):
    """It has only the projection that a Llama's plan makes row-wise."""

    def __init__(self, outputs: int) -> None:
        super().__init__(outputs)
        self.add_module("o_proj" if outputs > 1 else "down_proj", nn.Linear(max(RANK_COUNTS), 1, bias=False))

    def forward(self, hidden_states: Tensor, **_: Any) -> Any:
        return self.returned(next(self.children())(hidden_states))


def count_rank_bytes(hidden: int, layer_count: int, token_count: int, rank_count: int) -> Tensor:
    """Return the bytes that a rank moves outside the sublayers and the collectives, and those that it saves."""
    with create_fake_mesh(rank_count) as mesh:
        model = hollow_model(hidden, layer_count)
        replace_sublayers(model, RowwiseSublayer)
        model = apply_sequence_parallel(model, mesh) if rank_count > 1 else model
        x, meter = torch.randn(1, token_count, hidden, dtype=torch.bfloat16, requires_grad=True), Meter()
        with mock.patch.object(nn.functional, "linear", lambda x, *_: UncountedProduct.apply(x)), meter.counting():
            with Allocations() as allocations:
                output = model(inputs_embeds=x, use_cache=False).last_hidden_state
            gc.collect()
            saved = allocations.alive()
            output.backward(x.detach())
    return torch.tensor([sum(size for name, size in meter.moved.items() if not get_collective_name(name)), saved])


def compute_rank_share(hidden: int, layer_count: int, token_count: int, rank_count: int) -> Tensor:
    """Models of two and three layers are counted. Each further layer adds what the third does."""
    two, three = (count_rank_bytes(hidden, depth, token_count, rank_count) for depth in (2, 3))
    return (two + (layer_count - 2) * (three - two)) / (2 * hidden * token_count * 2 * layer_count)


class CollectiveLog(TorchDispatchMode):
    def __init__(self) -> None:
        super().__init__()
        self.events: list[str] = []

    def __torch_dispatch__(self, func: Any, types: tuple, args: tuple = (), kwargs: dict | None = None) -> Any:
        self.events += filter(None, [get_collective_name(str(func))])
        return func(*args, **(kwargs or {}))


def trace_fsdp_step(model: Any, shards_connections: bool = False) -> list[str]:
    """Return FSDP2's collectives in one step, between the forward and the backward pass of each MLP."""
    log, ids = CollectiveLog(), torch.arange(3)[None]

    def record_passes(module: nn.Module, args: tuple, output: Tensor) -> None:
        log.events.append("forward")
        output.register_hook(lambda _: log.events.append("backward"))

    with create_fake_mesh(2) as mesh:
        connections = [module for module in model.modules() if isinstance(module, Connection)] * shards_connections
        for module in (*connections, *model.model.layers, model):
            fully_shard(module, mesh=mesh, mp_policy=MixedPrecisionPolicy(torch.bfloat16))
        for layer in model.model.layers:
            layer.mlp.register_forward_hook(record_passes)
        with log:
            model.train()(ids, labels=ids, use_cache=False).loss.backward()
    return log.events


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--hidden", type=int, default=256)
    parser.add_argument("--layers", type=int, default=32)
    args = parser.parse_args()
    header("Ranks", "Moved, C", "Times N, over one process", "Saved, C", "Times N, over one process")
    shares = [compute_rank_share(args.hidden, args.layers, TOKENS * max(RANK_COUNTS), count) for count in RANK_COUNTS]
    for count, share in zip(RANK_COUNTS, shares, strict=True):
        row([count, *torch.stack([share, count * share / shares[0]], 1).flatten().tolist()])
    header("4 layers under FSDP2", "All-gathers", "Reduce-scatters", "In the source's order")
    expected = trace_fsdp_step(tiny_model())
    for name, events in {
        "Source": expected,
        "Converted": trace_fsdp_step(convert(tiny_model(), hc_backend="triton")),
        "Converted, a group for each connection": trace_fsdp_step(convert(tiny_model(), hc_backend="triton"), True),
    }.items():
        row([name, events.count("all-gather"), events.count("reduce-scatter"), events == expected])


if __name__ == "__main__":
    main()
