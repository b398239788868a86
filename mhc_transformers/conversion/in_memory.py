"""`convert`: a checkpoint or a loaded model to a model of the same kind, with hyper-connections."""

import copy
import os
from typing import Any

import torch
from transformers import PreTrainedModel

from ..checkpoints.dtypes import cast_parameters
from ..checkpoints.source import (
    CHECKPOINT_FIELDS,
    HUB_OPTIONS,
    create_conversion_config,
    get_architecture,
    get_conversion_renamings,
    is_multimodal,
    read_config,
    require_complete,
    require_identity_kind,
    silence_load_report,
)
from ..connections import Connection, get_connection_class
from ..modeling.plan import UnsupportedModelError, find_towers, get_base_model
from ..modeling.tracing import compute_tower_output
from ..modeling.zero3 import is_partitioned
from ..modeling_mhc import get_native_class

OURS = ("config", "output_loading_info", "ignore_mismatched_sizes", "gguf_file")


def convert(
    source: str | os.PathLike | PreTrainedModel, *, text_only: bool = False, stacks: str | None = None, **options: Any
) -> Any:
    """Give a model hyper-connections, without changing its outputs.

    Args:
        source: A Hub id, a directory or a loaded model. A loaded model is copied, and shares nothing with the result.
        text_only: Convert the text decoder of a multimodal checkpoint, and leave the rest out.
        stacks: The layers that get connections: "text", "vision" or "all". By default the text ones, if there are any.
        options: The `hc_*` fields of `MHCConfig`, and for a Hub id or a directory the options of `from_pretrained`.

    Raises:
        ValueError: If the source is damaged or converted already, or the result would not match it.
    """
    settings = {name: options.pop(name) for name in list(options) if name.startswith("hc_")}
    require_identity_kind(settings)
    if isinstance(source, str | os.PathLike):
        return convert_path(source, text_only, stacks, settings, options)
    if text_only and is_multimodal(getattr(source, "config", None)):
        raise ValueError("text_only can't be applied to a loaded model. Pass its directory or Hub id.")
    return convert_loaded(source, stacks, settings, options)


def convert_path(source: str | os.PathLike, text_only: bool, stacks: str | None, settings: dict, options: dict) -> Any:
    if refused := [name for name in OURS if name in options]:
        raise ValueError(f"convert() takes no {refused[0]}. Load the model with it, and convert the loaded model.")
    original = read_config(source, **{name: options[name] for name in HUB_OPTIONS if name in options})
    own = original.text_config if text_only and is_multimodal(original) else original
    for name in [name for name in options if name not in ("quantization_config", "dtype", "torch_dtype")]:
        if hasattr(own, name):
            setattr(own, name, options.pop(name))
    model_class, config = create_conversion_config(original, get_architecture(original), text_only, stacks, settings)
    options["key_mapping"] = mapping = get_conversion_renamings(config) | (options.get("key_mapping") or {})
    with silence_load_report(source):
        model, report = model_class.from_pretrained(
            source, config=config, output_loading_info=True, ignore_mismatched_sizes=True, **options
        )
    require_complete(source, report["missing_keys"], report["mismatched_keys"], converting=True)
    if conversions := getattr(model, "_weight_conversions", None):  # a source that loads dequantized has none
        # Saving reverses every conversion, and the result would not load without the same mapping.
        model._weight_conversions = [t for t in conversions if t.source_patterns[0] not in mapping]
    for module in model.modules():
        hook = getattr(module, "_hf_hook", None)
        if isinstance(module, Connection) and module.is_on_meta_device() and hook is not None:
            hook.offload = False  # offloading reads from the checkpoint, which has no connections
            module.to_empty(device=hook.execution_device).reset_parameters()
    clear_source_path(model)
    return model


def convert_loaded(source: PreTrainedModel, stacks: str | None, settings: dict, options: dict) -> Any:
    if not isinstance(source, PreTrainedModel):
        raise ValueError(
            f"Expected a Hub id, a directory or a Transformers model, not {type(source).__name__}. "
            "Merge a PEFT model first, with merge_and_unload()."
        )
    if any(map(is_partitioned, source.parameters())):
        raise ValueError(
            "DeepSpeed's ZeRO-3 has partitioned this model, so it can't be copied. Pass its directory or Hub id."
        )
    model_class, config = create_conversion_config(source.config, type(source).__name__, False, stacks, settings)
    if type(source) is not (expected := get_native_class(source.config, model_class.hc_head)):
        raise ValueError(f"Expected a {expected.__name__}, not a {type(source).__name__}.")
    base = get_base_model(source)
    if any("forward" in vars(m) for plan in config.plans or () for m in (base, *base.get_submodule(plan.path))):
        raise ValueError("This model's layers are patched, by a device map or a library. Pass its directory or Hub id.")
    dtype = options.pop("dtype", None)
    if options:
        raise ValueError(f"{', '.join(options)} can't be applied to a loaded model. Pass its directory or Hub id.")

    model = copy.deepcopy(source)
    pairs = list(zip(find_towers(source, stacks), find_towers(model, stacks), strict=True))
    convert_in_place(model, model_class, config)
    chosen = {"hc_backend": config.hc_backend, "hc_stream_dtype": config.hc_stream_dtype}
    config.update({"hc_backend": "torch", "hc_stream_dtype": "auto"})
    for before, after in pairs if get_connection_class(config.hc_kind).is_identity_at_init else ():
        require_same_outputs(
            compute_tower_output(after.module, after.kind), compute_tower_output(before.module, before.kind)
        )
    config.update(chosen)
    return model if dtype in (None, "auto") else cast_parameters(model, dtype)


def convert_in_place(model: Any, model_class: Any, config: Any) -> None:
    """`model_class` and `config` are from `create_conversion_config`."""
    for name in CHECKPOINT_FIELDS:
        vars(model.config).pop(name, None)
    config.source_config = model.config  # every submodule holds this object
    model.__class__ = model_class.get_model_class(config)
    model.install_connections(config)
    clear_source_path(model)


def require_same_outputs(found: torch.Tensor, expected: torch.Tensor) -> None:
    """Outputs on the real weights, which also catch a source that was patched after loading."""
    if not expected.isfinite().all():
        raise ValueError("The source model's own outputs are not finite, so a conversion can't be checked.")
    gap = (found - expected).abs().max().item()
    if not gap <= 1e-3 * max(1.0, expected.abs().max().item()):
        raise UnsupportedModelError(f"Can't convert this model: its outputs would change by {gap:.3g}.")


def clear_source_path(model: Any) -> None:
    """PEFT and TRL reload a model from its `name_or_path`, and would get the plain source."""
    for module in model.modules():
        if isinstance(module, PreTrainedModel):
            module.name_or_path = module.config.name_or_path = ""
    model.config.source_config.name_or_path = ""
