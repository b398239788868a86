"""An adapter's base, known by its content."""

import re
from collections.abc import Iterator
from pathlib import Path

from transformers.utils import cached_file

from .contents import CheckpointTensors
from .output_directory import HUB_ID, RECORD
from .source import read_optional_json
from .tensors import LazyTensor, open_weights
from .weights import get_local_directory, hash_tensor_metadata, hash_tensors

EMBEDDINGS = re.compile(r"\.(embed_tokens|embed_in|wte|word_embeddings|embeddings|lm_head)\.(base_layer\.)?weight$")


def open_adapter_tensors(adapter: str) -> dict[str, LazyTensor]:
    for name in ("adapter_model.safetensors", "adapter_model.bin"):
        if path := cached_file(adapter, name, _raise_exceptions_for_missing_entries=False):
            return open_weights(Path(path))
    raise FileNotFoundError(f"The adapter {adapter} has no adapter_model.safetensors.")


def count_embedding_rows(adapter: str) -> int | None:
    """Of an adapter that holds embeddings, which may have grown."""
    return next((len(t.meta) for name, t in open_adapter_tensors(adapter).items() if EMBEDDINGS.search(name)), None)


def list_base_candidates(adapter: Path, recorded: Path) -> Iterator[Path]:
    """Where a base lies if it moved with its adapter, or was put beside it."""
    for ancestor in adapter.parents:
        yield from (ancestor.joinpath(*recorded.parts[at:]) for at in range(len(recorded.parts) - 1, 0, -1))
    yield from sorted(adapter.parent.glob("*"))


def has_weights(directory: Path, expected: str) -> bool:
    tensors = CheckpointTensors.of(directory).tensors
    return expected.startswith(hash_tensor_metadata(tensors)) and hash_tensors(tensors) == expected


def find_base(adapter: str, recorded: str | None, given: str | None) -> str:
    """`given` if it is, else where the base was when the adapter was trained, else a directory near the adapter."""
    expected, name = (read_optional_json(adapter, RECORD) or {}).get("base") or "", given or recorded
    if not name:
        raise ValueError(
            f"The adapter {adapter} names no base model, since its base was never saved. Name one with --base."
        )
    exists = Path(name).is_dir() or bool(HUB_ID.fullmatch(name))
    if exists and (not expected or has_weights(get_local_directory(name), expected)):
        return name
    for directory in dict.fromkeys(list_base_candidates(Path(adapter), Path(name))) if expected and not given else ():
        try:
            if directory != Path(name) and (directory / "config.json").is_file() and has_weights(directory, expected):
                return str(directory)
        except (OSError, ValueError):
            continue  # somebody else's directory
    cause = "holds other weights than it was trained on" if exists else "is gone"
    raise ValueError(f"The base of the adapter {adapter}, {name}, {cause}. Name the right one with --base.")
