"""The split of each data file, from its path. The keywords and separators are those of `datasets`."""

import os
import re
from collections import defaultdict
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import NamedTuple

from datasets.data_files import NON_WORDS_CHARS, SPLIT_KEYWORDS

from .files import COMPRESSIONS, TABLES, get_data_suffix
from .records import DataError

ALL = "all"
TRAINING = ("train",)
HELD_OUT = ("test", "validation", "valid", "val", "dev", "eval", "holdout", "train")
SYNONYMS = {"training": "train", "testing": "test", "evaluation": "eval", "heldout": "holdout"}
STANDARD_SPLITS = {word: str(split) for split, words in SPLIT_KEYWORDS.items() for word in words}
STANDARD_SPLITS |= {"holdout": "test", "heldout": "test"}
GENERIC_WORDS = frozenset({"data", "dataset", "set", "split", "part", "shard", "of"})
SEPARATOR = re.compile(rf"[{NON_WORDS_CHARS}]+|(?<=[a-z])(?=[A-Z])|(?<=[A-Za-z][a-z]{{2}})(?=(?:set|data)\b)")
SHARD = re.compile(r"(\w+)-\d{5}-of-\d{5}")
# In documentation and source code, `training.md` and `test_parser.py` name a subject.
PROJECT_SUFFIXES = frozenset(
    ".md .rst .html .tex .py .ipynb .js .ts .c .h .cpp .cu .rs .go .java .rb .sh .yaml .yml .toml".split()  # noqa: SIM905
)


class Label(NamedTuple):
    splits: frozenset[str]  # more than one if the name is ambiguous
    other_words: tuple[str, ...]  # of the path component that names the split


def split_words(name: str) -> list[str]:
    return [word.lower() for word in SEPARATOR.split(name) if word]


def get_stem(path: Path) -> str:
    return (path.with_suffix("") if path.suffix.lower() in COMPRESSIONS else path).name.removesuffix(
        get_data_suffix(path) if get_data_suffix(path)[1:] not in STANDARD_SPLITS else ""
    )


def create_label(component: str, shared_words: set[str]) -> Label | None:
    """Return None if `component`, a directory's name or a file's stem, has no split keyword."""
    words = split_words(component)
    if not (keywords := {word for word in words if word in STANDARD_SPLITS}):
        return None
    splits = frozenset(SYNONYMS.get(word, word) for word in keywords - shared_words or keywords)
    return Label(splits, tuple(word for word in words if word not in keywords and word not in GENERIC_WORDS))


def find_labels(paths: Sequence[Path]) -> dict[Path, Label]:
    """Label each file by the outermost component, below the files' common directory, that has a split keyword."""
    depth = len(Path(os.path.commonpath([os.path.abspath(path.parent) for path in paths])).parts)
    components = {path: (*Path(os.path.abspath(path)).parts[depth:-1], get_stem(path)) for path in paths}
    shared_words = set.intersection(*({*split_words(" ".join(parts))} for parts in components.values()))
    labels, subject_labels = dict[Path, Label](), dict[Path, Label]()
    for path, parts in components.items():
        candidates = [create_label(part, shared_words) for part in parts]
        if label := next(filter(None, candidates[:-1]), None):
            labels[path] = label
        elif candidates[-1]:
            (subject_labels if get_data_suffix(path) in PROJECT_SUFFIXES else labels)[path] = candidates[-1]
    return labels | subject_labels if len(labels) + len(subject_labels) == len(paths) else labels


def find_ambiguous_path(paths: Sequence[Path], labels: dict[Path, Label]) -> Path | None:
    """Return a file whose held-out keyword may be part of a title, as in `the-turing-test.txt`."""
    splits_by_words: dict[tuple[str, ...], set[str]] = defaultdict(set)
    for label in labels.values():
        splits_by_words[label.other_words] |= label.splits
    are_split_tables = len(labels) == len(paths) and all(get_data_suffix(path) in TABLES for path in paths)
    for path, (splits, other_words) in labels.items():
        is_certain = not other_words or len(splits_by_words[other_words]) > 1 or are_split_tables
        if splits != {"train"} and (len(splits) > 1 or not is_certain):
            return path
    return None


def choose_split(present: Iterable[str], preferred: tuple[str, ...]) -> str:
    """Return the first of `preferred` that is `present`, or else a synonym of it."""
    present = list(present)
    synonyms = [name for word in preferred for name in present if STANDARD_SPLITS.get(name) == word]
    if (split := next((name for name in (*preferred, *synonyms) if name in present), None)) is None:
        raise DataError(f"it has no split {preferred[0]!r}. Choose one of {', '.join([*present, ALL])} with --split")
    return split


def group_by_split(paths: Sequence[Path], is_split_given: bool) -> dict[str | None, list[Path]]:
    """Return the files of each split, in their order. Under None are those that belong to no split.

    Files without a keyword are the training split, unless both that and a held-out split have files named for them.

    Args:
        is_split_given: Whether the user named a split, which settles that the keywords in these names mean splits.
    """
    labels = find_labels(paths)
    ambiguous = next((path for path, label in labels.items() if len(label.splits) > 1), None)
    if ambiguous := ambiguous or (None if is_split_given else find_ambiguous_path(paths, labels)):
        raise DataError(
            f"the name of {ambiguous} is ambiguous: {' or '.join(map(repr, sorted(labels[ambiguous].splits)))} may be "
            f"its split, or part of a title. Pass --split {ALL} to read every file, or move the files into directories "
            "named train and test"
        )
    named = {split for label in labels.values() for split in label.splits}
    groups: dict[str | None, list[Path]] = defaultdict(list)
    for path in paths:
        default = None if "train" in named and len(named) > 1 else "train"
        groups[min(labels[path].splits) if path in labels else default].append(path)
    return groups


def find_shards(paths: Sequence[Path], split: str) -> list[Path]:
    """Return the files that `datasets` wrote for a split of any name, such as `train_sft-00000-of-00003.parquet`."""
    return [path for path in paths if (match := SHARD.match(path.name)) and match[1] == split]
