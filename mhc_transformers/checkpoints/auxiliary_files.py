"""The files beside a checkpoint's weights and config, which every output carries over byte for byte."""

import filecmp
import json
import logging
import shutil
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from transformers.models.auto.processing_auto import PROCESSOR_MAPPING_NAMES
from transformers.utils import CONFIG_NAME, GENERATION_CONFIG_NAME

from ..configuration import SHIM_NAME
from ..integrations.transformers import load_image_processor
from .output_directory import LOCK, RECORD
from .source import read_json, write_json

logger = logging.getLogger("mhc_transformers")

# A conversion keeps the source's version of each file that it has to change under this prefix, for `export`.
ORIGINAL_PREFIX = "mhc_source_"
ORIGINAL_FILES = f"{ORIGINAL_PREFIX}*"
LEGAL_FILES = ("LICEN[CS]E*", "NOTICE*", "USE_POLICY*")
TOKENIZER_FILES = ("tokenizer*", "vocab.*", "*.model", "*.tiktoken", "tekken.json")
TOKENIZER_EXTRAS = ("merges.txt", "special_tokens_map.json", "added_tokens.json", "chat_template.*")
PROCESSOR_FILES = ("*processor_config.json", "chat_template.json")
EMBEDDER_MODULE = "[0-9]*_*"  # a sentence-transformers module, which may have weights of its own
DOWNLOADED_FILES = (
    *("*.json", "*.jinja", "*.txt", "*.md", "*.py", "*.yaml", "*.yml", f"{EMBEDDER_MODULE}/*"),
    *TOKENIZER_FILES,
    *LEGAL_FILES,
)
REWRITTEN_FILES = (CONFIG_NAME, "README.md", "adapter_config.json", f"{SHIM_NAME}.py", RECORD, "trainer_state.json")
WEIGHT_SUFFIXES = (
    *(".safetensors", ".bin", ".pt", ".pth", ".ckpt", ".h5", ".msgpack", ".ot"),
    *(".gguf", ".onnx", ".onnx_data", ".tflite", ".index.json"),
)
LOG_DIRECTORIES = ("runs", "wandb", "logs", "__pycache__")
MAX_FILE_BYTES = 1 << 27
CLASS_KEYS = ("image_processor_type", "feature_extractor_type")


def is_own_file(name: str) -> bool:
    return name in REWRITTEN_FILES or name.startswith(("model.", "model-", "pytorch_model", "adapter_model."))


def find_auxiliary_files(directory: Path, is_root: bool = True) -> Iterator[Path]:
    """Yield all files but the hidden ones, logs, the weights in any format, and other models or runs."""
    for path in sorted(path for path in directory.iterdir() if not path.name.startswith(".")):
        if not path.is_dir():
            is_weights = path.name.endswith(WEIGHT_SUFFIXES)
            if path.is_file() and not is_weights and path.stat().st_size <= MAX_FILE_BYTES:
                yield from [] if is_root and path.name in REWRITTEN_FILES else [path]
            elif not is_own_file(path.name) and path.name != "training_args.bin":
                logger.warning(f"{path} is not copied: it holds other weights, or over {MAX_FILE_BYTES >> 20} MiB.")
        elif path.match(EMBEDDER_MODULE) and (directory / "modules.json").is_file():
            yield from (entry for entry in path.iterdir() if entry.is_file())
        elif path.name not in LOG_DIRECTORIES and not path.is_symlink():
            names = [entry.name for entry in path.iterdir()]
            if not any(name.endswith(WEIGHT_SUFFIXES) or name in (LOCK, RECORD) for name in names):
                yield from find_auxiliary_files(path, is_root=False)


def copy_auxiliary_files(
    source: Path, directory: Path, patterns: tuple[str, ...] = ("*",), excluded: tuple[str, ...] = ()
) -> None:
    """Copy the files of `source` whose top-level name matches one of `patterns`, and none of `excluded`."""
    for path in list(find_auxiliary_files(source)):
        relative_path = path.relative_to(source)
        top = Path(relative_path.parts[0])
        if any(map(top.match, patterns)) and not any(map(top.match, excluded)):
            (directory / relative_path).parent.mkdir(parents=True, exist_ok=True)
            shutil.copyfile(path, directory / relative_path)


def save_originals(source: Path, directory: Path, copied_names: list[str]) -> None:
    """Keep the config of `source`, and each of its `copied_names` that has since changed in `directory`."""
    fields = read_json(source / CONFIG_NAME)
    fields.pop("_name_or_path", None)
    write_json(directory / (ORIGINAL_PREFIX + CONFIG_NAME), fields)
    for name in copied_names:
        if not (directory / name).is_file() or not filecmp.cmp(source / name, directory / name, shallow=False):
            shutil.copyfile(source / name, directory / (ORIGINAL_PREFIX + name))


def restore_originals(source: Path, directory: Path) -> None:
    """Put the originals that the converted model in `source` keeps into `directory`, apart from the config."""
    for path in source.glob(ORIGINAL_FILES):
        if (name := path.name.removeprefix(ORIGINAL_PREFIX)) != CONFIG_NAME:
            shutil.copyfile(path, directory / name)


def name_processor_classes(source: Path, directory: Path, model_type: str) -> None:
    """Write the classes that the Auto classes would find by the source's `model_type` into the processor's files."""
    images = directory / "preprocessor_config.json"
    if images.is_file() and not any(key in read_json(images) for key in CLASS_KEYS):
        load_image_processor(source).save_pretrained(directory)
    for path in directory.glob("*processor_config.json") if model_type in PROCESSOR_MAPPING_NAMES else ():
        if "processor_class" not in (fields := read_json(path)):
            write_json(path, {"processor_class": PROCESSOR_MAPPING_NAMES[model_type]} | fields)


def write_generation_config(directory: Path, fields: dict[str, Any]) -> None:
    """It is written as it was read, since Transformers loads generation configs that it refuses to save."""
    path = directory / GENERATION_CONFIG_NAME
    if not path.is_file() or read_json(path) != json.loads(json.dumps(fields)):
        write_json(path, fields)


def copy_adapter_licenses(adapter: Path, directory: Path) -> None:
    """Add the adapter's legal files. One whose name the base has too, with other content, gets the suffix .adapter."""
    for path in (path for pattern in LEGAL_FILES for path in adapter.glob(pattern) if path.is_file()):
        target = directory / path.name
        if not target.exists() or not filecmp.cmp(path, target, shallow=False):
            shutil.copyfile(path, f"{target}.adapter" if target.exists() else target)
