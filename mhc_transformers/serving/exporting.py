"""`export`: a plain checkpoint of the source's family, with each sublayer's mean write gate folded into its weights."""

import copy
import os
import re
from contextlib import ExitStack
from typing import Any

import torch
from torch import Tensor, nn

from ..checkpoints.contents import CheckpointTensors, create_lazy_tensor, read_tensor
from ..checkpoints.loading import Checkpoint
from ..checkpoints.source import get_export_renamings, rename_key
from ..checkpoints.tensors import LazyTensor
from ..connections import get_connection_class
from ..data.summary import log_on_main_process
from ..diagnostics.ablation import use_one_stream
from ..modeling.plan import is_connection
from ..modeling_mhc import get_native_class
from .calibration import CalibrationResult, ReducedModel, reduce_model
from .output import require_unquantized

# The families' names for a projection onto the residual.
OUTPUT = re.compile(
    r"\b(o_proj|out_proj|down_proj(_bias)?|c_proj|dense|dense_4h_to_h|fc2|fc_out|w2|wo|output_linear)\b"
)


def group_modules_by_sublayer(found: CalibrationResult) -> dict[nn.Module, list[nn.Module]]:
    """For each connection, the modules with parameters that its layer runs until the next read, in that order."""
    called: dict[nn.Module, list[nn.Module]] = {}
    paths = [name.rpartition(".")[0] for name, module in found.model.named_modules() if module in found.sublayers]
    inside = {m for path in paths for m in found.model.get_submodule(path).modules() if [*m.parameters(recurse=False)]}

    def record_call(module: nn.Module, *_: Any) -> None:
        if module in found.sublayers:
            called[module] = []
        else:
            next(reversed(called.values())).append(module)

    with ExitStack() as hooks, torch.no_grad():
        for module in inside:
            # A connection may call its sublayer's norm itself.
            register_hook = (
                module.register_forward_pre_hook if module in found.sublayers else module.register_forward_hook
            )
            hooks.enter_context(register_hook(record_call))
        found.model(input_ids=torch.as_tensor(found.windows[0]["input_ids"][None, :8], device=found.model.device))
    return called


@torch.no_grad()
def find_norm_offset(norm: Any) -> float:
    """What it adds to its weight: Gemma's add 1."""
    zeros = {name: torch.zeros_like(parameter) for name, parameter in norm.named_parameters()}
    x = torch.arange(len(norm.weight)).to(norm.weight)[None]
    return float(torch.func.functional_call(norm, zeros, x).any())


def find_output_parameters(modules: list[Any], names: dict[Tensor, str]) -> dict[Tensor, float]:
    """What the sublayer's output is linear in, each with its offset: a closing norm's, or its last projections'."""
    if modules and getattr(getattr(modules[-1], "weight", None), "ndim", 0) == 1:
        norm = modules[-1]
        return {p: find_norm_offset(norm) if p is norm.weight else 0.0 for p in norm.parameters()}
    owned = (p for module in modules for p in module.parameters(recurse=False))
    return {p: 0.0 for p in owned if OUTPUT.search(".".join(names[p].split(".")[-2:]))}


def scale_tensor(value: Tensor, gate: float, offset: float) -> Tensor:
    return (value.float() * gate + offset * (gate - 1)).to(value.dtype)


def scale_lazy_tensor(stored: LazyTensor, gate: float, offset: float) -> LazyTensor:
    return create_lazy_tensor(
        stored.meta.shape, stored.meta.dtype, lambda: scale_tensor(read_tensor(stored), gate, offset)
    )


def fold_write_gates(found: CalibrationResult) -> ReducedModel:
    model, stored = found.model, found.contents.tensors
    names = {parameter: name for name, parameter in model.named_parameters()}
    changes: dict[str, LazyTensor | None] = {name: None for name in stored if is_connection(name)}
    lost = 0
    for connection, modules in group_modules_by_sublayer(found).items():
        gate = found.sublayers[connection]["write_gate"]
        parameters = find_output_parameters(modules, names)
        lost += gate != 1 and not parameters
        for parameter, offset in parameters.items() if gate != 1 else ():
            keys = found.names.keys[names[parameter]]
            if not keys or names[parameter] in found.names.fused:
                raise ValueError(f"The checkpoint has no tensor of its own for {names[parameter]}.")
            changes |= {key: scale_lazy_tensor(stored[key], gate, offset) for key in keys}
            parameter.data.copy_(scale_tensor(parameter.data, gate, offset).to(stored[min(keys)].meta.dtype))
    if lost:
        log_on_main_process(
            f"{lost} sublayer(s) have no output projection of a known name, so their write gates are dropped."
        )
    config = copy.deepcopy(found.checkpoint.config.source_config)
    config.architectures = [get_native_class(config, found.checkpoint.head).__name__]
    config.dtype = found.checkpoint.config.dtype
    mapping = get_export_renamings(found.checkpoint.config)
    shards = found.contents.replace_tensors(changes).shards
    contents = CheckpointTensors(
        [{rename_key(key, mapping): tensor for key, tensor in shard.items()} for shard in shards]
    )
    with use_one_stream(model, gated=False):
        return ReducedModel(contents, config, found.loss(), "exported without its hyper-connections")


def require_exportable(checkpoint: Checkpoint) -> None:
    require_unquantized(checkpoint)
    get_connection_class(checkpoint.config.hc_kind).require_method("compute_write_gate", "Exporting")


def export(model: str | os.PathLike, output: str | os.PathLike, data: Any, **options: Any) -> dict:
    """Write a converted model as a plain model of its source's family, which loads without this package.

    Args:
        model: The directory or Hub id of a model or an adapter.
        output: A new or empty directory.
        data: The calibration data: a `Data`, or its `source`.
        options: `max_length`, `batch_size`, `base` and `chat_template`, as for `evaluate_model`; and
            `max_loss_increase`, by default 0.01. If the loss rises by more, nothing is written.

    Returns:
        `loss_before` and `loss_after`.
    """
    return reduce_model(fold_write_gates, require_exportable, model, output, data, **options)
