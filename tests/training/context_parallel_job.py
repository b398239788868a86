"""Run by torchrun: Accelerate's context parallelism, and Transformers' own FSDP2, against one process."""

import sys
from pathlib import Path

import torch
from accelerate import ParallelismConfig
from helpers import IDS, make_trainer, text_dataset, trained
from torch.distributed.tensor import DTensor
from torch.distributed.tensor.experimental._context_parallel._attention import _cp_options
from transformers import AutoModelForCausalLM, TrainerCallback
from transformers.distributed import DistributedConfig

from mhc_transformers import MHCTrainer, apply_kernels
from mhc_transformers.modeling.native import needs_float32

directory, attend = Path(sys.argv[1]), torch.nn.functional.scaled_dot_product_attention


def scaled_dot_product_attention(*tensors, **options):
    """PyTorch's ring attention has no CPU kernel, so this one gathers the sequence."""
    if not isinstance(tensors[0], DTensor):
        return attend(*tensors, **options)
    output = attend(*(tensor.full_tensor() for tensor in tensors), **options)
    return DTensor.from_local(output, tensors[0].device_mesh).redistribute(placements=tensors[0].placements)


class GradientCheck(TrainerCallback):
    def on_pre_optimizer_step(self, *_, model, **__):
        whole = trained().train()
        ids = torch.stack([row["input_ids"] for row in text_dataset(0, 4)])
        whole(ids, labels=ids).loss.backward()
        found = {name: parameter.grad.full_tensor() for name, parameter in model.named_parameters()}
        torch.testing.assert_close(found, {name: parameter.grad for name, parameter in whole.named_parameters()})
        print("context parallelism matches")


torch.nn.functional.scaled_dot_product_attention, _cp_options.enable_load_balance = scaled_dot_product_attention, False
fields = {"parallelism_config": ParallelismConfig(cp_size=2), "fsdp": True, "fsdp_config": {"version": 2}}
options = {"train_dataset": text_dataset(0, 4), "callbacks": [GradientCheck()]}
make_trainer(trained(), directory / "run", MHCTrainer, options, max_steps=1, max_grad_norm=0, **fields).train()

for name in ("converted", "native"):
    config = DistributedConfig(fsdp_size=2, fsdp_mixed_precision=True)
    split, whole = (
        apply_kernels(AutoModelForCausalLM.from_pretrained(directory / name, dtype=torch.float32, **given)).train()
        for given in ({"distributed_config": config}, {})
    )
    dtypes = set()
    for module in filter(needs_float32, split.modules()):
        assert not hasattr(module, "reshard")
        module.register_forward_pre_hook(lambda m, _, dtypes=dtypes: dtypes.update(p.dtype for p in m.parameters()))
    found, expected = (model(IDS, labels=IDS, use_cache=False).loss for model in (split, whole))
    (found + expected).backward()
    assert dtypes == {torch.float32} and abs(found - expected) < 0.05
    pairs = zip(split.parameters(), whole.parameters(), strict=True)
    grads = [
        (ours.grad.full_tensor().flatten(), theirs.grad.flatten()) for ours, theirs in pairs if theirs.grad is not None
    ]
    assert torch.cosine_similarity(*map(torch.cat, zip(*grads, strict=True)), 0) > 0.98
