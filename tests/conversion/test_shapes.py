"""Layers and stacks that aren't Llama's: parallel branches, one or three sublayers, other names."""

import json
import pickle

import pytest
import torch
from helpers import IDS, TEXT, assert_same_logits, connections, disturb, make_tokenizer, source
from oracle import DEVICE, needs_triton
from peft import PeftModel
from transformers import AutoModel, AutoModelForCausalLM, AutoTokenizer

from benchmarks.families import outcome
from benchmarks.tiny import tiny_config
from mhc_transformers import MHCConfig, MHCForCausalLM, add_lora, convert, convert_checkpoint, inspect_model

load = AutoModelForCausalLM.from_pretrained
SHAPES = ["gpt2", "cohere", "gpt_neox", "opt", "bloom", "mamba", "gemma4_text"]


@pytest.mark.parametrize("family", [*SHAPES, "phi", "falcon", "nemotron_h"])
def test_bit_for_bit_from_directory_to_directory_and_in_memory(family):
    assert outcome(family) == ("exact", "")


@needs_triton
@pytest.mark.parametrize("family", SHAPES)
def test_checkpointed_triton_gradients_are_pytorchs(family):
    ids, grads = IDS[:1, :3].to(DEVICE), []
    for backend in ("torch", "triton"):
        model = disturb(convert(source(family, num_hidden_layers=3), hc_backend=backend, hc_sinkhorn_iters=2))
        if backend == "triton":
            model.gradient_checkpointing_enable()
        torch.manual_seed(0)
        model.to(DEVICE).train()(ids, labels=ids, use_cache=False).loss.backward()
        assert all(connection.bias.grad.any() for connection in connections(model))
        grads.append([p.grad for p in model.parameters()])
    torch.testing.assert_close(*grads, atol=1e-4, rtol=1e-3)


@pytest.mark.parametrize("family", SHAPES)
def test_lora_inspection_hidden_states_and_copies(tmp_path, family):
    plain = source(family)
    convert(plain).save_pretrained(tmp_path / "model")
    model = load(tmp_path / "model")
    found, expected = (m(IDS, output_hidden_states=True).hidden_states for m in (model, plain))
    torch.testing.assert_close(found, expected, atol=1e-4, rtol=1e-4)
    torch.testing.assert_close(AutoModel.from_pretrained(tmp_path / "model")(IDS)[0], model.base_model(IDS)[0])
    assert_same_logits(pickle.loads(pickle.dumps(load(tmp_path / "model"))), model)

    count = len(connections(model))
    model = disturb(add_lora(model, init_lora_weights=False))
    assert len(inspect_model(model, [TEXT[:30]], make_tokenizer(), max_length=32).sublayers) == count
    model.save_pretrained(tmp_path / "adapter")
    assert_same_logits(PeftModel.from_pretrained(load(tmp_path / "model"), tmp_path / "adapter"), model)


def test_a_plan_is_discovered_for_a_new_config_and_saved(tmp_path):
    MHCForCausalLM(MHCConfig(tiny_config("gpt_neox"))).save_pretrained(tmp_path)
    saved = json.loads((tmp_path / "config.json").read_text())
    assert saved["hc_format_version"] == 2
    assert saved["hc_stacks"] == [{"path": "layers", "sublayers": 1, "parallel": True, "float32": False}]


def test_layerdrop_is_refused():
    with pytest.raises(ValueError, match="LayerDrop"):
        convert(source("opt", layerdrop=0.1))


@pytest.mark.slow
def test_the_real_gpt2(tmp_path):
    """Its tensors lack the model's prefix. Downloads 550 MB."""
    name = "openai-community/gpt2"
    convert_checkpoint(name, tmp_path)
    ids = AutoTokenizer.from_pretrained(tmp_path)(TEXT[:200], return_tensors="pt").input_ids
    found, expected = (load(place, dtype=torch.bfloat16)(ids).logits for place in (tmp_path, name))
    assert torch.equal(found, expected)


def test_gemma4_with_shared_keys_and_values():
    """As its small checkpoints are. Its last layers run on the last token alone when it generates."""
    kinds = ["sliding_attention", "full_attention"] * 2
    plain = source("gemma4_text", dtype=torch.bfloat16, num_hidden_layers=4, num_kv_shared_layers=2, layer_types=kinds)
    assert torch.equal(*(model(IDS, logits_to_keep=1).logits for model in (plain, convert(plain))))
