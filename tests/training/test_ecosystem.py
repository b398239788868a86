import math

import datasets
import pytest
import torch
from helpers import TEXT, connections, losses, make_tokenizer, trained
from peft import LoraConfig
from transformers import AutoModelForCausalLM

from mhc_transformers import MHCTrainer, add_lora
from mhc_transformers.checkpoints.loading import create_quantization_config

OPTIONS = {
    "max_steps": 3,
    "learning_rate": 1e-3,
    "logging_steps": 1,
    "use_cpu": True,
    "bf16": False,
    "save_strategy": "no",
}


def test_sft_trainer(tmp_path, source_directory, converted_directory):
    trl = pytest.importorskip("trl")

    class MHCSFTTrainer(MHCTrainer, trl.SFTTrainer): ...

    data = datasets.Dataset.from_dict({"text": [TEXT[i : i + 40] for i in range(0, 1600, 40)]})
    runs = [
        (trl.SFTTrainer, source_directory),
        (trl.SFTTrainer, converted_directory),
        (MHCSFTTrainer, converted_directory),
    ]
    trainers = [
        cls(str(directory), trl.SFTConfig(str(tmp_path), **OPTIONS), train_dataset=data) for cls, directory in runs
    ]
    for trainer in trainers:
        trainer.train()
        assert losses(trainer)[0] == pytest.approx(losses(trainers[0])[0], rel=1e-5)
        assert losses(trainer)[-1] < losses(trainer)[0]
    assert len(trainers[2].optimizer.param_groups) > len(trainers[1].optimizer.param_groups)


@pytest.mark.parametrize("adapter_by", ["us", "trl"])
def test_qlora_under_trl_keeps_the_connections_exact(tmp_path, quantizable, adapter_by):
    trl = pytest.importorskip("trl")

    class MHCSFTTrainer(MHCTrainer, trl.SFTTrainer): ...

    model = AutoModelForCausalLM.from_pretrained(
        quantizable[1], quantization_config=create_quantization_config("4bit"), device_map="cpu"
    )
    biases = [connection.bias.clone() for connection in connections(model)]
    options = {"train_dataset": datasets.Dataset.from_dict({"text": [TEXT[:40]] * 8})}
    if adapter_by == "trl":
        options["peft_config"] = LoraConfig(modules_to_save=["attn_hc", "ffn_hc"])
    trainer = MHCSFTTrainer(
        add_lora(model) if adapter_by == "us" else model, trl.SFTConfig(str(tmp_path), **OPTIONS), **options
    )
    trainable = [connection for connection in connections(trainer.model) if connection.bias.requires_grad]
    torch.testing.assert_close([connection.bias for connection in trainable], biases, atol=0, rtol=0)
    trainer.train()
    assert all(connection.weight.any() for connection in trainable)


@pytest.mark.parametrize("lora", [False, True])
def test_dpo_starts_from_a_reference_with_the_same_connections(tmp_path, lora):
    trl = pytest.importorskip("trl")
    trained().save_pretrained(tmp_path / "model")
    model = AutoModelForCausalLM.from_pretrained(tmp_path / "model")
    data = datasets.Dataset.from_list([{"prompt": "1+1=", "chosen": "two", "rejected": "nine"}] * 8)
    args = trl.DPOConfig(str(tmp_path), **OPTIONS)
    trainer = trl.DPOTrainer(
        add_lora(model) if lora else model, args=args, train_dataset=data, processing_class=make_tokenizer()
    )
    trainer.train()
    assert losses(trainer)[0] == pytest.approx(math.log(2), abs=1e-4) and losses(trainer)[-1] < math.log(2)


def test_lm_eval(source_directory, converted_directory):
    pytest.importorskip("lm_eval")
    from lm_eval.api.instance import Instance
    from lm_eval.models.huggingface import HFLM

    requests = [Instance("loglikelihood", {}, ("The assert", " statement"), 0)]
    found, expected = (
        HFLM(str(directory), device="cpu").loglikelihood(requests)[0][0]
        for directory in (converted_directory, source_directory)
    )
    assert found == pytest.approx(expected, rel=1e-5)
