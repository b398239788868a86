"""Less memory under gradient checkpointing, on the Triton backend.

A checkpoint keeps its layer's input, which is n streams. Those follow from the previous layer's input and two sublayer
outputs, so most layers keep the two outputs, and the backward rebuilds the streams with one kernel each.
"""

from collections.abc import Iterator
from contextlib import contextmanager

import torch
from torch import Tensor

from ..kernels.triton_streams import TritonStreams

MAX_RECOMPUTED_LAYERS = 8  # layers from one kept set of streams to the next


class RecomputationRecord:
    """Streams that were let go: `before`, with its pending writes applied to `start`."""

    def __init__(self, start: "Tensor | RecomputationRecord", before: TritonStreams) -> None:
        self.start, self.kind, self.spec = start, type(before), before.spec
        self.writes = tuple(t.detach() for t in before.writes)
        self.depth: int = start.depth + 1 if isinstance(start, RecomputationRecord) else 1
        self.built: Tensor | None = None

    def build(self) -> Tensor:
        """The streams on the way are kept, since the backward asks for them next."""
        if self.built is None:
            start = self.start.build() if isinstance(self.start, RecomputationRecord) else self.start
            with torch.no_grad():
                self.built = self.kind(start, start, self.writes, None, self.spec).tensor()
        return self.built


def restore_streams(saved: Tensor | RecomputationRecord) -> Tensor:
    if not isinstance(saved, RecomputationRecord):
        return saved
    streams, saved.built = saved.build(), None
    return streams


def saved_tensors_are_hooked() -> bool:
    """Whether something handles the tensors that autograd saves, as activation offloading does."""
    return torch._C._autograd._top_saved_tensors_default_hooks(False) is not None


class StreamRecomputer:
    """Knows how to rebuild the streams that were stored last, during one forward pass."""

    def __init__(self) -> None:
        self.active = False
        self.latest: tuple[Tensor, int, RecomputationRecord] | None = None

    def record_streams(self, before: TritonStreams, stored: Tensor) -> None:
        """`stored` is `before` with its pending writes applied."""
        if self.active and before.shape[-2] > 2:
            record = RecomputationRecord(self.pack(before.x), before)
            self.latest = (stored, stored._version, record) if record.depth < MAX_RECOMPUTED_LAYERS else None

    def pack(self, t: Tensor) -> Tensor | RecomputationRecord:
        if self.latest is not None:
            stored, version, record = self.latest
            if type(t) is Tensor and t.device == stored.device and t.is_set_to(stored) and stored._version == version:
                return record
        return t.detach()

    @contextmanager
    def use_hooks(self) -> Iterator[None]:
        self.active = True
        try:
            with torch.autograd.graph.saved_tensors_hooks(self.pack, restore_streams):
                yield
        finally:
            self.active, self.latest = False, None
