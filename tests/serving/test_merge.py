import json
import shutil

import pytest
import torch
from helpers import assert_same_logits, logits, make_tokenizer, mhc, save_source
from peft import IA3Config, get_peft_model
from safetensors.torch import load_file
from transformers import AutoModelForCausalLM, AutoModelForSequenceClassification, AutoTokenizer

from mhc_transformers import add_lora, convert_checkpoint, merge
from mhc_transformers.checkpoints.adapters import open_adapter_tensors


def adapted(base, directory, grow=0, **options):
    model = AutoModelForCausalLM.from_pretrained(base, dtype=torch.float32)
    if grow:
        model.resize_token_embeddings(model.config.vocab_size + grow)
    model = add_lora(model, **options)
    for parameter in (p for p in model.parameters() if p.requires_grad):
        parameter.data += 0.1 * torch.randn_like(parameter)
    model.save_pretrained(directory)
    return model


TIED = {"tie_word_embeddings": True}


@pytest.mark.parametrize(
    "family, fields, options",
    [
        ("llama", {}, {"use_rslora": True, "rank_pattern": {"q_proj": 2}}),
        ("qwen2", {}, {"use_dora": True, "bias": "all"}),
        ("mixtral", {}, {}),
        ("gpt2", {}, {}),
        ("llama", TIED, {"trainable_token_indices": [5, 7]}),
        ("llama", TIED, {"target_modules": ["lm_head", "o_proj"]}),
        ("llama", TIED, {"modules_to_save": ["embed_tokens", "lm_head"], "grow": 3}),
    ],
)
@pytest.mark.parametrize("converted", [True, False])
def test_the_merged_model_is_the_adapted_one(tmp_path, family, fields, options, converted):
    base = save_source(tmp_path / "source", family, **fields)
    if converted:
        convert_checkpoint(base, base := tmp_path / "converted")
    model = adapted(base, tmp_path / "adapter", **options)
    merge(tmp_path / "adapter", tmp_path / "out")
    merged, report = AutoModelForCausalLM.from_pretrained(tmp_path / "out", output_loading_info=True)
    assert not any(report.values())
    assert_same_logits(merged, model, atol=1e-4)
    assert not torch.allclose(
        logits(merged)[..., :9], logits(AutoModelForCausalLM.from_pretrained(base))[..., :9], atol=0.01
    )


def test_the_directory_works_on_its_own(tmp_path, capsys):
    first = save_source(tmp_path / "first-source", dtype=torch.bfloat16)
    convert_checkpoint(first, tmp_path / "base")
    adapted(tmp_path / "base", tmp_path / "adapter")
    base = (tmp_path / "base").rename(tmp_path / "moved")
    assert "--base" in mhc(capsys, "merge", tmp_path / "adapter", out := tmp_path / "out", status=2)
    mhc(capsys, "merge", tmp_path / "adapter", out, "--base", base)
    before, after = (load_file(directory / "model.safetensors") for directory in (base, out))
    assert {name: t.dtype for name, t in before.items()} == {name: t.dtype for name, t in after.items()}
    name = "model.layers.0.attn_hc.bias"
    assert torch.equal(
        after[name], load_file(tmp_path / "adapter/adapter_model.safetensors")[f"base_model.model.{name}"]
    )
    assert "not an empty directory" in mhc(capsys, "merge", tmp_path / "adapter", out, "--base", base, status=2)
    for directory in (first, base, tmp_path / "adapter"):
        shutil.rmtree(directory)
    assert AutoModelForCausalLM.from_pretrained(out).generation_config.eos_token_id == [2, 3]
    assert AutoTokenizer.from_pretrained(out).chat_template and (out / "LICENSE").is_file()
    assert "first-source" in (out / "README.md").read_text() and "apache-2.0" in (out / "README.md").read_text()
    assert not any(bytes(tmp_path) in path.read_bytes() for path in out.iterdir())


def test_what_cannot_be_merged_is_refused(tmp_path, source_directory, converted_directory):
    get_peft_model(AutoModelForCausalLM.from_pretrained(source_directory), IA3Config()).save_pretrained(
        tmp_path / "ia3"
    )
    add_lora(AutoModelForSequenceClassification.from_pretrained(converted_directory)).save_pretrained(
        tmp_path / "classifier"
    )
    assert open_adapter_tensors(str(tmp_path / "classifier"))
    quantized = shutil.copytree(source_directory, tmp_path / "quantized")
    adapted(quantized, tmp_path / "on-quantized")
    config = json.loads((quantized / "config.json").read_text()) | {"quantization_config": {"quant_method": "fp8"}}
    (quantized / "config.json").write_text(json.dumps(config))
    make_tokenizer().save_pretrained(tmp_path / "ia3")
    causes = {
        converted_directory: "is no adapter",
        "ia3": "uses IA3",
        "classifier": "score.weight",
        "on-quantized": "is quantized",
    }
    for name, cause in causes.items():
        with pytest.raises(ValueError, match=cause):
            merge(tmp_path / name, tmp_path / "out")
    assert not (tmp_path / "out").exists()


def test_an_interrupted_merge_leaves_nothing(tmp_path, converted_directory, monkeypatch):
    adapted(converted_directory, tmp_path / "adapter")
    monkeypatch.setattr("mhc_transformers.checkpoints.output_directory.publish_stage", None)
    with pytest.raises(TypeError):
        merge(tmp_path / "adapter", tmp_path / "out")
    assert not (tmp_path / "out").exists()
