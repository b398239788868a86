"""Building a model without its weights, which are computed one at a time once the model is sharded.

Transformers skips a family's initialization on the meta device, and running it on shards would give other values. So
the model is built as usual, while each write to a matrix is recorded with its random state, and not run. The matrices'
memory is never touched. Replaying the writes gives the very weights of an unsharded model with the same seed.
"""

import mmap
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.nn.modules.module import register_module_parameter_registration_hook
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves, tree_map_only

from ..distributed.state import distribute_like

OVERWRITES = ("normal_", "uniform_", "fill_", "zero_", "copy_")


def allocate_pages(like: Tensor) -> Tensor:
    """Return zeros that take no memory until they are written. The heap would keep freed matrices resident."""
    pages = mmap.mmap(-1, like.nbytes, access=mmap.ACCESS_COPY)
    return torch.frombuffer(pages, dtype=like.dtype).view(like.shape).detach()


class Write(NamedTuple):
    """An in-place operator on the view of a matrix that has this size, stride and offset."""

    operator: Any
    geometry: tuple
    args: tuple
    kwargs: dict[str, Any]
    random_state: Tensor


class DeferredMatrix(NamedTuple):
    """A matrix of zeros, and the writes to it. `placeholder` keeps the address of its storage in use."""

    placeholder: Tensor
    writes: list[Write]

    def compute_values(self) -> Tensor:
        values = allocate_pages(self.placeholder)
        with torch.random.fork_rng([]):
            for write in self.writes:
                torch.set_rng_state(write.random_state)
                write.operator(values.as_strided(*write.geometry), *write.args, **write.kwargs)
        return values


def get_geometry(view: Tensor) -> tuple:
    return view.shape, view.stride(), view.storage_offset()


class DeferredWeights(TorchDispatchMode):
    """While this mode is active, an operator that reads a deferred matrix gets a temporary copy of its values."""

    def __init__(self) -> None:
        super().__init__()
        self.matrices: dict[int, DeferredMatrix] = {}
        self.pending: list[tuple[nn.Module, str, DeferredMatrix]] = []

    def find_matrix(self, tensor: Any) -> DeferredMatrix | None:
        return self.matrices.get(tensor.untyped_storage().data_ptr()) if isinstance(tensor, Tensor) else None

    def read_values(self, tensor: Tensor) -> Tensor:
        matrix = self.find_matrix(tensor)
        return tensor if matrix is None else matrix.compute_values().as_strided(*get_geometry(tensor))

    def __torch_dispatch__(self, func: Any, types: tuple, args: tuple = (), kwargs: dict | None = None) -> Any:
        if func.is_view:
            return func(*args, **kwargs or {})
        is_in_place = func._opname.endswith("_")
        if not is_in_place or (matrix := self.find_matrix(args[0])) is None:
            if any(map(self.find_matrix, tree_leaves((args[:is_in_place], (kwargs or {}).get("out"))))):
                raise NotImplementedError(f"This family initializes a matrix with {func}, which can't be deferred.")
            args, kwargs = tree_map_only(Tensor, self.read_values, (args, kwargs or {}))
            return func(*args, **kwargs)
        target = args[0]
        rest, kwargs = tree_map_only(Tensor, lambda t: self.read_values(t).clone(), (args[1:], kwargs or {}))
        if func._opname in OVERWRITES and target.numel() == matrix.placeholder.numel():
            matrix.writes.clear()
        matrix.writes.append(Write(func, get_geometry(target), rest, kwargs, torch.get_rng_state()))
        if torch.Tag.nondeterministic_seeded in func.tags:  # later draws must find the random state after this one
            func(allocate_pages(matrix.placeholder).as_strided(*get_geometry(target)), *rest, **kwargs)
        return target

    @contextmanager
    def defer_new_matrices(self) -> Iterator[None]:
        def defer_matrix(module: nn.Module, name: str, parameter: nn.Parameter) -> nn.Parameter | None:
            if parameter.ndim < 2 or not parameter.numel() or self.find_matrix(parameter):
                return None
            placeholder = allocate_pages(parameter)
            self.matrices[placeholder.data_ptr()] = DeferredMatrix(placeholder, [])
            if parameter.any():
                placeholder.copy_(parameter.detach())
            return nn.Parameter(placeholder, parameter.requires_grad)

        with register_module_parameter_registration_hook(defer_matrix):  # type: ignore[arg-type]
            yield

    def move_to_meta(self, model: nn.Module) -> None:
        """Put the deferred matrices on the meta device, after this mode has ended."""
        for module in model.modules():
            for name, parameter in module.named_parameters(recurse=False):
                if not parameter.is_meta and (matrix := self.find_matrix(parameter)):
                    self.pending.append((module, name, matrix))
                    torch.utils.swap_tensors(parameter, nn.Parameter(parameter.to("meta"), parameter.requires_grad))
        self.matrices.clear()

    def materialize_matrices(self) -> None:
        """Give each matrix this process's shard of its values. An optimizer may hold the parameters already."""
        while self.pending:
            module, name, matrix = self.pending.pop()
            parameter = module.get_parameter(name)
            values = distribute_like(matrix.compute_values(), parameter)
            torch.utils.swap_tensors(parameter, nn.Parameter(values, parameter.requires_grad))
