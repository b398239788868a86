"""Installs connections in a family's stack of layers, and selects the state format of each forward pass."""

import copy
import functools
import itertools
from collections.abc import Callable
from contextlib import nullcontext
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint
from transformers import PreTrainedModel, initialization

from ..connections import Connection, ConnectionConfig, Position, create_connection
from ..kernels.hooks import FSDP, RECORDERS, is_watched
from ..kernels.state import ResidualState, cast
from .layer import (
    DEFAULT_CONTEXT,
    AbsentLayer,
    ForwardContext,
    HyperConnectedLayer,
    Stack,
    StateFormat,
    is_checkpointed,
)
from .layer_boundary import BoundaryState
from .plan import INPUT_NAME, OUTPUT_NAME, SUBLAYER_NAMES, Plan, UnsupportedModelError, get_config_at, list_ancestors
from .recomputation import StreamRecomputer, saved_tensors_are_hooked
from .subclassing import get_mixed_class

ConnectionFactory = Callable[[int, nn.Module, Position], nn.Module]  # takes the hidden size and the nearest layer


class HyperConnectedBackbone:
    """Mixed into the class of the innermost Transformers model around a stack."""

    hc_stack: Stack
    hc_path: list[str]  # from here to the list of layers
    hc_has_layer_count: bool  # the config's `num_hidden_layers` is the length of that list
    hc_head_name = "hc_head"  # of the module that collapses the streams of a native model
    hc_config: Any  # the whole model's

    def __init_subclass__(cls) -> None:
        if HyperConnectedBackbone in cls.__bases__:
            cls.forward = wrap_backbone_forward(cls.__bases__[1].forward)  # type: ignore[attr-defined]
        super().__init_subclass__()

    def _init_weights(self, module: nn.Module) -> None:
        """Transformers initialises a module with its nearest model's method."""
        initialize_module(module, super()._init_weights)  # type: ignore[misc]

    def _deepstack_process(self, hidden_states: Any, mask: Tensor, features: Tensor) -> Tensor:
        """Qwen3-VL adds image features to the residual between layers. Every stream gets them."""
        x, stack = pack_to_tensor(hidden_states), self.hc_stack
        if x.ndim == 4:
            rows = torch.arange(x.shape[-2], device=features.device).unsqueeze(-1)
            features = features.unsqueeze(-2) * (rows < stack.kind.count_residual_rows(stack.settings))
        return super()._deepstack_process(x, mask, features)  # type: ignore[misc]

    def save_pretrained(self: Any, *args: Any, **kwargs: Any) -> None:
        """Alone, it would be saved under its family's config, and load again without its connections."""
        if self.config is not self.hc_config:
            raise ValueError(
                "This is only a part of a converted model, and would load without its connections. Save the whole "
                "model; AutoModel.from_pretrained() then loads it without its head."
            )
        super().save_pretrained(*args, **kwargs)  # type: ignore[misc]


def initialize_module(module: nn.Module, native: Callable[[nn.Module], None]) -> None:
    if not isinstance(module, Connection):
        native(module)
    elif not module.is_on_meta_device():
        for name, value in module.create_initial_values().items():
            initialization.copy_(getattr(module, name), value)  # spares what was loaded


def wrap_backbone_forward(native_forward: Any) -> Any:
    @functools.wraps(native_forward)
    def forward(self: Any, *args: Any, **kwargs: Any) -> Any:
        if vars(self).get("_is_replica"):  # DataParallel runs its replicas on threads
            self.hc_stack = copy.copy(self.hc_stack)
        stack, layers = self.hc_stack, link_layers(self)
        if stack.kind.has_learned_input or stack.kind.has_learned_output:
            link_end_connections(self, stack)
        head = self._modules[self.hc_head_name] if stack.is_native else stack.output_connection
        recorded = kwargs.get("output_hidden_states", self.config.output_hidden_states) not in (None, False)
        recomputer = StreamRecomputer() if can_recompute_streams(layers) else None
        is_seen = recorded or (head is not None and is_watched(head, but=(RECORDERS, FSDP)))
        hidden_dtype = None if stack.settings.hc_stream_dtype == "auto" else self.dtype
        stack.context = ForwardContext("tensor" if is_seen else select_state_format(layers), recomputer, hidden_dtype)
        try:
            with nullcontext() if recomputer is None else recomputer.use_hooks():
                output = native_forward(self, *args, **kwargs)
        finally:
            stack.context = DEFAULT_CONTEXT
        if stack.is_native:
            return output
        if isinstance(output, tuple):
            return tuple(
                collapse_recorded_states(part, stack, hidden_dtype) if type(part) is tuple else part for part in output
            )
        if getattr(output, "hidden_states", None) is not None:
            output.hidden_states = collapse_recorded_states(output.hidden_states, stack, hidden_dtype)
        return output

    return forward


def link_layers(backbone: Any) -> list[nn.Module]:
    """Return the stack's layers, after marking the last one. Users remove, copy and repeat layers at any time."""
    holder = backbone
    for name in backbone.hc_path:
        holder = getattr(holder, name)
    layers = list(holder)
    last = min(len(layers), backbone.config.num_hidden_layers if backbone.hc_has_layer_count else len(layers)) - 1
    for index, entry in enumerate(layers):
        if isinstance(entry, AbsentLayer):
            continue
        layer = entry if isinstance(entry, HyperConnectedLayer) else unwrap_layer(entry, is_connected)
        is_last = index in (last, len(layers) - 1) and not backbone.hc_stack.is_native
        if layer.hc_is_last != is_last or layer.hc_stack is not backbone.hc_stack:
            if is_last and any(entry is other for other in layers[:index]):  # one module in two places
                layer = layers[index] = holder[index] = copy.copy(entry)
            layer.hc_is_last, layer.hc_stack = is_last, backbone.hc_stack
    return [entry for entry in layers if not isinstance(entry, AbsentLayer)]


def is_connected(module: nn.Module) -> bool:
    return isinstance(module, HyperConnectedLayer)


def unwrap_layer(entry: nn.Module, is_layer: Callable[[nn.Module], bool]) -> Any:
    for module in entry.modules():
        if is_layer(module):
            return module
    if type(entry).__name__ == "PipelineIdentityLayer":
        raise ValueError(
            "DistributedConfig's pp_size passes one hidden state between its stages, and the streams need several. "
            "Load the model without it, and split it with mhc_transformers.pipeline_stages()."
        )
    raise ValueError(f"A {type(entry).__name__} in this stack has no connections. Edit the source, then convert it.")


def select_state_format(layers: list[nn.Module]) -> StateFormat:
    """A wrapper, a hook or a change of device needs tensors between the layers. FSDP and checkpointing need less."""
    if not all(isinstance(layer, HyperConnectedLayer) for layer in layers):
        return "tensor"
    if not any(is_checkpointed(layer) or is_watched(layer, but=(RECORDERS,)) for layer in layers):
        return "streams"
    return "boundary" if is_eager_and_unhooked() and all(map(accepts_boundary_state, layers)) else "tensor"


def accepts_boundary_state(layer: Any) -> bool:
    if is_watched(layer, but=(RECORDERS, FSDP)) or layer._compiled_call_impl is not None:
        return False
    if not is_checkpointed(layer):
        return True
    function = layer._gradient_checkpointing_func  # the reentrant kind, and offloading, see only bare tensors
    return getattr(function, "func", None) is checkpoint and function.keywords.get("use_reentrant") is False


def can_recompute_streams(layers: list[Any]) -> bool:
    """PyTorch refuses saved-tensor hooks around a selective checkpoint, which is one with a `context_fn`."""
    functions = [layer._gradient_checkpointing_func for layer in layers if is_checkpointed(layer)]
    if not functions or not is_eager_and_unhooked():
        return False
    return not any("context_fn" in getattr(function, "keywords", ()) for function in functions)


def is_eager_and_unhooked() -> bool:
    """Return whether neither the compiler nor saved-tensor hooks control what the backward keeps."""
    return not torch.compiler.is_compiling() and not saved_tensors_are_hooked()


def pack_to_tensor(states: Tensor | ResidualState | BoundaryState) -> Tensor:
    states = states.streams() if isinstance(states, BoundaryState) else states
    return states if isinstance(states, Tensor) else states.carried()


def collapse_recorded_states(states: tuple, stack: Stack, dtype: torch.dtype | None) -> tuple:
    """Collapse each recorded state among `states`, so that all have the shape `[batch, length, hidden_size]`."""
    kind, settings = stack.kind, stack.settings

    def collapse_recorded_state(state: Any) -> Any:
        is_packed = isinstance(state, Tensor) and state.shape[2:] == (
            kind.count_state_rows(settings),
            stack.hidden_size,
        )
        if not is_packed and not isinstance(state, (ResidualState, BoundaryState)):
            return state
        packed_state = pack_to_tensor(state)
        return cast(
            kind.collapse_state(kind.unpack_state(packed_state, settings), settings), dtype or packed_state.dtype
        )

    return tuple(map(collapse_recorded_state, states))


def install_connections(base: PreTrainedModel, plan: Plan, config: Any, factory: ConnectionFactory) -> Stack:
    """Give the stack that `plan` describes its connections, in place."""
    try:
        layers = base.get_submodule(plan.path)
    except AttributeError:
        raise UnsupportedModelError(f"{type(base).__name__} has no stack of layers at {plan.path!r}") from None
    stack_config = get_config_at(base, plan.path)
    if getattr(stack_config, "layerdrop", 0) or getattr(stack_config, "decoder_layerdrop", 0):
        raise UnsupportedModelError("LayerDrop may skip the layer that ends the streams; set it to 0 in the config")
    stack = Stack(plan, config.settings, stack_config.hidden_size)
    for index in range(len(layers)):
        install_layer_connections(layers, index, stack, factory)
    path, backbone = next((path, m) for path, m in list_ancestors(base, plan.path) if isinstance(m, PreTrainedModel))
    if isinstance(backbone, HyperConnectedBackbone):
        raise UnsupportedModelError("its stacks lie in one model, so only one of them can be converted")
    backbone.__class__ = get_mixed_class(HyperConnectedBackbone, type(backbone), type(backbone))
    counted = getattr(backbone.config, "num_hidden_layers", None) == len(layers)
    vars(backbone).update(hc_stack=stack, hc_path=path.split("."), hc_has_layer_count=counted, hc_config=config)
    install_end_connections(backbone, layers, stack, factory)
    return stack


def install_layer_connections(layers: Any, index: int, stack: Stack, factory: ConnectionFactory) -> None:
    layer, counts = layers[index], stack.plan.counts(len(layers))
    if any(name.endswith(("_hc", "hyper_connection")) for name, _ in layer.named_children()):
        raise UnsupportedModelError("it has hyper-connections of its own")
    layer.__class__ = get_mixed_class(HyperConnectedLayer, type(layer), type(layer))
    vars(layer).update(hc_stack=stack, hc_sublayer_count=counts[index], hc_is_last=index == len(layers) - 1)
    for sublayer_index, name in enumerate(SUBLAYER_NAMES[: counts[index]], sum(counts[:index])):
        position = Position("sublayer", sublayer_index, sum(counts))
        layer.add_module(name, factory(stack.hidden_size, layer, position).train(layer.training))


def install_end_connections(backbone: nn.Module, layers: Any, stack: Stack, factory: ConnectionFactory) -> None:
    """Add the kind's connections before and after `layers` to `backbone`. A stage's absent layer gets none."""
    count = sum(stack.plan.counts(len(layers)))
    for name, is_needed, layer, position in (
        (INPUT_NAME, stack.kind.has_learned_input, layers[0], Position("input", 0, count)),
        (OUTPUT_NAME, stack.kind.has_learned_output, layers[-1], Position("output", count, count)),
    ):
        if is_needed and is_connected(layer):
            backbone.add_module(name, factory(stack.hidden_size, layer, position).train(layer.training))
    link_end_connections(backbone, stack)


def link_end_connections(backbone: nn.Module, stack: Stack) -> None:
    """An adapter replaces these modules with wrappers at any time."""
    stack.input_connection, stack.output_connection = map(backbone._modules.get, (INPUT_NAME, OUTPUT_NAME))
    stack.token_losses = None


def create_connection_factory(settings: ConnectionConfig, device: Any = None) -> ConnectionFactory:
    """Return a factory for `install_connections`, which numbers its connections from 0.

    Args:
        device: By default that of each layer's first parameter.
    """
    indices = itertools.count()

    def create_next_connection(hidden_size: int, layer: nn.Module, position: Position) -> nn.Module:
        return create_connection(
            hidden_size, next(indices), settings, device or next(layer.parameters()).device, position
        )

    return create_next_connection
