"""Training sequences from a corpus that is tokenized one block at a time."""

from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor
from typing import NamedTuple

import numpy

from .blocks import BlockReader, RecordPosition
from .concatenated import ConcatenatedDataset
from .records import DataError, LocatedRecord

SEQUENCE_COUNT = 1 << 50  # passes follow one another in one endless epoch


class BlockStart(NamedTuple):
    first_sequence: int = 0
    group: int = 0
    offset: int = 0


class Block(NamedTuple):
    start: BlockStart
    sequences: ConcatenatedDataset | None  # None if no whole sequence is left
    next_position: RecordPosition

    @property
    def end_index(self) -> int:
        return self.start.first_sequence + len(self.sequences or ())

    @property
    def digest(self) -> str:
        return self.sequences.windows.digest if self.sequences else ""

    def get_next_start(self) -> BlockStart:
        return BlockStart(self.end_index, *self.next_position)


class StreamedDataset:
    """A map-style data set for a sequential sampler. Sequences are shuffled within each block.

    Args:
        reader: Its position is after the first block.
        first_sequences: Those of the first block.
        create_sequences: Tokenizes the records of a later block, and drops held-out content.
    """

    def __init__(
        self,
        reader: BlockReader,
        first_sequences: ConcatenatedDataset,
        create_sequences: Callable[[list[LocatedRecord]], ConcatenatedDataset | None],
    ) -> None:
        self.reader, self.create_sequences, self.length = reader, create_sequences, first_sequences.length
        self.first_block = Block(BlockStart(), first_sequences, reader.position)
        self.pool = ThreadPoolExecutor(1)  # the only thread that uses `reader` from here on
        self.restore_state(seed=0)

    def __len__(self) -> int:
        return SEQUENCE_COUNT

    def load_block(self, start: BlockStart) -> Block:
        if (position := RecordPosition(start.group, start.offset)) == RecordPosition():
            return self.first_block._replace(start=start)
        self.reader.seek_position(position)
        records = self.reader.read_block()
        next_position = RecordPosition() if self.reader.is_at_end else self.reader.position
        return Block(start, self.create_sequences(records) if records else None, next_position)

    def enter_block(self, block: Block) -> None:
        self.block, first_sequence = block, block.start.first_sequence
        self.next_block: Future[Block] | None = None
        generator = numpy.random.RandomState([self.seed, *divmod(first_sequence, 2**32)])
        self.order = generator.permutation(block.end_index - first_sequence)
        self.states.append([*block.start, block.digest])

    def restore_state(self, seed: int, state: list | None = None) -> None:
        """Go to the block of a `state` from `get_state`, or to the first block."""
        self.seed, self.states = seed, list[list]()
        block = self.pool.submit(self.load_block, BlockStart(*state[:-1]) if state else BlockStart()).result()
        if state and block.digest != state[-1]:
            raise DataError(
                "The data has changed at the position where the run stopped, so the run can't resume to the same "
                "batches. Restore the data, or name a new directory."
            )
        self.enter_block(block)

    def get_state(self, sequence_index: int) -> list:
        """Return the start and the digest of the last block that begins at or before `sequence_index`."""
        return next(state for state in reversed(self.states) if state[0] <= sequence_index)

    def prefetch_block(self) -> Future[Block]:
        self.next_block = self.next_block or self.pool.submit(self.load_block, self.block.get_next_start())
        return self.next_block

    def __getitem__(self, index: int) -> dict[str, numpy.ndarray]:
        while index >= self.block.end_index:
            self.enter_block(self.prefetch_block().result())
        if (offset := index - self.block.start.first_sequence) >= len(self.order) // 8:
            self.prefetch_block()
        assert self.block.sequences is not None and offset >= 0, "Indices must not decrease."
        return self.block.sequences[int(self.order[offset])]
