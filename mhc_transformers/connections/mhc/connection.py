"""`HyperConnection`: mHC as a kind of connection, for the converted models and for a user's own blocks."""

import operator
from typing import Any, ClassVar

import torch
from torch import Tensor, nn

from ...kernels import Norm, Parameters, Streams, WithInput, wrap_streams
from ...kernels.norms import get_fusable_norm
from ...kernels.spec import logit_count
from ...kernels.state import ResidualState, cast
from ...kernels.streams import add_gated_output
from ..base import Connection, ParameterSpec, StreamState, create_narrow_dtype_error
from ..config import DEFAULT_KIND
from ..registry import register_connection
from ..states import InterceptedState
from .config import HyperConnectionConfig
from .metrics import MAXIMIZED_METRICS, compute_mhc_metrics
from .pruning import project_parameters

INITIAL_SCALE = 0.01
LEADING_READ_SHARE = 0.6  # with a uniform read, the streams get equal gradients and stay equal
DIAGONAL_LOGIT = 4.0
MIN_WRITE_GATE = 0.15  # of a stream that a pretrained model's first writes nearly leave out
STATE_METHODS = {"read_input", "write_output", "create_state", "collapse_state", "pack_state", "unpack_state"}


def describe_mhc_parameters(n: int, mixing: str, hidden_size: int, index: int) -> dict[str, ParameterSpec]:
    """Return the parameters of the connection of `n` streams that has `index` sublayers before it."""
    count = logit_count(n, mixing)

    def create_bias() -> Tensor:
        eye = torch.eye(n, dtype=torch.float64)
        pre, ones = (1 - LEADING_READ_SHARE) / n + LEADING_READ_SHARE * eye[index % n], eye.sum(0)
        parts = [pre, ones, eye] if mixing == "unconstrained" else [pre.logit(), 0 * ones, DIAGONAL_LOGIT * eye]
        return torch.cat([part.flatten() for part in parts])[:count]

    shape = (count, n * hidden_size)
    return {
        "weight": ParameterSpec(shape, lambda: torch.zeros(shape), "weight"),
        "bias": ParameterSpec((count,), create_bias, "bias"),
        "scale": ParameterSpec((3,), lambda: torch.full((3,), INITIAL_SCALE), "scale"),
    }


class KernelConnection:
    """The instance methods of mHC, for any module that has `get_kernel_parameters`. Native ones have them too."""

    maximized_metrics: ClassVar[tuple[str, ...]] = MAXIMIZED_METRICS

    def read_input(self: Any, state: StreamState, config: Any) -> tuple[Tensor, StreamState]:
        streams = open_streams(state.streams, config, "torch", is_precise=False)
        hidden_states, opened = streams.read(self.get_kernel_parameters(config))
        return hidden_states, StreamState(state.streams, (opened, False))

    def compute_metrics(self: Any, state: StreamState, config: Any, earlier: Any) -> dict[str, Tensor]:
        return compute_mhc_metrics(state.streams[:, : config.hc_mult], self.get_kernel_parameters(config), earlier)


@register_connection(DEFAULT_KIND)
class HyperConnection(KernelConnection, Connection):
    """One manifold-constrained hyper-connection. It replaces `x = x + block(norm(x))` with

        h, streams = connection(streams, norm)
        streams = streams + block(h)

    A new connection on equal streams is the plain residual. A subclass that overrides `read_input`, `write_output` or
    another method of the state runs those methods, and not the kernels.

    Args:
        hidden_size: The width of one stream.
        index: The number of sublayers before this one, which selects the stream that it reads most at first.
        settings: The `hc_*` values.
    """

    config_class = HyperConnectionConfig
    has_kernels = True
    weight: nn.Parameter
    bias: nn.Parameter
    scale: nn.Parameter

    def __init_subclass__(cls, **kwargs: Any) -> None:
        super().__init_subclass__(**kwargs)
        cls.has_kernels = cls.has_kernels and not STATE_METHODS & vars(cls).keys()

    def describe_parameters(self) -> dict[str, ParameterSpec]:
        return describe_mhc_parameters(self.settings.hc_mult, self.settings.hc_mixing, self.hidden_size, self.index)

    def get_kernel_parameters(self, config: Any) -> Parameters:
        return Parameters(
            self.weight, self.bias, self.scale, config.hc_mixing, config.hc_sinkhorn_iters, config.variant
        )

    @classmethod
    def write_output(cls, state: StreamState, output: Tensor, config: Any) -> StreamState:
        opened, is_written = state.pending
        if is_written:
            return state._replace(streams=add_gated_output(state.streams[..., : config.hc_mult, :], opened, output))
        return StreamState((opened + output).carried(), (opened, True))

    @classmethod
    def count_state_rows(cls, config: Any) -> int:
        return config.hc_mult + config.hc_single_pass

    @classmethod
    def create_state(cls, hidden_states: Tensor, config: Any) -> StreamState:
        return StreamState(expand_streams(hidden_states, config.hc_mult))

    @classmethod
    def collapse_state(cls, state: StreamState, config: Any) -> Tensor:
        return state.streams[..., -1, :] if state.streams.shape[-2] > config.hc_mult else state.streams.mean(-2)

    @classmethod
    def compute_write_gate(cls, state: StreamState, config: Any) -> Tensor:
        return state.pending[0].post().mean(-1)

    def prune_parameters(self, basis: Any, metrics: dict[str, Tensor], config: Any) -> dict[str, Tensor]:
        values = {name: parameter.detach().cpu().double() for name, parameter in self.named_parameters()}
        return project_parameters(values, metrics["logits"], basis, config)

    @classmethod
    @torch.no_grad()
    def initialize_for_pretraining(cls, connections: list[Any], config: Any) -> str | None:
        """Writes nearly leave out stream 0, and another stream in each third of the depth, so the streams differ.

        Mixing keeps the streams' mean, so with a uniform read and writes of mean 1 this is still the plain residual, up
        to rounding. It applies only where it was measured: with the default streams and mixing.
        """
        if (config.hc_mult, config.hc_mixing, config.hc_single_pass) != (4, "birkhoff", False):
            return None
        for index, connection in enumerate(connections):
            post = torch.full((4,), 2 - MIN_WRITE_GATE)
            post[[0, 1 + 3 * index // len(connections)]] = MIN_WRITE_GATE
            connection.bias[:8] = torch.cat([torch.full((4,), 1 / 4), post / 2]).logit()
        return "with writes split by depth"

    @classmethod
    def open_state(cls, packed_state: Tensor, config: Any, is_precise: bool = False) -> ResidualState:
        if not cls.has_kernels:
            return super().open_state(packed_state, config)
        return open_streams(packed_state, config, config.hc_backend, is_precise)

    def forward(
        self, streams: Any, norm: Any = None, config: Any = None, input_dtype: torch.dtype | None = None
    ) -> tuple[Tensor, Any]:
        """Read `streams`, of shape `[..., hc_mult, hidden_size]`. The arguments are those of `Connection.forward`."""
        if not self.has_kernels:
            return super().forward(streams, norm, config, input_dtype)
        config = config or self.settings
        if type(streams) is InterceptedState:
            if (result := streams.run_callback(self, norm, config, input_dtype)) is not None:
                return result
            streams = streams.state
        streams = self.open_state(streams, config) if isinstance(streams, Tensor) and streams.ndim > 1 else streams
        shape = streams.shape
        if len(shape) < 2 or shape[-2] != config.hc_mult or shape[-1] != self.hidden_size:
            raise ValueError(
                f"Expected streams of shape [..., {config.hc_mult}, {self.hidden_size}], not {list(streams.shape)}. "
                "expand_streams() makes them from hidden states."
            )
        own: Any = self._parameters  # `Module.__getattr__` is slow, and a parametrization or FSDP1 leaves gaps here
        try:
            tensors = own["weight"], own["bias"], own["scale"]
        except KeyError:
            tensors = self.weight, self.bias, self.scale
        for values in tensors:
            if values.dtype.itemsize < 4:
                raise create_narrow_dtype_error(values.dtype)
        parameters = Parameters(*tensors, config.hc_mixing, config.hc_sinkhorn_iters, config.variant)
        return read_with_norm(streams, parameters, norm, input_dtype)


def read_with_norm(
    streams: Any, parameters: Parameters, norm: Any, input_dtype: torch.dtype | None = None
) -> tuple[Tensor, Streams]:
    """Read `streams`, and apply `norm` in the kernels if they can, or else by calling it."""
    fused = None
    if streams.fuses_norm and isinstance(norm, nn.Module):
        fused = get_fusable_norm(norm, operator.index(streams.shape[-1]), input_dtype or streams.dtype)
    if fused is not None:
        return streams.read(parameters, fused if input_dtype is None else Norm(*fused[:3], input_dtype))
    h, streams = streams.read(parameters)
    h = h if input_dtype is None else cast(h, input_dtype)
    return h if norm is None else norm(h), streams


def open_streams(packed_state: Tensor, config: Any, backend: str, is_precise: bool) -> Streams:
    """Wrap a tensor for `backend`. With `hc_single_pass`, one additional row may hold the next sublayer's input."""
    if config.hc_single_pass and packed_state.shape[-2] == config.hc_mult + 1:
        streams = wrap_streams(packed_state[..., :-1, :], backend, config.hc_mixing, is_precise)
        return WithInput(streams, packed_state[..., -1, :].contiguous())
    return wrap_streams(packed_state, backend, config.hc_mixing, is_precise)


def expand_streams(hidden: Tensor, hc_mult: int = HyperConnectionConfig.hc_mult) -> Tensor:
    """Return hidden states of shape `[..., hidden_size]` as `hc_mult` equal streams, without copying them."""
    return hidden.unsqueeze(-2).expand(*hidden.shape[:-1], hc_mult, hidden.shape[-1])


def collapse_streams(streams: Tensor | ResidualState) -> Tensor:
    """Return the mean of the streams, or after a single-pass connection their sum under its `pre`."""
    return streams.mean(-2) if isinstance(streams, Tensor) else streams.collapse()
