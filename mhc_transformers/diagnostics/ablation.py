"""Running a model as if it had one stream, or no connections."""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

import torch
from torch import Tensor, nn

from ..connections import Position, get_connection_class
from ..connections.states import InterceptedState, read_normalized_input
from ..kernels.state import ResidualState, cast
from ..modeling.native import is_any_connection


class PlainState(ResidualState):
    """One stream, `hidden_states`, to which an output is added with a `gate` of shape `[..., 1]`."""

    def __init__(self, hidden_states: Tensor, gate: Tensor, config: Any, is_open: bool) -> None:
        self.hidden_states, self.gate, self.config, self.is_open = hidden_states, gate, config, is_open
        self.shape, self.dtype = hidden_states.unsqueeze(-2).shape, hidden_states.dtype

    def _write(self, y: Tensor) -> "PlainState":
        return PlainState(torch.addcmul(self.hidden_states, self.gate, y).to(self.dtype), self.gate, self.config, False)

    def add_branch(self, opened: Any, y: Tensor) -> "PlainState":
        return self._write(y)

    def _collapse(self) -> Tensor:
        return self.hidden_states

    def carried(self) -> Tensor:
        kind = get_connection_class(self.config.hc_kind)
        return kind.pack_state(kind.create_state(self.hidden_states, self.config), self.config)


def has_role(connection: Any, role: str) -> bool:
    """A native connection has no position, and belongs to a sublayer."""
    return getattr(connection, "position", Position()).role == role


@contextmanager
def use_one_stream(model: nn.Module, gated: bool) -> Iterator[None]:
    """Collapse the state before each read.

    Args:
        gated: Each connection still reads, and writes with its mean gate. Otherwise the residual is the plain one.
    """

    def read_one_stream(connection: Any, state: Any, config: Any, norm: Any, dtype: torch.dtype) -> tuple:
        kind = get_connection_class(config.hc_kind)
        hidden_states = (kind.open_state(state, config) if isinstance(state, Tensor) else state).collapse()
        gate = torch.ones_like(hidden_states[..., 0])
        if not gated:
            sublayer_input = cast(hidden_states, dtype) if norm is None else norm(cast(hidden_states, dtype))
        else:
            value, device = kind.create_state(hidden_states, config), hidden_states.device
            sublayer_input, opened = read_normalized_input(connection, value, config, norm, dtype, device)
            gate = kind.compute_write_gate(opened, config) if has_role(connection, "sublayer") else gate
        return sublayer_input, PlainState(hidden_states, gate.unsqueeze(-1), config, True)

    def intercept_state(connection: Any, args: tuple) -> tuple:
        return InterceptedState.wrap_state(args[0], read_one_stream), *args[1:]

    with ExitStack() as hooks:
        for module in filter(is_any_connection, model.modules()):
            if has_role(module, "input"):  # its loss would train it alone while no stream depends on it
                hooks.enter_context(module.register_forward_hook(lambda _, __, output: (output[0].detach(), None)))
            else:
                hooks.enter_context(module.register_forward_pre_hook(intercept_state))
        yield
