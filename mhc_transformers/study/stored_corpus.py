"""A study's tokens, which are written once and then mapped by every run."""

import json
import os
from collections.abc import Iterable, Iterator
from datetime import datetime
from pathlib import Path
from typing import Any

import numpy
import xxhash

from ..checkpoints.loading import Checkpoint
from ..checkpoints.output_directory import remove_path, wrap_write_errors
from ..data.blocks import open_block_reader
from ..data.layouts import as_data, materialize_iterator
from ..data.records import DataError, LoadStatistics, LocatedRecord, ShardChunk
from ..data.splits import HELD_OUT, TRAINING
from ..data.summary import log_on_main_process
from ..data.windows import Records, Windows
from ..training.corpus import Corpus, format_data_name
from ..training.jobs import read_data
from ..training.runs import DEFAULTS_VERSION

CORPUS, DRAFT, METADATA = "corpus", ".corpus-draft", "mhc_corpus.json"
SPLITS = ("train", "held_out")
STREAMED_BUDGETS = 4  # times `max_tokens` are read from a stream, so that a baseline can train longer


def hash_records(records: Iterable[LocatedRecord], hasher: Any) -> Iterator[LocatedRecord]:
    for location, record in records:
        hasher.update(record.ids.tobytes() if isinstance(record, ShardChunk) else ascii(record).encode())
        yield location, record


def open_records(data: Any, has_template: bool, max_tokens: int, streaming: bool | None) -> Records:
    if reader := open_block_reader(as_data(data), has_template, streaming):
        return reader.read_prefix(STREAMED_BUDGETS * max_tokens), reader.statistics
    statistics = LoadStatistics()
    return as_data(data).records(TRAINING, has_template, statistics), statistics


def find_report_half(held_out: Windows) -> numpy.ndarray:
    """Return a mask of the windows that are reported; the others choose the settings. A row stays in one half."""
    for field in ("row", "key"):
        if (ranks := numpy.unique(held_out.index[field], return_inverse=True)[1]).max():
            return ranks % 2 == 1
    raise DataError("A study needs two halves of held-out data, and there is only one window. Add data.")


def store_corpus(
    directory: Path, checkpoint: Checkpoint, data: Any, eval_data: Any, length: int, max_tokens: int, streaming: Any
) -> None:
    """Tokenize the data into `directory`. If that was done before, only check that the data is the same."""
    has_template, hasher, path = bool(checkpoint.tokenizer.chat_template), xxhash.xxh3_128(), directory / CORPUS
    if eval_data is not None:
        eval_data = materialize_iterator(eval_data)
        for _ in hash_records(eval_data.records(HELD_OUT, has_template, LoadStatistics()), hasher):
            pass
        hasher.update(b"end of eval_data")
    records, statistics = open_records(data, has_template, max_tokens, streaming)
    records = hash_records(records, hasher)
    if path.is_dir():
        for _ in records:
            pass
        if hasher.hexdigest() != json.loads((path / METADATA).read_bytes())["digest"]:
            raise FileExistsError(
                f"{directory} holds a study of other data. Name a new directory; nothing was changed."
            )
        log_on_main_process("The data is unchanged, so its tokens are reused.")
        return
    splits = read_data(checkpoint, data, eval_data, length, datetime.now(), DEFAULTS_VERSION, (records, statistics))
    find_report_half(splits[1])
    remove_path(draft := directory / DRAFT)
    with wrap_write_errors(path):
        draft.mkdir()
        for name, windows in zip(SPLITS, splits, strict=True):
            numpy.save(draft / f"{name}_index.npy", windows.index)
            if name == "train" or windows.tokens is not splits[0].tokens:
                numpy.save(draft / f"{name}_tokens.npy", windows.tokens)
        metadata = {"digest": hasher.hexdigest(), "name": format_data_name(data), "layouts": statistics.layouts}
        (draft / METADATA).write_text(json.dumps(metadata), encoding="utf-8")
        os.replace(draft, path)


def load_corpus(directory: Path) -> Corpus:
    path = directory / CORPUS
    metadata, statistics = json.loads((path / METADATA).read_bytes()), LoadStatistics()
    statistics.layouts.update(metadata["layouts"])

    def load_windows(name: str) -> Windows:
        owner = name if (path / f"{name}_tokens.npy").exists() else "train"
        tokens = numpy.load(path / f"{owner}_tokens.npy", mmap_mode="r")
        return Windows(tokens, numpy.load(path / f"{name}_index.npy"), statistics, [])

    return Corpus(metadata["name"], load_windows("train"), load_windows("held_out"))
