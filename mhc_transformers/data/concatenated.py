"""Documents end to end, cut into sequences of one length, as pretraining takes them."""

from typing import Any

import numpy

from .records import TooFewTokensError
from .windows import Windows, create_example

SCAN_TOKENS = 1 << 22


def lacks_end_tokens(windows: Windows, end_token: int | None) -> bool:
    """Whether the data is rows of token ids, none of which has `end_token`."""
    if end_token is None or {*windows.statistics.layouts} != {"input_ids"}:
        return False
    chunks = (windows.tokens[start : start + SCAN_TOKENS] for start in range(0, len(windows.tokens), SCAN_TOKENS))
    return not any(numpy.isin(chunk, [end_token, ~end_token]).any() for chunk in chunks)


class ConcatenatedDataset:
    """Whole batches of sequences. A sequence attends across the end of a document.

    Args:
        separator: A token to put after each document, for documents that have no end token.
    """

    def __init__(self, windows: Windows, length: int, batch: int, separator: int | None = None) -> None:
        self.tokens, self.length, self.separator = windows.tokens, length, separator
        self.windows = windows
        starts, sizes = windows.index["start"], windows.index["length"]
        repeats = windows.find_continuations(length)
        self.has_separator = numpy.append(~repeats[1:], True)[: len(sizes)] & (separator is not None)
        sizes = sizes + self.has_separator
        self.ends, self.totals = starts + sizes, numpy.cumsum(sizes - repeats, dtype="i8")
        token_count = int(self.totals.max(initial=0))
        self.count = token_count // (length * batch) * batch
        if not self.count:
            raise TooFewTokensError(
                f"The data has {token_count:,} tokens to train on, fewer than one step's {batch} × {length}. "
                "Add data, or lower --max-length or the batch size."
            )

    def __len__(self) -> int:
        return self.count

    def __getitem__(self, number: int) -> dict[str, numpy.ndarray]:
        at, stop = range(self.count)[number] * self.length, (number + 1) * self.length
        parts: list[Any] = []
        while at < stop:
            window = self.totals.searchsorted(at, "right")
            shift, end = self.ends[window] - self.totals[window], min(stop, self.totals[window])
            is_separated = bool(self.has_separator[window] and end == self.totals[window])
            parts += [self.tokens[shift + at : shift + end - is_separated], *[[self.separator]] * is_separated]
            at = end
        return create_example(numpy.concatenate(parts))
