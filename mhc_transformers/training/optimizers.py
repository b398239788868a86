"""The connections' own optimiser groups, and DeepSeek-V4's split between Muon and AdamW."""

import math
from dataclasses import asdict, dataclass
from typing import Any

import torch
from torch import nn
from transformers import PreTrainedModel

from ..connections.mhc.connection import INITIAL_SCALE
from ..modeling.native import iterate_connection_parameters
from ..modeling.zero3 import get_full_shape

Group = dict[str, Any]

BIAS_FACTOR = 10
CEILING, ADAPTER_CEILING = 3e-3, 3e-4  # past these learning rates, the connections stop following the backbone's
BASE_WIDTH = 768  # the n·C at which `weight` takes the backbone's rate
ALONE_FACTOR = 3


@dataclass(frozen=True)
class Rates:
    """The learning rates that the user gave for the connections' parameters."""

    bias: float | None = None
    weight: float | None = None
    scale: float | None = None

    def __post_init__(self) -> None:
        for name, rate in asdict(self).items():
            if rate is not None and not 0 <= rate < math.inf:
                raise ValueError(
                    f"The connections' learning rates must be finite and not negative, and that of {name} is {rate}."
                )

    def resolve(self, learning_rate: float, width: int, trained_share: float) -> dict[str, float]:
        """Every rate, for a `weight` with `width` = n·C columns, where `trained_share` of the backbone trains too.

        Logits have to move by whole units, so `bias` gets a large rate. `scale` gets one in proportion to its size: at
        the rate of `bias` it would triple in one step. An Adam step of `weight` moves a logit in proportion to the
        width. An adapter's rate is far above what pretrained weights bear, and so above what their connections do.
        Connections that train alone gain from a faster `weight` and `scale`. docs/quality.md has the trials.
        A `projection` has no small factor on its output, so its rate never exceeds the backbone's.
        """
        pace = min(learning_rate, ADAPTER_CEILING if 0 < trained_share < 0.5 else CEILING)
        bias = max(learning_rate, BIAS_FACTOR * pace) if self.bias is None else self.bias
        if trained_share:
            weight, scale = pace * BASE_WIDTH / width, bias * INITIAL_SCALE
        else:
            weight, scale = ALONE_FACTOR * learning_rate * BASE_WIDTH / width, bias
        projection = min(weight, pace if trained_share else learning_rate)
        return {
            "bias": bias,
            "projection": projection if self.weight is None else self.weight,
            "weight": weight if self.weight is None else self.weight,
            "scale": scale if self.scale is None else self.scale,
        }


def split_parameter_groups(groups: list[Group], model: nn.Module, rates: Rates) -> list[Group]:
    """Split the connections' parameters from each group.

    Where `bias` and `scale` have one rate they share a group, as in the optimiser states that runs have saved.
    """
    kinds = {parameter: (kind, width) for kind, parameter, width in iterate_connection_parameters(model)}
    kept = [group | {"params": [p for p in group["params"] if p not in kinds]} for group in groups]
    backbone = sum(get_full_shape(p).numel() for p in model.parameters() if p not in kinds)
    trained_share = sum(get_full_shape(p).numel() for group in kept for p in group["params"]) / max(1, backbone)
    added: dict[tuple, Group] = {}
    for index, group in enumerate(groups):
        for parameter in (p for p in group["params"] if p in kinds):
            name, width = kinds[parameter]
            rate = rates.resolve(group["lr"], width, trained_share)[name]
            has_decay = name in ("weight", "projection") and len(get_full_shape(parameter)) > 1
            empty = group | {"params": [], "lr": rate} | ({} if has_decay else {"weight_decay": 0.0})
            added.setdefault((index, has_decay, width, rate), empty)["params"].append(parameter)
    return [group for group in (*kept, *added.values()) if group["params"]]


def parameter_groups(
    model: nn.Module,
    learning_rate: float,
    weight_decay: float = 0.0,
    hc_learning_rate: float | None = None,
    hc_weight_learning_rate: float | None = None,
    hc_scale_learning_rate: float | None = None,
) -> list[Group]:
    """Return `MHCTrainer`'s parameter groups, for any PyTorch optimizer.

    Args:
        model: A plain, converted or native model, with or without an adapter.
        learning_rate: The backbone's rate, from which the other defaults follow.
        weight_decay: Applies to matrices, and not to vectors.
        hc_learning_rate: The rate of the connections' `"bias"` group.
        hc_weight_learning_rate: The rate of their `"weight"` and `"projection"` groups.
        hc_scale_learning_rate: The rate of their `"scale"` group.
    """
    trained = [parameter for parameter in model.parameters() if parameter.requires_grad]
    groups = [
        {
            "params": [p for p in trained if len(get_full_shape(p)) > 1],
            "lr": learning_rate,
            "weight_decay": weight_decay,
        },
        {"params": [p for p in trained if len(get_full_shape(p)) <= 1], "lr": learning_rate, "weight_decay": 0.0},
    ]
    rates = Rates(hc_learning_rate, hc_weight_learning_rate, hc_scale_learning_rate)
    return split_parameter_groups(groups, model, rates)


def find_head_parameters(model: nn.Module) -> set[nn.Parameter]:
    """Return the parameters outside the backbone of a Transformers model, which may be inside a wrapper."""
    outer: Any = next((module for module in model.modules() if isinstance(module, PreTrainedModel)), None)
    return set() if outer is None else {*outer.parameters()} - {*outer.base_model.parameters()}


def list_groups(optimizers: tuple[Any, ...]) -> list[Group]:
    return [dict(group) for optimizer in optimizers for group in optimizer.param_groups if group["params"]]


class MuonWithAdamW(torch.optim.Optimizer):
    """PyTorch's Muon for matrices; AdamW for embeddings, heads, vectors and stacked experts.

    Muon's steps are scaled to the size of AdamW's, so one learning rate serves both.
    """

    def __init__(self, groups: list[Group], model: nn.Module, **adamw: Any) -> None:
        def create_parts(exempt: set[nn.Parameter]) -> tuple[Any, Any]:
            muon_groups, adamw_groups = (
                [
                    {"params": [p for p in group["params"] if (p.ndim == 2 and p not in exempt) == is_muon]}
                    | {"lr": group["lr"], "weight_decay": group["weight_decay"], "muon": is_muon}
                    for group in groups
                ]
                for is_muon in (True, False)
            )
            return torch.optim.Muon(muon_groups, adjust_lr_fn="match_rms_adamw"), torch.optim.AdamW(
                adamw_groups, **adamw
            )

        tables = {
            parameter
            for name, module in model.named_modules()
            if isinstance(module, nn.Embedding) or name.endswith(("lm_head", "score"))
            for parameter in module.parameters()
        }
        self.parts, self.earlier_parts = create_parts(tables | find_head_parameters(model)), create_parts(tables)
        super().__init__(list_groups(self.parts), {})

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        """A state from a release that knew heads by two names keeps its groups."""
        saved_sizes = [len(group["params"]) for group in state_dict["param_groups"]]
        if saved_sizes != [len(group["params"]) for group in self.param_groups]:
            self.param_groups = list_groups(self.earlier_parts)
        super().load_state_dict(state_dict)

    def step(self, closure: Any = None) -> Any:
        loss = None if closure is None else closure()
        for part in self.parts:  # lent each time, since resuming replaces the groups and the state
            part.param_groups = [group for group in self.param_groups if group["muon"] == (part is self.parts[0])]
            part.state = self.state
            part.step()
        return loss
