"""Reading and tokenizing, against `datasets` and the tokenizer alone.

python -m benchmarks.reading [MEGABYTES ...]
"""

import itertools
import json
import sys
import sysconfig
import tempfile
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import datasets
from transformers import AutoTokenizer

from mhc_transformers.data.windows import read_windows

from .timing import describe_hardware, header, race, row, seconds

TOKENIZER = "HuggingFaceTB/SmolLM2-135M-Instruct"
LAYOUTS = ("text file", "short texts", "long texts", "prompt and completion", "chats of 2", "chats of 8")


def pieces(size: int) -> Iterator[str]:
    """Of the standard library's sources, numbered so that no two are the same."""
    paths = sorted(Path(sysconfig.get_path("stdlib")).glob("*.py"))
    text = "".join(path.read_text("utf-8") for path in paths)
    starts = itertools.cycle(range(0, len(text) - size, size))
    return (f"{number} {text[start : start + size]}" for number, start in enumerate(starts))


def lines(layout: str) -> Iterator[str]:
    texts = pieces({"short texts": 100, "long texts": 8000, "text file": 8000}.get(layout, 300))
    while True:
        if layout.startswith("chats"):
            roles = ["user", "assistant"] * (int(layout[-1]) // 2)
            found: Any = {"messages": [{"role": role, "content": next(texts)} for role in roles]}
        else:
            found = {name: next(texts) for name in (layout.split(" and ") if " and " in layout else ["text"])}
        yield found["text"] if layout == "text file" else json.dumps(found) + "\n"


def baseline(path: Path, layout: str, tokenizer: Any) -> None:
    """Token ids alone, in batches, with no labels, windows or checks."""
    options = {"return_attention_mask": False, "verbose": False}

    def tokenize(batch: dict[str, list]) -> Any:
        if "messages" in batch:
            return tokenizer.apply_chat_template(batch["messages"], tokenizer_kwargs=options)
        return tokenizer(list(map("".join, zip(*batch.values(), strict=True))), **options)

    with tempfile.TemporaryDirectory() as cache:
        if layout == "text file":
            table = datasets.Dataset.from_text(str(path), cache_dir=cache, sample_by="paragraph")
        else:
            table = datasets.Dataset.from_json(str(path), cache_dir=cache)
        table.map(tokenize, batched=True, remove_columns=table.column_names, new_fingerprint="tokens")


def compare(layout: str, megabytes: float, tokenizer: Any) -> None:
    with tempfile.TemporaryDirectory() as directory:
        path = Path(directory, "data.txt" if layout == "text file" else "data.jsonl")
        with path.open("w", encoding="utf-8") as file:
            size = 0
            for line in lines(layout):
                if (size := size + file.write(line)) >= megabytes * 1e6:
                    break
        runs = {
            "theirs": lambda: baseline(path, layout, tokenizer),
            "ours": lambda: read_windows(path, tokenizer, 1024),
        }
        times = race(runs, rounds=3) if megabytes < 5 else {name: seconds(run) for name, run in runs.items()}
    row([layout, f"{megabytes:g}", times["theirs"], times["ours"], times["ours"] / times["theirs"]])


def main() -> None:
    datasets.disable_progress_bars()
    tokenizer = AutoTokenizer.from_pretrained(TOKENIZER)
    print(describe_hardware())
    header("Data", "MB", "datasets, s", "Ours, s", "Ratio")
    for megabytes, layout in itertools.product(list(map(float, sys.argv[1:])) or (1, 200), LAYOUTS):
        compare(layout, megabytes, tokenizer)


if __name__ == "__main__":
    main()
