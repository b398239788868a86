"""A bare Accelerate loop:

accelerate launch --config_file examples/accelerate/fsdp2.yaml examples/accelerate_loop.py out/converted out/tuned
"""

import sys
from pydoc_data.topics import topics

import torch
from accelerate import Accelerator
from transformers import AutoModelForCausalLM, AutoTokenizer

from mhc_transformers import parameter_groups

converted, output = sys.argv[1:]
accelerator = Accelerator()
tokenizer = AutoTokenizer.from_pretrained(converted)
model = AutoModelForCausalLM.from_pretrained(converted, dtype=torch.float32).train()
optimizer = torch.optim.AdamW(parameter_groups(model, learning_rate=1e-4, weight_decay=0.1))
windows = torch.tensor(tokenizer(topics["specialnames"], verbose=False).input_ids).unfold(0, 64, 64)[:64]
model, optimizer, loader = accelerator.prepare(model, optimizer, torch.utils.data.DataLoader(windows, batch_size=4))

for step, ids in enumerate(loader):
    loss = model(input_ids=ids, labels=ids, use_cache=False).loss
    accelerator.backward(loss)
    optimizer.step()
    optimizer.zero_grad()
    accelerator.print(f"step {step}: loss {accelerator.reduce(loss.detach(), 'mean').item():.4f}")

weights = accelerator.get_state_dict(model)  # every process takes part in gathering them
if accelerator.is_main_process:
    accelerator.unwrap_model(model).save_pretrained(output, state_dict=weights)
    tokenizer.save_pretrained(output)
accelerator.end_training()
