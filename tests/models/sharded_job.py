"""FSDP2 over one process: the Triton backend's gradients, launches and dtypes against the same model unsharded."""

import sys
from unittest import mock

import torch
from helpers import IDS, disturb, source
from torch import distributed
from torch.distributed.fsdp import MixedPrecisionPolicy, fully_shard

from benchmarks.tiny import tiny_native
from mhc_transformers import apply_kernels, convert
from mhc_transformers.kernels.fused import launch
from mhc_transformers.modeling.native import is_any_connection, is_native_head
from tools.interpreter import speed_up_interpreter

speed_up_interpreter()
kind = sys.argv[1]
distributed.init_process_group("gloo", store=distributed.HashStore(), rank=0, world_size=1)
mesh, results = distributed.init_device_mesh("cpu", (1,)), []
for sharded, checkpointed in ((False, False), (True, False), (True, True)):
    if kind == "native":
        model, policy = apply_kernels(tiny_native("deepseek_v4", num_hidden_layers=3), "triton"), MixedPrecisionPolicy()
    else:
        model, policy = source(num_hidden_layers=3, dtype=torch.bfloat16), MixedPrecisionPolicy(torch.bfloat16)
        model = disturb(convert(model, hc_backend="triton", hc_single_pass=kind == "single pass"))
    if checkpointed:
        model.gradient_checkpointing_enable()
    connections = [module for module in model.train().modules() if is_any_connection(module) or is_native_head(module)]
    for module in (*connections, *model.model.layers, model) if sharded else ():
        fully_shard(module, mesh=mesh, mp_policy=policy, reshard_after_forward=True)
    with mock.patch.object(launch, "launch", wraps=launch.launch) as spy:
        loss = model(IDS[:1, :3], labels=IDS[:1, :3], use_cache=False).loss
    assert spy.call_count == 2 * 6 + (2 if kind == "native" else 1), spy.call_count
    loss.backward()
    grads = {name: p.grad for name, p in model.named_parameters() if p.grad is not None}
    results.append({name: grad.full_tensor() if sharded else grad for name, grad in grads.items()})
    torch.testing.assert_close(results[-1], results[0], atol=0, rtol=0)
print("same")
