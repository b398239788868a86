"""A family's own layer, run on streams.

A layer such as

    residual = h;  h = residual + attention(norm(h));  residual = h;  h = residual + mlp(norm(h))

has its own norms, multipliers, dropout and arguments. So its `forward` runs unchanged, on a proxy for `h`. No
family's code is copied.
"""

import inspect
from functools import partial
from typing import Any, Literal, NamedTuple

import torch
from torch import Tensor, nn

from ..connections import ConnectionConfig, get_connection_class
from ..connections.config import STREAM_DTYPES
from ..kernels.read_cache import ReadCache
from ..kernels.state import ResidualState, cast
from ..kernels.triton_streams import TritonStreams
from .layer_boundary import BoundaryState, LayerBoundaryState, SplitBoundaryState
from .plan import Plan, UnsupportedModelError
from .recomputation import StreamRecomputer, restore_streams
from .residual_proxy import LayerProxy, ResidualProxy, TrackedState

# What layers hand each other: `Streams` or a `LayerBoundaryState`, with writes still pending, or a tensor.
StateFormat = Literal["streams", "boundary", "tensor"]


class ForwardContext(NamedTuple):
    """How one forward pass goes through a stack. A layer that is called on its own returns a tensor."""

    state_format: StateFormat = "tensor"
    recomputer: StreamRecomputer | None = None  # under gradient checkpointing
    hidden_dtype: torch.dtype | None = None  # of the embeddings, if `hc_stream_dtype` gives the streams their own
    read_cache: ReadCache | None = None  # of one checkpointed layer


DEFAULT_CONTEXT = ForwardContext()


class Stack:
    """What the layers of a stack share.

    Attributes:
        sublayers: While tracing, the number of sublayers that each layer ran.
        rms_norm_count: While tracing, the number of reads by an RMSNorm.
        input_connection: The module before the layers, for a kind with `has_learned_input`.
        output_connection: The module after the layers, for a kind with `has_learned_output`.
        token_losses: What `input_connection` returned in a training pass, until that is added to the loss.
    """

    rms_norm_count = 0
    input_connection: Any = None
    output_connection: Any = None
    token_losses: Tensor | None = None

    def __init__(self, plan: Plan, settings: ConnectionConfig, hidden_size: int, is_native: bool = False) -> None:
        self.plan, self.settings, self.hidden_size, self.context = plan, settings, hidden_size, DEFAULT_CONTEXT
        self.kind = get_connection_class(settings.hc_kind)
        self.is_native = is_native  # the model's own code creates the streams, and its own head collapses them
        self.sublayers: list[int] | None = None

    def __getstate__(self) -> dict[str, Any]:
        """A tensor inside an autograd graph can't be copied."""
        return vars(self) | {"token_losses": None}

    def get_stream_dtype(self, dtype: torch.dtype) -> tuple[torch.dtype, bool]:
        """Return the streams' dtype for a tensor of `dtype`, and whether they are a 16-bit model's float32 residual."""
        if (stream_dtype := STREAM_DTYPES[self.settings.hc_stream_dtype]) is not None:
            return stream_dtype, False
        return torch.float32 if self.plan.float32 and dtype.itemsize < 4 else dtype, self.plan.float32

    def create_state(self, hidden_states: Tensor, *features: Tensor) -> ResidualState:
        dtype, is_precise = self.get_stream_dtype(hidden_states.dtype)
        return self.kind.open_embeddings(cast(hidden_states, dtype), self.settings, is_precise, *features)

    def open_state(self, x: Tensor) -> ResidualState:
        """Wrap the packed state `x`, in the streams' dtype."""
        dtype, is_precise = self.get_stream_dtype(x.dtype)
        return self.kind.open_state(cast_streams(x, dtype), self.settings, is_precise)


def cast_streams(x: Tensor, dtype: torch.dtype) -> Tensor:
    """Cast streams [..., n, C]. One vector that is broadcast stays broadcast."""
    return cast(x[..., :1, :], dtype).expand(x.shape) if x.stride(-2) == 0 and x.dtype != dtype else cast(x, dtype)


def get_input_dtype(layer: Any, hidden_dtype: torch.dtype | None) -> torch.dtype | None:
    """Return the dtype of the sublayers' inputs, or None if `hc_stream_dtype` is "auto"."""
    stream_dtype = STREAM_DTYPES[layer.hc_stack.settings.hc_stream_dtype]
    if stream_dtype is None:
        return None
    parameter = next(p for p in layer.parameters() if p.is_floating_point())
    device_type = "cpu" if parameter.is_meta else parameter.device.type
    if torch.is_autocast_enabled(device_type) and torch.get_autocast_dtype(device_type) == stream_dtype:
        return stream_dtype  # the sublayer's linear layers would cast to it
    return hidden_dtype or parameter.dtype


class AbsentLayer(nn.Module):
    """Holds the place of a layer that another pipeline stage has."""


class HyperConnectedLayer:
    """Mixed into a native layer's class."""

    hc_stack: Stack
    hc_sublayer_count: int
    hc_is_last: bool  # it is the stack's last, and returns the mean of the streams
    hc_proxy_class: Any = LayerProxy

    def __new__(cls: Any, *args: Any, **kwargs: Any) -> Any:
        """A layer that is built from this class, as Transformers builds a multi-token prediction block, is plain."""
        return cls.native_class(*args, **kwargs) if args or kwargs else super().__new__(cls)

    def __init_subclass__(cls: Any) -> None:
        if "made_from" in vars(cls) and issubclass(cls.__bases__[0], HyperConnectedLayer):
            # Checkpointing goes around our `forward`. Other decorators, such as those that rename arguments, stay.
            forward = inspect.unwrap(cls.__bases__[1].forward, stop=lambda f: "checkpointing" not in f.__code__.co_name)
            cls.native_forward = staticmethod(forward)
        super().__init_subclass__()

    def __call__(self: Any, *args: Any, **kwargs: Any) -> Any:
        """The context goes in as an argument, so that a checkpoint's second pass has it too."""
        stack = self.hc_stack
        context = stack.context
        if context.hidden_dtype is not None and args and isinstance(args[0], Tensor) and args[0].ndim == 3:
            context = stack.context = ForwardContext(context.state_format, context.recomputer, args[0].dtype)
        if context.recomputer is not None and is_checkpointed(self):
            context = context._replace(read_cache=ReadCache())
        if stack.input_connection is None and stack.output_connection is None:
            return super().__call__(*args, hc_context=context, **kwargs)  # type: ignore[misc]
        # These two connections run outside the layer's checkpoint and its FSDP group.
        hidden_states, *rest = args or (kwargs.pop("hidden_states"),)
        if stack.input_connection is not None and isinstance(hidden_states, Tensor) and hidden_states.ndim == 3:
            features, token_losses = stack.input_connection(hidden_states, None, stack.settings)
            state = stack.create_state(hidden_states, features.to(hidden_states.device))
            hidden_states = create_layer_output(state, state, context, 0)
            stack.token_losses = token_losses if self.training and torch.is_grad_enabled() else None
        output = super().__call__(hidden_states, *rest, hc_context=context, **kwargs)  # type: ignore[misc]
        if stack.output_connection is None or not self.hc_is_last:
            return output
        state, *rest = output if isinstance(output, (tuple, list)) else (output,)
        state = state.streams() if isinstance(state, BoundaryState) else state
        dtype = get_input_dtype(self, context.hidden_dtype)
        dtype = dtype and (context.hidden_dtype or dtype)
        hidden_states, _ = stack.output_connection(state, None, stack.settings, dtype)
        return (hidden_states, *rest) if isinstance(output, (tuple, list)) else hidden_states

    def forward(
        self: Any, hidden_states: Any, *args: Any, hc_context: ForwardContext = DEFAULT_CONTEXT, **kwargs: Any
    ) -> Any:
        """Takes the embeddings [B, S, C] or streams [B, S, n, C]. Returns streams; the last layer, their mean."""
        stack = self.hc_stack
        streams = hidden_states.streams() if isinstance(hidden_states, BoundaryState) else hidden_states
        if isinstance(streams, Tensor):
            streams = stack.create_state(streams) if streams.ndim == 3 else stack.open_state(streams)
        if hc_context.read_cache is not None and isinstance(streams, TritonStreams):
            streams.read_cache = hc_context.read_cache
            streams.read_cache.start_pass()
        input_dtype = get_input_dtype(self, hc_context.hidden_dtype)
        shape = streams.shape[:-2] + streams.shape[-1:]
        residual = ResidualProxy(
            TrackedState(self, streams, 0, input_dtype), shape, input_dtype or streams.dtype, shape
        )
        output = self.native_forward(self.hc_proxy_class(self), residual, *args, **kwargs)
        output_proxy = output[0] if isinstance(output, (tuple, list)) else output
        if type(output_proxy) is not ResidualProxy or output_proxy.value.streams.is_open:
            raise UnsupportedModelError(
                "its layers don't end by adding to their residual, as where a norm follows that sum (post-LayerNorm)"
            )
        state = output_proxy.value
        if stack.sublayers is not None:
            stack.sublayers.append(state.read_count)
        elif state.read_count != self.hc_sublayer_count:
            raise UnsupportedModelError(f"a layer ran {state.read_count} of its {self.hc_sublayer_count} sublayers")
        if self.hc_is_last and stack.output_connection is None:
            result = state.streams.collapse()
            result = result if input_dtype is None else cast(result, hc_context.hidden_dtype or input_dtype)
        else:
            result = create_layer_output(streams, state.streams, hc_context, state.read_count * state.is_unedited)
        return (result, *output[1:]) if isinstance(output, (tuple, list)) else result


def is_checkpointed(layer: nn.Module) -> bool:
    return layer.training and torch.is_grad_enabled() and getattr(layer, "gradient_checkpointing", False)


def create_layer_output(
    input_state: ResidualState, streams: ResidualState, context: ForwardContext, read_count: int
) -> Any:
    """Return a layer's output in the context's format, from its input state and its final `streams`.

    Args:
        read_count: The layer's reads, or 0 if anything but its connections has changed the streams.
    """
    if context.state_format == "streams":
        return streams
    if context.state_format == "boundary" and (split := streams.split_tensors()) is not None:
        return SplitBoundaryState(*split)
    if not isinstance(streams, TritonStreams) or not streams.writes:
        return streams.carried()
    if context.state_format == "boundary":
        if (
            context.recomputer is not None
            and isinstance(input_state, TritonStreams)
            and len(input_state.writes) == 4
            and len(streams.writes) == 2 * read_count > 0
        ):
            context.recomputer.record_streams(input_state, streams.x)  # the layer's first read stored them
        boundary_state, cache = LayerBoundaryState.of(streams, context.recomputer), context.read_cache
        if cache is not None and cache.take_stored_streams is None and 0 < read_count <= 2:  # at most one read stored
            cache.take_stored_streams = partial(restore_streams, boundary_state.hidden.saved)
        return boundary_state
    stored = streams.carried()
    if context.recomputer is not None and stored.shape == streams.shape:
        context.recomputer.record_streams(streams, stored)
    return stored
