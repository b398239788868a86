"""The connections of models that have mHC of their own, in our terms."""

from collections.abc import Iterator
from typing import Any

from torch import Tensor, nn

from ..connections import Connection
from ..connections.mhc.metrics import MAXIMIZED_METRICS, compute_mhc_metrics
from ..kernels import Parameters
from ..kernels.norms import find_eps_name
from ..kernels.spec import Variant
from .zero3 import get_full_shape

FAMILIES = ("deepseek_v4", "glm5_next", "hy_v4", "hy_v4_vl")
KINDS = {"fn": "weight", "base": "bias", "scale": "scale"}  # a learned head's names start with hc_


def get_family(config: Any) -> str:
    return config.get_text_config().model_type.removesuffix("_text")


def has_native_mhc(config: Any) -> bool:
    return get_family(config) in FAMILIES


def has_gated_streams(config: Any) -> bool:
    return get_family(config).startswith("qwen4")


def explain_missing_connections(config: Any) -> str:
    """For a model that is neither converted nor native."""
    if has_gated_streams(config):
        return (
            "has hyper-connections of its own, with gates for each channel. That is not mHC, so the commands treat it "
            "as a plain model. In Python, apply_kernels(model) runs it on our kernels."
        )
    return "has no hyper-connections. Convert it first, with `mhc convert`."


def is_native_connection(module: nn.Module) -> bool:
    return type(module).__name__.endswith("HyperConnection") and "fn" in module._parameters


def is_native_head(module: nn.Module) -> bool:
    return type(module).__name__.endswith("HyperHead")


def is_native_backbone(module: nn.Module) -> bool:
    return {"hc_head", "layers"} <= module._modules.keys() and has_native_mhc(module.config)


def is_any_connection(module: nn.Module) -> bool:
    return isinstance(module, Connection) or is_native_connection(module)


def needs_float32(module: nn.Module) -> bool:
    """Return whether an engine's mixed precision must spare the parameters of `module`."""
    return is_any_connection(module) or is_native_head(module)


def get_native_rules(connection: Any) -> tuple[str, int, str]:
    """Its mixing, its rounds of Sinkhorn and its variant."""
    norm_eps, eps = getattr(connection.input_norm, str(find_eps_name(connection.input_norm))), float(connection.hc_eps)
    if hasattr(connection, "hc_sinkhorn_iters"):
        return "sinkhorn", connection.hc_sinkhorn_iters, Variant(norm_eps=norm_eps, eps=eps).encoded()
    magnitude = float(connection.hc_post_magnitude)
    return "identity", 1, Variant(norm_eps=norm_eps, eps=eps, magnitude=magnitude, post_eps=eps).encoded()


def get_native_parameters(connection: Any, rules: tuple[str, int, str]) -> Parameters:
    scale = connection.scale if rules[0] != "identity" else nn.functional.pad(connection.scale, (0, 1))
    return Parameters(connection.fn, connection.base, scale, *rules)


def compute_native_metrics(connection: Any, streams: Tensor, earlier: Any) -> dict[str, Tensor]:
    """Measure a native connection that runs without `apply_kernels`. The arguments are `compute_mhc_metrics`'s."""
    return compute_mhc_metrics(streams, get_native_parameters(connection, get_native_rules(connection)), earlier)


def get_maximized_metrics(connection: Any) -> tuple[str, ...]:
    return connection.maximized_metrics if isinstance(connection, Connection) else MAXIMIZED_METRICS


def iterate_connection_parameters(model: nn.Module) -> Iterator[tuple[str, nn.Parameter, int]]:
    """Yield the parameters of all connections and learned heads.

    Each comes with its optimizer group, and with its number of inputs if it is a weight, or else with the largest such
    number in its connection. A parameter that a subclass creates itself is a weight if it is a matrix, and otherwise a
    bias.
    """
    found: list[tuple[str, nn.Parameter]]
    for module in model.modules():
        if isinstance(module, Connection):
            groups = {name: spec.optimizer_group for name, spec in module.describe_parameters().items()}
            found = [
                (groups.get(n, "weight" if len(get_full_shape(p)) > 1 else "bias"), p)
                for n, p in module.named_parameters()
            ]
        elif is_native_connection(module) or is_native_head(module):
            found = [(KINDS[name.removeprefix("hc_")], p) for name, p in module.named_parameters()]
        else:
            continue
        width = max((get_full_shape(p)[-1] for group, p in found if group in ("weight", "projection")), default=1)
        yield from ((group, p, get_full_shape(p)[-1] if group == "weight" else width) for group, p in found)
