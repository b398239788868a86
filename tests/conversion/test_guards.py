"""Each check of a conversion fires, and quantized sources keep their meaning."""

import json
import os

import pytest
import torch
from helpers import assert_same_logits, connections, logits, make_tokenizer, mhc, source, trained
from safetensors.torch import load_file, save_file
from transformers import CONFIG_MAPPING, AutoModelForCausalLM, AutoModelForImageTextToText

from benchmarks.tiny import tiny_config, tiny_model
from mhc_transformers import HyperConnection, convert, convert_checkpoint
from mhc_transformers.checkpoints import output_directory, weights
from mhc_transformers.checkpoints.loading import create_quantization_config

load = AutoModelForCausalLM.from_pretrained


def test_the_trial_catches_an_inexact_conversion(tmp_path, source_directory, monkeypatch):
    first = HyperConnection.create_initial_values
    monkeypatch.setattr(HyperConnection, "create_initial_values", lambda c: first(c) | {"bias": first(c)["bias"] + 0.1})
    with pytest.raises(ValueError, match="outputs change"):
        convert_checkpoint(source_directory, tmp_path / "out")


def test_the_real_weights_catch_what_the_trial_cannot():
    plain = source()
    plain.model.layers[0].register_forward_hook(lambda module, args, out: out.roll(1, -2))
    with pytest.raises(ValueError, match="outputs would change"):
        convert(plain)
    plain = source()
    plain.lm_head.weight.data.fill_(torch.nan)
    with pytest.raises(ValueError, match="not finite"):
        convert(plain)


def test_a_file_that_reads_back_wrong_is_not_published(tmp_path, source_directory, monkeypatch):
    def damaging(path, *args, write=weights.write_safetensors):
        write(path, *args)
        path.write_bytes(path.read_bytes()[:-4] + b"junk")

    monkeypatch.setattr(weights, "write_safetensors", damaging)
    with pytest.raises(OSError, match="does not read back"):
        convert_checkpoint(source_directory, tmp_path / "out")
    assert not (tmp_path / "out").exists()


def test_a_conversion_killed_during_its_renames_can_be_repeated(tmp_path, source_directory, monkeypatch):
    def replace(old, new, real=os.replace):
        if new == tmp_path / "config.json":
            raise KeyboardInterrupt
        real(old, new)

    with monkeypatch.context() as killed:
        killed.setattr(os, "replace", replace)
        killed.setattr(output_directory, "discard_stage", lambda path: None)  # a kill leaves no time to tidy up
        with pytest.raises(KeyboardInterrupt):
            convert_checkpoint(source_directory, tmp_path)
    assert (tmp_path / "model.safetensors").exists()
    convert_checkpoint(source_directory, tmp_path)
    assert_same_logits(load(tmp_path), load(source_directory))


@pytest.mark.parametrize("option", ["config", "output_loading_info", "gguf_file"])
def test_options_that_convert_does_not_take(source_directory, option):
    with pytest.raises(ValueError, match=f"takes no {option}"):
        convert(source_directory, **{option: True})


@pytest.mark.parametrize("dtype", [torch.float8_e8m0fnu, torch.float8_e4m3fnuz])
def test_rare_dtypes_are_copied(tmp_path, dtype):
    source().save_pretrained(tmp_path / "source")
    weights, extra = tmp_path / "source/model.safetensors", torch.arange(4, dtype=torch.uint8)
    save_file({name: t.clone() for name, t in load_file(weights).items()} | {"extra": extra.view(dtype)}, weights)
    convert_checkpoint(tmp_path / "source", tmp_path / "out")
    assert torch.equal(load_file(tmp_path / "out/model.safetensors")["extra"].view(torch.uint8), extra)


def as_fp8(directory, nested=False):
    tensors = {name: t.clone() for name, t in load_file(directory / "model.safetensors").items()}
    for name in [name for name in tensors if "vision" not in name and name.endswith("proj.weight")]:
        scale = tensors[name].abs().max() / 448
        tensors |= {name: (tensors[name] / scale).to(torch.float8_e4m3fn), f"{name}_scale_inv": scale.view(1, 1)}
    save_file(tensors, directory / "model.safetensors", {"format": "pt"})
    fields, spared = json.loads((directory / "config.json").read_text()), ["lm_head", "model.vision_tower"]
    settings = {"quant_method": "fp8", "weight_block_size": [128, 128], "dequantize": True}
    (fields["text_config"] if nested else fields)["quantization_config"] = settings | {"modules_to_not_convert": spared}
    (directory / "config.json").write_text(json.dumps(fields))
    return directory


def test_fp8_leaves_trained_connections_alone(tmp_path):
    model = trained()
    model.save_pretrained(tmp_path / "a")
    loaded = load(as_fp8(tmp_path / "a"))
    loaded.save_pretrained(tmp_path / "b")
    for found in (loaded, load(tmp_path / "b")):
        torch.testing.assert_close(*([c.state_dict() for c in connections(m)] for m in (found, model)), atol=0, rtol=0)


@pytest.mark.parametrize("text_only", [False, True])
@pytest.mark.parametrize("nested", [False, True])
def test_fp8_multimodal_sources(tmp_path, text_only, nested):
    tiny_model("mistral3", auto=AutoModelForImageTextToText).save_pretrained(tmp_path / "source")
    plain = AutoModelForImageTextToText.from_pretrained(as_fp8(tmp_path / "source", nested))
    convert_checkpoint(tmp_path / "source", tmp_path / "out", text_only=text_only)
    auto = AutoModelForCausalLM if text_only else AutoModelForImageTextToText
    for model in (auto.from_pretrained(tmp_path / "out"), convert(tmp_path / "source", text_only=text_only)):
        assert_same_logits(model, plain, atol=1e-4)


def test_the_text_decoder_of_a_bitsandbytes_source(tmp_path):
    pytest.importorskip("bitsandbytes")
    tiny_model("llava", auto=AutoModelForImageTextToText).save_pretrained(tmp_path / "plain")
    options = {"quantization_config": create_quantization_config("8bit"), "device_map": "cpu"}
    options["quantization_config"].llm_int8_skip_modules = ["lm_head", "model.language_model.layers.0.mlp"]
    plain = AutoModelForImageTextToText.from_pretrained(tmp_path / "plain", **options)
    plain.save_pretrained(tmp_path / "source")
    convert_checkpoint(tmp_path / "source", tmp_path / "out", text_only=True)
    torch.testing.assert_close(logits(load(tmp_path / "out", device_map="cpu")), logits(plain), atol=1e-3, rtol=0)


def test_a_text_decoder_that_cannot_run_alone(tmp_path):
    tiny_config("glm4v").save_pretrained(tmp_path)
    with pytest.raises(ValueError, match="Convert the whole model"):
        convert(tmp_path, text_only=True)


@pytest.mark.parametrize("family", ["qwen2_5_vl", "qwen3_vl", "gemma4"])
def test_text_decoders(tmp_path, family):
    plain = tiny_model(family, auto=AutoModelForImageTextToText)
    plain.save_pretrained(tmp_path / "source")
    convert_checkpoint(tmp_path / "source", tmp_path / "out", text_only=True)
    assert_same_logits(load(tmp_path / "out"), plain, atol=1e-4)


@pytest.mark.skipif("qwen4" not in CONFIG_MAPPING, reason="needs a newer Transformers")
def test_other_hyper_connections_get_a_true_message(tmp_path, capsys, corpus):
    for part in (CONFIG_MAPPING["qwen4"](), make_tokenizer()):
        part.save_pretrained(tmp_path)
    for arguments in (("inspect", tmp_path, "--data", corpus), ("convert", tmp_path, tmp_path / "out")):
        assert "That is not mHC" in mhc(capsys, *arguments, status=2)
