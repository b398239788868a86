"""A checkpoint's weights files: fetching, listing, identifying and writing them."""

import json
import shutil
from pathlib import Path
from typing import Any

import xxhash
from huggingface_hub import snapshot_download
from torch import Tensor
from tqdm.auto import tqdm
from transformers.utils import SAFE_WEIGHTS_INDEX_NAME, SAFE_WEIGHTS_NAME, WEIGHTS_INDEX_NAME, WEIGHTS_NAME

from .auxiliary_files import DOWNLOADED_FILES
from .tensors import LazyTensor, has_same_prefix, open_weights, wrap_tensor, write_safetensors

WEIGHT_FILES = (SAFE_WEIGHTS_NAME, SAFE_WEIGHTS_INDEX_NAME, WEIGHTS_NAME, WEIGHTS_INDEX_NAME)


def get_local_directory(source: str, revision: str | None = None) -> Path:
    return Path(source) if Path(source).is_dir() else download_checkpoint(source, revision)


def download_auxiliary_files(source: str) -> Path:
    """Return a directory with the files of `source`, a directory or a Hub id, without downloading its weights."""
    return Path(source if Path(source).is_dir() else snapshot_download(source, allow_patterns=list(DOWNLOADED_FILES)))


def download_checkpoint(repo: str, revision: str | None) -> Path:
    """The config, tokenizer and card, then one set of weights: safetensors if the repository has them."""
    for weights in ("model*.safetensors", "pytorch_model*.bin"):
        directory = Path(
            snapshot_download(
                repo,
                revision=revision,
                allow_patterns=[weights, *DOWNLOADED_FILES],
                ignore_patterns=["original/*", "onnx/*"],
            )
        )
        if any(directory.glob(weights)):
            break
    return directory


def list_weight_files(directory: Path) -> list[Path]:
    found = next((directory / name for name in WEIGHT_FILES if (directory / name).is_file()), None)
    if found is None:
        raise FileNotFoundError(f"{directory} has no weights: expected one of {', '.join(WEIGHT_FILES)}.")
    if found.suffix != ".json":
        return [found]
    try:
        files = [directory / name for name in sorted(set(json.loads(found.read_bytes())["weight_map"].values()))]
    except (ValueError, KeyError) as error:
        raise ValueError(f"{found} is truncated or damaged: {error}") from error
    if missing := [path.name for path in files if not path.is_file()]:
        raise FileNotFoundError(f"{directory} lacks {missing[0]}, which {found.name} lists.")
    return files


def write_weights(directory: Path, shards: list[dict[str, LazyTensor]]) -> None:
    count = len(shards)
    names = (
        [f"model-{i + 1:05d}-of-{count:05d}.safetensors" for i in range(count)] if count > 1 else [SAFE_WEIGHTS_NAME]
    )
    size = sum(stored.meta.nbytes for shard in shards for stored in shard.values())
    if size > shutil.disk_usage(directory).free:
        raise OSError(f"The new model needs {size / 1e9:.1f} GB, more than is free in {directory.parent}.")
    with tqdm(total=size, desc="Writing", unit="B", unit_scale=True) as bar:
        for name, shard in zip(names, shards, strict=True):
            write_safetensors(directory / name, shard, bar.update)
            written = open_weights(directory / name)
            if written.keys() != shard.keys() or not all(has_same_prefix(written[key], shard[key]) for key in shard):
                raise OSError(f"{name} does not read back as it was written. Did the source change meanwhile?")
    if count > 1:
        weight_map = {key: name for name, shard in zip(names, shards, strict=True) for key in shard}
        index = {"metadata": {"total_size": size}, "weight_map": weight_map}
        (directory / SAFE_WEIGHTS_INDEX_NAME).write_text(json.dumps(index, indent=2), encoding="utf-8")


def hash_tensor_metadata(tensors: dict[str, LazyTensor]) -> str:
    """A hash of the names, shapes and dtypes, which takes no time."""
    described = [(name, list(tensors[name].meta.shape), str(tensors[name].meta.dtype)) for name in sorted(tensors)]
    return xxhash.xxh3_64_hexdigest(json.dumps(described).encode())


def hash_tensors(tensors: dict[str, LazyTensor]) -> str:
    """The outline, and a hash of every value. How the tensors are spread over files makes no difference."""
    digest = xxhash.xxh3_128()
    for name in sorted(tensors):
        for piece in tensors[name].pieces():
            digest.update(piece)
    return f"{hash_tensor_metadata(tensors)}-{digest.hexdigest()}"


def wrap_model_tensors(model: Any) -> dict[str, LazyTensor]:
    return {name: wrap_tensor(tensor) for name, tensor in model.state_dict().items() if isinstance(tensor, Tensor)}
