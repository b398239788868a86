"""PEFT 0.19 to 0.22, where it would otherwise go wrong without an error. It has no hook for any of this."""

import inspect
import re
from importlib import import_module
from typing import Any

from torch import nn

from ..connections import Connection, get_connection_class
from ..connections.registry import require_registered_classes
from ..modeling.plan import CONNECTION_NAMES, is_connection
from ..modeling.token_losses import add_token_losses
from .patching import is_converted, use_source_config, wrap_function

# An adapter's config has no room for fields of ours, so the settings ride in `modules_to_save`, as a name that no
# module has. Connections of equal shape mean something else under other settings.
SIGNATURE_PREFIX = "hc_settings:"
ADAPTER_NAME = re.compile(r"(\.lora_[AB])\.[^.]+(\.weight)$")
MAMBAS = ("falcon_h1", "falcon_mamba", "mamba", "mamba2", "nemotron_h")


def train_connections(adapter: Any, model: nn.Module) -> Any:
    """Have `adapter`, a PEFT config, train and save the connections of `model`."""
    present = {
        name.rpartition(".")[2] for name, module in model.named_modules() if any(True for _ in module.parameters())
    }
    saved = [*(adapter.modules_to_save or ()), *(name for name in (*CONNECTION_NAMES, "hc_head") if name in present)]
    adapter.modules_to_save = list(dict.fromkeys(saved)) or None
    return adapter


def record_or_check_signature(adapter: Any, config: Any) -> None:
    """Record which kind of base an adapter's connections belong to, and refuse any other."""
    saved = list(getattr(adapter, "modules_to_save", None) or ())
    marks = [name for name in saved if name.startswith(SIGNATURE_PREFIX)]
    here = None if config is None else SIGNATURE_PREFIX + config.settings.get_signature()
    if marks and marks[0] != here:
        found = (
            f"has {here.removeprefix(SIGNATURE_PREFIX)}" if here else "is a plain one; load the converted model instead"
        )
        raise ValueError(
            f"This adapter holds hyper-connections (with the settings {marks[0].removeprefix(SIGNATURE_PREFIX)}), "
            f"but the base model {found}."
        )
    if here and not marks and any(name.endswith(CONNECTION_NAMES) for name in saved):
        adapter.modules_to_save = [*saved, here]


def inject_adapter(original: Any, tuner: Any, model: nn.Module, adapter_name: str, *args: Any, **kwargs: Any) -> Any:
    """PEFT picks default targets, and finds MoE experts, by `config.model_type`."""
    configs: Any = (module.hc_config for module in model.modules() if "hc_config" in vars(module))
    adapter, config = tuner.peft_config[adapter_name], next((c for c in configs if c.model_type == "mhc"), None)
    record_or_check_signature(adapter, config)
    if config is not None and get_connection_class(config.hc_kind).has_learned_input:
        tuner.register_forward_hook(add_token_losses, with_kwargs=True)  # a tuner skips its model's hooks
    if is_format_1_base_model(model) and isinstance(getattr(adapter, "target_modules", None), list | set):
        adapter.target_modules = {name.removeprefix("model.") for name in adapter.target_modules}
    with use_source_config(model):
        return original(tuner, model, adapter_name, *args, **kwargs)


def is_format_1_base_model(model: Any) -> bool:
    """An adapter of such a model may name its modules under `model`, where its causal language model has them."""
    return is_converted(model) and getattr(model, "hc_head", None) == "Model" and model.config.hc_format_version == 1


def set_state_dict(original: Any, model: Any, peft_model_state_dict: dict, *args: Any, **kwargs: Any) -> Any:
    base, tensors = model.get_base_model() if hasattr(model, "get_base_model") else model, peft_model_state_dict
    if is_format_1_base_model(base):
        tensors = {re.sub(r"^base_model\.model\.model\.", "base_model.model.", key): t for key, t in tensors.items()}
    with use_source_config(base):
        report = original(model, tensors, *args, **kwargs)
    # PEFT applies a family's checkpoint renamings to an adapter, and some of them garble names that were right.
    saved_names = {name: ADAPTER_NAME.sub(r"\1\2", name) for name in report.missing_keys if ".lora_" in name}
    adapter_name = next(iter(args), kwargs.get("adapter_name", "default"))
    lost = {name: tensors[key] for name, key in saved_names.items() if key in tensors and f".{adapter_name}." in name}
    if lost and len(lost) == len(report.unexpected_keys):
        model.load_state_dict(lost, strict=False)
        report.missing_keys[:] = [name for name in report.missing_keys if name not in lost]
        report.unexpected_keys.clear()
    return report


def get_state_dict(
    original: Any, model: Any, state_dict: dict | None = None, adapter_name: str = "default", *args: Any, **kwargs: Any
) -> dict:
    """Connections unfrozen by hand are saved too, as if they had been listed in `modules_to_save`."""
    tensors = original(model, state_dict, adapter_name, *args, **kwargs)
    if not is_converted(model):
        return tensors
    require_registered_classes(model, model.config.settings)
    owners = {name.rpartition(".")[0] for name, parameter in model.named_parameters() if parameter.requires_grad}
    unlisted = {owner.rpartition(".")[2] for owner in owners if owner.endswith(CONNECTION_NAMES)}
    if unlisted:
        adapter, everything = model.peft_config[adapter_name], state_dict or model.state_dict()
        adapter.modules_to_save = sorted({*(adapter.modules_to_save or ()), *unlisted})
        record_or_check_signature(adapter, model.config)
        tensors |= {name: t for name, t in everything.items() if name.rpartition(".")[0].endswith(tuple(unlisted))}
    return tensors


def get_model_config(original: Any, model: nn.Module) -> dict:
    """PEFT reads the sizes, and whether the embeddings are tied, from the top level of the config's dictionary."""
    fields = original(model)
    if not is_converted(model):
        return fields
    return model.config.source_config.to_dict() | {"_name_or_path": fields.get("_name_or_path")}  # type: ignore[operator,union-attr]


def get_import_allowlist(original: Any) -> list[str]:
    """An adapter with no task names its base's class, and `AutoPeftModel` imports only from the libraries listed."""
    return [*original(), "mhc_transformers"]


def list_unadaptable_modules(model: Any) -> list[str] | None:
    """The linear layers that PEFT refuses or gets wrong, and still includes in "all-linear"."""
    family = model.config.get_text_config().model_type
    names = ["out_proj"] if family in MAMBAS else ["o_a_proj"] if family == "deepseek_v4" else []
    routers = (path for path, m in model.named_modules() if isinstance(m, nn.Linear) and "Router" in type(m).__name__)
    return [*names, *{path.rpartition(".")[2] for path in routers}] or None  # they return tuples


def refuse_mixed_batch(original: Any, wrapper: Any, *args: Any, **kwargs: Any) -> Any:
    if kwargs.get("adapter_names") is not None and isinstance(wrapper.original_module, Connection):
        raise ValueError(
            "adapter_names can't mix adapters that hold connections in one batch. "
            "Run each adapter's rows on their own, after set_adapter()."
        )
    return original(wrapper, *args, **kwargs)


def refuse_hotswap(original: Any, model: Any, state_dict: dict, *args: Any, **kwargs: Any) -> Any:
    if any(map(is_connection, state_dict)):
        raise ValueError(
            "Hotswapping replaces only LoRA's weights, and this adapter holds connections. Use load_adapter()."
        )
    return original(model, state_dict, *args, **kwargs)


def patch_library(peft: Any) -> None:
    tuner = peft.tuners.tuners_utils.BaseTuner
    wrap_function(tuner, "inject_adapter", inject_adapter)
    wrap_function(tuner, "get_model_config", get_model_config)
    if "import_allowlist" in inspect.signature(peft.AutoPeftModel.from_pretrained).parameters:
        wrap_function(peft.auto, "get_default_import_allowlist", get_import_allowlist)
    wrap_function(import_module("peft.utils.hotswap"), "hotswap_adapter_from_state_dict", refuse_hotswap)
    wrap_function(peft.utils.other.ModulesToSaveWrapper, "_check_forward_args", refuse_mixed_batch)
    wrap_function(peft.utils.save_and_load, "set_peft_model_state_dict", set_state_dict)
    wrap_function(peft.utils.save_and_load, "get_peft_model_state_dict", get_state_dict)
