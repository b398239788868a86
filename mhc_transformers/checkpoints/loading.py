"""Opening whatever a command is given: a plain model, a converted one, an adapter of either, or a loaded model."""

import copy
import math
import os
from typing import Any, NamedTuple

import torch
import transformers
from transformers import (
    BitsAndBytesConfig,
    GenerationConfig,
    PreTrainedConfig,
)
from transformers.utils import GENERATION_CONFIG_NAME

from ..configuration import HEADS, MHCConfig, get_auto_class_name
from ..integrations.transformers import load_image_processor
from ..modeling.native import explain_missing_connections, has_native_mhc
from ..modeling.native_kernels import apply_kernels
from .adapter_loading import apply_adapter, is_multimodal_adapter
from .adapters import count_embedding_rows, find_base
from .dtypes import cast_parameters
from .source import (
    check_model_name,
    explain_load_errors,
    find_head,
    get_architecture,
    is_multimodal,
    read_config,
    read_optional_json,
    require_complete,
    silence_load_report,
)
from .tokenizer_files import load_tokenizer, read_chat_template

DEFAULT_MAX_LENGTH = 1024
LANGUAGE_HEADS = ("ForCausalLM", "ForImageTextToText", "ForMultimodalLM")


class Checkpoint(NamedTuple):
    """What can be known of a model without reading its weights."""

    base: str
    adapter: str | None
    config: PreTrainedConfig
    tokenizer: Any
    generation: dict[str, Any]  # the fields of its generation config
    vocabulary: int  # rows of its embeddings
    model: Any = None  # if it was given loaded

    @property
    def converted(self) -> bool:
        return isinstance(self.config, MHCConfig)

    @property
    def connected(self) -> bool:
        return self.converted or has_native_mhc(self.config)

    @property
    def head(self) -> str:
        """The key of HEADS that it was saved with, or the name of a class that is under none."""
        architecture = get_architecture(self.config)
        if self.converted:
            return (architecture or "ForCausalLM").removeprefix("MHC")
        try:
            return find_head(self.config, architecture)
        except ValueError:
            return "ForCausalLM" if str(architecture).endswith("ForCausalLM") else str(architecture)

    @property
    def is_quantized(self) -> bool:
        return any(getattr(c, "quantization_config", None) for c in (self.config, self.config.get_text_config()))

    @property
    def has_generation_config(self) -> bool:
        return self.head in LANGUAGE_HEADS

    def require_language_model(self) -> None:
        """A base model counts, since tied embeddings are its head."""
        if self.model is None and self.head not in (*LANGUAGE_HEADS, "Model"):
            raise ValueError(
                f"{self.name} is a {get_architecture(self.config)}. This command works on a language model's loss, "
                "which says nothing of that head's output."
            )

    def choose_head(self, as_saved: bool = False) -> str:
        """Return the key of HEADS that every command loads it with.

        A plain vision-language model loads as its text decoder, if Transformers has one and the adapter fits it.

        Args:
            as_saved: Keep a head that is not a language model's.
        """
        if as_saved and self.head not in LANGUAGE_HEADS:
            head = self.head
        elif not is_multimodal(self.config):
            head = "ForCausalLM"
        elif self.converted:
            head = self.head if self.head in LANGUAGE_HEADS[1:] else "ForImageTextToText"
        else:
            is_whole = self.connected or (self.adapter and is_multimodal_adapter(self.adapter))
            heads = (*LANGUAGE_HEADS[1:], LANGUAGE_HEADS[0]) if is_whole else LANGUAGE_HEADS
            head = next((head for head in heads if type(self.config) in HEADS[head]), heads[0])
        return head

    def replace_chat_template(self, chat_template: Any) -> "Checkpoint":
        if chat_template is None:
            return self
        tokenizer = copy.copy(self.tokenizer)
        tokenizer.chat_template = read_chat_template(str(chat_template))
        return self._replace(tokenizer=tokenizer)

    def require_finite(self, loss: float) -> None:
        if not math.isfinite(loss):
            raise FloatingPointError(f"The loss of {self.name} is {loss}: its weights or activations are not finite.")

    def require_connections(self) -> None:
        if not self.connected:
            raise ValueError(f"{self.name} {explain_missing_connections(self.config)}")

    @property
    def name(self) -> str:
        return self.adapter or self.base or "the given model"

    @property
    def stops(self) -> list[int]:
        """The tokens at which its generation ends."""
        found = self.generation.get("eos_token_id")
        return found if isinstance(found, list) else [] if found is None else [found]

    def load(
        self,
        dtype: str | None = None,
        quantize: str | None = None,
        hc_backend: str = "auto",
        attn_implementation: str | None = None,
        as_saved: bool = False,
    ) -> Any:
        """The model, with every weight present. By default in its saved dtype on a GPU, and float32 on a CPU.

        It is a language model, unless it is loaded `as_saved`, with whatever head it has.
        """
        if self.model is not None:
            if quantize or attn_implementation or hc_backend != "auto":
                raise ValueError("quantize, attn_implementation and hc_backend can't be applied to a loaded model.")
            return cast_parameters(self.model, dtype) if dtype else self.model
        options: dict[str, Any] = {"dtype": dtype or ("auto" if torch.cuda.is_available() else "float32")}
        if attn_implementation:
            options["attn_implementation"] = attn_implementation
        if self.converted:
            options["hc_backend"] = hc_backend
        if quantize:
            options["quantization_config"] = create_quantization_config(quantize)
            options["device_map"] = {"": int(os.environ.get("LOCAL_RANK", 0)) if torch.cuda.is_available() else "cpu"}
        if not as_saved:
            self.require_language_model()
        with silence_load_report(self.base):
            model, report = getattr(transformers, get_auto_class_name(self.choose_head(as_saved))).from_pretrained(
                self.base, output_loading_info=True, ignore_mismatched_sizes=True, trust_remote_code=False, **options
            )
        require_complete(self.base, report["missing_keys"], report["mismatched_keys"])
        if has_native_mhc(self.config):
            apply_kernels(model, hc_backend)
        if not self.adapter:
            return model
        if self.vocabulary != getattr(self.config.get_text_config(), "vocab_size", 0):
            model.resize_token_embeddings(self.vocabulary, mean_resizing=False)  # the adapter has the values
        return apply_adapter(model, self.adapter).model


def create_quantization_config(kind: str) -> BitsAndBytesConfig:
    if kind not in ("4bit", "8bit"):
        raise ValueError(f"quantize must be '4bit' or '8bit', not {kind!r}.")
    compute = torch.bfloat16 if torch.cuda.is_available() else torch.float32
    return BitsAndBytesConfig(**{f"load_in_{kind}": True}, bnb_4bit_quant_type="nf4", bnb_4bit_compute_dtype=compute)


def open_checkpoint(
    model: Any, *, base: Any = None, tokenizer: Any = None, chat_template: Any = None, images: bool = False
) -> Checkpoint:
    """`base` is where an adapter's base now lies. For `images`, the `tokenizer` is the image processor."""
    checkpoint = (
        open_saved_checkpoint(model, base) if isinstance(model, str | os.PathLike) else open_loaded_model(model)
    )
    if not images and not checkpoint.vocabulary:
        raise ValueError(
            f"{checkpoint.name} takes images and no text. `mhc inspect` takes a directory of images as its data."
        )
    if tokenizer is None:
        if not checkpoint.base:
            raise ValueError("A loaded model that was never saved needs its tokenizer: pass tokenizer=.")
        tokenizer = (
            load_image_processor(checkpoint.base) if images else load_tokenizer(checkpoint.adapter, checkpoint.base)
        )
    return checkpoint._replace(tokenizer=tokenizer).replace_chat_template(chat_template)


def require_base_used(base: Any, checkpoints: list[Checkpoint]) -> None:
    if base and not any(checkpoint.adapter for checkpoint in checkpoints):
        raise ValueError(f"--base applies to an adapter, and {checkpoints[0].name} is not one. Leave it out.")


def resolve_model_name(name: str | os.PathLike) -> str:
    """An adapter records its base's name, which must then hold from any working directory."""
    check_model_name(name)
    return os.path.abspath(name) if os.path.isdir(name) else str(name)


def open_saved_checkpoint(model: str | os.PathLike, base: str | os.PathLike | None) -> Checkpoint:
    name, adapter = resolve_model_name(model), None
    with explain_load_errors(model):
        fields = read_optional_json(name, "adapter_config.json")
    if fields is not None:
        adapter, name = (
            name,
            find_base(name, fields.get("base_model_name_or_path"), resolve_model_name(base) if base else None),
        )
    config = read_config(name)
    saved = (read_optional_json(place, GENERATION_CONFIG_NAME) for place in (adapter, name) if place)
    generation = next(filter(None, saved), None) or GenerationConfig.from_model_config(config).to_diff_dict()
    vocabulary = (adapter and count_embedding_rows(adapter)) or getattr(config.get_text_config(), "vocab_size", 0)
    return Checkpoint(name, adapter, config, None, generation, vocabulary)


def open_loaded_model(model: Any) -> Checkpoint:
    config = getattr(getattr(model, "module", model), "config", None)  # DistributedDataParallel hides it
    if not isinstance(config, PreTrainedConfig):
        raise ValueError(f"Expected a directory, a Hub id or a Transformers model, not a {type(model).__name__}.")
    generation = getattr(model, "generation_config", None) or GenerationConfig.from_model_config(config)
    name = os.path.abspath(config.name_or_path) if os.path.isdir(config.name_or_path) else config.name_or_path
    vocabulary = getattr(config.get_text_config(), "vocab_size", 0)
    return Checkpoint(name, None, copy.deepcopy(config), None, generation.to_diff_dict(), vocabulary, model)


def resolve_max_length(config: PreTrainedConfig, max_length: int | None) -> int:
    limit = max(0, getattr(config.get_text_config(), "max_position_embeddings", None) or 0) or float("inf")
    if max_length is not None and max_length < 2:
        raise ValueError(f"max_length must be at least 2, not {max_length}.")
    if max_length is not None and max_length > limit:
        raise ValueError(f"max_length is {max_length}, but this model takes at most {limit} tokens.")
    return int(min(DEFAULT_MAX_LENGTH, limit)) if max_length is None else max_length
