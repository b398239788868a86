"""Finding the training windows that contain held-out content, at any alignment.

A match is NGRAM tokens that end in a scored held-out token, or the whole of a shorter held-out document. Both are found
by rolling hashes, in one pass over the training tokens.
"""

from collections.abc import Iterator
from typing import NamedTuple

import numpy

from .windows import Windows

NGRAM = 50  # as in Lee et al. 2022, "Deduplicating training data makes language models better"
MIN_DOCUMENT = 12  # tokens. A shorter document occurs by chance.
MAX_OCCURRENCES = 10  # in the training data. What occurs more often is a template or a licence.
CHUNK = 1 << 18  # tokens
BASE = 0x9E3779B97F4A7C15
TABLE_BITS = 24


class Chunk(NamedTuple):
    """Consecutive tokens, without the one that two windows of a text share."""

    tokens: numpy.ndarray  # as stored
    window_indices: numpy.ndarray  # of each token


class RollingHash:
    """Polynomial hashes, modulo 2⁶⁴, of any range of `tokens`."""

    def __init__(self, tokens: numpy.ndarray) -> None:
        powers, self.inverse_powers = (
            numpy.full(len(tokens), base, numpy.uint64).cumprod() for base in (BASE, pow(BASE, -1, 1 << 64))
        )
        ids = numpy.where(tokens < 0, ~tokens, tokens).astype(numpy.uint64) + 1
        self.sums = numpy.concatenate([numpy.zeros(1, numpy.uint64), (ids * powers).cumsum()])

    def hash_ranges(self, starts: numpy.ndarray, length: int | numpy.ndarray) -> numpy.ndarray:
        return (self.sums[starts + length] - self.sums[starts]) * self.inverse_powers[starts] * numpy.uint64(BASE)


class HashSet:
    """A bit table rejects most hashes, which is several times faster than a binary search."""

    def __init__(self, hashes: numpy.ndarray) -> None:
        self.hashes, self.table = numpy.unique(hashes), numpy.zeros(1 << TABLE_BITS, bool)
        self.table[self.hashes >> (64 - TABLE_BITS)] = True

    def find_members(self, hashes: numpy.ndarray) -> tuple[numpy.ndarray, numpy.ndarray]:
        """Return the positions in `hashes` of the members, and their indices in this set."""
        positions = numpy.flatnonzero(self.table[hashes >> (64 - TABLE_BITS)])
        indices = self.hashes.searchsorted(hashes[positions]).clip(max=len(self.hashes) - 1)
        is_member = self.hashes[indices] == hashes[positions]
        return positions[is_member], indices[is_member]


def iterate_chunks(windows: Windows, continues: numpy.ndarray) -> Iterator[Chunk]:
    starts, sizes = windows.index["start"] + continues, windows.index["length"] - continues
    bounds = numpy.flatnonzero(numpy.diff(sizes.cumsum(dtype="i8") // CHUNK)) + 1
    for group in numpy.split(numpy.arange(len(windows)), bounds):
        window_indices, offsets = group.repeat(sizes[group]), sizes[group].cumsum() - sizes[group]
        positions = numpy.arange(len(window_indices)) + (starts[group] - offsets).repeat(sizes[group])
        yield Chunk(numpy.asarray(windows.tokens[positions]), window_indices)


def hash_held_out(held_out: Windows, length: int, special_ids: list[int]) -> tuple[HashSet, HashSet, list[int]]:
    """Return the hashes of all matches, those of the short documents' first tokens, and those documents' lengths."""
    continues = held_out.find_continuations(length)
    hashes, first_hashes, lengths = [], [], set()
    for tokens, window_indices in iterate_chunks(held_out, continues):
        rolling, documents = RollingHash(tokens), (~continues).cumsum()[window_indices]
        is_inside = documents[NGRAM - 1 :] == documents[: max(0, len(tokens) - NGRAM + 1)]
        hashes.append(rolling.hash_ranges(numpy.flatnonzero(is_inside & (tokens[NGRAM - 1 :] >= 0)), NGRAM))
        _, starts, sizes = numpy.unique(documents, return_index=True, return_counts=True)
        is_special = numpy.isin(numpy.where(tokens < 0, ~tokens, tokens), special_ids)
        starts, sizes = starts + is_special[starts], sizes - is_special[starts] - is_special[starts + sizes - 1]
        is_short = (sizes >= MIN_DOCUMENT) & (sizes < NGRAM)
        hashes.append(rolling.hash_ranges(starts[is_short], sizes[is_short]))
        first_hashes.append(rolling.hash_ranges(starts[is_short], MIN_DOCUMENT))
        lengths |= {*sizes[is_short].tolist()}
    return HashSet(numpy.concatenate(hashes)), HashSet(numpy.concatenate(first_hashes)), sorted(lengths)


def find_overlap(train: Windows, held_out: Windows, length: int, special_ids: list[int]) -> numpy.ndarray:
    """Return a mask of the windows of `train` that hold content of `held_out`.

    Args:
        length: The number of tokens in a full window.
        special_ids: Tokens that are left out at the ends of a short document, since a longer text lacks them.
    """
    matches, first_tokens, short_lengths = hash_held_out(
        held_out.select(held_out.index["start"].argsort()), length, special_ids
    )
    counts = numpy.zeros(len(matches.hashes), numpy.int64)
    hits = [numpy.empty((3, 0), numpy.int64)]  # rows: the match, and the first and the last window that it touches
    earlier = Chunk(numpy.empty(0, numpy.int32), numpy.empty(0, numpy.int64))
    for chunk in iterate_chunks(train, train.find_continuations(length)):
        tokens, window_indices = map(numpy.concatenate, zip(earlier, chunk, strict=True))
        rolling, positions = RollingHash(tokens), numpy.arange(max(0, len(tokens) - MIN_DOCUMENT + 1))
        candidates = first_tokens.find_members(rolling.hash_ranges(positions, MIN_DOCUMENT))[0]
        for size, starts in [(NGRAM, positions), *((size, candidates) for size in short_lengths)]:
            first, last = starts.searchsorted([len(earlier.tokens) - size + 1, len(tokens) - size + 1])
            found, indices = matches.find_members(rolling.hash_ranges(starts[first:last], size))
            numpy.add.at(counts, indices, 1)
            found = starts[first + found]
            hit = numpy.stack([indices, window_indices[found], window_indices[found + size - 1]])
            hits.append(hit[:, counts[indices] <= MAX_OCCURRENCES])
        earlier = Chunk(tokens[1 - NGRAM :], window_indices[1 - NGRAM :])
    indices, first_windows, last_windows = numpy.concatenate(hits, 1)
    is_rare = counts[indices] <= MAX_OCCURRENCES
    opened, closed = (
        numpy.bincount(bound[is_rare], minlength=len(train) + 1) for bound in (first_windows, last_windows + 1)
    )
    return (opened - closed).cumsum()[:-1] > 0
