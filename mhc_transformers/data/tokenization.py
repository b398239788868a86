"""The stage that tokenizes: records are encoded in batches, on a second thread, ahead of the windowing."""

from collections.abc import Iterable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from itertools import chain, pairwise

from .encoder import BATCH, Encoder, Segment
from .records import DataError, Pair, Passage, Record, ShardChunk, Tokens, create_row_error
from .rendering import Turns

CHARACTERS_PER_TOKEN = 6  # more than is usual: it only limits how much of a long chat is encoded ahead
LocatedRecord = tuple[str, Record | Turns]


def list_segments(record: Record | Turns, max_length: int) -> list[Segment]:
    """Return the texts that the windowing will encode, if the record fits in `max_length` tokens."""
    if isinstance(record, str):
        return [("", record)]
    if isinstance(record, Passage):
        return [("" if record.first else " ", record.text)]
    if isinstance(record, Pair):
        return [("", record.prompt), record]
    segments, text = [], ""
    for answer in record.chat.answers if isinstance(record, Turns) else ():
        prompt, reply = record.render_turn(0, answer)  # type: ignore[union-attr]
        segments += [(text, prompt[len(text) :]) if prompt.startswith(text) else ("", prompt), (prompt, reply)]
        if len(text := prompt + reply) > CHARACTERS_PER_TOKEN * max_length:
            break
    return segments


def create_batches(
    records: Iterable[LocatedRecord], max_length: int
) -> Iterator[tuple[list[LocatedRecord], list[Segment]]]:
    """Yield batches of about `BATCH` characters, each with its segments."""
    batch: list[LocatedRecord] = []
    segments: list[Segment] = []
    size = 0
    for location, record in records:
        try:
            record_segments = list_segments(record, max_length)
        except (DataError, RecursionError) as error:
            raise create_row_error(location, error) from None
        batch.append((location, record))
        segments += record_segments
        size += sum(len(text) for _, text in record_segments) + (
            len(record.ids) if isinstance(record, Tokens | ShardChunk) else 1
        )
        if size >= BATCH:
            yield batch, segments
            batch, segments, size = [], [], 0
    yield batch, segments


def tokenize_records(records: Iterable[LocatedRecord], encoder: Encoder, max_length: int) -> Iterator[LocatedRecord]:
    """Yield each record once its token ids are in the cache of `encoder`."""
    with ThreadPoolExecutor(1) as pool:  # the tokenizer works on one batch while Python reads the next
        submitted = (
            (batch, pool.submit(encoder.encode_ahead, segments))
            for batch, segments in create_batches(records, max_length)
        )
        for (batch, encoding), _ in pairwise(chain(submitted, [([], Future())])):
            encoder.cache = encoding.result()
            yield from batch
