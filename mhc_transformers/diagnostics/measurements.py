"""Per-sublayer measurements, summed as the model runs, in memory that doesn't grow with the text."""

import re
from typing import Any

import torch
from torch import Tensor, nn
from transformers import PreTrainedModel

from ..connections import Connection, get_connection_class
from ..connections.states import InterceptedState
from ..kernels.gradients import disable_autocast
from ..modeling.native import (
    compute_native_metrics,
    explain_missing_connections,
    get_maximized_metrics,
    is_any_connection,
    is_native_backbone,
)
from ..modeling.plan import get_base_model
from ..modeling.stack import HyperConnectedBackbone

FLAGS = ("trained", "narrow", "non_finite")
MAX_LABEL = 16  # the largest value of a kind's `token_label`
MAX_SAMPLE_TOKENS = 400
Totals = dict[str, Tensor]


def check_parameters(connection: Any, device: torch.device) -> Totals:
    """Return the FLAGS of a connection's parameters. A native connection counts as trained."""
    names = connection.describe_parameters() if isinstance(connection, Connection) else connection._parameters
    values = {name: getattr(connection, name).float() for name in names}
    flags = {"trained": True, "narrow": False, "non_finite": not all(t.isfinite().all() for t in values.values())}
    if isinstance(connection, Connection):
        flags |= compare_with_initial_values(values, connection.create_initial_values())
    return {name: torch.tensor(float(flag), device=device) for name, flag in flags.items()}


def compare_with_initial_values(values: Totals, initial: Totals) -> dict[str, bool]:
    # Rounded values give a cast away even after they were loaded back as float32.
    rounded = [
        dtype for dtype in (torch.bfloat16, torch.float16) if all(t.to(dtype).eq(t).all() for t in values.values())
    ]
    unchanged = all(
        t.cpu().equal(initial[name].to(rounded[0] if rounded else t.dtype).float()) for name, t in values.items()
    )
    is_representable = unchanged and all(t.cpu().equal(initial[name]) for name, t in values.items())
    return {"trained": not unchanged, "narrow": bool(rounded) and not is_representable}


def compute_token_metrics(connection: Any, packed_state: Tensor, config: Any, earlier: Totals | None) -> Totals:
    """Return the connection's metrics for each token of `packed_state`, of shape `[T, row_count, hidden_size]`.

    Args:
        config: None for a native connection that runs without `apply_kernels`.
    """
    if config is None:
        return compute_native_metrics(connection, packed_state, earlier)
    kind = get_connection_class(config.hc_kind)
    state = kind.unpack_state(packed_state, config)
    metrics = connection.compute_metrics(state, config, earlier)
    if "write_gate" not in metrics and kind.has_method("compute_write_gate"):
        metrics = metrics | {"write_gate": kind.compute_write_gate(connection.read_input(state, config)[1], config)}
    return metrics


def merge_totals(totals: Totals, more: Totals, maximized: tuple[str, ...]) -> None:
    for name, value in more.items():
        combine = torch.maximum if name in maximized else torch.add
        totals[name] = combine(totals[name], value) if name in totals else value


class MetricRecorder:
    """Measures every forward pass of `model` while it is attached, leaving out padding. It changes no result."""

    def __init__(self, model: nn.Module, images: bool | None = None) -> None:
        """Of two stacks it measures the text one, unless `images` is true."""
        self.outer: Any = next(m for m in model.modules() if isinstance(m, PreTrainedModel))
        backbones = [m for m in model.modules() if isinstance(m, HyperConnectedBackbone) or is_native_backbone(m)]
        if not backbones:
            raise ValueError(f"This model {explain_missing_connections(self.outer.config)}")
        fitting = [m for m in backbones if hasattr(m.config, "vocab_size") != bool(images)]
        if not fitting and images is not None:
            raise ValueError(f"This model has no hyper-connections in a {'vision' if images else 'text'} stack.")
        self.backbone: Any = (fitting or backbones)[0]
        self.layers = self.backbone.get_submodule(".".join(getattr(self.backbone, "hc_path", ["layers"])))
        names = {
            m: f"{path.partition('.')[0]}.{re.findall(r'([a-z]+)_hc', path)[0]}"
            for path, m in self.layers.named_modules()
            if is_any_connection(m)
        }
        self.names = list(dict.fromkeys(names.values()))
        self.indices = {m: self.names.index(name) for m, name in names.items()}  # an adapter's copy has its original's
        self.totals: dict[int, Totals] = {}
        self.handles: list[Any] = []
        self.running = False
        self.mask: Tensor | None = None
        self.earlier_metrics: Totals | None = None
        self.maximized = (*FLAGS, *get_maximized_metrics(next(iter(names))))
        self.token_label = getattr(next(iter(names)), "token_label", None)
        self.first_labels: list[int] = []  # of the first batch's tokens, at the first sublayer

    def attach(self) -> None:
        self.handles = [
            *(
                m.register_forward_pre_hook(self.start_forward, with_kwargs=True)
                for m in dict.fromkeys([get_base_model(self.outer), self.backbone])
            ),
            self.backbone.register_forward_hook(self.finish_forward, always_call=True),
            *(m.register_forward_pre_hook(self.intercept_state) for m in self.indices),
        ]

    def detach(self) -> None:
        while self.handles:
            self.handles.pop().remove()

    def start_forward(self, backbone: nn.Module, args: tuple, kwargs: dict[str, Any]) -> None:
        mask = kwargs.get("attention_mask", args[1] if len(args) > 1 else None)
        self.running, self.earlier_metrics = True, None
        if isinstance(mask, Tensor) and mask.ndim == 2:  # a vision-language model hands its decoder another kind
            self.mask = mask.bool() if hasattr(self.backbone.config, "vocab_size") else None

    def finish_forward(self, *_: Any) -> None:
        self.running, self.mask, self.earlier_metrics = (
            False,
            None,
            None,
        )  # what checkpointing recomputes later is not counted again

    def intercept_state(self, connection: nn.Module, args: tuple) -> tuple | None:
        if not self.running:
            return None
        if isinstance(args[0], Tensor):  # a native model without our kernels
            self.measure(connection, args[0], None)
            return None
        return InterceptedState.wrap_state(args[0], self.measure), *args[1:]

    @torch.no_grad()
    def measure(self, connection: nn.Module, state: Any, config: Any, *_: Any) -> None:
        x = state if isinstance(state, Tensor) else state.carried()
        mask = self.mask
        if parallel_state := getattr(self.backbone, "hc_parallel_state", None):  # `x` has this rank's tokens
            tokens = parallel_state.tokens
            mask = x.new_ones(tokens.shape, dtype=torch.bool) if mask is None else mask[:, -tokens.shape[1] :]
            mask = tokens.select_shard(mask)
        x = x.flatten(0, 1) if mask is None else x[mask[:, -x.shape[1] :].to(x.device)]
        if not len(x):
            return
        with disable_autocast(x):
            if (place := self.indices[connection]) not in self.totals:
                self.totals[place] = check_parameters(connection, x.device)
            metrics = self.earlier_metrics = compute_token_metrics(connection, x.float(), config, self.earlier_metrics)
        metrics = {name: values.double() for name, values in metrics.items()}
        if self.token_label:
            labels = metrics.pop(self.token_label).long()
            self.first_labels = self.first_labels or labels[:MAX_SAMPLE_TOKENS].tolist()
            metrics[f"mean_{self.token_label}"] = labels.double()
            metrics[f"{self.token_label}_shares"] = nn.functional.one_hot(labels, MAX_LABEL + 1).double()
        if "coefficients" in metrics:
            metrics["squared_coefficients"] = metrics["coefficients"].square()
        totals = {name: t.amax(0) if name in self.maximized else t.sum(0) for name, t in metrics.items()}
        is_finite = torch.stack([t.isfinite().all() for t in (x, *metrics.values())]).all()
        totals |= {"non_finite": (~is_finite).double(), "tokens": x.new_tensor(len(x), dtype=torch.float64)}
        merge_totals(self.totals[place], totals, self.maximized)

    def collect(self) -> list[dict[str, Any]]:
        """The measurements of each sublayer, over all processes, each of which must call this. Then starts afresh."""
        shares = [{index: {name: t.cpu().double() for name, t in sums.items()} for index, sums in self.totals.items()}]
        self.totals = {}
        if torch.distributed.is_available() and torch.distributed.is_initialized():
            own, shares = shares[0], shares * torch.distributed.get_world_size()
            torch.distributed.all_gather_object(shares, own)
        merged: dict[int, Totals] = {}
        for share in shares:
            for index, sums in share.items():
                merge_totals(merged.setdefault(index, {}), sums, self.maximized)
        return [summarize_sublayer(self.names[index], merged[index], self.maximized) for index in sorted(merged)]


def summarize_sublayer(sublayer: str, totals: Totals, maximized: tuple[str, ...]) -> dict[str, Any]:
    tokens = totals.pop("tokens")
    values = {name: total if name in maximized else total / tokens for name, total in totals.items()}
    if "coefficients" in values:
        variance = values.pop("squared_coefficients") - values.pop("coefficients").square()
        values["variation"] = variance.clamp_min(0).sqrt().mean()
    flags = {name: bool(values.pop(name)) for name in FLAGS}
    metrics: dict[str, Any] = {key: value.tolist() for key, value in values.items()}
    for key in [key for key in metrics if key.endswith("_shares")]:
        metrics[key] = {str(label): share for label, share in enumerate(metrics[key]) if share}
    return {"name": sublayer, "tokens": int(tokens)} | flags | metrics
