"""A trained model as a directory that is fit to publish."""

import re
from collections.abc import Iterable
from pathlib import Path
from typing import Any

import torch

from ..checkpoints.contents import CheckpointTensors, cast_lazy_tensor
from ..checkpoints.dtypes import get_castable_parameters
from ..checkpoints.output_directory import remove_path
from ..checkpoints.tensor_names import TensorNames
from ..checkpoints.tensors import LazyTensor
from ..checkpoints.weights import write_weights
from ..distributed.state import gather_state_dict


@torch.no_grad()
def get_sharded_parameters(model: Any, dtype: torch.dtype) -> list[torch.nn.Parameter]:
    """Return the parameters that saving in `dtype` rounds. FSDP may still hold gathered copies, which it then frees."""
    for module in model.modules():
        if hasattr(module, "reshard"):
            module.reshard()
    return [parameter for parameter in get_castable_parameters(model, dtype).values() if parameter.dtype != dtype]


@torch.no_grad()
def round_to(model: Any, dtype: torch.dtype, keeps_values: bool = False) -> list[torch.Tensor]:
    """Round the weights, so that the last score is that of the saved ones. With `keeps_values`, return copies."""
    parameters = get_sharded_parameters(model, dtype)
    values = [parameter.clone() for parameter in parameters] if keeps_values else []
    for parameter in parameters:
        parameter.copy_(parameter.to(dtype))
    return values


@torch.no_grad()
def undo_rounding(model: Any, dtype: torch.dtype, values: list[torch.Tensor]) -> None:
    for parameter, value in zip(get_sharded_parameters(model, dtype), values, strict=True):
        parameter.copy_(value)


def save_weights(trainer: Any, directory: Path, dtype: torch.dtype | None) -> None:
    """In `dtype`, which is None for an adapter. Every process calls this."""
    model = trainer.accelerator.unwrap_model(trainer.model, keep_torch_compile=False)
    if trainer.is_fsdp_enabled:  # with a sharded state dict there would be nothing to save
        trainer.accelerator.state.fsdp_plugin.set_state_dict_type("FULL_STATE_DICT")
    if trainer.is_fsdp_enabled or trainer.is_deepspeed_enabled:
        tensors = trainer.accelerator.get_state_dict(trainer.model_wrapped)
    else:
        tensors = gather_state_dict(model) if trainer.tp_size > 1 else model.state_dict()
    if trainer.args.process_index > 0:
        return
    if dtype is not None:
        copies: dict[int, torch.Tensor] = {}  # tied weights stay one tensor
        for name, parameter in get_castable_parameters(model, dtype).items():
            if name in tensors:
                if id(parameter) not in copies:
                    copies[id(parameter)] = tensors[name].to("cpu", dtype)
                tensors[name] = copies[id(parameter)]
    model.save_pretrained(directory, state_dict=tensors)


def match_source_keys(saved: Iterable[str], source: TensorNames) -> dict[str, str] | None:
    """Return, for each key of `source` that its model loads, the `saved` key that has its new value.

    Returns None if the two checkpoints keep one of the model's tensors in different forms.
    """
    saved_keys, matched = TensorNames(source.model, saved).keys, dict[str, str]()
    ties = (getattr(source.model, "all_tied_weights_keys", None) or {}).items()
    for name, keys in source.keys.items():
        names = next((pair for pair in ties if name in pair and not saved_keys[name]), [name])
        found = max((saved_keys[name] for name in names), key=len)  # a save has only one of two tied tensors
        if len(found) != len(keys):
            return None
        matched |= dict(zip(keys, found, strict=True))
    return matched


def carry_over_tensors(
    directory: Path, source: CheckpointTensors, model: Any, keeps_dtypes: bool, is_quantized: bool
) -> bool:
    """Give the weights in `directory` the tensors of `source` that `model` didn't load or didn't train.

    Args:
        keeps_dtypes: Whether a frozen tensor stays as it is in `source`, and no trained one gets narrower.
        is_quantized: Whether `source` is. Loading may then have changed what its tensors mean.

    Returns:
        Whether `directory` now has the names of `source`. If not, it has gained only the tensors the family ignores.
    """
    saved, original = CheckpointTensors.of(directory).tensors, source.tensors
    if saved.keys() == original.keys() and all(saved[key].meta.dtype == original[key].meta.dtype for key in saved):
        return not is_quantized
    (draft := directory / ".draft").mkdir()
    for path in directory.glob("model*.safetensors*"):
        path.rename(draft / path.name)
    contents, names = CheckpointTensors.of(draft), TensorNames(model, original)
    saved = contents.tensors
    matched = None if is_quantized else match_source_keys(saved, names)
    changes: dict[str, LazyTensor | None]
    if matched is None:
        patterns = model._keys_to_ignore_on_load_unexpected or ()
        changes = {key: t for key, t in original.items() if any(re.search(pattern, key) for pattern in patterns)}
    else:
        frozen = [name for name, p in model.named_parameters(remove_duplicate=False) if not p.requires_grad]
        contents, changes = source, {}
        for key in matched.keys() - {key for name in frozen * keeps_dtypes for key in names.keys[name]}:
            tensor = saved[matched[key]]
            is_wider = keeps_dtypes and original[key].meta.itemsize > tensor.meta.itemsize
            changes[key] = cast_lazy_tensor(tensor, original[key].meta.dtype) if is_wider else tensor
    write_weights(directory, contents.replace_tensors(changes).shards)
    remove_path(draft)
    return matched is not None
