"""What a row can mean, and the statistics of what was read."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy

Message = dict[str, Any]

MAX_ROW = 1 << 24  # characters. A text file may be of any size.
MAX_MESSAGES = 2000


class DataError(ValueError):
    """The data can't be read, or could be read in more than one way."""


class TooFewTokensError(DataError):
    """The data has no window, or no whole step."""


class ShardChunk(NamedTuple):
    """A block of a pre-tokenized file."""

    ids: numpy.ndarray
    first: bool
    last: bool


class Passage(NamedTuple):
    """A block of a text file."""

    text: str
    first: bool
    last: bool


class Pair(NamedTuple):
    prompt: str
    completion: str


class Chat(NamedTuple):
    messages: list[Message]
    answers: list[int]  # the messages that are scored
    options: dict[str, Any]  # for the template: tools, documents, and its own switches


class Tokens(NamedTuple):
    ids: list[int]
    scored: list[bool]


Record = str | Passage | ShardChunk | Pair | Chat | Tokens
LocatedRecord = tuple[str, Record]  # with the start of a message about it


@dataclass
class LoadStatistics:
    """What was read, and everything that was left out or changed on the way."""

    sources: list[str] = field(default_factory=list)
    layouts: Counter[str] = field(default_factory=Counter)
    unused_columns: set[str] = field(default_factory=set)
    notes: Counter[str] = field(default_factory=Counter)  # each with a {} for its count
    skipped: list[str] = field(default_factory=list)  # messages that name files
    byte_count: float = 0  # of the sources, roughly; infinite if the size of one is unknown
    used_options: set[str] = field(default_factory=set)  # "subset", "columns" and "chat_template"


def format_names(names: Sequence[str], max_count: int = 5) -> str:
    return ", ".join(names[:max_count]) + f" and {len(names) - max_count:,} more" * (len(names) > max_count)


def create_length_error() -> DataError:
    return DataError(f"is longer than {MAX_ROW:,} characters, the limit for a row. Split it, or save it as a text file")


def create_row_error(location: str, error: Exception) -> DataError:
    return DataError(f"Can't use {location} {error if isinstance(error, DataError) else 'is nested too deeply'}.")
