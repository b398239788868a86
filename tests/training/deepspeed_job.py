"""Run by torchrun: ZeRO through Trainer's config, against one process without DeepSpeed."""

import json
import os
import sys
from pathlib import Path

os.environ["DS_ACCELERATOR"] = "cpu"

import deepspeed
import torch
from helpers import TEXT, connections, make_trainer, run_with_interruption
from safetensors.torch import load_file
from transformers import AutoConfig, AutoModelForCausalLM
from transformers.integrations.deepspeed import HfDeepSpeedConfig, unset_hf_deepspeed_config

from benchmarks.tiny import tiny_native
from mhc_transformers import MHCConfig, convert, finetune, pretrain

sys.modules["deepspeed.comm.torch"].build_shm_op = lambda: None  # it needs a C++ compiler
directory, source, converted = map(Path, sys.argv[1:])
deepspeed.init_distributed("gloo")
whole = AutoModelForCausalLM.from_pretrained(source)
expected = convert(whole)
zero3 = {"zero_optimization": {"stage": 3, "stage3_gather_16bit_weights_on_model_save": True}}
zero3["zero_optimization"]["stage3_param_persistence_threshold"] = 0
enabled = HfDeepSpeedConfig(zero3 | {"train_batch_size": 2, "bf16": {"enabled": True}})
for model, reference in (
    (convert(source, dtype=torch.bfloat16), expected),
    (AutoModelForCausalLM.from_config(MHCConfig(AutoConfig.from_pretrained(source))), expected),
    (AutoModelForCausalLM.from_pretrained(converted, dtype=torch.bfloat16), None),
    (convert(whole), expected),
):
    tensors = reference.state_dict() if reference else load_file(converted / "model.safetensors")
    for name, parameter in model.named_parameters():
        if "_hc." in name:
            with deepspeed.zero.GatheredParameters(parameter):
                torch.testing.assert_close(parameter.data, tensors[name], atol=0, rtol=0)
assert connections(model)
try:
    convert(AutoModelForCausalLM.from_pretrained(source))
except ValueError as error:
    refusal = str(error)
unset_hf_deepspeed_config()

batches = dict.fromkeys(("train_micro_batch_size_per_gpu", "gradient_accumulation_steps", "gradient_clipping"), "auto")
results = {"refusal": refusal}
for name, (command, stage, options) in json.loads((directory / "jobs.json").read_text()).items():
    function, start = (pretrain, source) if command == "pretrain" else (finetune, converted)
    config = {"zero_optimization": zero3["zero_optimization"] | {"stage": stage}, "bf16": {"enabled": "auto"}}
    config["zero_optimization"] |= dict.fromkeys(("reduce_bucket_size", "allgather_bucket_size"), 10**5)
    options |= {"deepspeed": config | batches, "per_device_train_batch_size": 2, "save_steps": 2}
    arguments, options["eval_data"] = (start, [TEXT[:2000]], directory / name), [TEXT[-20:]]
    results[name] = run_with_interruption(function, *arguments, **options)["after"]
    if stage == 2:
        function(*arguments[:2], directory / f"{name}-uninterrupted", **options)
# A plain Trainer, with DeepSpeed's own optimizer and float32 gradients, which is another optimizer class in ZeRO-1.
config = batches | {
    "zero_optimization": {"stage": 1},
    "bf16": {"enabled": True},
    "data_types": {"grad_accum_dtype": "fp32"},
}
config |= {"optimizer": {"type": "AdamW", "params": {"lr": "auto", "torch_adam": True}}}
for model in (
    AutoModelForCausalLM.from_pretrained(converted, dtype=torch.bfloat16),
    tiny_native("deepseek_v4", vocab_size=99),
):
    before = {name: t.clone() for name, t in model.state_dict().items() if "_hc." in name}
    make_trainer(model, directory / "plain", deepspeed=config, bf16=True, learning_rate=1e-6).train()
    changes = [(model.state_dict()[name] - t).abs().max() for name, t in before.items()]
    assert 0 < max(changes) < 1e-5, changes  # bfloat16 would lose these steps, and round by far more
if os.environ["RANK"] == "0":
    (directory / "results.json").write_text(json.dumps(results))
