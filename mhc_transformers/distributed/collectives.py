"""Differentiable collectives within a tensor-parallel group.

A tensor is *replicated* if every rank has all of it, *partial* if it is the sum of the ranks' values, and *local* if
each rank has its own tokens or features.
"""

import math
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor, distributed
from torch.distributed import ProcessGroup

Transform = Callable[[Tensor], Tensor]


class Exchange(torch.autograd.Function):
    """Applies one function to a tensor, and another to its gradient."""

    @staticmethod
    def forward(ctx: Any, tensor: Tensor, transform: Transform, transform_gradient: Transform) -> Tensor:
        ctx.transform_gradient = transform_gradient
        return transform(tensor).detach()  # autograd forbids editing a custom function's view in place

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple:
        return ctx.transform_gradient(grad), None, None


class SumGradients(torch.autograd.Function):
    """Returns replicated tensors, whose partial gradients it sums in one collective.

    A tensor that no rank has used gets no gradient, so that an optimizer skips it. As under FSDP2, ranks must agree.
    """

    @staticmethod
    def forward(ctx: Any, group: ProcessGroup, *tensors: Tensor) -> tuple:
        ctx.group = group
        ctx.set_materialize_grads(False)
        return tuple(tensor.detach() for tensor in tensors)

    @staticmethod
    def backward(ctx: Any, *grads: Tensor | None) -> tuple:
        if not (present := [grad for grad in grads if grad is not None]):
            return None, *grads
        total = torch.cat([grad.flatten() for grad in present])
        distributed.all_reduce(total, group=ctx.group)
        parts = iter(total.split([grad.numel() for grad in present]))
        return None, *(None if grad is None else next(parts).view(grad.shape).to(grad.dtype) for grad in grads)


def sum_partial(tensor: Tensor, group: ProcessGroup) -> Tensor:
    """Return the replicated sum of a partial tensor."""

    def all_reduce(partial: Tensor) -> Tensor:
        total = partial.clone(memory_format=torch.contiguous_format)
        distributed.all_reduce(total, group=group)
        return total

    return Exchange.apply(tensor, all_reduce, Tensor.detach)


class FeatureShards(NamedTuple):
    """Equal shares of a tensor's last axis."""

    group: ProcessGroup

    def select_shard(self, tensor: Tensor) -> Tensor:
        return tensor.chunk(self.group.size(), -1)[self.group.rank()].contiguous()

    def gather_shards(self, local: Tensor) -> Tensor:
        shards = [local.new_empty(local.shape) for _ in range(self.group.size())]
        distributed.all_gather(shards, local.contiguous(), group=self.group)
        return torch.cat(shards, -1)


class TokenShards(NamedTuple):
    """Equal shares of a batch's tokens, with zeros after the last token. A share has the shape `[1, count, ...]`.

    The rows are laid end to end, so that gathering needs no transposition, and a batch of short rows divides too.

    Attributes:
        shape: The batch's size and length.
    """

    group: ProcessGroup
    shape: tuple[int, ...]

    @property
    def local_shape(self) -> tuple[int, int]:
        return 1, math.ceil(math.prod(self.shape) / self.group.size())

    def split_tokens(self, tensor: Tensor) -> Tensor:
        """Return `tensor` with the shape `[rank_count, count, ...]`."""
        tokens, count = tensor.flatten(0, 1), self.local_shape[1]
        if padding := count * self.group.size() - len(tokens):
            tokens = torch.cat([tokens, tokens.new_zeros(padding, *tokens.shape[1:])])
        return tokens.unflatten(0, (-1, count))

    def select_shard(self, tensor: Tensor) -> Tensor:
        """Return a copy of this rank's share, since a view would keep the whole tensor in memory."""
        return self.split_tokens(tensor)[self.group.rank(), None].clone(memory_format=torch.contiguous_format)

    def gather_shards(self, local: Tensor) -> Tensor:
        tokens = local.new_empty(self.group.size() * local.shape[1], *local.shape[2:])
        distributed.all_gather_into_tensor(tokens, local[0].contiguous(), group=self.group)
        return tokens[: math.prod(self.shape)].unflatten(0, self.shape)

    def reduce_scatter(self, partial: Tensor) -> Tensor:
        local = partial.new_empty(*self.local_shape, *partial.shape[2:])
        distributed.reduce_scatter_tensor(local, self.split_tokens(partial).contiguous(), group=self.group)
        return local


def scatter_replicated(tensor: Tensor, shards: FeatureShards | TokenShards) -> Tensor:
    return Exchange.apply(tensor, shards.select_shard, shards.gather_shards)


def scatter_partial(tensor: Tensor, shards: TokenShards) -> Tensor:
    return Exchange.apply(tensor, shards.reduce_scatter, shards.gather_shards)


def gather_local(tensor: Tensor, shards: Any, has_partial_gradient: bool = False) -> Tensor:
    return Exchange.apply(
        tensor, shards.gather_shards, shards.reduce_scatter if has_partial_gradient else shards.select_shard
    )
