"""One file as three splits of token windows: to train on, to choose on and to report on."""

import json
from functools import cache
from pathlib import Path

import torch
from transformers import AutoTokenizer

HELD_OUT = 0.05  # of the tokens, for each of the two last splits


def read(path: Path) -> str:
    """A text file as it is. From a .jsonl file, each row's values, one to a line, with a blank line between rows."""
    text = path.read_text(encoding="utf-8-sig")
    if path.suffix != ".jsonl":
        return text
    rows = (json.loads(line) for line in text.split("\n") if line.strip())
    return "\n\n".join("\n".join(map(str, row.values())) for row in rows)


@cache
def splits(path: Path, tokenizer: str, length: int) -> dict[str, torch.Tensor]:
    """Windows [count, length] of the tokenizer's ids. The held-out splits are the end of the file."""
    text = read(path)
    ids = AutoTokenizer.from_pretrained(tokenizer)(text, verbose=False).input_ids
    windows = torch.tensor(ids[: len(ids) // length * length]).view(-1, length)
    held = int(HELD_OUT * len(windows))
    if not held:
        raise ValueError(f"{path} has {len(ids)} tokens, and three splits need {round(length / HELD_OUT)}.")
    return {"train": windows[: -2 * held], "choose": windows[-2 * held : -held], "report": windows[-held:]}
