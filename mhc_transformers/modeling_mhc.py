"""The Auto classes' models.

An instance is of a subclass, made at run time, of both the class named here and the source family's own. So
`MHCForCausalLM(config)` on a Mixtral config is a `MixtralForCausalLM` too, and runs that class's `forward`.
"""

import re
from typing import Any

import transformers
from transformers import AutoConfig, GenerationMixin, PreTrainedConfig, PreTrainedModel
from transformers.modeling_layers import GenericForSequenceClassification

from .configuration import HEADS, LABELS, MHCConfig, get_auto_class_name, get_layout_version
from .connections import Connection, get_connection_class
from .connections.registry import require_registered_classes
from .integrations import install_early_patches
from .integrations.transformers import SourceCompatibilityMixin
from .modeling.fsdp import needs_separate_groups
from .modeling.plan import CONNECTION_NAMES, Plan, UnsupportedModelError, get_base_model
from .modeling.stack import create_connection_factory, initialize_module, install_connections
from .modeling.subclassing import get_mixed_class
from .modeling.token_losses import add_token_losses
from .modeling.tracing import create_meta_model, trace_stack_plans


def get_native_class(source: PreTrainedConfig, head: str) -> Any:
    """The family's own class for `head`, a key of HEADS."""
    found = HEADS[head].get(type(source), None)
    found = found[0] if isinstance(found, tuple) else found
    if found is None or found.config_class in source.sub_configs.values():
        others = [
            get_auto_class_name(name) for name, natives in HEADS.items() if type(source) in natives and name != head
        ]
        advice = f" Use {' or '.join(others)}." if others else ""
        raise UnsupportedModelError(
            f"Transformers has no {get_auto_class_name(head)} for {source.model_type!r}.{advice}"
        )
    return found


def get_family_class(source: PreTrainedConfig) -> Any:
    """The family's headless base, such as `LlamaPreTrainedModel`."""
    return next(
        cls for cls in get_native_class(source, "ForCausalLM").__mro__ if cls.__name__.endswith("PreTrainedModel")
    )


class MHCPreTrainedModel(SourceCompatibilityMixin):
    """What the models share. It goes before the family's class, and holds nothing that the family would set."""

    config_class = MHCConfig
    hc_head: str  # a key of HEADS

    def __new__(cls, config: MHCConfig | None = None, *args: Any, **kwargs: Any) -> Any:
        if hasattr(cls, "native_class"):
            return object.__new__(cls)
        if not isinstance(config, MHCConfig):
            raise ValueError(f"{cls.__name__} needs an MHCConfig, not {type(config).__name__}. See also convert().")
        if config.plans is None:
            cls.plan(config)
        return object.__new__(cls.get_model_class(config))

    def __init__(self, config: MHCConfig, *args: Any, **kwargs: Any) -> None:
        source = config.source_config
        source._attn_implementation_internal = config._attn_implementation
        for name in LABELS:  # the head is built from the source's config
            setattr(source, name, getattr(config, name))
        super().__init__(source, *args, **kwargs)  # type: ignore[call-arg]
        self.install_connections(config)

    @classmethod
    def plan(cls, config: MHCConfig, stacks: str | None = None) -> None:
        """Discover the plans of a new `config`, and the oldest format that can describe them."""
        source = config.source_config
        is_text = not source.sub_configs and type(source) in HEADS["ForCausalLM"]
        native = get_native_class(source, "ForCausalLM" if is_text else cls.hc_head)
        plans = trace_stack_plans(native, source, config.settings, stacks)
        is_plain = is_text and plans == [Plan()] and hasattr(create_meta_model(native, source), "model")
        config.set_plans(plans, get_layout_version(config.settings, is_plain and cls.fits_format_1(source)))

    @classmethod
    def fits_format_1(cls, source: PreTrainedConfig) -> bool:
        return cls.hc_head in ("Model", "ForCausalLM")

    @classmethod
    def get_source_class(cls, config: MHCConfig) -> type:
        return get_native_class(config.source_config, cls.hc_head)

    @classmethod
    def get_model_class(cls, config: MHCConfig) -> type:
        return get_mixed_class(cls, cls.get_source_class(config), cls)

    def install_connections(self: Any, config: MHCConfig) -> None:
        """Turn the native model just built on `config.source_config` into the one that `config` describes."""
        make = create_connection_factory(config.settings)
        for plan in config.plans or ():
            install_connections(get_base_model(self), plan, config, make)
        config._attn_implementation_internal = config.source_config._attn_implementation
        config._experts_implementation_internal = config.source_config._experts_implementation
        if get_auto_class_name(self.hc_head) not in config.auto_map:
            config.set_auto_map(
                [*(place.partition(".MHC")[2] for place in list(config.auto_map.values())[1:]), self.hc_head]
            )
        self.config, self.name_or_path = config, config.name_or_path
        self._keep_in_fp32_modules_strict = {*(self._keep_in_fp32_modules_strict or ()), *CONNECTION_NAMES}
        if (fsdp_plan := getattr(self, "_fsdp_plan", None)) and needs_separate_groups(self):
            paths = (path for path, module in self.named_modules() if isinstance(module, Connection))
            self._fsdp_plan = {re.sub(r"\.\d+\b", ".*", path): "free_full_weight" for path in paths} | fsdp_plan
        self.register_source_lookups()
        if get_connection_class(config.hc_kind).has_learned_input:
            self.register_forward_hook(add_token_losses, with_kwargs=True)

    def save_pretrained(self: Any, *args: Any, **kwargs: Any) -> None:
        require_registered_classes(self, self.config.settings)
        super().save_pretrained(*args, **kwargs)

    def _init_weights(self, module: Any) -> None:
        initialize_module(module, super()._init_weights)  # type: ignore[misc]


def remove_backbone_prefix(model: Any, state_dict: dict[str, Any], prefix: str, *_: Any) -> None:
    """A base model in format 1 may have been saved under `model`, where its causal language model has it."""
    for key in [key for key in state_dict if key.startswith(f"{prefix}model.")]:
        state_dict[prefix + key.removeprefix(f"{prefix}model.")] = state_dict.pop(key)


class MHCModel(MHCPreTrainedModel, PreTrainedModel):
    """A model without a head. It takes and returns what the family's own base model does."""

    hc_head = "Model"

    def install_connections(self: Any, config: MHCConfig) -> None:
        super().install_connections(config)
        self._keys_to_ignore_on_load_unexpected = {*(self._keys_to_ignore_on_load_unexpected or ()), r"^lm_head\."}
        if config.hc_format_version == 1:
            self.register_load_state_dict_pre_hook(remove_backbone_prefix)


class MHCForCausalLM(MHCPreTrainedModel, PreTrainedModel, GenerationMixin):
    """A causal language model with hyper-connections."""

    hc_head = "ForCausalLM"


class MHCForSequenceClassification(MHCPreTrainedModel, PreTrainedModel):
    """A classifier or a reward model. In format 1 its head is a linear layer on the last token, for every family."""

    hc_head = "ForSequenceClassification"
    accepts_loss_kwargs = False  # its loss is a mean already, so Trainer must divide by the accumulation steps

    @classmethod
    def fits_format_1(cls, source: PreTrainedConfig) -> bool:
        own = HEADS[cls.hc_head].get(type(source), None)
        return own is None or issubclass(own, GenericForSequenceClassification)

    @classmethod
    def get_source_class(cls, config: MHCConfig) -> type:
        source = config.source_config
        if config.hc_format_version > 1 or (type(source) in HEADS[cls.hc_head] and cls.fits_format_1(source)):
            return super().get_source_class(config)
        return get_mixed_class(GenericForSequenceClassification, get_family_class(source), get_family_class(source))


class MHCForTokenClassification(MHCPreTrainedModel, PreTrainedModel):
    """A token classifier with hyper-connections."""

    hc_head = "ForTokenClassification"


class MHCForQuestionAnswering(MHCPreTrainedModel, PreTrainedModel):
    """An extractive question-answering model with hyper-connections."""

    hc_head = "ForQuestionAnswering"


class MHCForImageTextToText(MHCPreTrainedModel, PreTrainedModel, GenerationMixin):
    """A vision-language model."""

    hc_head = "ForImageTextToText"


class MHCForMultimodalLM(MHCPreTrainedModel, PreTrainedModel, GenerationMixin):
    """A multimodal language model with hyper-connections."""

    hc_head = "ForMultimodalLM"


class MHCForImageClassification(MHCPreTrainedModel, PreTrainedModel):
    """An image classifier with hyper-connections."""

    hc_head = "ForImageClassification"


class MHCForZeroShotImageClassification(MHCPreTrainedModel, PreTrainedModel):
    """A text-and-image encoder such as CLIP, with hyper-connections."""

    hc_head = "ForZeroShotImageClassification"


MODELS: dict[str, Any] = {cls.hc_head: cls for cls in MHCPreTrainedModel.__subclasses__()}
AutoConfig.register(MHCConfig.model_type, MHCConfig, exist_ok=True)
for head, model_class in MODELS.items():
    getattr(transformers, get_auto_class_name(head)).register(MHCConfig, model_class, exist_ok=True)
install_early_patches()
