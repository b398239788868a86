"""All of a user's data as windows of token ids, on disk, so that a corpus may be larger than memory."""

import tempfile
from array import array
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
from datetime import datetime
from typing import Any

import numpy
import xxhash

from ..checkpoints.loading import Checkpoint
from .encoder import Encoder
from .layouts import IGNORED, as_data
from .records import DataError, LoadStatistics, LocatedRecord, TooFewTokensError
from .rendering import render_records
from .sources import format_source_name
from .splits import HELD_OUT
from .templates import Template
from .tokenization import tokenize_records
from .windowing import Window, WindowBuilder

# `key` is a hash of a window's tokens, and `row` one of all the windows of its row: duplicates have the same.
INDEX = numpy.dtype([("start", "i8"), ("length", "i4"), ("scored", "i4"), ("key", "u8"), ("row", "u8")])
BUFFER = 1 << 20  # tokens
Records = tuple[Iterable[LocatedRecord], LoadStatistics]


def create_example(tokens: numpy.ndarray) -> dict[str, numpy.ndarray]:
    stored = numpy.array(tokens, numpy.int64)
    labels = numpy.where(stored < 0, IGNORED, stored)
    labels[0] = IGNORED
    return {"input_ids": numpy.where(stored < 0, ~stored, stored), "labels": labels}


@dataclass(frozen=True)
class Windows:
    """A map-style data set of `input_ids` and `labels`."""

    tokens: numpy.ndarray  # ~id where a token is not scored
    index: numpy.ndarray  # of INDEX
    statistics: LoadStatistics
    stops: list[int]  # the tokens that its chats end with, and the end token if generation would not stop there

    def __len__(self) -> int:
        return len(self.index)

    def __getitem__(self, number: int) -> dict[str, numpy.ndarray]:
        start, length, *_ = self.index[number].item()
        return create_example(self.tokens[start : start + length])

    def select(self, chosen: numpy.ndarray) -> "Windows":
        return replace(self, index=self.index[chosen])

    def find_continuations(self, length: int) -> numpy.ndarray:
        """Return a mask of the windows that continue the one before, which has `length` tokens, from its last token."""
        starts, sizes = self.index["start"], self.index["length"]
        return numpy.isin(starts, (starts + sizes)[sizes == length]) & (self.tokens[starts] == self.tokens[starts - 1])

    @property
    def scored(self) -> int:
        return int(self.index["scored"].sum(dtype="i8"))

    @property
    def digest(self) -> str:
        """Of every token and label."""
        return xxhash.xxh3_128_hexdigest(numpy.ascontiguousarray(self.index["key"]).data)


def store_windows(
    rows: Iterable[list[Window]], vocabulary: int, tokenizer: Any, name: str
) -> tuple[numpy.ndarray, numpy.ndarray]:
    """The file has no name, so nothing stays behind however the process ends."""
    parts, buffer, lengths, keys, row_keys = [], array("i"), array("i"), array("Q"), array("Q")
    with tempfile.TemporaryFile() as file:

        def flush() -> None:
            tokens, part = numpy.array(buffer, numpy.int32), numpy.zeros(len(lengths), INDEX)
            if (largest := max(tokens.max(), ~tokens.min())) >= vocabulary:
                token = tokenizer.convert_ids_to_tokens(int(largest)) if largest < len(tokenizer) else int(largest)
                raise DataError(
                    f"Can't use {name}: it holds the token {token!r}, and the model has embeddings for only "
                    f"{vocabulary} tokens. If tokens were added, call resize_token_embeddings() and save the model."
                )
            starts = numpy.cumsum(lengths, dtype="i8") - lengths
            part["scored"] = numpy.add.reduceat(tokens >= 0, starts, dtype="i4") - (tokens[starts] >= 0)
            part["start"], part["length"], part["key"], part["row"] = starts + file.tell() // 4, lengths, keys, row_keys
            parts.append(part)
            try:
                file.write(buffer)
                file.flush()
            except OSError as error:
                raise OSError(f"Can't keep the tokens in {tempfile.gettempdir()}: {error}. Set TMPDIR.") from None
            del buffer[:], lengths[:], keys[:], row_keys[:]

        for windows in rows:
            first = len(buffer)
            for window in windows:
                buffer.extend(ids := array("i", window))
                lengths.append(len(ids))
                keys.append(xxhash.xxh3_64_intdigest(ids))  # type: ignore[arg-type]
            row_keys.extend([xxhash.xxh3_64_intdigest(buffer[first:])] * len(windows))  # type: ignore[arg-type]
            if len(buffer) >= BUFFER:
                flush()
        if buffer:
            flush()
        if not parts:
            raise TooFewTokensError(f"Can't use {name}: it is empty, or holds no token to predict.")
        return numpy.memmap(file, numpy.int32, "r"), numpy.concatenate(parts)


def read_windows(
    data: Any,
    tokenizer: Any,
    length: int,
    *,
    vocabulary: int = 2**31,
    stops: Sequence[int] = (),
    splits: tuple[str, ...] = HELD_OUT,
    today: datetime | None = None,
    trims_after_end: bool = True,
    records: Records | None = None,
) -> Windows:
    """All of `data`, checked and tokenized. `stops` end the model's generation, and `today` is a template's date.

    `trims_after_end` drops whitespace after a text's own end token, which otherwise gets a second one. If `records` of
    `data` are given, only those are tokenized.
    """
    if length < 2:
        raise ValueError(f"max_length must be at least 2, not {length}.")
    data, statistics = as_data(data), records[1] if records else LoadStatistics()
    template = Template(tokenizer, list(stops), today or datetime.now()) if tokenizer.chat_template else None
    encoder = Encoder(tokenizer)
    builder = WindowBuilder(encoder, length, statistics, trims_after_end)
    located = records[0] if records else data.records(splits, bool(template), statistics)
    rows = builder.build_rows(tokenize_records(render_records(located, template, statistics), encoder, length))
    tokens, index = store_windows(rows, vocabulary, tokenizer, format_source_name(data.source))
    used = set(tokenizer.convert_tokens_to_ids(list(template.used_stops)) if template else ())
    used |= {*encoder.tail} - {*stops} if builder.has_end_tokens else set()
    return Windows(tokens, index, statistics, sorted(used))


def read_checkpoint_windows(checkpoint: Checkpoint, data: Any, length: int, **options: Any) -> Windows:
    facts: dict[str, Any] = {"vocabulary": checkpoint.vocabulary, "stops": checkpoint.stops}
    return read_windows(data, checkpoint.tokenizer, length, **facts | options)
