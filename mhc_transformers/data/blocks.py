"""A corpus of any size as blocks of records, which are read in a fixed order and can be found again by position."""

import math
from collections.abc import Iterable, Iterator
from itertools import batched, chain, islice, zip_longest
from typing import Any, NamedTuple

import numpy

from .layouts import Data
from .records import DataError, LoadStatistics, LocatedRecord, Passage, Record, ShardChunk, Tokens
from .sources import MAX_STORED_BYTES
from .splits import TRAINING

BLOCK_CHARACTERS = 1 << 25
CHARACTERS_PER_TOKEN = 4
GROUP_SIZE = 8  # files or shards that are read in turn


class RecordPosition(NamedTuple):
    group: int = 0
    offset: int = 0  # records from the start of the group


def count_characters(record: Record) -> int:
    if isinstance(record, Tokens | ShardChunk):
        return CHARACTERS_PER_TOKEN * len(record.ids)
    return len(record.text if isinstance(record, Passage) else str(record))


def interleave_tables(tables: Iterable[tuple[int, Iterator[LocatedRecord]]]) -> Iterator[tuple[int, LocatedRecord]]:
    """Yield one record of each table in turn, with the table's index."""
    indices, iterators = zip(*tables, strict=True)
    turns = (zip(indices, turn, strict=True) for turn in zip_longest(*iterators))
    return (item for item in chain.from_iterable(turns) if item[1] is not None)


class BlockReader:
    """Reads the files of `data` in a shuffled order, `GROUP_SIZE` at a time.

    Attributes:
        position: That of the next record. Its group is `len(groups)` at the end of the data.
    """

    def __init__(self, data: Data, has_template: bool) -> None:
        self.data, self.has_template = data, has_template
        self.open_tables()

    def open_tables(self) -> None:
        self.statistics = LoadStatistics()
        tables = list(self.data.iterate_tables(TRAINING, self.has_template, self.statistics, is_streamed=True))
        self.table_count, order = len(tables), numpy.random.RandomState(0).permutation(len(tables)).tolist()
        self.groups = list(batched(((index, tables[index]) for index in order), GROUP_SIZE))
        self.open_group(0)

    def open_group(self, group: int) -> None:
        self.position = RecordPosition(group)
        self.records = interleave_tables(self.groups[group]) if group < len(self.groups) else iter(())

    @property
    def is_at_end(self) -> bool:
        return self.position.group == len(self.groups)

    @property
    def is_repeatable(self) -> bool:
        return not isinstance(self.data.source, Iterator)

    def seek_position(self, position: RecordPosition) -> None:
        """Earlier groups are not opened, and the skipped records of this one are not tokenized."""
        if position < self.position:
            if not self.is_repeatable:
                raise DataError(
                    "The data is a streamed iterator, and the run needs a second pass over it. Pass a "
                    "datasets.IterableDataset, or streaming=False."
                )
            self.open_tables()
        if position.group != self.position.group:
            self.open_group(position.group)
        for _ in islice(self.records, position.offset - self.position.offset):
            pass
        self.position = position

    def read_block(self) -> list[LocatedRecord]:
        """Return the next `BLOCK_CHARACTERS` of records, with those of each table together and in their order."""
        block, size = [], 0
        while size < BLOCK_CHARACTERS and not self.is_at_end:
            if (item := next(self.records, None)) is None:
                self.open_group(self.position.group + 1)
            else:
                block.append(item)
                size += count_characters(item[1][1])
                self.position = RecordPosition(self.position.group, self.position.offset + 1)
        return [record for _, record in sorted(block, key=lambda item: item[0])]

    def read_prefix(self, token_count: int) -> Iterator[LocatedRecord]:
        """Yield the records of the next blocks, which have about `token_count` tokens or more."""
        for _ in range(math.ceil(token_count * CHARACTERS_PER_TOKEN / BLOCK_CHARACTERS)):
            yield from self.read_block()


def open_block_reader(data: Data, has_template: bool, streaming: Any) -> BlockReader | None:
    """Return None if `data` is to be tokenized whole.

    Args:
        streaming: True or False; or None, to stream data whose size is unknown or above `MAX_STORED_BYTES`.
    """
    if streaming is None:
        streaming = data.measure_bytes(TRAINING) > MAX_STORED_BYTES
    return BlockReader(data, has_template) if streaming else None
