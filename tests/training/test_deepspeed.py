"""DeepSpeed's ZeRO on two CPU processes, against one process without it."""

import json

import pytest
import torch
from helpers import ROOT, TEXT, make_tokenizer, torchrun, trained
from safetensors.torch import load_file

from mhc_transformers import evaluate_model, finetune, parameter_groups, pretrain

COMMON = {"max_length": 32, "learning_rate": 3e-3, "warmup_steps": 1, "adam_epsilon": 1e-4, "hc_scale_learning_rate": 0}
HELD_OUT = [TEXT[-20:]]
JOBS = {
    "full": ("finetune", 3, COMMON | {"method": "full", "max_steps": 4}),
    "lora": ("finetune", 3, COMMON | {"max_steps": 4, "gradient_checkpointing": True}),
    "bfloat16": ("finetune", 3, COMMON | {"method": "full", "max_steps": 4, "bf16": True}),
    "kernels": ("finetune", 3, COMMON | {"method": "full", "max_steps": 3, "hc_backend": "triton", "max_length": 4}),
    "new": ("pretrain", 3, COMMON | {"max_tokens": 4 * 4 * 32}),
    "stage-1": ("finetune", 1, COMMON | {"method": "full", "max_steps": 4, "bf16": True}),
    "stage-2": ("finetune", 2, COMMON | {"max_steps": 4, "bf16": True, "gradient_checkpointing": True}),
    "stage-2-new": ("pretrain", 2, COMMON | {"max_tokens": 4 * 4 * 32, "bf16": True, "hc_kind": "gated"}),
}


def test_partitioned_parameters_keep_their_optimizer_groups():
    model = trained()
    model.model.embed_tokens.requires_grad_(False)
    expected = [
        (group["lr"], group["weight_decay"], len(group["params"])) for group in parameter_groups(model, 1e-3, 0.1)
    ]
    for parameter in model.parameters():
        parameter.ds_shape, parameter.data = parameter.shape, torch.empty(0)
    assert [(g["lr"], g["weight_decay"], len(g["params"])) for g in parameter_groups(model, 1e-3, 0.1)] == expected


@pytest.mark.deepspeed
def test_zero_converts_loads_and_trains_as_one_process(tmp_path, source_directory):
    for part in (trained(), make_tokenizer()):
        part.save_pretrained(converted := tmp_path / "converted")
    (tmp_path / "jobs.json").write_text(json.dumps(JOBS))
    torchrun(2, ROOT / "tests/training/deepspeed_job.py", tmp_path, source_directory, converted)
    results = json.loads((tmp_path / "results.json").read_text())
    assert "ZeRO-3" in results["refusal"]
    for name, (command, stage, options) in JOBS.items():
        function, start = (pretrain, source_directory) if command == "pretrain" else (finetune, converted)
        options = options | {"eval_data": HELD_OUT, "per_device_train_batch_size": 4, "hc_backend": "torch"}
        expected = function(start, [TEXT[:2000]], tmp_path / f"{name}-alone", **options)["after"]["loss"]
        tolerance = 2e-2 if options.get("bf16") else 1e-4
        assert results[name]["loss"] == pytest.approx(expected, abs=tolerance), name
        assert evaluate_model(tmp_path / name, HELD_OUT, max_length=options["max_length"])["loss"] == pytest.approx(
            expected, abs=tolerance
        )
        tensors, reference = (load_file(next((tmp_path / n).glob("*.safetensors"))) for n in (name, f"{name}-alone"))
        assert tensors.keys() == reference.keys()
        if stage == 2:
            uninterrupted = load_file(next((tmp_path / f"{name}-uninterrupted").glob("*.safetensors")))
            torch.testing.assert_close(tensors, uninterrupted, atol=0, rtol=0)
        assert all(torch.equal(tensors[key], reference[key]) for key in tensors if key.endswith("_hc.scale"))
        found, expected = (
            torch.cat([t[key].flatten() for key in tensors if "_hc." in key]) for t in (tensors, reference)
        )
        assert found.dtype == torch.float32 and not torch.equal(found, found.bfloat16().float())
        assert (found - expected).abs().max() <= tolerance, name
