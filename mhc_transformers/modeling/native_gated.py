"""Qwen4's own gated residual, on the kernels of the kind "gated". Its layers write their flattened streams inline:

    h, x, post = self.attn_hyper_connection(x)
    x = x + (attention(h).unsqueeze(-2) * post.unsqueeze(-1)).flatten(-2)

On the kernels, `x` is the open streams and `post` is a proxy, for which the second line comes to `x + attention(h)`.
Wherever the kernels don't run, the family's own module does.
"""

import copy
from functools import partial
from typing import Any, Self

import torch
from torch import Tensor, nn

from ..connections import create_settings
from ..kernels import Norm, wrap_streams
from ..kernels.gated import GatedParameters, read_gated_streams
from ..kernels.hooks import is_watched
from ..kernels.triton_streams import TritonStreams
from .layer import DEFAULT_CONTEXT, ForwardContext, HyperConnectedLayer, Stack, create_layer_output
from .layer_boundary import BoundaryState
from .plan import Plan, UnsupportedModelError
from .residual_proxy import LayerProxy
from .stack import HyperConnectedBackbone, pack_to_tensor, unwrap_layer
from .subclassing import add_mixin, require_unpatched

CONNECTION_NAMES = ("attn_hyper_connection", "mlp_hyper_connection")
HEAD_NAME = "hyper_connection_mixer"


class PostProxy:
    """The write gates, which the open streams hold already. A product with them returns the other factor."""

    def unsqueeze(self, dim: int) -> Self:
        return self

    @classmethod
    def __torch_function__(cls, function: Any, types: Any, args: tuple = (), kwargs: dict | None = None) -> Any:
        return args[0] if function in (torch.mul, Tensor.mul, Tensor.__mul__) else NotImplemented


def flatten_state(state: Any) -> Tensor:
    return state if isinstance(state, Tensor) else pack_to_tensor(state).flatten(-2)


def read_native_streams(connection: Any, streams: Any) -> tuple[Tensor, Any]:
    norm, write = connection.hc_norm, connection.block_inject_weight
    weights = connection.input_mix_weight_down.weight, connection.input_mix_weight_up.weight
    parameters = GatedParameters(1 + norm.weight.float(), *weights, write and write.weight, norm.eps, 1.0)
    return read_gated_streams(streams, parameters, Norm(None, norm.eps, 0.0, streams.dtype), streams.dtype)


def has_plain_submodules(connection: Any) -> bool:
    """Return False if a submodule is adapted, quantized, sharded, offloaded or hooked, and so must be called."""
    for name, module in connection._modules.items():
        is_plain = "weight" in module._parameters if name == "hc_norm" else type(module) is nn.Linear
        if not is_plain or is_watched(module) or hasattr(module.weight, "placements"):
            return False
    return True


class NativeGatedConnection:
    hc_settings: Any

    def forward(self: Any, state: Any, is_in_layer: bool = False) -> Any:
        """A layer's connection that is called directly is the family's own."""
        state = state.streams() if isinstance(state, BoundaryState) else state
        is_head = self.block_inject_weight is None
        if (is_in_layer or is_head) and has_plain_submodules(self):
            streams = state
            if isinstance(state, Tensor):
                x = state.unflatten(-1, (self.hc_count, self.hidden_size))
                streams = wrap_streams(x, self.hc_settings.hc_backend, "identity")
            if isinstance(streams, TritonStreams):
                hidden_states, opened = read_native_streams(self, streams)
                return hidden_states if is_head else (hidden_states, opened, PostProxy())
        return super().forward(flatten_state(state))  # type: ignore[misc]


class NativeGatedLayerProxy(LayerProxy):
    def __getattr__(self, name: str) -> Any:
        value = getattr(self._layer, name)
        return partial(value, is_in_layer=True) if name in CONNECTION_NAMES else value


class NativeGatedLayer(HyperConnectedLayer):
    def forward(
        self: Any, hidden_states: Any, *args: Any, hc_context: ForwardContext = DEFAULT_CONTEXT, **kwargs: Any
    ) -> Any:
        state = hidden_states.streams() if isinstance(hidden_states, BoundaryState) else hidden_states
        if getattr(self, "ple", None) is not None:  # the layer adds n-gram features to its streams first
            state = flatten_state(state)
        output = self.native_forward(NativeGatedLayerProxy(self), state, *args, **kwargs)
        if isinstance(output, Tensor):
            return output
        output = create_layer_output(state, output, hc_context, len(CONNECTION_NAMES))
        return output.flatten(-2) if isinstance(output, Tensor) else output


@torch.no_grad()
def require_same_equations(connection: Any, config: Any) -> None:
    """Compare a small connection of this class with the reference, in case Transformers has changed the class."""
    config = copy.copy(config)
    config.hidden_size, config.hc_lowrank = 8, 4
    with torch.random.fork_rng([]), torch.device("cpu"), torch.autocast("cpu", enabled=False):
        small = getattr(connection, "native_class", type(connection))(config).float()
        for parameter in small.parameters():
            parameter.normal_()
        x = torch.randn(1, 5, config.hc_count, 8).float()
        expected, _, post = small(x.flatten(-2))
        found, opened = read_native_streams(small, wrap_streams(x, "torch", "identity"))
    if not (torch.allclose(found, expected, atol=1e-4) and torch.allclose(opened.post(), post, atol=1e-4)):
        raise UnsupportedModelError(f"{type(connection).__name__} doesn't compute the gates that this release knows.")


def is_gated_backbone(module: nn.Module) -> bool:
    return {HEAD_NAME, "layers"} <= module._modules.keys()


def install_gated_kernels(backbone: Any, hc_backend: str) -> None:
    layers = [unwrap_layer(entry, lambda module: CONNECTION_NAMES[0] in module._modules) for entry in backbone.layers]
    connections = [module for module in backbone.modules() if "input_mix_weight_down" in module._modules]
    require_unpatched([backbone, *layers, *connections])
    require_same_equations(connections[0], backbone.config)
    settings = create_settings(hc_kind="gated", hc_mult=backbone.config.hc_count, hc_backend=hc_backend)
    stack = Stack(Plan(), settings, backbone.config.hidden_size, is_native=True)
    for connection in connections:
        add_mixin(connection, NativeGatedConnection, hc_settings=settings)
    for layer in layers:
        add_mixin(layer, NativeGatedLayer, hc_stack=stack, hc_is_last=False)
    attributes = {"hc_path": ["layers"], "hc_has_layer_count": False, "hc_config": backbone.config}
    add_mixin(backbone, HyperConnectedBackbone, hc_stack=stack, hc_head_name=HEAD_NAME, **attributes)
