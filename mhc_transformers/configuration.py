"""`MHCConfig`: the connections' settings and plans, around a source's own config."""

import copy
import json
import os
from pathlib import Path
from typing import Any

from transformers import (
    CONFIG_MAPPING,
    MODEL_FOR_CAUSAL_LM_MAPPING,
    MODEL_FOR_IMAGE_CLASSIFICATION_MAPPING,
    MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING,
    MODEL_FOR_MULTIMODAL_LM_MAPPING,
    MODEL_FOR_QUESTION_ANSWERING_MAPPING,
    MODEL_FOR_SEQUENCE_CLASSIFICATION_MAPPING,
    MODEL_FOR_TOKEN_CLASSIFICATION_MAPPING,
    MODEL_FOR_ZERO_SHOT_IMAGE_CLASSIFICATION_MAPPING,
    MODEL_MAPPING,
    AutoConfig,
    PreTrainedConfig,
)

from .connections import create_settings
from .integrations import install_patches
from .modeling.plan import Plan

FORMAT_VERSION = (
    4  # the newest, which adds hc_kind and hc_stream_dtype. A model is saved in the oldest that describes it.
)

# `trust_remote_code=True` finds the classes through this file. Remote code can't import a subpackage, so the file only
# points at the installed package. The `try` hides the import from Transformers, whose advice to `pip install` the
# import name would fetch a stranger's package.
SHIM_NAME = "modeling_mhc"
SHIM = """\
try:
    from mhc_transformers import {names}
except ModuleNotFoundError as error:
    if error.name != "mhc_transformers":
        raise
    raise ImportError(
        "This model needs the mhc-transformers package. Install it from a clone of its repository; it is not on PyPI."
    ) from None

__all__ = {quoted}
"""
# By what follows "Auto" and "MHC" in the classes' names. Format 1 names the first three.
HEADS = {
    "Model": MODEL_MAPPING,
    "ForCausalLM": MODEL_FOR_CAUSAL_LM_MAPPING,
    "ForSequenceClassification": MODEL_FOR_SEQUENCE_CLASSIFICATION_MAPPING,
    "ForTokenClassification": MODEL_FOR_TOKEN_CLASSIFICATION_MAPPING,
    "ForQuestionAnswering": MODEL_FOR_QUESTION_ANSWERING_MAPPING,
    "ForImageTextToText": MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING,
    "ForMultimodalLM": MODEL_FOR_MULTIMODAL_LM_MAPPING,
    "ForImageClassification": MODEL_FOR_IMAGE_CLASSIFICATION_MAPPING,
    "ForZeroShotImageClassification": MODEL_FOR_ZERO_SHOT_IMAGE_CLASSIFICATION_MAPPING,
}
LABELS = ("id2label", "label2id", "problem_type")

# Fields that describe the whole checkpoint. Every other public field is the source's.
OWN_OBJECTS = ("source_config", "settings", "plans")
OWN_FIELDS = {
    *(*OWN_OBJECTS, "model_type", "architectures", "auto_map", "transformers_version"),
    *("dtype", "torch_dtype", "quantization_config", "name_or_path", "distributed_config"),
    *(*LABELS, "num_labels"),
}
# Fields that every config has, and that the source reads from its own.
SHARED_FIELDS = ("output_hidden_states", "output_attentions", "return_dict", "keys_to_ignore_at_inference")


class MHCConfig(PreTrainedConfig):
    """A source's config, as `source_config`, with the connections' settings.

    The source's public fields can be read and set here too: `config.vocab_size` is `config.source_config.vocab_size`.
    `text_config` is the config of its language model, which for a text model is the source's own.

    Args:
        text_config: The source's config, or its dictionary. It is copied. `source_config` is another name for it.
        kwargs: The `hc_*` settings of the kind that `hc_kind` names, and fields of the source.
    """

    model_type = "mhc"
    sub_configs = {"source_config": AutoConfig}
    has_no_defaults_at_init = True

    def __init__(self, text_config: PreTrainedConfig | dict[str, Any] | None = None, **kwargs: Any) -> None:
        install_patches()
        version, stacks = kwargs.pop("hc_format_version", None), kwargs.pop("hc_stacks", None)
        require_known_version(version)
        settings = create_settings(**{name: kwargs.pop(name) for name in list(kwargs) if name.startswith("hc_")})
        plans = parse_plans(version, stacks, settings)
        source = create_source_config(kwargs.pop("source_config", text_config))
        given = {name: kwargs.pop(name) for name in list(kwargs) if is_forwarded(name, source)}
        for name in () if plans or "num_labels" in kwargs or "id2label" in kwargs else LABELS:
            kwargs.setdefault(name, getattr(source, name))
        kwargs.setdefault("dtype", source.dtype)
        kwargs.setdefault("attn_implementation", source._attn_implementation)
        kwargs.setdefault("experts_implementation", source._experts_implementation)
        super().__init__(**kwargs)
        for name in SHARED_FIELDS:
            self.__dict__.pop(name, None)
        self.source_config = source
        self.settings = settings
        self._attn_implementation = kwargs["attn_implementation"]
        self._experts_implementation = kwargs["experts_implementation"]
        self.plans: list[Plan] | None = None  # until a model is built, which discovers them
        self.set_plans(*(plans or (None, 1)))
        self.update(given)

    def __setstate__(self: Any, state: dict[str, Any]) -> None:
        install_patches()  # a process that only unpickles a model has not constructed a config
        vars(self).update(state)

    def set_plans(self, plans: list[Plan] | None, version: int) -> None:
        self.plans, self.hc_format_version, self.settings.is_frozen = plans, version, plans is not None
        supported = [name for name, natives in HEADS.items() if type(self.source_config) in natives]
        self.set_auto_map(list(HEADS)[:3] if version == 1 else supported)

    def set_auto_map(self, heads: list[str]) -> None:
        """Name these heads in `auto_map`, for `trust_remote_code=True`."""
        self.auto_map = {"AutoConfig": f"{SHIM_NAME}.MHCConfig"}
        self.auto_map |= {get_auto_class_name(head): f"{SHIM_NAME}.MHC{head}" for head in heads}

    def get_text_config(self, *args: Any, **kwargs: Any) -> PreTrainedConfig:
        return self.source_config.get_text_config(*args, **kwargs) if "source_config" in self.__dict__ else self

    # Transformers' own versions of these two would judge the source's fields by another class's rules.

    def validate(self) -> None:
        if hasattr(self.__dict__.get("source_config"), "validate"):
            self.source_config.validate()

    def _get_generation_parameters(self) -> dict[str, Any]:
        return self.source_config._get_generation_parameters()

    def __getattr__(self, name: str) -> Any:
        if name.startswith("hc_") and "settings" in self.__dict__:
            return getattr(self.settings, name)
        if not is_public(name):
            raise AttributeError(f"'MHCConfig' object has no attribute {name!r}")
        if name == "text_config" and not hasattr(self.source_config, name):
            return self.source_config
        return getattr(self.source_config, name)

    def __getattribute__(self, name: str) -> Any:
        if name in SHARED_FIELDS and "source_config" in self.__dict__:
            return getattr(self.source_config, name)
        if name == "sub_configs" and "source_config" in self.__dict__:
            return {"source_config": AutoConfig} | dict(self.source_config.sub_configs or {"text_config": AutoConfig})
        return super().__getattribute__(name)

    def __setattr__(self, name: str, value: Any) -> None:
        source = self.__dict__.get("source_config")
        if name.startswith("hc_") and name != "hc_format_version":
            setattr(self.settings, name, value)
        elif is_forwarded(name, source) or (source is not None and is_public(name) and not hasattr(self, name)):
            setattr(source, name, value)  # a new field too, since the family's code may look for it
        else:
            super().__setattr__("source_config" if name == "text_config" else name, value)

    @classmethod
    def from_dict(cls, config_dict: dict[str, Any], **kwargs: Any) -> Any:
        found = config_dict.get("model_type", cls.model_type)
        if found != cls.model_type:
            raise ValueError(
                f"This is a plain {found!r} checkpoint, with no hyper-connections. "
                "Convert it first, with mhc_transformers.convert() or `mhc convert`."
            )
        return super().from_dict(config_dict, **kwargs)

    def to_dict(self) -> dict[str, Any]:
        fields = {name: value for name, value in super().to_dict().items() if name not in OWN_OBJECTS}
        fields |= self.settings.get_saved_values()
        has_first_layout = self.hc_format_version == 1 and self.plans is not None
        version = self.settings.get_format_version()
        if self.plans is None and version == 1:
            del fields["hc_format_version"]
        else:  # also before there are plans, so that an earlier release refuses the settings
            fields["hc_format_version"] = max(version, self.hc_format_version)
        if has_first_layout or "hc_format_version" not in fields:
            return fields | {"text_config": self.source_config.to_diff_dict()}
        stacks = [plan.to_dict() for plan in self.plans or ()]
        return fields | {"source_config": self.source_config.to_diff_dict(), "hc_stacks": stacks}

    def save_pretrained(self, save_directory: str | os.PathLike, *args: Any, **kwargs: Any) -> None:
        names = sorted(place.rpartition(".")[2] for place in self.auto_map.values())
        shim = SHIM.format(names=", ".join(names), quoted=json.dumps(names))
        Path(save_directory).mkdir(parents=True, exist_ok=True)
        Path(save_directory, f"{SHIM_NAME}.py").write_text(shim, encoding="utf-8")
        super().save_pretrained(save_directory, *args, **kwargs)

    @classmethod
    def register_for_auto_class(cls, auto_class: Any = None) -> None:
        """Do nothing: a registered class would have its source copied into every save."""


def get_auto_class_name(head: str) -> str:
    return "AutoModel" + head.removeprefix("Model")


def require_known_version(version: Any) -> None:
    if version is not None and (type(version) is not int or not 1 <= version <= FORMAT_VERSION):
        raise ValueError(
            f"This checkpoint has mHC format version {version!r}, and this release reads versions 1 to "
            f"{FORMAT_VERSION}. Upgrade mhc-transformers."
        )


def get_layout_version(settings: Any, fits_first_layout: bool) -> int:
    """Return the format that the tensors and the plans need. A mutable setting may raise only the saved version."""
    return max(settings.get_format_version(includes_mutable=False), 1 if fits_first_layout else 2)


def parse_plans(version: int | None, stacks: Any, settings: Any) -> tuple[list[Plan], int] | None:
    """Return the plans of a saved config and its layout's version, or None for a config that has no model yet."""
    if version is None or (version >= 3 and stacks == []):
        return None
    layout_version = get_layout_version(settings, version == 1 or (version == 4 and stacks is None))
    if version < 4 and version != layout_version:
        values = ", ".join(f"{name}={value!r}" for name, value in settings.get_saved_values().items())
        raise ValueError(f"This checkpoint has {values}, which format version {version} doesn't have.")
    if layout_version == 1:
        return [Plan()], 1
    try:
        first, *others = (Plan(**fields) for fields in stacks)
    except (TypeError, ValueError) as error:
        raise ValueError(f"This checkpoint's hc_stacks is damaged: {error}") from error
    return [first, *others], layout_version


def is_public(name: str) -> bool:
    return not name.startswith(("_", "hc_")) and name not in OWN_FIELDS


def is_forwarded(name: str, source: PreTrainedConfig | None) -> bool:
    return source is not None and is_public(name) and hasattr(source, name)


def create_source_config(given: PreTrainedConfig | dict[str, Any] | None) -> PreTrainedConfig:
    if isinstance(given, dict):
        model_type = given.get("model_type")
        if model_type not in CONFIG_MAPPING:
            raise ValueError(f"The source has model_type {model_type!r}, which this Transformers does not know.")
        given = CONFIG_MAPPING[model_type].from_dict(copy.deepcopy(given))
    if not isinstance(given, PreTrainedConfig):
        raise ValueError("MHCConfig needs a backbone, for example MHCConfig(text_config=LlamaConfig(...)).")
    if isinstance(given, MHCConfig):
        raise ValueError("This model is already converted: it has hyper-connections.")
    return copy.deepcopy(given)
