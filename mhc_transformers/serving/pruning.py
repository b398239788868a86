"""`prune`: a model with fewer streams.

K new streams are linear in the n old ones, X̃ = down · X, and stand for them as up · X̃. Each connection then
projects its parameters. docs/deploying.md has the reasoning.
"""

import copy
import itertools
import os
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ..checkpoints.loading import Checkpoint
from ..checkpoints.tensors import LazyTensor, wrap_tensor
from ..connections import get_connection_class
from .calibration import CalibrationResult, ReducedModel, reduce_model

UNCHANGED = 1e-4  # in loss


class Basis(NamedTuple):
    down: Tensor  # [K, n]
    up: Tensor  # [n, K]


def cluster_streams(gram: Tensor, count: int) -> list[list[int]]:
    """Ward's method, on the streams' inner products. Between equally good merges it prefers even sizes."""
    groups = [[stream] for stream in range(len(gram))]

    def cost(pair: tuple[list[int], list[int]]) -> float:
        a, b = pair
        distance = gram[a][:, a].mean() + gram[b][:, b].mean() - 2 * gram[a][:, b].mean()
        return (max(float(distance), 0) + 1e-7) * len(a) * len(b) / (len(a) + len(b))

    while len(groups) > count:
        a, b = min(itertools.combinations(groups, 2), key=cost)
        groups = sorted([sorted(a + b), *(group for group in groups if group not in (a, b))])
    return groups


def create_membership_matrix(groups: list[list[int]], n: int) -> Tensor:
    return torch.tensor([[stream in group for group in groups] for stream in range(n)], dtype=torch.float64)


def create_merging_basis(groups: list[list[int]], n: int) -> Basis:
    """Each group's mean, its distance from the overall mean stretched by the group's size.

    The new streams then have the old ones' mean also where sizes differ, and `res` keeps its column sums.
    """
    up = create_membership_matrix(groups, n)
    sizes = up.sum(0)
    mean = (sizes / n).expand(len(groups), -1)
    stretch = mean + (sizes / sizes.min())[:, None] * (torch.eye(len(groups)) - mean)
    return Basis(stretch @ (up / sizes).T, up @ stretch.inverse())


def create_selecting_basis(groups: list[list[int]], shares: Tensor) -> Basis:
    """Each group's most-read stream stands for the others."""
    kept = [[max(group, key=lambda stream: float(shares[stream]))] for group in groups]
    return Basis(create_membership_matrix(kept, len(shares)).T, create_membership_matrix(groups, len(shares)))


def set_stream_count(config: Any, count: int) -> None:
    config.settings.is_frozen = False
    config.hc_mult = count
    config.settings.is_frozen = True


def prune_streams(count: int, found: CalibrationResult) -> ReducedModel:
    """Merge the streams that are most alike. If that raises the loss, also try keeping one stream of each group."""
    model, old_settings = found.model, found.checkpoint.config.settings
    metrics = {
        connection: {
            key: torch.tensor(value, dtype=torch.float64)
            for key, value in sublayer.items()
            if not isinstance(value, str | dict)
        }
        for connection, sublayer in found.sublayers.items()
    }
    gram = torch.stack([values["gram"] for values in metrics.values()]).mean(0)
    shares = torch.stack([values.get("read_share", gram.diag()) for values in metrics.values()]).mean(0)
    groups = cluster_streams(gram, count)
    bases = {
        "merging": create_merging_basis(groups, len(gram)),
        "keeping one of": create_selecting_basis(groups, shares),
    }
    new_values = {
        verb: {connection: connection.prune_parameters(basis, own, old_settings) for connection, own in metrics.items()}
        for verb, basis in bases.items()
    }
    names = {parameter: name for name, parameter in model.named_parameters()}
    config = copy.deepcopy(found.checkpoint.config)
    for each in (model.config, config):
        set_stream_count(each, count)
    candidates = []
    for verb, values_by_connection in new_values.items():
        changes: dict[str, LazyTensor | None] = {}
        for connection, values in values_by_connection.items():
            for name, value in values.items():
                parameter = getattr(connection, name)
                parameter.data = value.to(parameter).contiguous()
                changes |= dict.fromkeys(found.names.keys[names[parameter]], wrap_tensor(parameter.data))
        change = f"pruned to {count} streams, by {verb} the streams {' and '.join(map(str, groups))}"
        candidates.append(ReducedModel(found.contents.replace_tensors(changes), config, found.loss(), change))
        if candidates[-1].loss < found.first_loss + UNCHANGED:
            break
    return min(candidates, key=lambda candidate: candidate.loss)


def prune(model: str | os.PathLike, output: str | os.PathLike, hc_mult: int, data: Any, **options: Any) -> dict:
    """Write a copy of a converted model with fewer streams.

    Args:
        model: The directory or Hub id of a model or an adapter.
        output: A new or empty directory.
        hc_mult: The new number of streams.
        data: The calibration data: a `Data`, or its `source`.
        options: `max_length`, `batch_size`, `base` and `chat_template`, as for `evaluate_model`; and
            `max_loss_increase`, by default 0.01. If the loss rises by more, nothing is written.

    Returns:
        `loss_before` and `loss_after`.
    """

    def check(checkpoint: Checkpoint) -> None:
        get_connection_class(checkpoint.config.hc_kind).require_method("prune_parameters", "Pruning")
        if type(hc_mult) is not int or not 2 <= hc_mult < checkpoint.config.hc_mult:
            raise ValueError(
                f"{checkpoint.name} has {checkpoint.config.hc_mult} streams, and hc_mult must be fewer and at least 2, "
                f"not {hc_mult!r}. For one stream, use `mhc export`."
            )

    return reduce_model(partial(prune_streams, hc_mult), check, model, output, data, **options)
