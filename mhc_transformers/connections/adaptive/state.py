"""The adaptive kind's state: the tokens in groups by their stream count, each group with mHC streams of its own.

The packed state has the largest count's rows of streams, and then one row whose first channels are the token's
`routing`: a one-hot vector over `hc_stream_counts`, which in training carries the router's gradient.
"""

import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn.functional import pad

from ...kernels import Streams, wrap_streams
from ...kernels.gradients import is_traced
from ...kernels.state import ResidualState, SplitState, cast
from ..mhc.connection import expand_streams


class GatherRows(torch.autograd.Function):
    """Splits the rows of a tensor among groups. Autograd would give each group a whole gradient, and add those up."""

    @staticmethod
    def forward(ctx: Any, indices: Sequence[Tensor], whole: Tensor) -> tuple[Tensor, ...]:
        ctx.indices = indices
        return tuple(whole.index_select(0, index) for index in indices)

    @staticmethod
    def backward(ctx: Any, *grads: Tensor) -> tuple:
        return None, ScatterRows.apply(ctx.indices, *grads)


class ScatterRows(torch.autograd.Function):
    """Inverts `GatherRows`."""

    @staticmethod
    def forward(ctx: Any, indices: Sequence[Tensor], *parts: Tensor) -> Tensor:
        ctx.indices = indices
        whole = parts[0].new_empty(sum(map(len, parts)), *parts[0].shape[1:])
        for index, part in zip(indices, parts, strict=True):
            whole.index_copy_(0, index, part)
        return whole

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple:
        return None, *GatherRows.apply(ctx.indices, grad)


class StraightThrough(torch.autograd.Function):
    """Returns the `mean` of a group's streams, and gives `routing` the gradient of Σ_k routing_k · mean_k.

    mean_k is the mean of the first k streams. A larger count's streams were not computed, so its mean_k is `mean`.
    """

    @staticmethod
    def forward(ctx: Any, mean: Tensor, routing: Tensor, streams: Any, smaller_counts: tuple[int, ...]) -> Tensor:
        ctx.smaller_counts = smaller_counts
        ctx.save_for_backward(routing, streams)
        return mean.detach()

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple:
        routing, streams = ctx.saved_tensors
        if streams is None:  # DDP and FSDP need a gradient on every process
            return grad, torch.zeros_like(routing), None, None
        products = cast((streams @ grad.unsqueeze(-1)).squeeze(-1), torch.promote_types(grad.dtype, torch.float32))
        changes = torch.stack([products[:, :count].mean(-1) - products.mean(-1) for count in ctx.smaller_counts], -1)
        return grad, cast(pad(changes, (0, routing.shape[-1] - changes.shape[-1])), routing.dtype), None, None


class Partition(NamedTuple):
    """The groups of a batch's tokens.

    Attributes:
        counts: Each group's stream count.
        indices: Each group's tokens. If None, every group holds all tokens.
        choices: If several groups hold all tokens, the index of the group whose result each token takes.
    """

    counts: tuple[int, ...]
    indices: tuple[Tensor, ...] | None = None
    choices: Tensor | None = None

    def split_rows(self, whole: Tensor) -> Sequence[Tensor]:
        return [whole] * len(self.counts) if self.indices is None else GatherRows.apply(self.indices, whole)

    def merge_rows(self, parts: Sequence[Tensor]) -> Tensor:
        if self.indices is not None:
            return ScatterRows.apply(self.indices, *parts)
        whole = parts[0]
        for index in range(1, len(parts)):
            assert self.choices is not None
            whole = torch.where((self.choices == index).view(-1, *[1] * (whole.ndim - 1)), parts[index], whole)
        return whole


def create_partition(routing: Tensor, counts: tuple[int, ...]) -> Partition:
    """Group the tokens by `routing`, of shape `[T, len(counts)]`. Reading the groups' sizes waits for the device.

    A compiled or captured graph needs static shapes, so there every count runs on all tokens.
    """
    if len(counts) == 1 or not len(routing):
        return Partition(counts[:1])
    choices = routing.abs().argmax(-1)
    if is_traced() or routing.is_meta or (routing.is_cuda and torch.cuda.is_current_stream_capturing()):
        return Partition(counts, None, choices)
    sizes = (choices[:, None] == torch.arange(len(counts), device=choices.device)).sum(0).tolist()
    chosen_counts = tuple(count for count, size in zip(counts, sizes, strict=True) if size)
    if len(chosen_counts) == 1:
        return Partition(chosen_counts)
    return Partition(chosen_counts, choices.argsort(stable=True).split([size for size in sizes if size]))


def get_mixing(count: int) -> str:
    return "birkhoff" if count > 1 else "identity"


def pack_routing(routing: Tensor, like: Tensor) -> Tensor:
    """Return `routing` as a row of the packed state, of shape `[..., 1, hidden_size]`."""
    return pad(cast(routing, like.dtype), (0, like.shape[-1] - routing.shape[-1])).unsqueeze(-2)


class GroupedStreams(ResidualState):
    """Holds, for each group of the `partition`, streams of shape `[token_count, count, hidden_size]`.

    Attributes:
        routing: Shape `[T, len(all_counts)]`.
        wrap: Takes a group's streams as a tensor, and returns them on the backend.
    """

    __slots__ = ("groups", "routing", "partition", "all_counts", "wrap", "shape", "dtype", "is_open", "fuses_norm")

    def __init__(
        self,
        groups: Sequence[Streams],
        routing: Tensor,
        partition: Partition,
        all_counts: tuple[int, ...],
        wrap: Callable[[Tensor], Streams],
        shape: torch.Size,
    ) -> None:
        self.groups, self.routing, self.partition, self.all_counts = groups, routing, partition, all_counts
        self.wrap, self.shape, self.dtype, self.is_open = wrap, shape, groups[0].dtype, groups[0].is_open
        self.fuses_norm = groups[0].fuses_norm

    @classmethod
    def group_tokens(
        cls, values: Tensor, routing: Tensor, counts: tuple[int, ...], backend: str, is_precise: bool
    ) -> "GroupedStreams":
        """Group the tokens of `values`, which are embeddings `[..., C]` or streams `[..., counts[-1], C]`.

        Args:
            routing: Shape `[..., len(counts)]`.
        """

        def wrap_group(streams: Tensor) -> Streams:
            return wrap_streams(cast(streams, dtype), backend, get_mixing(streams.shape[-2]), is_precise)

        dtype, lead = values.dtype, routing.shape[:-1]
        rows, routing = values.flatten(0, len(lead) - 1), routing.flatten(0, -2)
        partition = create_partition(routing, counts)
        groups = [
            wrap_group(expand_streams(part, count) if part.ndim == 2 else part[:, :count])
            for part, count in zip(partition.split_rows(rows), partition.counts, strict=True)
        ]
        return cls(groups, routing, partition, counts, wrap_group, torch.Size((*lead, counts[-1] + 1, rows.shape[-1])))

    @classmethod
    def from_packed_state(
        cls, packed_state: Tensor, counts: tuple[int, ...], backend: str, is_precise: bool
    ) -> "GroupedStreams":
        routing = packed_state[..., -1, : len(counts)].clone()  # a view would keep the packed state in memory
        return cls.group_tokens(packed_state[..., :-1, :], routing, counts, backend, is_precise)

    def replace_groups(self, groups: Sequence[Streams]) -> "GroupedStreams":
        return GroupedStreams(groups, self.routing, self.partition, self.all_counts, self.wrap, self.shape)

    def split_tokens(self, values: Tensor) -> Sequence[Tensor]:
        """Return each group's rows of `values`, of shape `[..., hidden_size]`."""
        return self.partition.split_rows(values.reshape(math.prod(self.shape[:-2]), self.shape[-1]))

    def merge_tokens(self, parts: Sequence[Tensor]) -> Tensor:
        return self.partition.merge_rows(parts).view(*self.shape[:-2], *parts[0].shape[1:])

    def _write(self, y: Tensor) -> "GroupedStreams":
        return self.replace_groups([g + part for g, part in zip(self.groups, self.split_tokens(y), strict=True)])

    def add_branch(self, opened: Any, y: Tensor) -> "GroupedStreams":
        branches = zip(self.groups, opened.groups, self.split_tokens(y), strict=True)
        return self.replace_groups([self.wrap(group.add_branch(earlier, part)) for group, earlier, part in branches])

    def _collapse(self) -> Tensor:
        if not (self.routing.requires_grad and torch.is_grad_enabled()):
            return self.merge_tokens([group.collapse() for group in self.groups])
        routings = self.partition.split_rows(self.routing)
        return self.merge_tokens([self.collapse_group(*pair) for pair in zip(self.groups, routings, strict=True)])

    def collapse_group(self, group: Streams, routing: Tensor) -> Tensor:
        smaller_counts = self.all_counts[: self.all_counts.index(group.shape[-2])]
        with torch.no_grad():
            streams = group.tensor().detach() if smaller_counts else None
        return StraightThrough.apply(group.collapse(), routing, streams, smaller_counts)

    def carried(self) -> Tensor:
        parts = [pad(group.tensor(), (0, 0, 0, self.all_counts[-1] - group.shape[-2])) for group in self.groups]
        streams = self.partition.merge_rows(parts)
        return torch.cat([streams, pack_routing(self.routing, streams)], -2).view(self.shape)

    def split_tensors(self) -> SplitState:
        partition, all_counts, wrap, shape = self.partition, self.all_counts, self.wrap, self.shape

        def restore_state(routing: Tensor, *streams: Tensor) -> GroupedStreams:
            return GroupedStreams([wrap(x) for x in streams], routing, partition, all_counts, wrap, shape)

        return (self.routing, *(group.tensor() for group in self.groups)), restore_state
