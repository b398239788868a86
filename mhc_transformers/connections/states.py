"""The states that serve every kind: one that runs its PyTorch methods, and one that diagnostics put in its path."""

from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ..kernels.gradients import disable_autocast
from ..kernels.state import ResidualState, SplitState, cast


class StateLayout(NamedTuple):
    """What all states of one forward pass share. `kind` is a `Connection` class, and the rest is the packed state's."""

    kind: Any
    config: Any
    shape: torch.Size
    dtype: torch.dtype
    device: torch.device


def read_normalized_input(
    connection: Any, value: Any, config: Any, norm: Any, dtype: torch.dtype, device: torch.device
) -> tuple[Tensor, Any]:
    """Return what `connection.read_input` returns, with the input cast to `dtype` and passed through `norm`."""
    replaces_norm = norm is not None and getattr(connection, "replaces_norm", False)
    with disable_autocast(device):
        hidden_states, value = connection.read_input(value, config, *[norm] * replaces_norm)
    hidden_states = cast(hidden_states, dtype)
    return hidden_states if norm is None or replaces_norm else norm(hidden_states), value


class ReferenceState(ResidualState):
    """Holds the `value` that the methods of a kind take and return."""

    __slots__ = ("layout", "value", "shape", "dtype", "is_open")

    def __init__(self, layout: StateLayout, value: Any, is_open: bool = False) -> None:
        self.layout, self.value, self.shape, self.dtype, self.is_open = (
            layout,
            value,
            layout.shape,
            layout.dtype,
            is_open,
        )

    def read(self, connection: Any, norm: Any, input_dtype: torch.dtype | None) -> tuple[Tensor, "ReferenceState"]:
        self._require_closed()
        layout, dtype = self.layout, input_dtype or self.dtype
        hidden_states, value = read_normalized_input(connection, self.value, layout.config, norm, dtype, layout.device)
        return hidden_states, ReferenceState(layout, value, is_open=True)

    def _write(self, y: Tensor) -> "ReferenceState":
        with disable_autocast(y):
            return ReferenceState(self.layout, self.layout.kind.write_output(self.value, y, self.layout.config))

    def add_branch(self, opened: Any, y: Tensor) -> "ReferenceState":
        return self._write(y)

    def _collapse(self) -> Tensor:
        return cast(self.layout.kind.collapse_state(self.value, self.layout.config), self.dtype)

    def carried(self) -> Tensor:
        self._require_closed()
        return cast(self.layout.kind.pack_state(self.value, self.layout.config), self.dtype)

    def split_tensors(self) -> SplitState | None:
        if not self.layout.kind.has_tensor_state:
            return None
        layout, value_class = self.layout, type(self.value)
        return tuple(self.value), lambda *tensors: ReferenceState(
            layout, value_class(*(cast(t, layout.dtype) for t in tensors))
        )


class InterceptedState:
    """Replaces a connection's argument in a forward pre-hook, so that `callback` runs inside its `forward`.

    A hook itself can't use the parameters: offloading, FSDP and PEFT supply them only during the call.

    Args:
        callback: Takes the connection, `state`, the settings, the norm and the input's dtype. It returns what
            `Connection.forward` returns, or None to let the connection read as usual.
    """

    def __init__(self, state: ResidualState, callback: Callable[..., tuple | None]) -> None:
        self.state, self.callback = state, callback

    @classmethod
    def wrap_state(cls, state: Any, callback: Callable[..., tuple | None]) -> "InterceptedState":
        """If `state` is intercepted already, its callback runs after this one."""
        if not isinstance(state, cls):
            return cls(state, callback)
        return cls(state.state, lambda *args: callback(*args) or state.callback(*args))

    def run_callback(self, connection: Any, norm: Any, config: Any, input_dtype: Any) -> tuple[Tensor, Any] | None:
        return self.callback(connection, self.state, config, norm, input_dtype or self.state.dtype)
