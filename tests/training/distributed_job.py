"""Run by `accelerate launch`, and alone: train and inspect a tiny model, and write down what happened."""

import json
import os
import sys
from pathlib import Path

import torch
from helpers import TEXT, connections, losses, make_tokenizer, make_trainer, trained

from mhc_transformers import MHCCallback, MHCTrainer, inspect_model

directory, processes = Path(sys.argv[1]), int(os.environ.get("WORLD_SIZE", 1))
model = trained()
trainer = make_trainer(
    model, directory, MHCTrainer, per_device_train_batch_size=8 // processes, gradient_checkpointing=True
)
trainer.add_callback(MHCCallback(trainer, every=2))
dtypes = {}
for name in ("mlp", "attn_hc"):  # as the forward pass sees them
    getattr(model.model.layers[0], name).register_forward_pre_hook(
        lambda module, _, name=name: dtypes.update({name: str(next(module.parameters()).dtype)})
    )
trainer.train()
report = inspect_model(model, [TEXT[:40], TEXT[40:50], TEXT[50:99]], make_tokenizer(), batch_size=1)
if trainer.is_world_process_zero():
    found = {
        "losses": losses(trainer),
        "curves": next(entry for entry in trainer.state.log_history if "mhc/parted" in entry),
        "report": report.summary | {"tokens": report.tokens},
        "dtypes": dtypes,
        "sharded": isinstance(connections(model)[0].weight, torch.distributed.tensor.DTensor),
    }
    (directory / "found.json").write_text(json.dumps(found))
