"""LoRA and the connections under MHCTrainer: python examples/finetune.py out/converted out/adapter"""

import sys
from pydoc_data.topics import topics

import torch
from transformers import AutoModelForCausalLM, AutoTokenizer, TrainingArguments

from mhc_transformers import MHCCallback, MHCTrainer, add_lora

converted, output = sys.argv[1:]
tokenizer = AutoTokenizer.from_pretrained(converted)
model = add_lora(AutoModelForCausalLM.from_pretrained(converted, dtype=torch.float32))

ids = torch.tensor(tokenizer(topics["specialnames"], verbose=False).input_ids)
windows = [{"input_ids": window, "labels": window} for window in ids.unfold(0, 64, 64)]

args = TrainingArguments(output, max_steps=20, learning_rate=1e-3, per_device_train_batch_size=4, logging_steps=5)
trainer = MHCTrainer(model, args, train_dataset=windows, processing_class=tokenizer)
trainer.add_callback(MHCCallback(trainer, every=10))
trainer.train()
trainer.save_model()
