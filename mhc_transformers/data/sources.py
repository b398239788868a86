"""From what a user names as data to the files and data sets that it stands for."""

import glob
import math
import os
import re
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence, Sized
from functools import cache
from pathlib import Path
from typing import Any

import datasets

from ..checkpoints.output_directory import HUB_ID, RECORD
from .files import (
    COMPRESSIONS,
    NOT_TEXT,
    TABLES,
    IsLayout,
    Rows,
    get_data_suffix,
    number_rows,
    read_dataset_rows,
    read_file_rows,
)
from .records import DataError, LoadStatistics, format_names
from .shards import SHARDS
from .splits import ALL, TRAINING, choose_split, find_labels, find_shards, group_by_split

FILE_NAME = re.compile(
    rf"[^\s:]+\.({'|'.join(suffix[1:] for suffix in (*TABLES, *SHARDS, *COMPRESSIONS, '.txt', '.md'))})"
)
METADATA_NAME = re.compile(r"(readme|licen[cs]e|notice)(-[a-z]+)?(\.(md|txt|rst))?|dataset_infos?\.json", re.IGNORECASE)
COMPRESSION_RATIO = 3
MAX_SHARDS = 256  # into which a streamed `datasets.Dataset` is split, so that its rows mix
MAX_STORED_BYTES = 2 << 30  # a larger corpus is streamed in pretraining


class Files(tuple):
    """Several sources, where a list would be taken for rows."""


def is_source_list(source: Any) -> bool:
    """A list of strings is a list of texts, unless every one names a path that exists or a data file."""
    return isinstance(source, Files) or (
        isinstance(source, list | tuple)
        and bool(source)
        and (
            any(isinstance(item, os.PathLike | datasets.Dataset) for item in source[:1])
            or all(isinstance(item, str) and (os.path.exists(item) or FILE_NAME.fullmatch(item)) for item in source)
        )
    )


def format_source_name(source: Any, shorten: Callable[[str], str] = str) -> str:
    if isinstance(source, str | os.PathLike):
        return shorten(str(source))
    if is_source_list(source):
        return ", ".join(format_source_name(item, shorten) for item in source)
    are_images = isinstance(source, list) and source and hasattr(source[0], "getpixel")
    return f"the given {'images' if are_images else 'rows'}"


def is_binary(path: Path) -> bool:
    if get_data_suffix(path) in SHARDS:
        return True
    if get_data_suffix(path) in (*TABLES, ".txt", ".md") or path.suffix.lower() in COMPRESSIONS:
        return get_data_suffix(path) in NOT_TEXT
    with path.open("rb") as file:
        return get_data_suffix(path) in NOT_TEXT or b"\0" in file.read(8192)


def list_directory(directory: Path, ancestors: tuple[Path, ...] = ()) -> Iterator[Path]:
    """Yield the files that aren't hidden, at any depth. A link to an enclosing directory is not followed."""
    ancestors = (*ancestors, directory.resolve())
    for path in (path for path in directory.iterdir() if not path.name.startswith(".")):
        if path.is_file():
            yield path
        elif path.is_dir() and not any(ancestor.is_relative_to(path.resolve()) for ancestor in ancestors):
            yield from list_directory(path, ancestors)


def drop_run_outputs(paths: Iterable[Path], root: Path) -> list[Path]:
    """Leave out the output directories of `finetune` and `pretrain` below `root`."""

    @cache
    def is_output(directory: Path) -> bool:
        if len(directory.parts) <= len(root.parts):
            return False
        return (directory / RECORD).exists() or (directory / "plain" / RECORD).exists() or is_output(directory.parent)

    return [path for path in paths if not is_output(path.parent)]


def get_file_id(path: Path) -> tuple[int, int]:
    status = path.stat()
    return status.st_dev, status.st_ino


def read_shard_rows(dataset: Any, shard_count: int, index: int) -> Rows:
    yield from read_dataset_rows(dataset.shard(shard_count, index))


def is_small_on_hub(name: str, subset: str | None) -> bool:
    """Whether the data set's card or the local cache gives a size of at most `MAX_STORED_BYTES`."""
    return (datasets.load_dataset_builder(name, subset).info.dataset_size or math.inf) <= MAX_STORED_BYTES


def estimate_bytes(source: Any) -> float:
    """Return the uncompressed size of a file or a data set, or infinity if it is unknown. A list counts as 0."""
    if isinstance(source, Path):
        return source.stat().st_size * (COMPRESSION_RATIO if source.suffix.lower() in COMPRESSIONS else 1)
    if isinstance(source, datasets.Dataset):
        return source.data.nbytes * len(source) / max(1, len(source.data))
    return 0 if isinstance(source, Sized) else math.inf


class Resolver:
    """Turns sources into tables of rows. It chooses each source's split, and reads no file twice.

    Args:
        split: The split that the user named, if any.
        default_splits: Otherwise, the first of these that exists is read.
        is_streamed: Stream a Hub data set unless it is known to be small, and make each shard of a data set a table.
    """

    def __init__(
        self,
        subset: str | None,
        split: str | None,
        default_splits: tuple[str, ...],
        statistics: LoadStatistics,
        is_streamed: bool,
    ) -> None:
        self.is_streamed = is_streamed
        self.subset, self.split, self.statistics = subset, split, statistics
        self.splits = (split,) if split else default_splits
        self.file_ids: set[tuple[int, int]] = set()

    def skip_files(self, paths: Iterable[Path], reason: str) -> None:
        if names := list(map(str, paths)):
            self.statistics.skipped.append(f"Skipped {len(names):,} file(s) {reason}: {format_names(names)}.")

    def select_files(self, paths: list[Path], is_explicit: bool) -> tuple[list[Path], str | None]:
        """Return the files of the chosen split, and that split unless it has all of them.

        Args:
            is_explicit: Whether the user named the files, which may then all be of a held-out split.
        """
        if not paths or self.split == ALL or (is_explicit and len(paths) == 1 and not self.split):
            return paths, None
        if self.split and (shards := find_shards(paths, self.split)):
            groups: dict[str | None, list[Path]] = {self.split: shards, None: sorted({*paths} - {*shards})}
        else:
            groups = group_by_split(paths, is_split_given=bool(self.split))
        if is_explicit and not self.split and "train" not in groups and self.splits == TRAINING:
            return paths, None
        split = choose_split(filter(None, groups), self.splits)
        others = {name: group for name, group in groups.items() if name != split}
        for name, group in others.items():
            self.skip_files(group, f"of the split {name}" if name else f"outside the split {split}")
        held_out_ids = {get_file_id(path) for name, group in others.items() if name for path in group}
        selected = [path for path in groups[split] if split != "train" or get_file_id(path) not in held_out_ids]
        self.skip_files(sorted({*groups[split]} - {*selected}), "that a held-out split links to")
        return selected, split if others else None

    def find_directory_files(self, directory: Path) -> list[Path]:
        found = drop_run_outputs(sorted(list_directory(directory), key=str), directory)
        paths = [path for path in found if not is_binary(path)]
        if all(METADATA_NAME.fullmatch(path.name) for path in paths):
            paths = [path for path in found if get_data_suffix(path) in SHARDS] or paths
        if any(get_data_suffix(path) in TABLES for path in paths) or (paths and find_labels(paths)):
            paths = [path for path in paths if not METADATA_NAME.fullmatch(path.name)]
        self.skip_files(sorted({*found} - {*paths}), "that are binary, or describe the data")
        return paths

    def find_matching_files(self, pattern: Path) -> list[Path]:
        root = next(parent for parent in pattern.parents if not glob.has_magic(str(parent)))
        paths = [Path(name) for name in sorted(glob.glob(str(pattern), recursive=True)) if os.path.isfile(name)]
        if not (paths := drop_run_outputs(paths, root)):
            raise DataError("no file matches it")
        return paths

    def drop_repeated_files(self, paths: list[Path]) -> list[Path]:
        unique, repeated, all_paths = list[Path](), list[Path](), set(paths)
        for path in paths:
            if path.suffix.lower() in COMPRESSIONS and path.with_suffix("") in all_paths:
                raise DataError(f"{path} lies beside {path.with_suffix('').name}, so its rows may repeat. Remove one")
            (repeated if (file_id := get_file_id(path)) in self.file_ids else unique).append(path)
            self.file_ids.add(file_id)
        self.skip_files(repeated, "that were read already")
        return unique

    def load_from_hub(self, name: str) -> tuple[Any, str]:
        self.statistics.used_options.add("subset")
        for split in self.splits:
            try:
                may_stream = self.is_streamed and split.isidentifier()  # a stream has no slices, such as train[:10%]
                options = {"streaming": True} if may_stream and not is_small_on_hub(name, self.subset) else {}
                return datasets.load_dataset(name, self.subset, split=split, **options), split
            except (OSError, ValueError, RuntimeError) as error:
                if split == self.splits[-1] or "split" not in str(error).lower():
                    message = f"there is no such file, and it did not load as a Hub data set ({error})"
                    raise DataError(message) from error
        raise AssertionError("No split was asked for.")

    def resolve_path(self, name: str) -> tuple[Any, str | None]:
        """Return a list of files or a data set, and its split if one was chosen."""
        path = Path(name).expanduser()
        if (path / "dataset_dict.json").is_file() or all(
            (path / f).is_file() for f in ("state.json", "dataset_info.json")
        ):
            try:
                return datasets.load_from_disk(str(path)), None
            except (OSError, ValueError, KeyError) as error:
                raise DataError(f"it is not a whole save_to_disk directory ({error})") from None
        if path.is_dir():
            paths, split = self.select_files(self.find_directory_files(path), is_explicit=False)
        elif path.exists():
            paths, split = self.select_files([path], is_explicit=True)
        elif glob.has_magic(name):
            paths, split = self.select_files(self.find_matching_files(path), is_explicit=True)
        elif get_data_suffix(path) in (*TABLES, *SHARDS, ".txt", ".md") or not HUB_ID.fullmatch(name):
            raise DataError("there is no such file or directory")
        else:
            return self.load_from_hub(name)
        return Files(self.drop_repeated_files(paths)), split

    def select_sources(self, sources: Sequence[Any]) -> list[Any]:
        """Choose the split among files that are named one by one, which is how a shell passes a glob."""
        paths = [
            Path(item) if isinstance(item, str | os.PathLike) and os.path.isfile(item) else None for item in sources
        ]
        files = list(filter(None, paths))
        if len(files) < 2 or not (self.split or self.splits == TRAINING):
            return list(sources)
        selected = {None, *self.select_files(files, is_explicit=True)[0]}
        return [Files([path]) if path else item for item, path in zip(sources, paths, strict=True) if path in selected]

    def read_dataset(self, name: str, dataset: Any) -> list[tuple[str, Rows]]:
        self.statistics.byte_count += estimate_bytes(dataset)
        shard_count = min(len(dataset), MAX_SHARDS) if isinstance(dataset, datasets.Dataset) else dataset.num_shards
        if shard_count <= 1 or not self.is_streamed:
            return [(name, read_dataset_rows(dataset))]
        return [
            (f"{name}, shard {index}", read_shard_rows(dataset, shard_count, index)) for index in range(shard_count)
        ]

    def read_tables(self, source: Any, is_layout: IsLayout) -> list[tuple[str, Rows]]:
        """Return the name and the rows of each file or data set in `source`. `Files` are read as they are."""
        name, split = format_source_name(source), None
        if isinstance(source, Files):
            source = Files(self.drop_repeated_files(list(source)))
        elif isinstance(source, str | os.PathLike):
            source, split = self.resolve_path(name)
        if isinstance(source, datasets.DatasetDict | datasets.IterableDatasetDict):
            split = ALL if self.split == ALL else choose_split(map(str, source), self.splits)
            chosen = [dataset for key, dataset in source.items() if split in (ALL, str(key))]
            tables = [table for dataset in chosen for table in self.read_dataset(name, dataset)]
        elif isinstance(source, Files):
            tables = [(str(path), read_file_rows(path, is_layout, self.statistics)) for path in source]
            self.statistics.byte_count += sum(map(estimate_bytes, source))
        elif isinstance(source, datasets.Dataset | datasets.IterableDataset):
            tables = self.read_dataset(name, source)
        elif (
            isinstance(source, Iterable) and not isinstance(source, Mapping | bytes) and not hasattr(source, "columns")
        ):
            tables = [(name, number_rows(source))]
            self.statistics.byte_count += estimate_bytes(source)
        else:
            raise DataError(f"a {type(source).__name__} is no path, Hub id, datasets.Dataset or list of rows")
        if self.split not in (None, ALL, split) and not split and not isinstance(source, Files):
            choose_split([str(getattr(source, "split", None) or "train")], self.splits)
        if split and isinstance(source, Files):
            split += f": {format_names([path.name for path in source])}"
        self.statistics.sources.append(f"{name} (split {split})" if split else name)
        return tables
