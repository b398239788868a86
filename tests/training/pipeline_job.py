"""Run by torchrun: the example's loss and gradients against one process, twice over, and then its checkpoint."""

import torch
from torch import distributed
from transformers import AutoModelForCausalLM

from examples.pipeline import Pipeline, start
from tools.interpreter import speed_up_interpreter

speed_up_interpreter()
args, device = start()
pipeline = Pipeline(args, device)
whole = AutoModelForCausalLM.from_pretrained(args.model, hc_backend="torch").train()
assert any(p.is_meta for p in pipeline.model.parameters())
torch.manual_seed(0)
for _ in range(2):
    ids = torch.randint(3, 90, (args.microbatches * args.shards, 5))
    mask = (torch.arange(5) < torch.randint(2, 6, (len(ids), 1))).long()
    mask[:, 0] = torch.arange(len(ids)) % 2  # on the left too, where only a mask can hide it
    labels = ids.where((mask == 1) & (torch.rand(ids.shape) < 0.7), -100)
    expected = whole(ids, attention_mask=mask, labels=labels, use_cache=False).loss
    expected.backward()
    torch.testing.assert_close(pipeline.backward(ids, labels, mask), expected.item(), atol=1e-5, rtol=1e-5)
    for name, parameter in (entry for stage in pipeline.stages for entry in stage.named_parameters()):
        assert hasattr(parameter, "full_tensor") == (args.shards > 1)
        found = parameter.grad.full_tensor() if args.shards > 1 else parameter.grad
        torch.testing.assert_close(found, whole.get_parameter(name).grad, atol=1e-5, rtol=1e-4, msg=name)
    whole.zero_grad()
    pipeline.stages.zero_grad()
pipeline.save(args.output)
distributed.barrier()
saved, report = AutoModelForCausalLM.from_pretrained(args.output, output_loading_info=True)
assert not any(report.values())
torch.testing.assert_close(saved.state_dict(), whole.state_dict(), atol=0, rtol=0)
distributed.destroy_process_group()
