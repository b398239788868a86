"""Every command applies all of an adapter or refuses it, and rounding doesn't undo it."""

import json
import shutil

import pytest
import torch
from helpers import IDS, TEXT, logits, make_tokenizer, mhc, save_source, source
from peft import LoraConfig, PeftModel, get_peft_model
from peft.tuners.lora import Linear
from safetensors.torch import load_file, save_file
from transformers import AutoModel, AutoModelForCausalLM, AutoModelForImageTextToText, LlamaModel
from transformers import AutoModelForSequenceClassification as AutoClassifier

from benchmarks.tiny import tiny_model
from mhc_transformers import add_lora, convert_checkpoint, evaluate_model, export, finetune, inspect_model, merge, prune

ROWS = [TEXT[start : start + 30] for start in range(0, 240, 30)]
COMMANDS = {
    "eval": lambda adapter, output: evaluate_model(adapter, ROWS)["loss"],
    "inspect": lambda adapter, output: inspect_model(adapter, ROWS).losses.loss,
    "merge": lambda adapter, output: merge(adapter, output) or evaluate_model(output, ROWS)["loss"],
    "prune": lambda adapter, output: prune(adapter, output, 2, ROWS, max_loss_increase=9)["loss_before"],
    "export": lambda adapter, output: export(adapter, output, ROWS, max_loss_increase=9)["loss_before"],
}
FIRST_KEY = "base_model.model.model.layers.0.self_attn.q_proj.lora_B.weight"


def save_random_adapter(model, directory):
    for parameter in (p for p in model.parameters() if p.requires_grad):
        parameter.data += 0.1 * torch.randn_like(parameter)
    model.save_pretrained(directory)
    return directory


def edit_tensors(adapter, directory, edit):
    path = shutil.copytree(adapter, directory) / "adapter_model.safetensors"
    save_file(edit(load_file(path)), path)
    return directory


def rename_tensors(old, new):
    return lambda tensors: {name.replace(old, new, 1): tensor for name, tensor in tensors.items()}


@pytest.fixture(scope="module")
def adapter(tmp_path_factory, converted_directory):
    model = add_lora(AutoModelForCausalLM.from_pretrained(converted_directory), target_modules=["q_proj", "down_proj"])
    return save_random_adapter(model, tmp_path_factory.mktemp("adapter"))


@pytest.mark.parametrize("command", COMMANDS)
def test_an_adapter_under_other_names_applies(tmp_path, converted_directory, adapter, command):
    model = PeftModel.from_pretrained(AutoModelForCausalLM.from_pretrained(converted_directory), adapter)
    expected = evaluate_model(model, ROWS)["loss"]
    assert abs(expected - evaluate_model(converted_directory, ROWS)["loss"]) > 1e-3
    renamings = [
        ("base", "_orig_mod.base"),
        ("model.layers", "layers"),
        ("model.layers", "model.language_model.layers"),
    ]
    for index, names in enumerate(renamings):
        renamed = edit_tensors(adapter, tmp_path / f"adapter-{index}", rename_tensors(*names))
        assert COMMANDS[command](renamed, tmp_path / str(index)) == pytest.approx(expected, abs=1e-5), names


@pytest.mark.parametrize("command", COMMANDS)
def test_an_adapter_that_would_apply_in_part_is_refused(tmp_path, adapter, command):
    edits = {
        "lacks 1 tensor": lambda tensors: {name: t for name, t in tensors.items() if name != FIRST_KEY},
        "lacks .*attn_hc": lambda tensors: {name: t for name, t in tensors.items() if "0.attn_hc" not in name},
        "no use for": lambda tensors: tensors | {FIRST_KEY.replace("q_proj", "k_proj"): tensors[FIRST_KEY].clone()},
        "matches no module": rename_tensors("layers", "blocks"),
        "is not finite": lambda tensors: tensors | {FIRST_KEY: tensors[FIRST_KEY] * torch.nan},
        "doesn't fit": lambda tensors: tensors | {FIRST_KEY: tensors[FIRST_KEY][1:].clone()},
    }
    for index, (cause, edit) in enumerate(edits.items()):
        with pytest.raises(ValueError, match=cause):
            COMMANDS[command](edit_tensors(adapter, tmp_path / str(index), edit), tmp_path / "out")
    assert not (tmp_path / "out").exists()


def test_a_text_adapter_applies_to_a_vision_language_model_and_its_conversion(tmp_path):
    tiny_model("qwen3_5", auto=AutoModelForImageTextToText).save_pretrained(base := tmp_path / "base")
    make_tokenizer().save_pretrained(base)
    convert_checkpoint(base, tmp_path / "converted")
    model = get_peft_model(AutoModelForCausalLM.from_pretrained(base), LoraConfig(target_modules="all-linear"))
    save_random_adapter(model, tmp_path / "adapter")
    for name in ("base", "converted"):
        merge(tmp_path / "adapter", tmp_path / f"{name}-merged", base=tmp_path / name)
        merged = AutoModelForImageTextToText.from_pretrained(tmp_path / f"{name}-merged")
        torch.testing.assert_close(logits(merged), logits(model), atol=1e-4, rtol=0)


def test_merging_allows_only_known_variants_and_checks_each_layer(tmp_path, adapter, monkeypatch):
    variants = {"kasa_config": {"beta": 0.1}, "init_lora_weights": "astra", "use_qalora": True}
    for name, value in variants.items():
        path = shutil.copytree(adapter, tmp_path / name) / "adapter_config.json"
        path.write_text(json.dumps(json.loads(path.read_text()) | {name: value}))
        with pytest.raises(ValueError, match=f"uses {name}"):
            merge(tmp_path / name, tmp_path / "out")
    monkeypatch.setattr(Linear, "get_delta_weight", lambda layer, name: torch.zeros_like(layer.weight))
    with pytest.raises(ValueError, match="would differ from the adapter's"):
        merge(adapter, tmp_path / "out")
    assert not (tmp_path / "out").exists()


@pytest.fixture(scope="module")
def coarse_base(tmp_path_factory):
    """In bfloat16, with weights so large that a few steps move most of them by less than their spacing."""
    directory = tmp_path_factory.mktemp("coarse")
    convert_checkpoint(
        save_source(directory / "source", dtype=torch.bfloat16, initializer_range=0.5), directory / "base"
    )
    return directory / "base"


def get_dtypes(directory):
    tensors = load_file(directory / "model.safetensors")
    dtypes = {tensor.dtype for name, tensor in tensors.items() if "_hc." not in name}
    assert {tensor.dtype for name, tensor in tensors.items() if "_hc." in name} <= {torch.float32}
    return AutoModelForCausalLM.from_pretrained(directory).dtype, dtypes


def test_small_updates_are_kept_in_float32(tmp_path, capsys, coarse_base):
    frozen = dict.fromkeys(("hc_learning_rate", "hc_weight_learning_rate", "hc_scale_learning_rate"), 0.0)
    finetune(coarse_base, ROWS, adapter := tmp_path / "adapter", eval_data=[TEXT[900:930]], max_steps=4, **frozen)
    expected = evaluate_model(adapter, ROWS)["loss"]
    for name in ("default", "bfloat16", "float16"):
        mhc(capsys, "merge", adapter, tmp_path / name, *(() if name == "default" else ("--dtype", name)))
    assert evaluate_model(tmp_path / "default", ROWS)["loss"] == pytest.approx(expected, abs=1e-4)
    assert evaluate_model(tmp_path / "bfloat16", ROWS)["loss"] > expected + 0.01
    assert get_dtypes(tmp_path / "default") == (torch.float32, {torch.float32, torch.bfloat16})
    assert get_dtypes(tmp_path / "float16") == (torch.float16, {torch.float16})
    for budget, dtype in ((0.01, torch.float32), (9, torch.bfloat16)):
        losses = export(adapter, output := tmp_path / f"export-{budget}", ROWS, max_loss_increase=budget)
        assert losses["loss_before"] == pytest.approx(expected, abs=1e-4) and get_dtypes(output)[0] == dtype
        assert losses["loss_after"] == pytest.approx(evaluate_model(output, ROWS)["loss"], abs=1e-4)
    with pytest.raises(ValueError, match="dtype must be a floating-point"):
        merge(adapter, tmp_path / "out", dtype="int8")


def test_full_finetuning_keeps_small_updates_too(tmp_path, coarse_base):
    options = {"method": "full", "eval_data": [" " + row[1:] for row in ROWS], "max_steps": 8, "learning_rate": 1e-4}
    rows = [row[:29] + "?" for row in ROWS]
    wide = finetune(coarse_base, rows, tmp_path / "default", **options)["after"]["loss"]
    assert get_dtypes(tmp_path / "default") == (torch.float32, {torch.float32})
    assert evaluate_model(tmp_path / "default", options["eval_data"])["loss"] == pytest.approx(wide, abs=1e-4)


def test_a_merged_model_has_both_licenses(tmp_path, adapter):
    adapter = shutil.copytree(adapter, tmp_path / "adapter")
    (adapter / "README.md").write_text("---\nlicense: cc-by-nc-4.0\n---\n")
    (adapter / "LICENSE").write_text("The adapter's licence.")
    merge(adapter, tmp_path / "out")
    assert "license:\n- apache-2.0\n- cc-by-nc-4.0\n" in (tmp_path / "out/README.md").read_text()
    assert {path.read_text() for path in (tmp_path / "out").glob("LICENSE*")} == {
        "The source's licence.",
        "The adapter's licence.",
    }


def test_a_classifier_is_merged_as_one_and_never_scored_as_a_language_model(tmp_path):
    for part in (source(auto=AutoClassifier, tie_word_embeddings=True), make_tokenizer()):
        part.save_pretrained(tmp_path / "source")
    convert_checkpoint(tmp_path / "source", base := tmp_path / "base")
    model = add_lora(AutoClassifier.from_pretrained(base))
    merge(save_random_adapter(model, tmp_path / "adapter"), tmp_path / "merged")
    torch.testing.assert_close(logits(AutoClassifier.from_pretrained(tmp_path / "merged")), logits(model))
    assert "pipeline_tag: text-classification" in (tmp_path / "merged/README.md").read_text()
    for run in (COMMANDS["eval"], COMMANDS["prune"], COMMANDS["export"], lambda *paths: finetune(base, ROWS, paths[1])):
        with pytest.raises(ValueError, match="is a MHCForSequenceClassification"):
            run(base, tmp_path / "out")


def test_a_base_model_takes_its_sources_adapters_and_those_saved_under_model(
    tmp_path, source_directory, converted_directory
):
    names = [f"layers.{index}.self_attn.q_proj" for index in range(2)]
    model = get_peft_model(AutoModel.from_pretrained(source_directory), LoraConfig(target_modules=names))
    nested = edit_tensors(
        save_random_adapter(model, tmp_path / "a"), tmp_path / "b", rename_tensors("lay", "model.lay")
    )
    (nested / "adapter_config.json").write_text(
        (nested / "adapter_config.json").read_text().replace('"layers.', '"model.layers.')
    )
    for directory in (tmp_path / "a", nested):
        converted = AutoModel.from_pretrained(converted_directory)
        assert isinstance(converted, LlamaModel)
        torch.testing.assert_close(PeftModel.from_pretrained(converted, directory)(IDS)[0], model(IDS)[0])
    converted = AutoModel.from_pretrained(converted_directory)
    converted.load_state_dict({f"model.{name}": tensor + 1 for name, tensor in converted.state_dict().items()})
    assert torch.equal(converted.norm.weight, model.norm.weight + 1)
