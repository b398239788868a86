"""Transformers 5.17 to 5.27."""

import dataclasses
import json
import os
import re
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager
from importlib import import_module
from pathlib import Path
from types import ModuleType, SimpleNamespace
from typing import Any

from transformers import GenerationConfig, PreTrainedConfig, PreTrainedModel, masking_utils
from transformers.core_model_loading import WeightRenaming
from transformers.loss.loss_utils import LOSS_MAPPING
from transformers.utils.chat_template_utils import _compile_jinja_template
from transformers.utils.import_utils import is_tracing
from transformers.utils.output_capturing import _CAN_RECORD_REGISTRY

from ..modeling.plan import CONNECTION_NAMES
from .patching import is_converted, set_temporarily, use_source_config, wrap_function

ADAPTER_COPY = re.compile(r"(\w+_hc)\.modules_to_save\.[^.]+\.(\w+)$")


@contextmanager
def use_native_class(model: Any) -> Iterator[Any]:
    own, model.__class__ = type(model), model.native_class
    try:
        yield model
    finally:
        model.__class__ = own


def create_native_method(name: str, *families: str) -> Callable:
    """A method of generation that treats these `families` specially, and knows them by their classes' names."""

    def method(self: Any, *args: Any, **kwargs: Any) -> Any:
        if not any(family in self._get_name() for family in families):
            return getattr(super(SourceCompatibilityMixin, self), name)(*args, **kwargs)
        with use_native_class(self):
            return getattr(self, name)(*args, **kwargs)

    return method


class SourceCompatibilityMixin:
    """Mixed into our models: the source's answer wherever Transformers asks by a class's name or module."""

    native_class: Any
    _prepare_cache_for_generation = create_native_method("_prepare_cache_for_generation", "Mamba")  # for 5.17
    _get_candidate_generator = create_native_method("_get_candidate_generator", "Gemma4")

    def _get_name(self) -> str:
        """By this name `Trainer` knows a causal model, whose labels it must shift when it smooths them."""
        return self.native_class.__name__

    def register_source_lookups(self: Any) -> None:
        # Later versions derive the same key from the model, in `__setitem__`.
        dict.__setitem__(_CAN_RECORD_REGISTRY, str(type(self)), self._can_record_outputs)
        self.loss_type = next(iter(re.findall("|".join(LOSS_MAPPING), self._get_name())), self.loss_type)

    def save_pretrained(self, save_directory: str | os.PathLike, *args: Any, **kwargs: Any) -> None:
        """Trainer resumes with `load_state_dict`, which skips tensors saved under their original names."""
        if re.fullmatch(r"checkpoint-\d+", Path(save_directory).name):
            kwargs.setdefault("save_original_format", False)
        super().save_pretrained(save_directory, *args, **kwargs)  # type: ignore[misc]

    @staticmethod
    def _load_pretrained_model(
        model: Any, state_dict: Any, checkpoint_files: Any, load_config: Any, **kwargs: Any
    ) -> Any:
        """Add renamings, without which trained connections would load as new ones."""
        # Transformers 5.17, which GPU images have, skips an adapter's `modules_to_save`.
        copies = (ADAPTER_COPY.search(key) for key in kwargs.get("expected_keys") or ())
        names = {(f"{found[1]}.{found[2]}", found[0]) for found in copies if found}
        if load_config.hf_quantizer is not None:  # FP8 takes every tensor named `scale` for one of its own
            names |= {(f"{name}.weight_scale_inv", f"{name}.scale") for name in CONNECTION_NAMES}
        if names:
            mapping = [*(load_config.weight_mapping or ()), *(WeightRenaming(*pair) for pair in sorted(names))]
            load_config = dataclasses.replace(load_config, weight_mapping=mapping)
        return PreTrainedModel._load_pretrained_model(model, state_dict, checkpoint_files, load_config, **kwargs)

    @classmethod
    def register_for_auto_class(cls, auto_class: Any = None) -> None:
        """Do nothing: a registered class would have its source copied into every save."""

    @classmethod
    def is_custom_code(cls) -> bool:
        return not hasattr(cls, "native_class")

    # Transformers answers these two by reading the source of a class's module.

    @classmethod
    def _can_set_attn_implementation(cls) -> bool:
        return cls.native_class._can_set_attn_implementation()

    @classmethod
    def _can_set_experts_implementation(cls) -> bool:
        return cls.native_class._can_set_experts_implementation()


def get_conversion_mapping(original: Any, model: Any, *args: Any, **kwargs: Any) -> Any:
    """From format 2 on, and in a base model, tensors have the names that the source's own class saves and loads."""
    if not is_converted(model) or not isinstance(model, SourceCompatibilityMixin):
        return original(model, *args, **kwargs)
    if model.config.hc_format_version == 1 and model.hc_head != "Model":  # type: ignore[attr-defined]
        return original(model, *args, **kwargs)
    with use_native_class(model), use_source_config(model):
        return original(model, *args, **kwargs)


def patch_library(conversion_mapping: ModuleType) -> None:
    wrap_function(conversion_mapping, "get_model_conversion_mapping", get_conversion_mapping)


def compile_chat_template(text: str) -> Any:
    """`apply_chat_template` copies every message twice for each call, which takes longer than rendering them."""
    return _compile_jinja_template(text)


def load_image_processor(source: str | os.PathLike) -> Any:
    """In 5.17 the top-level name of this class asks for torchvision, though Pillow is enough."""
    from transformers.models.auto.image_processing_auto import AutoImageProcessor

    return AutoImageProcessor.from_pretrained(source, trust_remote_code=False)


@contextmanager
def preserve_use_cache(model: Any) -> Iterator[None]:
    """`Trainer` turns `use_cache` off in the model's config, for good."""
    kept = getattr(model.config, "use_cache", None)
    try:
        yield
    finally:
        if kept is not None:
            model.config.use_cache = kept


@contextmanager
def allow_quantized_evaluation(model: Any) -> Iterator[None]:
    """`Trainer` refuses a quantized model that it could not train, even to evaluate it."""
    quantized = [module for module in model.modules() if vars(module).get("is_quantized")]
    for module in quantized:
        module.is_quantized = False
    try:
        with preserve_use_cache(model):
            yield
    finally:
        for module in quantized:
            module.is_quantized = True


def use_default_generation_config(model: Any) -> AbstractContextManager:
    """Transformers loads generation configs that it refuses to save, such as a temperature without sampling."""
    return set_temporarily(model, "generation_config", GenerationConfig())


def read_only_checkpoint_version() -> AbstractContextManager:
    """To read a checkpoint's version, Trainer parses its config with the base class, which rejects DeepSeek-V4's."""

    def read_version(path: str) -> SimpleNamespace:
        return SimpleNamespace(transformers_version=json.loads(Path(path).read_bytes()).get("transformers_version"))

    reader = type("PreTrainedConfig", (PreTrainedConfig,), {"from_json_file": staticmethod(read_version)})
    return set_temporarily(import_module("transformers.trainer"), "PreTrainedConfig", reader)


@contextmanager
def assume_unpacked_rows() -> Iterator[None]:
    """For batches with no attention mask, in which each row is one sequence.

    Transformers would look for packed rows, which waits for the device. Under the compiler it assumes that there are
    some, and builds a mask, with which attention can't use its fused causal kernels.
    """
    originals = masking_utils.find_packed_sequence_indices, masking_utils.is_tracing
    masking_utils.find_packed_sequence_indices, masking_utils.is_tracing = find_no_packing, is_traced_mask
    try:
        yield
    finally:
        masking_utils.find_packed_sequence_indices, masking_utils.is_tracing = originals


def find_no_packing(position_ids: Any) -> None:
    return None


def is_traced_mask(mask: Any = None) -> bool:
    return mask is not None and is_tracing(mask)
