"""The studies of docs/quality.md: `mhc study` with every kind, and a second plain arm as a control.

python -m benchmarks.studies cpu --data kjv.txt
python -m benchmarks.studies gpu
"""

import argparse
import tempfile
from pathlib import Path
from typing import Any

from transformers import AutoTokenizer, LlamaConfig

from mhc_transformers import run_study
from mhc_transformers.study.command import format_estimate
from mhc_transformers.study.tables import format_markdown

from .quality.pretraining import save_config

ARMS = ["plain", "mhc", "mhc:hc_single_pass=true", "mhc:hc_mixing=identity", "gated", "attention", "adaptive", "plain"]
OPTIONS: dict[str, dict[str, Any]] = {
    "cpu": {"max_tokens": 7e5, "max_length": 128, "per_device_train_batch_size": 16},
    "gpu": {"max_tokens": 5e8, "max_length": 1024, "per_device_train_batch_size": 64},
}


def save_gpu_config(directory: Path) -> Path:
    tokenizer = AutoTokenizer.from_pretrained("HuggingFaceTB/SmolLM2-135M")
    sizes = {"num_hidden_layers": 12, "hidden_size": 512, "intermediate_size": 1408, "num_attention_heads": 8}
    for part in (tokenizer, LlamaConfig(vocab_size=len(tokenizer), eos_token_id=tokenizer.eos_token_id, **sizes)):
        part.save_pretrained(directory)
    return directory


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, argument_default=argparse.SUPPRESS)
    parser.add_argument("size", choices=OPTIONS, help="4 layers of width 64 on bytes, or 12 of width 512")
    parser.add_argument("--data", default="HuggingFaceFW/fineweb-edu")
    parser.add_argument("--output", help="default: out/study-SIZE")
    parser.add_argument("--max-tokens", type=float)
    parser.add_argument("--max-trials", type=int)
    parser.add_argument("--seeds", type=int)
    parser.add_argument("--workers", type=int)
    parser.add_argument("--dry-run", action="store_true")
    options = vars(parser.parse_args())
    size = options.pop("size")
    with tempfile.TemporaryDirectory() as directory:
        config = (
            save_config(Path(directory, "4x64"), 4, 64) if size == "cpu" else save_gpu_config(Path(directory, "12x512"))
        )
        study = run_study(config, arms=ARMS, **{"output": f"out/study-{size}"} | OPTIONS[size] | options)
    print(format_estimate(study) if "dry_run" in options else format_markdown(study))


if __name__ == "__main__":
    main()
