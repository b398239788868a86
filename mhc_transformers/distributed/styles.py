"""The styles that `apply_sequence_parallel` gives to `parallelize_module`.

Parameters are DTensors, for optimizers, FSDP2 and checkpoints. A module sees their local tensors while it runs, so
neither the kernels nor a family's code meets a DTensor.
"""

from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn
from torch.distributed import DeviceMesh
from torch.distributed.tensor import DTensor, Replicate, Shard, distribute_tensor
from torch.distributed.tensor.parallel import ParallelStyle

from ..connections.adaptive.connection import AttachParameters
from ..modeling.subclassing import add_mixin
from .collectives import (
    FeatureShards,
    SumGradients,
    TokenShards,
    Transform,
    gather_local,
    scatter_partial,
    scatter_replicated,
    sum_partial,
)


class ParallelState:
    """What the modules of one model share.

    Attributes:
        tokens: The shares of the batch that is running.
        partial_modules: The modules whose replicated parameters get a part of their gradient on each rank.
        first_rank_biases: The modules whose output is summed over the ranks, so that only one may add the bias.
    """

    tokens: TokenShards

    def __init__(self, mesh: DeviceMesh) -> None:
        self.mesh, self.group = mesh, mesh.get_group()
        self.partial_modules: set[nn.Module] = set()
        self.first_rank_biases: set[nn.Module] = set()
        self.distributed: dict[Tensor, nn.Parameter] = {}

    def distribute_parameter(self, module: nn.Module, name: str, axis: int | None = None) -> None:
        """Shard a parameter along `axis`, or replicate it, with the first rank's values. Tied ones stay tied."""
        parameter = module._parameters.get(name)
        if parameter is None or isinstance(parameter, DTensor):
            return
        if parameter not in self.distributed:
            value = distribute_tensor(parameter.detach(), self.mesh, [Replicate() if axis is None else Shard(axis)])
            self.distributed[parameter] = nn.Parameter(value, parameter.requires_grad)
        module._parameters[name] = self.distributed[parameter]

    @contextmanager
    def use_local_parameters(self, modules: Iterable[Any]) -> Iterator[None]:
        """A parameter that FSDP2 has not gathered yet is on another mesh, and is left to its own module's call."""
        originals = {
            (module, name): parameter
            for module in modules
            for name, parameter in module._parameters.items()
            if isinstance(parameter, DTensor) and parameter.device_mesh == self.mesh
        }
        values = {key: parameter.to_local() for key, parameter in originals.items()}
        if partial := [
            key
            for key, parameter in originals.items()
            if key[0] in self.partial_modules and parameter.requires_grad and parameter.placements[0].is_replicate()
        ]:
            values.update(zip(partial, SumGradients.apply(self.group, *map(values.get, partial)), strict=True))
        for module, name in values:
            if name == "bias" and module in self.first_rank_biases:
                values[module, name] = values[module, name] * (self.group.rank() == 0)
            module._parameters[name] = values[module, name]
        try:
            yield
        finally:
            for (module, name), parameter in originals.items():
                if module._parameters[name] is values[module, name]:  # else FSDP2 has sharded it again
                    module._parameters[name] = parameter


def map_first_output(transform: Transform, output: Any) -> Any:
    return transform(output) if isinstance(output, Tensor) else (transform(output[0]), *output[1:])


class StyledModule:
    """Mixed into a module's class. Hooks would make the layers store their streams."""

    hc_style: "Style"

    def forward(self: Any, *args: Any, **kwargs: Any) -> Any:
        style = self.hc_style
        with style.state.use_local_parameters(self.modules()):
            return style.run_module(self, super().forward, *args, **kwargs)  # type: ignore[misc]


@dataclass
class Style(ParallelStyle):
    """Replicates a module's own parameters, and leaves its inputs and outputs as they are."""

    state: ParallelState

    def shard_parameters(self, module: Any) -> None:
        pass

    def run_module(self, module: Any, forward: Any, /, *args: Any, **kwargs: Any) -> Any:
        return forward(*args, **kwargs)

    def _apply(self, module: nn.Module, device_mesh: DeviceMesh) -> nn.Module:
        self.shard_parameters(module)
        add_mixin(module, StyledModule, hc_style=self)
        return module


def list_linear_parts(module: Any) -> tuple[nn.Module, list[nn.Module], list[nn.Module]]:
    """Return a linear layer itself, and LoRA's first and second matrices if it has them."""
    if not hasattr(module, "lora_A"):
        return module, [], []
    return module.get_base_layer(), [*module.lora_A.values()], [*module.lora_B.values()]


@dataclass
class Columnwise(Style):
    """Each rank computes its own output features.

    Attributes:
        is_fused: As for `Sublayer`.
        gathers_output: Whether the output is replicated.
    """

    is_fused: bool = False
    gathers_output: bool = False

    def shard_parameters(self, module: Any) -> None:
        linear, first_matrices, second_matrices = list_linear_parts(module)
        self.state.partial_modules.update(first_matrices)
        for part in (linear, *second_matrices):
            for name in ("weight", "bias"):
                self.state.distribute_parameter(part, name, 0)

    def run_module(self, module: Any, forward: Any, /, x: Tensor) -> Tensor:  # type: ignore[override]
        group = self.state.group
        output = forward(x if self.is_fused else SumGradients.apply(group, x)[0])
        if not self.gathers_output:
            return output
        output = gather_local(output, FeatureShards(group))
        return SumGradients.apply(group, output)[0] if self.is_fused else output


@dataclass
class Rowwise(Style):
    """Each rank multiplies its own input features.

    Attributes:
        is_fused: As for `Sublayer`.
        splits_input: Whether the input is replicated.
    """

    is_fused: bool = False
    splits_input: bool = False

    def shard_parameters(self, module: Any) -> None:
        linear, first_matrices, second_matrices = list_linear_parts(module)
        self.state.partial_modules.update([linear, *second_matrices])
        self.state.first_rank_biases.update([linear, *second_matrices])
        for part in (linear, *first_matrices):
            self.state.distribute_parameter(part, "weight", 1)

    def run_module(self, module: Any, forward: Any, /, x: Tensor) -> Tensor:  # type: ignore[override]
        features = FeatureShards(self.state.group)
        if self.is_fused:
            return scatter_partial(forward(features.select_shard(x) if self.splits_input else x), self.state.tokens)
        return sum_partial(forward(scatter_replicated(x, features) if self.splits_input else x), features.group)


class ByExpert(Style):
    """Each rank has its own experts. Transformers skips the index after the last one."""

    def shard_parameters(self, module: Any) -> None:
        for name in module._parameters:
            self.state.distribute_parameter(module, name, 0)
        module.num_experts, module._is_expert_parallel = module.num_experts // self.state.group.size(), True

    def run_module(  # type: ignore[override]
        self, module: Any, forward: Any, /, x: Tensor, indices: Tensor, weights: Tensor
    ) -> Tensor:
        group, count = self.state.group, module.num_experts
        x, weights = SumGradients.apply(group, x, weights)
        is_own = indices // count == group.rank()
        output = forward(x, torch.where(is_own, indices % count, count), weights * is_own)
        if not output.requires_grad:  # no token chose these experts, and the other ranks wait for gradients
            output = AttachParameters.apply(output, x, weights, *module.parameters())
        return sum_partial(output, group)


class ByVocabulary(Style):
    """Each rank has its own rows of an embedding."""

    def shard_parameters(self, module: Any) -> None:
        self.state.distribute_parameter(module, "weight", 0)
        if module.padding_idx is not None:
            rank, index = divmod(module.padding_idx, module.num_embeddings // self.state.group.size())
            module.padding_idx = index if rank == self.state.group.rank() else None

    def run_module(self, module: Any, forward: Any, /, ids: Tensor) -> Tensor:  # type: ignore[override]
        group, count = self.state.group, len(module.weight)
        is_other = (ids // count != group.rank()) & (ids >= 0) & (ids < module.num_embeddings)
        output = forward((ids - group.rank() * count).masked_fill(is_other, 0))  # an invalid id still raises
        return sum_partial(output.masked_fill(is_other.unsqueeze(-1), 0), group)


@dataclass
class Sublayer(Style):
    """Attention or an MLP, which gets all tokens and returns a rank's own.

    Attributes:
        is_fused: Whether it ends in its one row-wise projection, which scatters its sum by token. The gradient of
            every replicated tensor in it is then partial, whichever heads use that tensor. It needs one all-gather and
            one reduce-scatter in each direction, which move as much as tensor parallelism's all-reduce.
    """

    is_fused: bool

    def shard_parameters(self, module: Any) -> None:
        self.state.partial_modules.update(module.modules() if self.is_fused else ())

    def run_module(self, module: Any, forward: Any, /, *args: Any, **kwargs: Any) -> Any:
        tokens = self.state.tokens
        if args:
            args = (gather_local(args[0], tokens, self.is_fused), *args[1:])
        else:
            kwargs["hidden_states"] = gather_local(kwargs["hidden_states"], tokens, self.is_fused)
        output = forward(*args, **kwargs)
        if self.is_fused:
            return output
        # Llama 4's experts return a row for each token.
        return map_first_output(lambda y: scatter_replicated(y.reshape(*tokens.shape, -1), tokens), output)
