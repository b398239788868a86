"""Tokens per second of streamed training sequences, beside `datasets`' streaming with a batched tokenizer.

python -m benchmarks.streaming --data kjv.txt
"""

import argparse
import json
import tempfile
from collections.abc import Iterable
from datetime import datetime
from itertools import islice
from pathlib import Path
from typing import Any

import datasets
import numpy

from mhc_transformers.checkpoints.loading import open_checkpoint
from mhc_transformers.training.corpus import read_corpus
from mhc_transformers.training.runs import DEFAULTS_VERSION

from .timing import describe_hardware, header, row, seconds

LENGTH, FILE_COUNT, ROW_WORDS, TOKEN_COUNT = 1024, 16, 800, 24 << 20


def consume_sequences(sequences: Iterable[Any]) -> None:
    assert sum(1 for _ in islice(sequences, TOKEN_COUNT // LENGTH)) == TOKEN_COUNT // LENGTH


def stream_ours(checkpoint: Any, pattern: Path) -> None:
    corpus = read_corpus(checkpoint, str(pattern), None, LENGTH, datetime.now(), DEFAULTS_VERSION, streaming=True)
    consume_sequences(corpus.create_sequences(checkpoint.tokenizer, LENGTH, 1, DEFAULTS_VERSION))


def stream_with_datasets(tokenizer: Any, pattern: Path) -> None:
    """The peer neither shuffles nor drops held-out content."""

    def pack_rows(batch: dict[str, list[str]]) -> dict[str, Any]:
        encodings = tokenizer.backend_tokenizer.encode_batch_fast(batch["text"])
        ids = numpy.concatenate([[*encoding.ids, tokenizer.eos_token_id] for encoding in encodings])
        return {"input_ids": list(ids[: len(ids) // LENGTH * LENGTH].reshape(-1, LENGTH))}

    table = datasets.load_dataset("json", data_files=str(pattern), split="train", streaming=True)
    consume_sequences(table.map(pack_rows, batched=True, remove_columns=["text"]))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--data", type=Path, required=True, help="a text file, from whose words the rows are drawn")
    words = numpy.array(parser.parse_args().data.read_text("utf-8").split(), object)
    checkpoint, generator = open_checkpoint("HuggingFaceTB/SmolLM2-135M"), numpy.random.default_rng(0)
    print(describe_hardware())
    with tempfile.TemporaryDirectory() as name:
        directory = Path(name)
        for index in range(FILE_COUNT):
            rows = (json.dumps({"text": " ".join(row)}) for row in generator.choice(words, (2000, ROW_WORDS)))
            (directory / f"{index}.jsonl").write_text("\n".join(rows), "utf-8")
            generator.integers(49152, size=TOKEN_COUNT // 8).astype("<u2").tofile(directory / f"{index}.bin")
        contenders = {
            "Ours, JSON Lines": lambda: stream_ours(checkpoint, directory / "*.jsonl"),
            "datasets, JSON Lines": lambda: stream_with_datasets(checkpoint.tokenizer, directory / "*.jsonl"),
            "Ours, .bin": lambda: stream_ours(checkpoint, directory / "*.bin"),
        }
        header("Reader", "Million tokens per second")
        for contender, run in contenders.items():
            row([contender, TOKEN_COUNT / seconds(run) / 1e6])


if __name__ == "__main__":
    main()
