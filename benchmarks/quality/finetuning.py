"""Fine-tune and score one run."""

import tempfile
from contextlib import nullcontext
from typing import Any

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode
from transformers import AutoModelForCausalLM, PrinterCallback, Trainer, TrainingArguments, set_seed

from mhc_transformers import MHCTrainer, add_lora, convert

from .corpus import splits
from .runs import Run

WARMUP = 0.1


class WideProducts(TorchFunctionMode):
    """Sum bfloat16 products in float32 and round the result, as a GPU does. Many CPUs' own way is ten times slower."""

    def __torch_function__(self, function: Any, types: Any, args: tuple = (), kwargs: dict | None = None) -> Any:
        products = (nn.functional.linear, nn.functional.scaled_dot_product_attention)
        if function not in products or args[0].dtype != torch.bfloat16:
            return function(*args, **kwargs or {})
        return function(*(a.float() if isinstance(a, Tensor) else a for a in args), **kwargs or {}).bfloat16()


def build(run: Run) -> nn.Module:
    """With one seed, a converted model and a plain one get the same LoRA."""
    model = AutoModelForCausalLM.from_pretrained(run.model, dtype=run.dtype)
    model = convert(model, hc_mixing=run.mixing) if run.mixing else model
    set_seed(run.seed)
    return add_lora(model, r=run.lora_rank) if run.lora_rank else model


@torch.no_grad()
def held_out_loss(model: nn.Module, windows: Tensor) -> float:
    model.eval()
    batches = windows.to(model.device).split(max(1, 512 // windows.shape[1]))
    return sum(len(ids) * model(input_ids=ids, labels=ids, use_cache=False).loss.item() for ids in batches) / len(
        windows
    )


def train(run: Run) -> dict[str, Any]:
    data, model = splits(run.data, run.model, run.length), build(run)
    model.config.use_cache = False
    with tempfile.TemporaryDirectory() as unused:
        args = TrainingArguments(
            unused,
            max_steps=run.steps,
            per_device_train_batch_size=run.batch,
            learning_rate=run.learning_rate,
            warmup_steps=WARMUP,
            seed=run.seed,
            save_strategy="no",
            disable_tqdm=True,
            use_cpu=not torch.accelerator.is_available(),
            dataloader_pin_memory=False,
            remove_unused_columns=False,
        )
        trainer = (Trainer if run.plain_trainer else MHCTrainer)(
            model,
            args,
            train_dataset=[{"input_ids": ids, "labels": ids} for ids in data["train"]],
        )
        trainer.remove_callback(PrinterCallback)
        with WideProducts() if run.dtype == "bfloat16" and model.device.type == "cpu" else nullcontext():
            seconds = trainer.train().metrics["train_runtime"]
            loss = held_out_loss(model, data[run.split][: run.scored // run.length])
    return {
        "loss": loss,
        "seconds": seconds,
        "trainable": sum(p.numel() for p in model.parameters() if p.requires_grad),
    }
