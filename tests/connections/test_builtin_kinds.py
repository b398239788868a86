"""What the gated, adaptive and attention kinds share, beyond the conformance suite."""

import copy
import json

import pytest
import torch
from helpers import IDS, TEXT, disturb, launch, logits, mhc, source
from torch.distributed.algorithms._checkpoint.checkpoint_wrapper import checkpoint_wrapper
from torch.testing import assert_close
from transformers import AutoModelForCausalLM, AutoModelForImageTextToText

from benchmarks.tiny import image_inputs, tiny_model
from mhc_transformers import convert
from mhc_transformers.modeling.plan import UnsupportedModelError

KINDS = ["gated", "adaptive", "attention"]
pytestmark = pytest.mark.parametrize("kind", KINDS)


def create_model(kind, family="llama", layer_count=3):
    settings = {"hc_sinkhorn_iters": 2} if kind == "adaptive" else {}
    return disturb(convert(source(family, num_hidden_layers=layer_count), hc_kind=kind, **settings))


def compute_gradients(model):
    torch.manual_seed(0)
    model.train().zero_grad()
    model(IDS, labels=IDS, use_cache=False).loss.backward()
    return [p.grad for p in model.parameters()]


@pytest.mark.families("gemma2", "gpt2", "cohere", "olmo2", "mamba", "gemma4_text", "mixtral", "opt", "qwen3_vl")
def test_every_family_that_mhc_converts_is_exact_in_bfloat16(kind, model_type):
    """The adaptive kind's router is perturbed, so that every count occurs."""
    try:
        is_multimodal = model_type not in {c.model_type for c in AutoModelForCausalLM._model_mapping}
        original = tiny_model(
            model_type, torch.bfloat16, [AutoModelForCausalLM, AutoModelForImageTextToText][is_multimodal]
        )
        inputs = (image_inputs(original) if is_multimodal else None) or {"input_ids": IDS}
        expected = original(**inputs).logits
        convert(original)
    except Exception as error:
        pytest.skip(f"mHC converts no tiny {model_type}: {error!r:.200}")
    model = convert(original, hc_kind=kind)
    for name, parameter in model.named_parameters():
        if "input_hc" in name:
            parameter.data.normal_()
    assert torch.equal(model(**inputs).logits, expected)


@pytest.mark.parametrize("arrangement", ["hook", "norm hook", "wrapper", "reentrant", "checkpointing"])
def test_hooks_wrappers_and_checkpoints_change_no_gradient(kind, arrangement):
    model = create_model(kind)
    expected, layers = compute_gradients(model), model.model.layers
    if arrangement.endswith("hook"):
        (layers[1] if arrangement == "hook" else layers[1].input_layernorm).register_forward_hook(lambda *_: None)
    elif arrangement == "wrapper":
        for index, layer in enumerate(layers):
            layers[index] = checkpoint_wrapper(layer)
    else:
        model.gradient_checkpointing_enable({"use_reentrant": arrangement == "reentrant"})
    assert all(grad is not None for grad in expected)
    assert_close(compute_gradients(model), expected, atol=2e-5, rtol=1e-3)


def test_layers_can_be_removed(kind):
    model = create_model(kind, layer_count=4)
    del model.model.layers[3], model.model.layers[0]
    model.config.num_hidden_layers = 2
    hooked = copy.deepcopy(model)
    hooked.model.layers[0].register_forward_hook(lambda *_: None)
    assert_close(*(each.eval()(IDS, use_cache=False).logits for each in (model, hooked)))


def test_offloading_gives_the_same_logits(tmp_path, kind):
    model = create_model(kind)
    model.save_pretrained(tmp_path / "model")
    options = {"device_map": "auto", "max_memory": {"cpu": 60_000}, "offload_folder": tmp_path / "offload"}
    offloaded = AutoModelForCausalLM.from_pretrained(tmp_path / "model", **options)
    assert "disk" in offloaded.hf_device_map.values()
    assert_close(logits(offloaded), logits(model))


def test_streams_of_another_dtype_leave_the_models_dtype(kind):
    model = create_model(kind)
    expected = logits(model)
    model.config.hc_stream_dtype = "float16"
    assert_close(logits(model), expected, atol=0.05, rtol=0)
    with torch.autocast("cpu", torch.bfloat16):
        assert all(grad.isfinite().all() for grad in compute_gradients(model))


def test_a_model_with_its_own_connections_is_refused(kind):
    with pytest.raises(UnsupportedModelError, match="of its own"):
        convert(source("deepseek_v4"), hc_kind=kind)


def test_the_commands(tmp_path, capsys, kind, source_directory, corpus):
    mhc(capsys, "convert", source_directory, tmp_path / "model", "--hc-kind", kind)
    assert json.loads((tmp_path / "model/config.json").read_text())["hc_format_version"] == 4
    data = ("--data", corpus, "--max-length=32")
    scores = mhc(
        capsys, "finetune", tmp_path / "model", *data, "--output", tmp_path / "adapter", "--max-steps=6", "--json"
    )
    assert scores["after"]["loss"] < scores["before"]["loss"]
    data = ("--data", sample := tmp_path / "sample.txt")
    sample.write_text(TEXT[:100])
    report = mhc(capsys, "inspect", tmp_path / "adapter", *data, "--json", "--html", tmp_path / "report.html")
    own_metric = {"gated": "read_gate", "adaptive": "mean_stream_count", "attention": "effective_sources"}[kind]
    assert report["status"] == "healthy" and report[own_metric] > 0
    assert "prune" not in mhc(capsys, "inspect", tmp_path / "adapter", *data)
    error = mhc(capsys, "prune", tmp_path / "adapter", tmp_path / "pruned", *data, "--hc-mult=2", status=2)
    assert "implement: it" in error and not (tmp_path / "pruned").exists()


@pytest.mark.slow
def test_fsdp2_with_checkpointing_trains_as_one_process(tmp_path, capsys, kind, source_directory, corpus):
    """Each process samples its own stream counts, so for the adaptive kind the losses are only near each other."""
    mhc(capsys, "convert", source_directory, converted := tmp_path / "converted", "--hc-kind", kind)
    (held_out := tmp_path / "held.txt").write_text(TEXT[12000:13000])
    command = ("finetune", converted, "--data", corpus, "--eval-data", held_out, "--max-length=32", "--max-steps=4")
    command += ("--method=full", "--learning-rate=3e-3", "--gradient-checkpointing", "--json")
    expected = mhc(capsys, *command, "--output", tmp_path / "alone", "--per-device-train-batch-size=8")
    printed = launch("fsdp2", "-m", "mhc_transformers", *command, "--output", tmp_path / "two").stdout
    tolerance = 1e-2 if kind == "adaptive" else 1e-4
    assert json.loads(printed.splitlines()[-1])["after"]["loss"] == pytest.approx(
        expected["after"]["loss"], rel=tolerance
    )
