"""Applying an adapter to a model. Every command does so here, and either all of it applies or this raises."""

import re
from typing import Any, NamedTuple

from peft import MODEL_TYPE_TO_PEFT_MODEL_MAPPING, PeftConfig, PeftModel
from peft.utils import save_and_load

from .adapters import open_adapter_tensors
from .contents import read_tensor
from .source import rename_key, silence_load_report
from .tensors import LazyTensor

PREFIX = "base_model.model."
WRAPPERS = re.compile(r"^module\.|\b(_orig_mod|_checkpoint_wrapped_module|_fsdp_wrapped_module)\.")
# From the names of the class that an adapter was trained on to those of the class that it is applied to.
RENAMINGS: tuple[dict[str, str], ...] = (
    {},
    {  # a text decoder, or a vision-language model of Transformers 4, to a vision-language model
        r"^(language_model\.)?model\.(?!language_model\.)": "model.language_model.",
        r"^language_model\.lm_head": "lm_head",
        r"^(visual|vision_tower|multi_modal_projector)\.": r"model.\1.",
    },
    {r"^model\.language_model\.": "model."},
    {r"^model\.": ""},
)
# A tensor's layer, or else its module.
OWNER = re.compile(r".*?\.\d+(?=\.)|.*?(?=\.(lora_|token_adapter|base_layer|modules_to_save|original_module|\w+$))")
SAVED_COPY = re.compile(r"\.modules_to_save(?=\.\w+$)")  # PEFT saves a resized embedding under a second name too
NAME_FIELDS = ("target_modules", "target_parameters", "exclude_modules", "modules_to_save")
NAME_TABLES = ("rank_pattern", "alpha_pattern", "trainable_token_indices")


class AppliedAdapter(NamedTuple):
    model: Any  # the PeftModel, or the given model if the adapter belongs to its backbone
    tensors: dict[str, LazyTensor]  # the adapter's, under the given model's names


def read_adapter_names(adapter: str) -> dict[str, LazyTensor]:
    """Return the tensors without PEFT's prefix, and without the names of the wrappers that training added."""
    tensors = {WRAPPERS.sub("", key): stored for key, stored in open_adapter_tensors(adapter).items()}
    return {WRAPPERS.sub("", key.removeprefix(PREFIX)): stored for key, stored in tensors.items()}


def is_multimodal_adapter(adapter: str) -> bool:
    return any(re.search("language_model|text_model|visual|vision", name) for name in read_adapter_names(adapter))


def find_placement(model: Any, names: list[str], adapter: str) -> tuple[str, dict[str, str]]:
    """Return the path of the submodule that the tensors called `names` belong to, and the renaming that they need."""
    paths = {path for path, _ in model.named_modules(remove_duplicate=False)}
    backbone = [f"{model.base_model_prefix}."] * (model.base_model is not model)
    unmatched = []
    for renaming in RENAMINGS:
        for prefix in ("", *backbone):
            owners = {name: OWNER.match(rename_key(name, renaming)) for name in names}
            unmatched.append([name for name, owner in owners.items() if owner and prefix + owner[0] not in paths])
            if not unmatched[-1]:
                return prefix, renaming
    raise ValueError(
        f"The adapter {adapter} holds {min(unmatched, key=len)[0]}, which matches no module of its base, a "
        f"{type(model).__name__}. It was trained on another model or head."
    )


def rename_config_modules(config: Any, renaming: dict[str, str]) -> None:
    for field in (*NAME_FIELDS, *NAME_TABLES):
        value = getattr(config, field, None)
        if isinstance(value, dict):
            setattr(config, field, {rename_key(WRAPPERS.sub("", name), renaming): item for name, item in value.items()})
        elif isinstance(value, list | set) and field in NAME_FIELDS:
            setattr(config, field, type(value)(rename_key(WRAPPERS.sub("", name), renaming) for name in value))


def apply_adapter(model: Any, adapter: str) -> AppliedAdapter:
    """Load `adapter`, a directory or a Hub id, into `model` for inference.

    Raises:
        ValueError: If one of its tensors is unused or not finite, or one that its config implies is absent.
    """
    stored = read_adapter_names(adapter)
    prefix, renaming = find_placement(model, list(stored), adapter)
    stored = {rename_key(name, renaming): tensor for name, tensor in stored.items()}
    tensors = {PREFIX * ("." in name) + name: read_tensor(tensor) for name, tensor in stored.items()}
    if name := next((name for name, tensor in tensors.items() if not tensor.float().isfinite().all()), None):
        raise ValueError(f"In the adapter {adapter}, {name} is not finite. Its training diverged.")
    with silence_load_report(adapter):
        config = PeftConfig.from_pretrained(adapter)
        config.inference_mode = False  # the parameters that train are those that must be in the file
        rename_config_modules(config, renaming)
        peft_class = PeftModel if prefix else MODEL_TYPE_TO_PEFT_MODEL_MAPPING.get(config.task_type, PeftModel)
        adapted = peft_class(model.get_submodule(prefix.removesuffix(".")), config)
    try:
        report = save_and_load.set_peft_model_state_dict(adapted, tensors)
    except KeyError as error:
        raise ValueError(f"The adapter {adapter} lacks {error.args[0]}, which its config implies.") from error
    except RuntimeError as error:
        raise ValueError(f"The adapter {adapter} doesn't fit its base: {' '.join(str(error).split()[:40])}") from error
    trained = {name for name, p in adapted.named_parameters() if p.requires_grad and name.startswith(PREFIX)}
    if missing := sorted(trained.intersection(report.missing_keys)):
        raise ValueError(
            f"The adapter {adapter} lacks {len(missing)} tensor(s) that its config implies, such as {missing[0]}."
        )
    copies = {name for name in tensors if SAVED_COPY.search(name) and SAVED_COPY.sub("", name) in tensors}
    if unused := [name for name in report.unexpected_keys if name.startswith(PREFIX) and name not in copies]:
        raise ValueError(
            f"The adapter {adapter} holds {len(unused)} tensor(s) that its config and base have no use for, such as "
            f"{unused[0]}."
        )
    adapted.requires_grad_(False).eval()
    return AppliedAdapter(model if prefix else adapted, {prefix + name: tensor for name, tensor in stored.items()})
