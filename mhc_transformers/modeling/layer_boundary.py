"""Streams with their writes still pending, passed between layers that are checkpointed or sharded.

Storing the streams at the end of each layer would move a seventh more bytes. It would also make a checkpoint repeat the
layer's last matrix product, which the plain model's backward skips.
"""

from abc import ABC, abstractmethod
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from ..kernels.triton_streams import TritonStreams
from .recomputation import RecomputationRecord, StreamRecomputer


class OpaqueState:
    """What FSDP must not cast, and a checkpoint must not keep."""

    def __init__(self, streams: TritonStreams, recomputer: StreamRecomputer | None) -> None:
        self.kind, self.spec, self.writes = type(streams), streams.spec, streams.writes
        self.saved: Tensor | RecomputationRecord = streams.x if recomputer is None else recomputer.pack(streams.x)
        self.decode_state = streams.decode_state
        self.forward_streams: Tensor | None = streams.x  # until the next layer has taken them

    def get_stored_streams(self) -> Tensor:
        """Streams that the backward rebuilds stay in their record, until the layer that stored them takes them."""
        x, self.forward_streams = self.forward_streams, None
        if x is not None:
            return x
        return self.saved.build() if isinstance(self.saved, RecomputationRecord) else self.saved


class BoundaryState(ABC):
    """A dataclass, in which FSDP and checkpointing find the tensors at which a layer's backward starts and ends."""

    @abstractmethod
    def streams(self) -> Any:
        """Return the `ResidualState`."""

    def __getitem__(self, tokens: Any) -> Tensor:
        return self.streams()[tokens]


@dataclass
class SplitBoundaryState(BoundaryState):
    """What `ResidualState.split_tensors` returns."""

    tensors: tuple[Tensor, ...]
    restore_state: Callable[..., Any]

    def streams(self) -> Any:
        return self.restore_state(*self.tensors)

    @property
    def shape(self) -> torch.Size:
        return self.streams().shape

    @property
    def dtype(self) -> torch.dtype:
        return self.streams().dtype


@dataclass
class LayerBoundaryState(BoundaryState):
    """`TritonStreams` with their pending writes, of which only the last output `y` is visible."""

    grad_anchor: Tensor
    y: Tensor
    hidden: OpaqueState

    @classmethod
    def of(cls, streams: TritonStreams, recomputer: StreamRecomputer | None) -> "LayerBoundaryState":
        y = streams.writes[-2]
        # FSDP warns of an output that is a view, in case it is edited in place. This one never is.
        return cls(streams.grad_anchor, torch.ops.aten._unsafe_view(y, y.shape), OpaqueState(streams, recomputer))

    def streams(self) -> TritonStreams:
        hidden = self.hidden
        writes = (*hidden.writes[:-2], self.y, hidden.writes[-1])
        return hidden.kind(
            hidden.get_stored_streams(), self.grad_anchor, writes, None, hidden.spec, hidden.decode_state
        )

    @property
    def shape(self) -> torch.Size:
        return self.grad_anchor.shape

    @property
    def dtype(self) -> torch.dtype:
        return self.grad_anchor.dtype


for state_class in (SplitBoundaryState, LayerBoundaryState):
    torch.export.register_dataclass(state_class, serialized_type_name=f"mhc_transformers.{state_class.__name__}")
