"""Setting data aside to score a run on. The choice depends on the tokens alone, and not on their order."""

from dataclasses import replace

import numpy

from .overlap import find_overlap
from .records import DataError
from .windows import Windows

SHARE, LARGEST_SHARE, MOST_ROWS = 0.05, 0.2, 500
ENOUGH_TOKENS = 512
FEW_ROWS, LONG_WINDOW = 10, 64


def split_eval_windows(windows: Windows) -> tuple[Windows, Windows]:
    """Training and held-out windows. A row's windows stay together, and so do its duplicates."""
    index = windows.index
    is_text = (index["scored"] >= index["length"] - 2).all()
    if is_text and len(numpy.unique(index["row"])) < FEW_ROWS:
        index = index.copy()
        index["row"] = index["key"]
        windows = replace(windows, index=index)
        if len(numpy.unique(index["row"])) < FEW_ROWS and index["length"].max() >= LONG_WINDOW:
            return split_window_ends(windows)
    rows, first, members = numpy.unique(index["row"], return_index=True, return_inverse=True)  # hashes: a shuffle
    if len(rows) < 2:
        raise DataError("The data has only one distinct row, so none can be held out. Add data, or give --eval-data.")
    copies = numpy.bincount(members, index["key"] == index["key"][first][members])
    tokens = numpy.cumsum(numpy.bincount(members, index["scored"]) / copies)
    wanted = max(2, min(MOST_ROWS, round(SHARE * len(rows))), int(tokens.searchsorted(ENOUGH_TOKENS)) + 1)
    held = members < min(wanted, max(1, int(LARGEST_SHARE * len(rows))))
    train, held_out = windows.select(~held), windows.select(held)
    # Chats that start alike may share a window.
    held_out = held_out.select(~numpy.isin(held_out.index["key"], train.index["key"]))
    if not len(held_out):
        raise DataError("The data's rows are parts of one another, so none can be held out. Give --eval-data.")
    return train, held_out.select(numpy.unique(held_out.index["key"], return_index=True)[1])


def split_window_ends(windows: Windows) -> tuple[Windows, Windows]:
    """A short text has too few windows to spare whole ones, so each gives its last tokens."""
    share = min(LARGEST_SHARE, max(SHARE, ENOUGH_TOKENS / windows.scored))
    train, held = windows.index.copy(), windows.index.copy()
    held["scored"] = numpy.minimum(numpy.ceil(share * train["scored"]), train["scored"] - 1)
    train["length"] -= held["scored"]
    train["scored"] -= held["scored"]
    held["start"], held["length"] = train["start"] + train["length"] - 1, held["scored"] + 1
    return replace(windows, index=train), replace(windows, index=held[held["scored"] > 0])


def drop_identical_windows(train: Windows, held_out: Windows) -> tuple[Windows, Windows]:
    """Return the splits with no training window that is held out too."""
    return drop_windows(train, held_out, numpy.isin(train.index["key"], held_out.index["key"]))


def drop_overlap(train: Windows, held_out: Windows, length: int, special_ids: list[int]) -> tuple[Windows, Windows]:
    """Return the splits with no training window that has held-out content. The arguments are `find_overlap`'s."""
    return drop_windows(train, held_out, find_overlap(train, held_out, length, special_ids))


def drop_windows(train: Windows, held_out: Windows, is_shared: numpy.ndarray) -> tuple[Windows, Windows]:
    if is_shared.all():
        train.statistics.notes[
            "All {} training window(s) are in the held-out data too, so a share was held out instead."
        ] += len(train)
        return split_eval_windows(train)
    train.statistics.notes["Dropped {} training window(s) whose content is in the held-out data too."] += int(
        is_shared.sum()
    )
    return train.select(~is_shared), held_out
