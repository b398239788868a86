"""SmolLM2-135M converted, trained by Trainer and generating on each backend, to show that the two track each other.

    python -m benchmarks.backends                on a GPU
    python -m benchmarks.backends --ptx sm_90    without one: the compiled kernels run on the CPU, on a few tokens

Exits with 1 if a loss differs by more than bfloat16's rounding explains.
"""

import argparse
import sys
import tempfile
from pydoc_data.topics import topics

import torch
from transformers import AutoTokenizer, PrinterCallback, Trainer, TrainingArguments

from mhc_transformers import convert
from tools import ptxrun
from tools.ptxrun.mhc import admit_cpu_tensors

from .timing import header, row

NAME = "HuggingFaceTB/SmolLM2-135M"
WEIGHTS = {"bfloat16": torch.bfloat16, "autocast": torch.float32}
TOLERANCE = 0.03


def train(precision: str, backend: str, steps: int, length: int, new: int) -> tuple[list[float], str]:
    """The loss of each step, and the text generated afterwards."""
    tokenizer, autocast = AutoTokenizer.from_pretrained(NAME), precision == "autocast"
    windows = torch.tensor(tokenizer(topics["specialnames"], verbose=False).input_ids).unfold(0, length, length)
    model = convert(NAME, dtype=WEIGHTS[precision], hc_backend=backend)
    with tempfile.TemporaryDirectory() as directory:
        fields = {"per_device_train_batch_size": 1, "logging_steps": 1, "save_strategy": "no", "disable_tqdm": True}
        fields |= {"bf16": autocast, "use_cpu": not torch.cuda.is_available()}
        args = TrainingArguments(directory, max_steps=steps, learning_rate=1e-4, **fields)
        trainer = Trainer(model, args, train_dataset=[{"input_ids": ids, "labels": ids} for ids in windows])
        trainer.remove_callback(PrinterCallback)
        trainer.train()
    prompt = tokenizer("A class is", return_tensors="pt").to(model.device)
    text = tokenizer.decode(model.eval().generate(**prompt, max_new_tokens=new)[0])
    return [entry["loss"] for entry in trainer.state.log_history if "loss" in entry], text


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--ptx", choices=["sm_80", "sm_89", "sm_90"])
    parser.add_argument("--precision", nargs="+", choices=WEIGHTS, default=list(WEIGHTS))
    args = parser.parse_args()
    if args.ptx:
        ptxrun.install(args.ptx)
        admit_cpu_tensors()
    header("Precision", "Backend", "Losses", "Generated")
    gaps = []
    for precision in args.precision:
        runs = []
        for backend in ("torch", "triton"):
            losses, text = train(precision, backend, *((3, 16, 3) if args.ptx else (20, 256, 16)))
            row([precision, backend, " ".join(f"{loss:.3f}" for loss in losses), repr(text)])
            runs.append(losses)
        gaps += [abs(ours / theirs - 1) for theirs, ours in zip(*runs, strict=True)]
    print(f"\nThe losses differ by at most {max(gaps):.2%}.")
    sys.exit(not all(gap <= TOLERANCE for gap in gaps))


if __name__ == "__main__":
    main()
