"""The commands from start to exit on SmolLM2-135M and on its conversion, and what the callback costs.

python -m benchmarks.commands
"""

import sys
import tempfile
from pathlib import Path
from pydoc_data.topics import topics

import torch

from mhc_transformers import convert_checkpoint
from mhc_transformers.diagnostics.callback import DEFAULT_INTERVAL
from mhc_transformers.diagnostics.measurements import MetricRecorder
from mhc_transformers.diagnostics.report import Report

from .conversion import measured
from .models import llama_config, pair, tokens
from .timing import describe_hardware, header, race, row

SOURCE = "HuggingFaceTB/SmolLM2-135M"
MHC = (sys.executable, "-m", "mhc_transformers")


def callback_cost() -> float:
    """What a measured step adds, as a share of the steps in one interval."""
    model = pair(llama_config("SmolLM2-135M"), torch.float32, "auto")["ours"].train()
    ids, recorder = tokens(model, 2, 256), MetricRecorder(model)

    def step() -> None:
        model(ids, labels=ids, use_cache=False).loss.backward()

    def measured_step() -> None:
        recorder.attach()
        step()
        recorder.detach()
        Report(recorder.collect())

    times = race({"plain": step, "measured": measured_step}, rounds=3)
    return (times["measured"] / times["plain"] - 1) / DEFAULT_INTERVAL


def main() -> None:
    print(describe_hardware())
    header("Command", "Source, s", "Converted, s", "Ratio")
    with tempfile.TemporaryDirectory() as name:
        directory = Path(name)
        convert_checkpoint(SOURCE, directory / "converted")
        (directory / "text.txt").write_text(topics["specialnames"][:20000], encoding="utf-8")
        data = ("--data", directory / "text.txt", "--max-length", 128)
        jobs = {"eval": ("eval",)} | {
            f"finetune, {m}": ("finetune", "--method", m, "--max-steps", 6) for m in ("lora", "full")
        }
        for title, (command, *options) in jobs.items():
            times = []
            for model in (SOURCE, directory / "converted"):
                output = ("--output", tempfile.mkdtemp(dir=directory)) if command == "finetune" else ()
                times.append(measured(*MHC, command, model, *data, *options, *output)[0])
            row([title, *times, times[1] / times[0]])
        row(
            [
                "inspect, with --html",
                "",
                measured(*MHC, "inspect", model, *data, "--html", directory / "report.html")[0],
                "",
            ]
        )
        row(["--help", "", measured(*MHC, "--help")[0], ""])
    print(f"\nThe callback adds {callback_cost():.2%} to training at its default interval.")


if __name__ == "__main__":
    main()
