"""Run by torchrun: tensor parallelism against one process, forward and backward."""

import sys

import torch
from helpers import IDS
from transformers import AutoModelForCausalLM
from transformers.distributed import DistributedConfig

for backend in ("torch", "triton"):
    options = {"hc_backend": backend, "distributed_config": DistributedConfig(tp_plan="auto")}
    split, whole = (AutoModelForCausalLM.from_pretrained(sys.argv[1], **given).train() for given in (options, {}))
    found, expected = (model(IDS, labels=IDS, use_cache=False) for model in (split, whole))
    torch.testing.assert_close(found.logits, expected.logits, atol=2e-5, rtol=1e-5)
    (found.loss + expected.loss).backward()
    assert split.model.layers[0].mlp.up_proj.weight.to_local().shape[0] == whole.config.intermediate_size // 2
    for name, parameter in split.named_parameters():
        grad = parameter.grad.full_tensor() if hasattr(parameter.grad, "full_tensor") else parameter.grad
        torch.testing.assert_close(grad, whole.get_parameter(name).grad, atol=1e-5, rtol=1e-4, msg=name)
torch.distributed.destroy_process_group()
