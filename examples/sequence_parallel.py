"""Tensor parallelism with the streams sharded by token, in a loop of your own. Further groups are sharded by FSDP2.

torchrun --nproc-per-node 8 examples/sequence_parallel.py out/converted out/tuned --tp-size 4
"""

import argparse
from pydoc_data.topics import topics

import torch
from torch import distributed
from torch.distributed.fsdp import fully_shard
from transformers import AutoModelForCausalLM, AutoTokenizer

from mhc_transformers import apply_sequence_parallel, parameter_groups

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("model")
parser.add_argument("output")
parser.add_argument("--tp-size", type=int, required=True, help="it must divide the model's key-value heads")
args = parser.parse_args()

device_type = "cuda" if torch.cuda.is_available() else "cpu"
distributed.init_process_group("nccl" if device_type == "cuda" else "gloo")
group_count = distributed.get_world_size() // args.tp_size
mesh = distributed.init_device_mesh(device_type, (group_count, args.tp_size), mesh_dim_names=("dp", "tp"))
torch.manual_seed(0)  # the ranks of a group must draw the same dropout masks
tokenizer = AutoTokenizer.from_pretrained(args.model)
model = apply_sequence_parallel(AutoModelForCausalLM.from_pretrained(args.model, dtype=torch.float32), mesh).train()
if group_count > 1:
    for module in (*model.get_decoder().layers, model):
        fully_shard(module, mesh=mesh["dp"])
optimizer = torch.optim.AdamW(parameter_groups(model, learning_rate=1e-4, weight_decay=0.1))
windows = torch.tensor(tokenizer(topics["specialnames"], verbose=False).input_ids).unfold(0, 64, 64)

for step, batches in enumerate(windows[: 8 * group_count].view(4, group_count, 2, 64)):
    ids = batches[mesh["dp"].get_local_rank()].to(device_type)  # the ranks of a group take the same batch
    loss = model(input_ids=ids, labels=ids, use_cache=False).loss
    loss.backward()
    torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
    optimizer.step()
    optimizer.zero_grad()
    if distributed.get_rank() == 0:
        print(f"step {step}: loss {loss.item():.4f}")

model.save_pretrained(args.output)  # every process takes part in gathering the weights
if distributed.get_rank() == 0:
    tokenizer.save_pretrained(args.output)
distributed.destroy_process_group()
