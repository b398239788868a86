"""Run one study, and print its tables. Repeat the command to resume, or start it twice to share the work.

python -m benchmarks.quality defaults
"""

import argparse
from dataclasses import replace
from pathlib import Path

import torch
import transformers

from . import defaults, kinds, recipe, retrofit, stream_dtype
from .ledger import Ledger

STUDIES = {"defaults": defaults, "kinds": kinds, "recipe": recipe, "retrofit": retrofit, "stream-dtype": stream_dtype}
SIZES = {
    "steps": "of each run",
    "batch": "windows in a step",
    "length": "tokens in a window",
    "scored": "held-out tokens to tune a fine-tune on; reports use twice as many",
    "layers": "of a new model",
    "width": "of a new model, a multiple of 32",
}


def main(arguments: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser("python -m benchmarks.quality", description=__doc__.split("\n")[0])
    parser.add_argument("study", choices=STUDIES)
    parser.add_argument("--data", type=Path, help="a text or .jsonl file; from scratch, by default Python's sources")
    parser.add_argument("--output", type=Path, default=Path("out/quality"), help="for the finished runs and the plots")
    parser.add_argument("--model", help="a pretrained model: a directory or a Hub id")
    for name, meaning in SIZES.items():
        parser.add_argument(f"--{name}", type=int, help=meaning)
    options = vars(parser.parse_args(arguments))
    study, data, output = STUDIES[options.pop("study")], options.pop("data"), options.pop("output")
    if not (data.is_file() if data else study is not retrofit):
        parser.error("--data must name a file")
    base = replace(study.setting(data), **{name: value for name, value in options.items() if value is not None})
    print("\n\n".join(study.study(Ledger(output), base)))


if __name__ == "__main__":
    torch.set_flush_denormal(True)  # saturated gates would otherwise slow a CPU down, and spoil the times
    transformers.logging.set_verbosity_error()
    transformers.logging.disable_progress_bar()
    main()
