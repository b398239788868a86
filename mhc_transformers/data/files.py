"""The rows of one file, as they were typed.

`datasets` reads JSON and CSV by guessing a type for each column, which turns "007" into 7 and "NA" into nothing.
"""

import bz2
import csv
import glob
import gzip
import json
import lzma
import re
import tempfile
import zlib
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from itertools import chain, islice
from pathlib import Path
from typing import Any, TextIO

import datasets
import pyarrow

from .records import MAX_ROW, DataError, LoadStatistics, Passage, create_length_error
from .shards import SHARDS, read_shard_chunks

Rows = Iterator[tuple[str, Any]]  # where a row is, for messages, and the row
IsLayout = Callable[[list[str]], bool]


@contextmanager
def open_zstd(*args: Any, **kwargs: Any) -> Iterator[Any]:
    """Import `compression.zstd` only for a file that needs it, since Python 3.12 lacks it."""
    from compression import zstd

    try:
        with zstd.open(*args, **kwargs) as file:
            yield file
    except zstd.ZstdError as error:
        raise OSError(error) from error


COMPRESSIONS: dict[str, Any] = {".gz": gzip.open, ".bz2": bz2.open, ".xz": lzma.open, ".zst": open_zstd}
TABLES = (".json", ".jsonl", ".ndjson", ".csv", ".tsv", ".parquet", ".arrow")
NOT_TEXT = (".pdf", ".rtf", ".zip", ".tar", ".xls", ".xlsx", ".doc", ".docx", ".npz", ".pt", ".pkl")
MAX_JSON = 1 << 30  # uncompressed bytes of a list, which is parsed whole
BLOCK = 1 << 14  # characters that the tokenizer gets at once
BETWEEN_TOKENS = re.compile(r"(?<=\w)(?= \w)|(?<=\S\n)(?=\w)")
HEADER_SEARCH = 20  # lines
DELIMITERS = ",;\t|"


class VerbatimFloat(float):
    """A number in a JSON file, which prints as it was typed."""

    def __init__(self, text: str) -> None:
        self.text = text

    def __str__(self) -> str:
        return self.text


parse_json = json.JSONDecoder(parse_float=VerbatimFloat).decode


def get_data_suffix(path: Path) -> str:
    return (path.with_suffix("") if path.suffix.lower() in COMPRESSIONS else path).suffix.lower()


def split_into_blocks(chunks: Iterable[str]) -> Iterator[str]:
    """The same text, cut where a tokenizer would cut it too. The last block may be empty."""
    text = ""
    for chunk in chunks:
        text, start = text + chunk, 0
        while len(text) - start > 2 * BLOCK:
            found = BETWEEN_TOKENS.search(text, start + BLOCK, start + 2 * BLOCK)
            yield text[start : (start := found.start() if found else start + 2 * BLOCK)]
        text = text[start:]
    yield text


def read_passages(file: TextIO) -> Rows:
    following = split_into_blocks(iter(lambda: file.read(4 * BLOCK), ""))
    text, first = next(following), True
    for after in chain(following, [None]):
        if "\0" in text:
            raise DataError("it holds NUL bytes, so it is not UTF-8 text")
        yield "the text", Passage(text, first, after is None)
        text, first = after or "", False


def read_lines(file: TextIO) -> Iterator[str]:
    for number, line in enumerate(iter(lambda: file.readline(MAX_ROW + 1), ""), 1):
        if len(line) > MAX_ROW:
            raise DataError(f"line {number} {create_length_error()}")
        yield line


def parse_json_text(text: str, line: int) -> Any:
    try:
        return parse_json(text)
    except json.JSONDecodeError as error:
        line += min(error.lineno - 1, text.rstrip().count("\n"))
        raise DataError(f"line {line} is not valid JSON ({error.msg}, at character {error.colno})") from None
    except RecursionError:
        raise DataError(f"the JSON from line {line} on is nested too deeply") from None
    except ValueError:
        raise DataError(f"the JSON from line {line} on holds a number of thousands of digits") from None


def read_json_lines(file: TextIO) -> Rows:
    for number, line in enumerate(read_lines(file), 1):
        if line := line.removeprefix("\ufeff").strip():  # files that were joined have several marks
            yield f"line {number}", parse_json_text(line, number)


def is_json_lines(file: TextIO) -> bool:
    """`datasets` and pandas save JSON Lines as .json too."""
    try:
        rows = read_json_lines(file)
        return next(rows, None) is None or any(line.strip() for line in read_lines(file))
    except DataError:
        return False
    finally:
        file.seek(0)


def exceeds_size(file: TextIO, byte_count: int) -> bool:
    """Seek past `byte_count`, which decompresses a compressed `file` that far without keeping it."""
    file.buffer.seek(byte_count)
    exceeds = bool(file.buffer.read(1))
    file.seek(0)
    return exceeds


def read_json_rows(file: TextIO, is_layout: IsLayout) -> Rows:
    """A list of rows, perhaps under one key."""
    if exceeds_size(file, MAX_JSON):
        raise DataError(f"it is larger than {MAX_JSON >> 30} GiB, the limit for a JSON list. Save it as JSON Lines")
    found, shared = parse_json_text(file.read(), 1), {}
    if isinstance(found, dict):
        lists = {key: value for key, value in found.items() if isinstance(value, list) and key != "tools"}
        of_objects = (key for key, rows in lists.items() if rows and isinstance(rows[0], dict))
        named = ("data", "rows", *(key for key in of_objects if is_layout(list(lists[key][0]))))
        tables = {key: rows for key, rows in lists.items() if key in named}
        if len(tables) > 1:
            raise DataError(f"it has rows under {' and '.join(map(repr, tables))}. Save each list as a file of its own")
        if tables or (len(lists) == 1 and not is_layout(list(found))):
            shared = {key: found[key] for key in ("system", "tools") if key in found}
            (found,) = (tables or lists).values()
    for number, row in enumerate(found if isinstance(found, list) else [found], 1):
        yield f"row {number}", shared | row if isinstance(row, dict) else row


def find_header(top: list[str], is_layout: IsLayout) -> tuple[int, str, list[str]] | None:
    """Its line, the delimiter that shows it, and its names. Above it may stand a title, but no row of a table."""
    found = []
    for delimiter in DELIMITERS:
        rows = [next(csv.reader([line], delimiter=delimiter, skipinitialspace=True), []) for line in top]
        for number, names in enumerate(rows):
            above = [row for row in rows[:number] if any(row) and not row[0].startswith(("#", "sep="))]
            if len(names) > 1:
                are_titles = all(len(row) < len(names) or not any(row[1:]) for row in above)
            else:  # any row would pass for a title, so only one line may be one, or those above a blank line
                is_set_off = (len(above) == 1 or not any(rows[number - 1])) and not top[0].startswith("```")
                are_titles = not above or (is_layout(names) and is_set_off)
            if any(names) and are_titles:
                found.append((number, delimiter, names))
    return min(found, key=lambda header: (not is_layout(header[2]), header[0], -len(header[2])), default=None)


def read_csv_rows(file: TextIO, suffix: str, is_layout: IsLayout, statistics: LoadStatistics) -> Rows:
    csv.field_size_limit(MAX_ROW)
    rest = read_lines(file)
    top = list(islice(rest, HEADER_SEARCH))
    if not (header := find_header(top, is_layout)):
        return
    start, delimiter, names = header
    statistics.notes["Skipped {} line(s) above a header."] += sum(bool(line.strip()) for line in top[:start])
    named = [name for name in names if name.strip()]
    if len(set(named)) < len(named):
        raise DataError(f"its header names a column twice ({', '.join(named)})")
    # A blank after each delimiter of the header is this file's style; elsewhere a blank is part of the text.
    padded = len(names) > 1 and top[start].count(f"{delimiter} ") == len(names) - 1
    has_tabs = delimiter == "\t" if len(names) > 1 else suffix == ".tsv"
    spanned: list[str] = []  # the lines of the row being read

    def noted() -> Iterator[str]:
        for line in chain(top[start + 1 :], rest):
            spanned.append(line)
            yield line

    # A file of one column has no delimiter, so its commas are text.
    reader = csv.reader(
        noted(), delimiter=delimiter if len(names) > 1 else "\x1f", strict=True, skipinitialspace=padded
    )
    line = start + 2
    try:
        for cells in reader:
            if has_tabs and len(spanned) > 1 and all(s.count("\t") == len(names) - 1 for s in spanned if s.strip()):
                raise csv.Error(f"it joins {len(spanned)} lines that each look like a row")
            if cells == names and len(names) > 1:
                statistics.notes["Skipped {} repeat(s) of a header."] += 1
            elif "".join(cells).strip():
                if any(cells[len(names) :]) or len(cells) < len(named):
                    raise DataError(
                        f"line {line} has {len(cells)} fields, and the header {len(names)}; "
                        f"put quotes around text that holds {delimiter!r}"
                    )
                yield f"line {line}", dict(zip(names, cells, strict=False))
            line += len(spanned)
            spanned.clear()
    except csv.Error as error:
        raise DataError(f"line {line} has a stray or unclosed quote ({error})") from None


def drop_nulls(value: Any) -> Any:
    """Arrow gives every object in a column the keys of all the others."""
    if isinstance(value, dict):
        return {key: drop_nulls(item) for key, item in value.items() if item is not None}
    return list(map(drop_nulls, value)) if isinstance(value, list) else value


def number_rows(rows: Iterable[Any]) -> Rows:
    return ((f"row {number}", row) for number, row in enumerate(rows, 1))


def read_dataset_rows(dataset: Any) -> Rows:
    """Of a `Dataset` or an `IterableDataset`."""
    if not (isinstance(dataset, datasets.Dataset) and dataset.format["type"] == "custom"):
        dataset = dataset.with_format(None)
    batches = (zip(*([(k, drop_nulls(v)) for v in b[k]] for k in b), strict=True) for b in dataset.iter(256))
    return number_rows(map(dict, chain.from_iterable(batches)))


def read_file_rows(path: Path, is_layout: IsLayout, statistics: LoadStatistics) -> Rows:
    suffix = get_data_suffix(path)
    if suffix in NOT_TEXT:
        raise DataError(f"{suffix} files can't be read. Unpack it, or save it as text, JSON Lines, CSV or Parquet")
    if suffix in SHARDS and suffix != path.suffix.lower():
        raise DataError(f"a {suffix} shard can't be read while it is compressed. Decompress it")
    try:
        if suffix in SHARDS:
            yield from read_shard_chunks(path)
        elif suffix == ".arrow":
            yield from read_dataset_rows(datasets.Dataset.from_file(str(path)))
        elif suffix == ".parquet":
            with tempfile.TemporaryDirectory() as cache_directory:
                table = datasets.Dataset.from_parquet(glob.escape(str(path)), cache_dir=cache_directory, streaming=True)
                yield from read_dataset_rows(table.decode(False))
        else:
            with COMPRESSIONS.get(path.suffix.lower(), open)(path, "rt", encoding="utf-8-sig") as file:
                if suffix in (".csv", ".tsv"):
                    yield from read_csv_rows(file, suffix, is_layout, statistics)
                elif suffix == ".json" and not is_json_lines(file):
                    yield from read_json_rows(file, is_layout)
                else:
                    yield from read_json_lines(file) if suffix in TABLES else read_passages(file)
    except UnicodeDecodeError as error:
        raise DataError(f"it is not UTF-8 text ({error.reason}). If it is text, save it as UTF-8") from None
    except pyarrow.ArrowException as error:
        raise DataError(f"it is not a whole {suffix[1:].title()} file ({error})") from None
    except (EOFError, OSError, zlib.error, lzma.LZMAError) as error:
        raise DataError(f"it is truncated, damaged or unreadable ({error})") from None
