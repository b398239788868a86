"""What is known about a source before its weights are read: its config, and which tensors make the text decoder."""

import codecs
import copy
import json
import os
import re
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import transformers
from huggingface_hub.errors import StrictDataclassError
from safetensors import SafetensorError
from transformers import AutoConfig, PreTrainedConfig
from transformers.conversion_mapping import get_checkpoint_conversion_mapping
from transformers.core_model_loading import WeightRenaming
from transformers.utils import cached_file, logging

from ..configuration import HEADS, MHCConfig
from ..connections import get_connection_class
from ..connections.config import DEFAULT_KIND
from ..modeling.plan import STACKS, is_connection
from ..modeling_mhc import MODELS
from .output_directory import HUB_ID
from .tensors import open_weights

CHECKPOINT_FIELDS = ("auto_map", "quantization_config", "transformers_weights")  # not of the model inside it
INVALID_CONFIG_ERRORS = (StrictDataclassError, KeyError, ZeroDivisionError)
HUB_OPTIONS = ("cache_dir", "force_download", "local_files_only", "proxies", "revision", "subfolder", "token")

# Decoders with no head of their own. On text their three rotary positions are equal, which makes them these families.
WITHOUT_IMAGES = {"qwen2_vl_text": "qwen2", "qwen2_5_vl_text": "qwen2", "qwen3_vl_text": "qwen3"}
# Where multimodal checkpoints keep their text decoder.
TEXT_DECODER = {
    r"^(?:language_model\.model|model\.language_model|model\.text_model)\.": "model.",
    r"^language_model\.lm_head\.": "lm_head.",
}


def check_model_name(source: str | os.PathLike) -> None:
    if Path(source).is_file():
        raise NotADirectoryError(f"{source} is a file. Name the checkpoint's directory.")
    if not Path(source).exists() and not HUB_ID.fullmatch(str(source)):
        raise FileNotFoundError(f"There is no such directory as {source}.")


def read_config(source: str | os.PathLike, **options: Any) -> PreTrainedConfig:
    check_model_name(source)
    path = Path(source, options.get("subfolder", ""))
    if path.is_dir() and not (path / "config.json").is_file():
        kind = "is an adapter; use its base model" if (path / "adapter_config.json").is_file() else "has no config.json"
        raise FileNotFoundError(f"{source} {kind}.")
    with explain_load_errors(source):
        return AutoConfig.from_pretrained(source, trust_remote_code=False, **options)


@contextmanager
def explain_load_errors(source: str | os.PathLike) -> Iterator[None]:
    """The libraries blame the network for a directory that is missing, and often don't say which file is broken."""
    try:
        yield
    except Exception as error:
        if isinstance(error, OSError) and not Path(source).exists():
            cause = "it can't be reached" if "connect" in str(error) else str(error).partition("\n")[0]
            raise FileNotFoundError(
                f"There is no such directory as {source}, and the Hub gave no model of that name ({cause})."
            ) from error
        for path in sorted(Path(source).glob("*.json")):
            read_json(path)
            if path.read_bytes().startswith(codecs.BOM_UTF8):
                raise ValueError(
                    f"{path} starts with a byte-order mark, which Transformers can't read. Save it without one."
                ) from error
        for path in sorted(Path(source).glob("*.safetensors")):
            open_weights(path)
        if isinstance(error, INVALID_CONFIG_ERRORS):
            raise ValueError(describe_invalid_config(source, error)) from error
        raise


def describe_invalid_config(source: str | os.PathLike, error: Exception) -> str:
    path = Path(source, "config.json")
    fields = read_json(path) if path.is_file() and isinstance(error, KeyError) else {}
    if name := next((name for name, value in fields.items() if (value,) == error.args), None):
        return f"In {path}, {name} is {fields[name]!r}, which Transformers doesn't know."
    return f"Transformers can't load {source}. Check its config: {type(error).__name__}: {' '.join(str(error).split())}"


def write_json(path: Path, fields: Any) -> None:
    path.write_text(json.dumps(fields, indent=2) + "\n", encoding="utf-8")


def read_json(path: str | os.PathLike) -> Any:
    try:
        return json.loads(Path(path).read_bytes())
    except ValueError as error:
        raise ValueError(f"{path} is truncated or damaged, and not a valid JSON file: {error}") from error


def read_optional_json(source: str, name: str) -> Any:
    """A file of a directory or a Hub id, or None."""
    path = cached_file(
        source, name, _raise_exceptions_for_missing_entries=False, _raise_exceptions_for_connection_errors=False
    )
    return path and read_json(path)


def is_multimodal(config: PreTrainedConfig) -> bool:
    source = config.source_config if isinstance(config, MHCConfig) else config
    return isinstance(getattr(source, "text_config", None), PreTrainedConfig)


def find_head(config: PreTrainedConfig, architecture: str | None) -> str:
    """The key of HEADS under which Transformers has the class `architecture` for `config`."""
    order = ["ForImageTextToText", "ForCausalLM", "ForMultimodalLM", "Model", *HEADS]
    heads = [head for head in order if type(config) in HEADS[head]]
    for head in heads:
        natives = HEADS[head][type(config)]
        if architecture in (cls.__name__ for cls in (natives if isinstance(natives, tuple) else (natives,))):
            return head
    if heads and not hasattr(transformers, architecture or ""):  # no name, or one from before its family was added
        return heads[0]
    raise ValueError(
        f"Can't convert a {architecture or config.model_type}: it is not a language model, a vision-language model, a "
        "classifier or a base model. Load its base model with AutoModel, and convert that."
    )


def require_identity_kind(settings: dict[str, Any]) -> None:
    kind = get_connection_class(settings.get("hc_kind", DEFAULT_KIND))
    if not kind.is_identity_at_init:
        raise ValueError(
            f"Can't convert with hc_kind={kind.kind_name!r}: new connections of that kind change a model's outputs. "
            "Train it from a config, with `mhc pretrain`."
        )


def create_conversion_config(
    config: PreTrainedConfig, architecture: str | None, text_only: bool, stacks: str | None, settings: dict[str, Any]
) -> tuple[Any, MHCConfig]:
    """The class and the config of a source's conversion. Raises ValueError if it would not be exact."""
    if stacks not in (None, *STACKS):
        raise ValueError(f"stacks must be one of {', '.join(STACKS)}, not {stacks!r}.")
    decoder_alone = text_only and is_multimodal(config) and not isinstance(config, MHCConfig)
    source = create_text_decoder_config(config) if decoder_alone else copy.deepcopy(config)
    quantization = getattr(config, "quantization_config", None) or getattr(source, "quantization_config", None)
    for name in CHECKPOINT_FIELDS:
        source.__dict__.pop(name, None)
    source.name_or_path = ""  # or an adapter would name the plain source as its base
    converted = MHCConfig(source, dtype=config.dtype or source.dtype, **settings)
    if quantization is not None:
        converted.quantization_config = (
            rename_quantized_modules(quantization) if decoder_alone else copy.deepcopy(quantization)
        )
    model_class = MODELS["ForCausalLM" if decoder_alone else find_head(config, architecture)]
    model_class.plan(converted, stacks)
    return model_class, converted


def create_text_decoder_config(config: PreTrainedConfig) -> PreTrainedConfig:
    """The config of a multimodal model's language model, on its own."""
    text = copy.deepcopy(config.text_config)
    if text.model_type in WITHOUT_IMAGES:
        fields = {name: value for name, value in text.to_dict().items() if name != "model_type"}
        rope = {name: value for name, value in text.rope_parameters.items() if not name.startswith("mrope")}
        text = AutoConfig.for_model(WITHOUT_IMAGES[text.model_type], **fields | {"rope_parameters": rope})
    if type(text) not in HEADS["ForCausalLM"]:
        raise ValueError(
            f"Transformers can't run the text decoder of {config.model_type!r} alone. Convert the whole model."
        )
    if hasattr(config, "tie_word_embeddings"):
        text.tie_word_embeddings = config.tie_word_embeddings
    return text


def rename_quantized_modules(quantization: dict[str, Any]) -> dict[str, Any]:
    """A multimodal model's quantization config, with its lists of modules under the names of the decoder alone."""

    def module(name: Any) -> Any:
        return rename_key(f"{name}.", TEXT_DECODER).removesuffix(".") if isinstance(name, str) else name

    return {key: list(map(module, value)) if isinstance(value, list) else value for key, value in quantization.items()}


def get_architecture(config: PreTrainedConfig) -> str | None:
    return next(iter(config.architectures or ()), None)


def get_conversion_renamings(config: MHCConfig) -> dict[str, str]:
    """From a checkpoint's names to the model's, where they differ at the top level.

    In format 1, a family's own renamings apply inside the backbone only, where those that start at `model` miss.
    """
    if is_multimodal(config) or type(config.source_config) not in HEADS["ForCausalLM"]:
        return {}
    return TEXT_DECODER | get_family_renamings(config)


def get_family_renamings(config: MHCConfig) -> dict[str, str]:
    native = get_checkpoint_conversion_mapping(config.source_config.model_type) if config.hc_format_version == 1 else []
    pairs = ((t.source_patterns[0], t.target_patterns[0]) for t in native or () if type(t) is WeightRenaming)
    return {old: new for old, new in pairs if old.startswith("^model")}


def get_export_renamings(config: MHCConfig) -> dict[str, str]:
    """From a format 1 checkpoint's names back to its family's, where a conversion replaced one prefix by another."""
    prefixes = {re.sub(r"^\^|\\(?=\.)", "", old): new for old, new in get_family_renamings(config).items()}
    return {f"^{re.escape(new)}": old for old, new in prefixes.items() if re.fullmatch(r"[\w.]+", old)}


def rename_key(name: str, mapping: dict[str, str]) -> str:
    for pattern, replacement in mapping.items():
        name = re.sub(pattern, replacement, name)
    return name


def require_complete(source: object, missing: set[str], mismatched: set[tuple], converting: bool = False) -> None:
    """Transformers fills in what a checkpoint lacks with random numbers. Only new connections may be absent."""
    if absent := sorted(name for name in missing if not (converting and is_connection(name))):
        raise ValueError(f"{source} lacks {len(absent)} of the model's tensors, such as {absent[0]}.")
    if mismatched:
        name, found, expected = min(mismatched)
        raise ValueError(f"In {source}, {name} has shape {list(found)}, but config.json implies {list(expected)}.")


@contextmanager
def silence_load_report(source: object) -> Iterator[None]:
    """Around a load whose report `require_complete` replaces: new connections are no cause for a warning."""
    verbosity = logging.get_verbosity()
    logging.set_verbosity_error()
    try:
        with explain_load_errors(str(source)):
            yield
    except SafetensorError as error:
        raise ValueError(f"A weights file of {source} is truncated or damaged: {error}") from error
    finally:
        logging.set_verbosity(verbosity)
