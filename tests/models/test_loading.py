import json
import shutil
from pathlib import Path

import pytest
import torch
from helpers import IDS, assert_same_logits, connections, logits, make_trainer, python, source, trained
from safetensors.torch import load_file
from transformers import AutoConfig, AutoModel, AutoModelForCausalLM, AutoModelForSequenceClassification

from benchmarks.tiny import tiny_config
from mhc_transformers import MHCConfig, MHCForCausalLM, MHCForSequenceClassification, MHCModel, convert


@pytest.mark.parametrize("family", ["llama", "mixtral"])
def test_auto_classes_and_two_more_saves(tmp_path, family):
    model = original = trained(family, tie_word_embeddings=family == "llama")
    for name in "abc":
        model.save_pretrained(tmp_path / name)
        model = AutoModelForCausalLM.from_pretrained(tmp_path / name)
    assert isinstance(model, MHCForCausalLM) and torch.equal(logits(model), logits(original))
    headless = AutoModel.from_pretrained(tmp_path / "c")
    headless.save_pretrained(tmp_path / "d")
    for found in (headless, AutoModel.from_pretrained(tmp_path / "d")):
        assert isinstance(found, MHCModel)
        assert torch.equal(found(IDS).last_hidden_state, original.model(IDS).last_hidden_state)
    assert found.get_input_embeddings().weight.shape == (99, 32)


def test_format(converted_directory, source_directory):
    tensors, plain = (
        load_file(directory / "model.safetensors") for directory in (converted_directory, source_directory)
    )
    assert all(torch.equal(tensors.pop(name), tensor) for name, tensor in plain.items())
    assert {name: (list(t.shape), t.dtype) for name, t in tensors.items()} == {
        f"model.layers.{i}.{hc}.{name}": (shape, torch.float32)
        for i in range(2)
        for hc in ("attn_hc", "ffn_hc")
        for name, shape in (("weight", [24, 128]), ("bias", [24]), ("scale", [3]))
    }
    config = json.loads((converted_directory / "config.json").read_text())
    assert (config["model_type"], config["hc_format_version"], config["text_config"]["model_type"]) == (
        "mhc",
        1,
        "llama",
    )


@pytest.mark.parametrize("version", [1, 2, 3])
def test_saves_of_each_format_keep_their_meaning(version):
    from peft import PeftModel

    saved = Path(__file__).parent / f"format_{version}"
    expected, model = load_file(saved / "logits.safetensors"), AutoModelForCausalLM.from_pretrained(saved / "model")
    assert model.config.hc_format_version == version
    torch.testing.assert_close(logits(model), expected["model"])
    torch.testing.assert_close(logits(PeftModel.from_pretrained(model, saved / "adapter")), expected["adapter"])


def test_newer_format_is_refused(tmp_path, converted_directory):
    config = json.loads((converted_directory / "config.json").read_text())
    (tmp_path / "config.json").write_text(json.dumps(config | {"hc_format_version": 5}))
    with pytest.raises(ValueError, match="format version 5"):
        AutoConfig.from_pretrained(tmp_path)


def test_options_of_from_pretrained(tmp_path):
    original = trained("mixtral")
    original.save_pretrained(tmp_path)
    options = {"attn_implementation": "eager", "experts_implementation": "eager", "hc_backend": "torch"}
    model = AutoModelForCausalLM.from_pretrained(tmp_path, dtype=torch.bfloat16, use_cache=False, **options)
    text = model.model.config
    assert (text._attn_implementation, text._experts_implementation, text.use_cache) == ("eager", "eager", False)
    assert model.dtype == torch.bfloat16 and model.config.hc_backend == "torch"
    assert all(torch.equal(a.weight, b.weight) for a, b in zip(connections(model), connections(original), strict=True))
    model.save_pretrained(tmp_path / "again")
    assert "hc_backend" not in (tmp_path / "again" / "config.json").read_text()


def test_connections_missing_from_a_checkpoint_get_their_first_values(source_directory):
    config = MHCConfig(text_config=AutoConfig.from_pretrained(source_directory))
    for connection in connections(
        MHCForCausalLM.from_pretrained(source_directory, config=config, dtype=torch.bfloat16)
    ):
        torch.testing.assert_close(dict(connection.state_dict()), connection.create_initial_values(), atol=0, rtol=0)


def test_plain_checkpoint_is_refused(source_directory):
    with pytest.raises(ValueError, match="plain 'llama' checkpoint"):
        MHCForCausalLM.from_pretrained(source_directory)


def test_remote_code_in_a_fresh_process(tmp_path, converted_directory):
    script = """
import sys, transformers
transformers.AutoModelForCausalLM.from_pretrained(sys.argv[1], trust_remote_code=True).save_pretrained(sys.argv[2])
print(type(transformers.AutoModel.from_pretrained(sys.argv[2], trust_remote_code=True)).__name__)
"""
    assert (
        python("-c", script, converted_directory, tmp_path / "out", HF_MODULES_CACHE=str(tmp_path)).stdout
        == "MHCModel\n"
    )
    assert [path.name for path in (tmp_path / "out").glob("*.py")] == ["modeling_mhc.py"]
    maps = [
        json.loads((directory / "config.json").read_text())["auto_map"]
        for directory in (tmp_path / "out", converted_directory)
    ]
    assert maps[0] == maps[1]


def test_remote_code_of_format_2(tmp_path):
    script = """
import sys, transformers
print(type(transformers.AutoModelForTokenClassification.from_pretrained(sys.argv[1], trust_remote_code=True)).__name__)
"""
    found = python("-c", script, Path(__file__).parent / "format_2/model", HF_MODULES_CACHE=str(tmp_path))
    assert found.stdout == "MHCForTokenClassification\n"


def test_without_the_package_the_advice_is_ours(tmp_path, converted_directory):
    script = """
import sys, transformers
sys.modules["mhc_transformers"] = None
transformers.AutoConfig.from_pretrained(sys.argv[1], trust_remote_code=True)
"""
    error = python("-c", script, converted_directory, check=False, HF_MODULES_CACHE=str(tmp_path)).stderr
    assert "needs the mhc-transformers package" in error and "pip install mhc_transformers" not in error


def test_modelling_needs_only_torch_and_transformers(source_directory):
    script = """
import sys
sys.modules.update(dict.fromkeys(["triton", "peft", "accelerate", "datasets", "evaluate", "matplotlib"]))
import torch, mhc_transformers
print(mhc_transformers.convert(sys.argv[1]).generate(torch.tensor([[5]]), min_new_tokens=2, max_new_tokens=2).numel())
"""
    assert python("-c", script, source_directory).stdout == "3\n"


def test_offloading(tmp_path):
    original = trained(num_hidden_layers=4)
    original.save_pretrained(tmp_path / "model")
    options = {"device_map": "auto", "max_memory": {"cpu": 150_000}, "offload_folder": tmp_path / "offload"}
    model = AutoModelForCausalLM.from_pretrained(tmp_path / "model", **options)
    assert set(model.hf_device_map.values()) == {"cpu", "disk"}
    assert_same_logits(model, original)

    plain = source(num_hidden_layers=4)
    plain.save_pretrained(tmp_path / "plain")
    shutil.rmtree(tmp_path / "offload", ignore_errors=True)
    assert_same_logits(convert(tmp_path / "plain", **options), plain)


def test_sequence_classification(tmp_path, converted_directory):
    model = AutoModelForSequenceClassification.from_pretrained(converted_directory, num_labels=3)
    assert isinstance(model, MHCForSequenceClassification) and logits(model).shape == (2, 3)
    model.save_pretrained(tmp_path)
    assert torch.equal(logits(AutoModelForSequenceClassification.from_pretrained(tmp_path)), logits(model))

    def first_loss(batch, accumulation):
        torch.manual_seed(0)
        model = MHCForSequenceClassification(MHCConfig(text_config=tiny_config("llama"), num_labels=3))
        data = {"train_dataset": [{"input_ids": IDS[i % 2], "labels": i % 3} for i in range(4)]}
        steps = {"per_device_train_batch_size": batch, "gradient_accumulation_steps": accumulation, "max_steps": 1}
        return make_trainer(model, tmp_path, options=data, **steps).train().training_loss

    assert first_loss(1, 4) == pytest.approx(first_loss(4, 1))
