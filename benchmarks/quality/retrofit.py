"""Fine-tune a pretrained model and its conversion, with LoRA and in full."""

from dataclasses import replace
from pathlib import Path

from . import plots
from .evidence import Arm, equal_time, measure_arm
from .ledger import Ledger
from .runs import Run
from .tables import comparison, grids

LORA_RANK, LORA_RATE, ORDINARY_LORA_RATE = 8, 2e-3, 3e-4
Comparison = tuple[Arm, list[Arm]]


def setting(data: Path) -> Run:
    return Run(data, steps=60, batch=1, length=256, scored=4096, learning_rate=1e-4, model="HuggingFaceTB/SmolLM2-135M")


def lora(base: Run) -> Run:
    return replace(base, lora_rank=LORA_RANK, learning_rate=LORA_RATE)


def tuned(ledger: Ledger, run: Run) -> Comparison:
    source = measure_arm(ledger, "Source", run, is_tuned=True)
    converted = measure_arm(ledger, "Converted", replace(run, mixing="birkhoff"), is_tuned=True)
    under_trainer = measure_arm(ledger, "Converted, under Trainer", replace(converted.run, plain_trainer=True), seeds=1)
    arms = [converted, under_trainer, equal_time(ledger, source, converted, seeds=1)]
    if run.lora_rank:
        rank = round(run.lora_rank * converted.ratio("trainable", source))
        rate = float(f"{source.run.learning_rate * (run.lora_rank / rank) ** 0.5:.2g}")  # keeps the size of a step
        wider = replace(run, lora_rank=rank, learning_rate=rate)
        arms.append(measure_arm(ledger, f"Source, equal parameters (rank {rank})", wider, seeds=1))
    return source, arms


def untuned(ledger: Ledger, base: Run) -> Comparison:
    """As `mhc finetune` trains a bfloat16 checkpoint by default."""
    source = replace(lora(base), learning_rate=ORDINARY_LORA_RATE, dtype="bfloat16")
    converted = replace(source, mixing="birkhoff")
    others = {"Converted": converted, "Converted, under Trainer": replace(converted, plain_trainer=True)}
    return measure_arm(ledger, "Source", source, seeds=1), [
        measure_arm(ledger, *other, seeds=1) for other in others.items()
    ]


def study(ledger: Ledger, base: Run) -> list[str]:
    found = {"LoRA": tuned(ledger, lora(base)), "Full": tuned(ledger, base)}
    plots.differences(found, ledger.directory / "retrofit.png")
    return [
        *(f"{name}:\n\n{comparison(*arms)}\n\n{grids([arms[0], *arms[1]])}" for name, arms in found.items()),
        f"LoRA, untuned, in bfloat16:\n\n{comparison(*untuned(ledger, base))}",
    ]
