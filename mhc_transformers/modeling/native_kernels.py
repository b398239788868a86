"""`apply_kernels`: a model with mHC of its own, on our connection.

Its layers write the streams inline:

    post, comb, h = self.attn_hc(x)
    x = post.unsqueeze(-1) * attention(norm(h)).unsqueeze(-2) + torch.matmul(comb.transpose(-1, -2), x)

So they run on proxies, as a converted layer does, for which that whole line comes to `residual + y`.
"""

import copy
from typing import Any, Self

import torch
from torch import Tensor, nn

from ..connections import ConnectionConfig, HyperConnection, create_settings
from ..connections.mhc.connection import KernelConnection, collapse_streams, read_with_norm
from ..connections.states import InterceptedState
from ..kernels import Parameters, Streams, wrap_streams
from ..kernels.spec import logit_count
from .fsdp import require_exact_gathering
from .layer import HyperConnectedLayer, Stack
from .layer_boundary import LayerBoundaryState
from .native import (
    explain_missing_connections,
    get_native_parameters,
    get_native_rules,
    is_native_backbone,
    is_native_connection,
    is_native_head,
)
from .native_gated import install_gated_kernels, is_gated_backbone
from .plan import SUBLAYER_NAMES, Plan, UnsupportedModelError
from .residual_proxy import LayerProxy, ResidualProxy, SubmoduleProxy
from .stack import HyperConnectedBackbone, pack_to_tensor, unwrap_layer
from .subclassing import add_mixin, require_unpatched


class Term:
    """Of a write. The connection does its own casting and broadcasting."""

    def to(self, dtype: torch.dtype) -> Self:
        return self

    def float(self) -> Self:
        return self

    def unsqueeze(self, dim: int) -> Self:
        return self


class Output(Term):
    def __init__(self, y: Tensor) -> None:
        self.y = y


class Post(Term):
    def __mul__(self, output: Output) -> Tensor:
        return output.y


class Comb(Term):
    def transpose(self, *dims: int) -> "Res":
        return Res()


class Res:
    @classmethod
    def __torch_function__(cls, function: Any, types: Any, args: tuple = (), kwargs: dict | None = None) -> Any:
        return args[1] if function is torch.matmul and type(args[1]) is ResidualProxy else NotImplemented


class Sublayer(SubmoduleProxy):
    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        out = super().__call__(*args, **kwargs)
        if args and type(args[0]) is ResidualProxy:  # the norm
            return out
        return (Output(out[0]), *out[1:]) if isinstance(out, tuple) else Output(out)


def create_terms_with_comb(residual: ResidualProxy) -> tuple:
    return Post(), Comb(), residual


def create_terms_without_comb(residual: ResidualProxy) -> tuple:
    return Post(), residual


class NativeLayerProxy(LayerProxy):
    def __getattr__(self, name: str) -> Any:
        if name in SUBLAYER_NAMES:  # the read waits for the norm, so that the two can be fused
            return (
                create_terms_without_comb
                if self._layer.hc_stack.settings.hc_mixing == "identity"
                else create_terms_with_comb
            )
        module = self._layer._modules.get(name)
        return getattr(self._layer, name) if module is None else Sublayer(module)


class NativeLayer(HyperConnectedLayer):
    hc_proxy_class = NativeLayerProxy


class NativeConnection(KernelConnection):
    hc_rules: tuple[str, int, str]

    def get_kernel_parameters(self, config: ConnectionConfig) -> Parameters:
        return get_native_parameters(self, self.hc_rules)

    def forward(
        self: Any, streams: Any, norm: Any = None, settings: ConnectionConfig | None = None, _: None = None
    ) -> tuple:
        """Called as the family calls it, with no `settings`, it is the family's own."""
        if settings is None:
            return super().forward(streams)  # type: ignore[misc]
        if type(streams) is InterceptedState:
            if (result := streams.run_callback(self, norm, settings, None)) is not None:
                return result
            streams = streams.state
        return read_with_norm(streams, get_native_parameters(self, self.hc_rules), norm)


class NativeHead:
    hc_rules: tuple[str, int, str]
    hc_settings: ConnectionConfig

    def forward(self: Any, streams: Any) -> Tensor:
        """A learned head is a connection's read, so it is given zeros for the logits that it lacks."""
        streams = streams.streams() if isinstance(streams, LayerBoundaryState) else streams
        if "hc_fn" not in self._parameters:
            return collapse_streams(streams)
        if not isinstance(streams, Streams):
            streams = HyperConnection.open_state(pack_to_tensor(streams), self.hc_settings)
        n, pad = streams.shape[-2], nn.functional.pad
        # The kernels can take pending writes only under those writes' own mixing. PyTorch is spared the Sinkhorn.
        rules = self.hc_rules if streams.fuses_norm else ("identity", *self.hc_rules[1:])
        lacking = logit_count(n, rules[0]) - n
        padded = pad(self.hc_fn, (0, 0, 0, lacking)), pad(self.hc_base, (0, lacking)), pad(self.hc_scale, (0, 2))
        return streams.read(Parameters(*padded, *rules))[0]


@torch.no_grad()
def require_same_equations(connection: Any, config: Any) -> None:
    """A small connection of this class beside ours, in case Transformers has changed it."""
    config = copy.copy(config)
    config.hidden_size = 8
    with torch.random.fork_rng([]), torch.device("cpu"), torch.autocast("cpu", enabled=False):
        small = getattr(connection, "native_class", type(connection))(config).float()
        for parameter in small.parameters():
            parameter.normal_()
        x, y = torch.randn(1, 5, config.hc_mult, 8).float(), torch.randn(1, 5, 8).float()
        post, *comb, read = small(x)
        found, streams = wrap_streams(x, "torch", "sinkhorn").read(
            get_native_parameters(small, get_native_rules(small))
        )
        written = post.unsqueeze(-1) * y.unsqueeze(-2) + (comb[0].mT @ x if comb else x)
    if not all(torch.allclose(a, b, atol=1e-4) for a, b in ((found, read), ((streams + y).tensor(), written))):
        raise UnsupportedModelError(f"{type(connection).__name__} doesn't compute the mHC that this release knows.")


def install_mhc_kernels(backbone: Any, hc_backend: str) -> None:
    connections = [module for module in backbone.modules() if is_native_connection(module)]
    layers = [unwrap_layer(entry, lambda module: "attn_hc" in module._modules) for entry in backbone.layers]
    heads = [module for module in backbone.modules() if is_native_head(module)]
    require_unpatched([backbone, *layers, *connections, *heads])
    require_same_equations(connections[0], backbone.config)
    rules = get_native_rules(connections[0])
    settings = create_settings(
        hc_mult=backbone.config.hc_mult, hc_mixing=rules[0], hc_sinkhorn_iters=rules[1], hc_backend=hc_backend
    )
    stack = Stack(Plan(), settings, backbone.config.hidden_size, is_native=True)
    for connection in connections:
        add_mixin(connection, NativeConnection, hc_rules=rules)
    for head in heads:
        add_mixin(head, NativeHead, hc_rules=rules, hc_settings=settings)
    for layer in layers:
        add_mixin(layer, NativeLayer, hc_stack=stack, hc_sublayer_count=2, hc_is_last=False)
    attributes = {"hc_path": ["layers"], "hc_has_layer_count": False, "hc_config": backbone.config}
    add_mixin(backbone, HyperConnectedBackbone, hc_stack=stack, **attributes)


def apply_kernels(model: Any, hc_backend: str = "auto") -> Any:
    """Run a model that has hyper-connections of its own on this package's kernels, in place, and return the model.

    Parameters, `state_dict` and saves don't change.

    Args:
        model: A loaded `deepseek_v4`, `glm5_next`, `hy_v4`, `hy_v4_vl`, `qwen4`, `qwen4_moe` or `qwen4_exp`.
        hc_backend: "auto", "triton" or "torch".
    """
    if not hasattr(model, "config"):
        raise ValueError(f"apply_kernels takes a loaded Transformers model, not a {type(model).__name__}.")
    if model.config.model_type == "mhc":  # it runs on them already
        model.config.hc_backend = hc_backend
        return model
    installers = {module: install_mhc_kernels for module in model.modules() if is_native_backbone(module)}
    installers |= {module: install_gated_kernels for module in model.modules() if is_gated_backbone(module)}
    if not installers:
        raise UnsupportedModelError(f"{model.config.model_type!r} {explain_missing_connections(model.config)}")
    require_exact_gathering(model)
    for backbone, install_kernels in installers.items():
        install_kernels(backbone, hc_backend)
    return model
