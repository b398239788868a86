import json

import pytest
import torch
from helpers import TEXT, assert_same_logits, connections, logits, make_tokenizer, mhc, save_source, source, trained
from safetensors.torch import load_file
from transformers import AutoModelForCausalLM, BitsAndBytesConfig

from benchmarks.tiny import tiny_native
from mhc_transformers import convert, convert_checkpoint, evaluate_model, export, finetune, inspect_model, prune

DATA = [TEXT[start : start + 40] for start in range(0, 400, 40)]
FAMILIES = """llama gemma2 gemma3_text olmo2 granite mixtral qwen2_moe gpt_oss deepseek_v3 gpt2 gpt_neox cohere phi opt
mamba"""
load = AutoModelForCausalLM.from_pretrained


def saved(model, directory):
    model.save_pretrained(directory)
    make_tokenizer().save_pretrained(directory)
    return directory


def with_equal_streams(groups, **settings):
    """Its gates are the same for every token, and the streams of one group get the same writes and flows."""
    model, groups = convert(source(), hc_mult=len(groups), **settings), torch.tensor(groups)
    n = len(groups)
    for hc in connections(model):
        hc.bias.data[:n] += 0.3 * torch.randn(n) - 0.5
        hc.bias.data[n : 2 * n] = 0.4 * torch.randn(n)[groups]
        if settings.get("hc_mixing") != "identity":
            hc.bias.data[2 * n :] = (torch.eye(n) + 0.3 * torch.randn(n, n))[groups][:, groups].flatten()
    return model


@pytest.mark.parametrize(
    "groups, settings",
    [
        ([0, 1, 1, 0], {}),
        ([0, 1, 0, 0], {}),
        ([0, 1, 2, 1], {"hc_mixing": "identity"}),
        ([0, 1, 2, 2, 0, 1], {"hc_single_pass": True}),
    ],
)
def test_pruning_is_exact_where_streams_are_equal(tmp_path, groups, settings):
    model = with_equal_streams(groups, **settings)
    losses = prune(saved(model, tmp_path / "model"), tmp_path / "out", max(groups) + 1, DATA)
    assert losses["loss_after"] == pytest.approx(losses["loss_before"], abs=1e-5)
    assert load(tmp_path / "out").config.hc_mult == max(groups) + 1
    assert_same_logits(load(tmp_path / "out"), model, atol=1e-4)
    assert not torch.allclose(logits(model), logits(source()), atol=0.02)


def test_pruning_keeps_gates_that_vary_by_token(tmp_path):
    model = with_equal_streams([0, 1, 1, 0])
    for hc in connections(model):
        hc.weight.data[4:8] = torch.randn(2, 128)[[0, 1, 1, 0]]
        hc.scale.data[1] = 0.1
    prune(saved(model, tmp_path / "model"), tmp_path / "out", 2, DATA)
    assert_same_logits(load(tmp_path / "out"), model, atol=1e-4)


@pytest.mark.parametrize("count", [2, 3])
def test_a_pruned_conversion_is_still_its_source(tmp_path, count):
    plain = source(dtype=torch.bfloat16)
    prune(saved(convert(plain), tmp_path / "model"), tmp_path / "out", count, DATA)
    assert torch.equal(logits(load(tmp_path / "out")), logits(plain))


@pytest.mark.parametrize("command", [("prune", "--hc-mult", 3), ("export",)])
def test_the_printed_losses_are_those_of_the_directories(tmp_path, capsys, command):
    model, out = saved(trained(dtype=torch.bfloat16), tmp_path / "model"), tmp_path / "out"
    (data := tmp_path / "data.json").write_text(json.dumps(DATA))
    start = (command[0], model, out, *command[1:], "--data", data, "--json", "--max-loss-increase")
    assert "Nothing was written" in mhc(capsys, *start, -1, status=2) and not out.exists()
    expected = {"loss_before": evaluate_model(model, DATA)["loss"]}
    assert mhc(capsys, *start, 1) == pytest.approx(
        expected | {"loss_after": evaluate_model(out, DATA)["loss"]}, abs=1e-5
    )
    assert "not an empty directory" in mhc(capsys, *start, 1, status=2)
    assert command[0] == "export" or inspect_model(out, DATA).summary["backward_gain"] == pytest.approx(1, abs=1e-6)


@pytest.mark.parametrize("family", ["llama", "mixtral", "gpt2"])
def test_a_new_conversion_exports_to_its_source(tmp_path, family):
    plain = save_source(tmp_path / "source", family, dtype=torch.bfloat16)
    convert_checkpoint(plain, tmp_path / "model")
    export(tmp_path / "model", out := tmp_path / "out", DATA)
    torch.testing.assert_close(
        *(load_file(directory / "model.safetensors") for directory in (out, plain)), atol=0, rtol=0
    )
    assert json.loads((out / "config.json").read_text()) == json.loads((plain / "config.json").read_text())
    assert not list(out.glob("*.py")) and (out / "LICENSE").is_file()


@pytest.mark.parametrize("family", FAMILIES.split())
def test_constant_write_gates_fold_exactly(tmp_path, family):
    model = convert(source(family))
    for hc in connections(model):
        hc.bias.data[4:8] = torch.randn(())
    export(saved(model, tmp_path / "model"), tmp_path / "out", DATA, max_loss_increase=1e-4)
    plain = load(tmp_path / "out")
    assert plain.config.model_type == family
    assert_same_logits(plain, model, atol=1e-4)


def test_an_export_keeps_more_than_dropping_the_connections(tmp_path, converted_directory):
    rows = [TEXT[start : start + 40] for start in range(400, 8000, 40)]
    finetune(converted_directory, rows, tmp_path / "tuned", method="connections", learning_rate=3e-3)
    losses, report = (
        export(tmp_path / "tuned", tmp_path / "out", DATA, max_loss_increase=9),
        inspect_model(tmp_path / "tuned", DATA),
    )
    assert losses["loss_before"] == pytest.approx(report.losses.loss)
    assert report.losses.loss_without_connections == pytest.approx(
        evaluate_model(converted_directory, DATA)["loss"], abs=1e-5
    )
    assert losses["loss_after"] < report.losses.loss_without_connections


def test_a_quantized_model_is_pruned_and_not_exported(tmp_path, quantizable):
    directory = saved(
        load(quantizable[1], quantization_config=BitsAndBytesConfig(load_in_4bit=True), device_map="cpu"),
        tmp_path / "model",
    )
    losses = prune(directory, tmp_path / "out", 2, DATA)
    assert evaluate_model(tmp_path / "out", DATA)["loss"] == pytest.approx(losses["loss_before"], abs=1e-3)
    with pytest.raises(ValueError, match="is quantized"):
        export(directory, tmp_path / "plain", DATA)


def test_an_adapter_is_merged_on_the_way(tmp_path, converted_directory):
    finetune(converted_directory, DATA, tmp_path / "adapter", learning_rate=1e-2)
    before = evaluate_model(tmp_path / "adapter", DATA)["loss"]
    for name, losses in (
        ("a", export(tmp_path / "adapter", tmp_path / "a", DATA)),
        ("b", prune(tmp_path / "adapter", tmp_path / "b", 2, DATA)),
    ):
        assert losses == pytest.approx(
            {"loss_before": before, "loss_after": evaluate_model(tmp_path / name, DATA)["loss"]}
        )
        assert all(path.is_file() for path in (tmp_path / name).iterdir())


@pytest.mark.parametrize("groups, verdict", [([0, 0, 0, 0], "extra streams don't"), (None, "don't earn their cost")])
def test_inspect_leads_with_what_the_connections_earn(tmp_path, groups, verdict):
    """Scored on its own greedy text, so that any change to the model raises the loss."""
    model = with_equal_streams(groups or [0, 1, 2, 3])
    for hc in connections(model):
        hc.bias.data[4:8] *= 8 if groups else 1e-3
    rows = [{"input_ids": ids} for ids in model.generate(torch.arange(5, 25)[:, None], max_new_tokens=20)]
    report = inspect_model(model, rows, make_tokenizer())
    assert str(report).startswith("Loss: ") and verdict in str(report).splitlines()[1]
    assert report.to_dict()["loss_with_one_stream"] == pytest.approx(report.to_dict()["loss"], abs=1e-3)


def test_bad_input_is_refused(tmp_path, source_directory, converted_directory):
    broken = trained()
    broken.lm_head.weight.data[0] = float("nan")
    assert not inspect_model(broken, DATA, make_tokenizer()).healthy
    for model, count, options, cause in [
        (converted_directory, 4, {}, "must be fewer"),
        (converted_directory, 1, {}, "mhc export"),
        (converted_directory, 2, {"max_loss_increase": float("nan")}, "must be a number"),
        (source_directory, 2, {}, "no hyper-connections"),
        (saved(tiny_native("deepseek_v4"), tmp_path / "native"), 2, {}, "mHC of its own"),
        (saved(broken, tmp_path / "broken"), 2, {}, "not finite"),
        (broken, 2, {}, "Save the model first"),
    ]:
        with pytest.raises((ValueError, FloatingPointError), match=cause):
            prune(model, tmp_path / "out", count, DATA, **options)
    assert not (tmp_path / "out").exists()
