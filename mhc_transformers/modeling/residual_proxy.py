"""The proxy that a family's layer gets in place of its hidden states.

Passing the `ResidualProxy` to a submodule reads the state, and adding to it writes the state. The layer may also
reshape, cast and scale it. Any other operation raises, so that no layer computes a wrong result silently.
"""

from typing import Any

import torch
from torch import Tensor, nn

from ..kernels.norms import get_fusable_norm, may_be_fusable
from ..kernels.state import Addable, ResidualState, cast
from .plan import SUBLAYER_NAMES, UnsupportedModelError


class TrackedState:
    """A layer's streams after `read_count` reads. `opened` is the open state that they were written from."""

    __slots__ = ("layer", "streams", "read_count", "input_dtype", "opened", "is_unedited", "read")

    def __init__(
        self,
        layer: Any,
        streams: ResidualState,
        read_count: int,
        input_dtype: torch.dtype | None,
        opened: ResidualState | None = None,
        is_unedited: bool = True,
    ) -> None:
        self.input_dtype = input_dtype  # of the sublayers' inputs, if `hc_stream_dtype` is set
        self.layer, self.streams, self.read_count, self.opened = layer, streams, read_count, opened
        self.is_unedited = is_unedited  # nothing but connections has touched the streams in this layer
        self.read: Tensor | None = None

    def read_input(self, norm: Any) -> Tensor:
        stack = self.layer.hc_stack
        if self.read is not None:
            if not stack.plan.parallel:
                stack.plan = stack.plan._replace(parallel=True)
            return self.read
        if self.streams.is_open:
            raise UnsupportedModelError("several modules read one residual, and its plan doesn't say so")
        if self.read_count == self.layer.hc_sublayer_count:
            raise UnsupportedModelError(f"a layer has more than {self.read_count} sublayers")
        connection = self.layer._modules[SUBLAYER_NAMES[self.read_count]]
        h, self.streams = connection(self.streams, norm, stack.settings, self.input_dtype)
        self.read_count, self.read = self.read_count + 1, h if norm is None else None
        return h

    def add_output(self, y: Tensor) -> "TrackedState":
        if self.streams.is_open:
            return TrackedState(
                self.layer, self.streams + y, self.read_count, self.input_dtype, self.streams, self.is_unedited
            )
        if self.opened is None:
            raise UnsupportedModelError("a layer adds to its residual something that no sublayer computed")
        state = self.streams.add_branch(self.opened, y)
        state = self.layer.hc_stack.open_state(state) if isinstance(state, Tensor) else state
        return TrackedState(self.layer, state, self.read_count, self.input_dtype, self.opened, False)

    def scale_state(self, factor: Tensor | float) -> "TrackedState":
        if self.streams.is_open or getattr(factor, "ndim", 0) > 1:
            raise UnsupportedModelError("a layer scales its residual beside a sublayer, or by token")
        streams = self.layer.hc_stack.open_state(self.streams.carried() * factor)
        return TrackedState(self.layer, streams, self.read_count, self.input_dtype, None, False)


class ResidualProxy(Addable):
    """A `TrackedState` in the shape and dtype that the layer has given it. `hidden_shape` is its first shape."""

    __slots__ = ("value", "shape", "dtype", "hidden_shape")

    def __init__(self, value: TrackedState, shape: torch.Size, dtype: torch.dtype, hidden_shape: torch.Size) -> None:
        self.value, self.shape, self.dtype, self.hidden_shape = value, shape, dtype, hidden_shape

    def read(self) -> Tensor:
        return reshape_if_needed(cast(self.value.read_input(None), self.dtype), self.shape)

    def can_fuse(self, norm: nn.Module) -> bool:
        """Return whether the connection applies `norm`, which takes this residual alone."""
        value, stack = self.value, self.value.layer.hc_stack
        if stack.kind.replaces_norm:  # the equations differ, so only the saved plan may decide
            if stack.sublayers is not None and self.shape == self.hidden_shape and self.dtype == value.streams.dtype:
                stack.rms_norm_count += get_fusable_norm(norm, self.shape[-1], self.dtype) is not None
            return stack.plan.rms_norm
        if not value.streams.fuses_norm or stack.plan.parallel or self.shape != self.hidden_shape:
            return False
        return self.dtype == (value.input_dtype or value.streams.dtype) and may_be_fusable(norm)

    def __add__(self, y: Tensor) -> "ResidualProxy":
        value, shape = self.value, self.shape
        if shape != self.hidden_shape and y.shape == shape:
            y = y.reshape(self.hidden_shape)
        return ResidualProxy(value.add_output(y), shape, value.input_dtype or value.streams.dtype, self.hidden_shape)

    def __mul__(self, factor: Any) -> "ResidualProxy":
        value = self.value.scale_state(factor)
        return ResidualProxy(value, self.shape, value.input_dtype or value.streams.dtype, self.hidden_shape)

    def size(self, dim: int | None = None) -> Any:
        return self.shape if dim is None else self.shape[dim]

    def reshape(self, *shape: Any) -> "ResidualProxy":
        shape = torch.empty(self.shape, device="meta").reshape(*shape).shape
        if shape[-1] != self.shape[-1]:
            raise UnsupportedModelError("a layer splits the channels of its residual")
        return ResidualProxy(self.value, shape, self.dtype, self.hidden_shape)

    view = reshape

    def float(self) -> "ResidualProxy":
        return self.to(torch.float32)

    def to(self, dtype: torch.dtype) -> "ResidualProxy":
        return (
            ResidualProxy(self.value, self.shape, dtype, self.hidden_shape) if isinstance(dtype, torch.dtype) else self
        )


def reshape_if_needed(t: Tensor, shape: torch.Size) -> Tensor:
    return t if t.shape == shape else t.reshape(shape)


class SubmoduleProxy:
    """A layer's submodule, which gets the streams' read where it is handed the `ResidualProxy` as its input."""

    module: Any = None  # the compiler looks it up before it is set

    def __init__(self, module: nn.Module) -> None:
        self.module = module

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        if args and type(args[0]) is ResidualProxy:
            if len(args) == 1 and not kwargs and args[0].can_fuse(self.module):
                # Offloading would call `to` on a module among the connection's arguments.
                is_offloaded = "_hf_hook" in self.module.__dict__
                return args[0].value.read_input(self.module.__call__ if is_offloaded else self.module)
            args = (args[0].read(), *args[1:])
        elif type(kwargs.get("hidden_states")) is ResidualProxy:
            kwargs["hidden_states"] = kwargs["hidden_states"].read()
        return self.module(*args, **kwargs)

    def __getattr__(self, name: str) -> Any:
        return getattr(self.module, name)


class LayerProxy:
    """`self` for the native `forward`: the layer, with its submodules wrapped."""

    _layer: Any = None  # the compiler looks it up before it is set

    def __init__(self, layer: nn.Module) -> None:
        self._layer = layer

    def __getattr__(self, name: str) -> Any:
        module = self._layer._modules.get(name)
        return getattr(self._layer, name) if module is None else SubmoduleProxy(module)
