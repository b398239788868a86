"""The gated kernels against the reference, in converted models, and in Qwen4 against Transformers' module."""

import copy

import pytest
import torch
from helpers import IDS, connections, disturb, source
from torch.testing import assert_close
from transformers import CONFIG_MAPPING, AutoModelForCausalLM

from benchmarks.tiny import tiny_model
from mhc_transformers import add_lora, apply_kernels, convert
from mhc_transformers.kernels import self_check
from mhc_transformers.kernels.gated import launch
from mhc_transformers.kernels.gated.self_check import Build, compute_results
from mhc_transformers.modeling.plan import UnsupportedModelError

DEVICE = torch.device("cuda" if torch.cuda.is_available() else "cpu")
FLOAT, HALF, BFLOAT = torch.float32, torch.float16, torch.bfloat16
QWEN4 = [name for name in ("qwen4_text", "qwen4_moe_text", "qwen4_exp_text") if name in CONFIG_MAPPING]
BUILDS = [
    Build(DEVICE, 4, 48, 6, FLOAT, False, (FLOAT,), True, FLOAT, FLOAT, False, True),
    Build(DEVICE, 3, 131, 141, FLOAT, True, (FLOAT, FLOAT), False, FLOAT, FLOAT, False, True),
    Build(DEVICE, 4, 256, 32, BFLOAT, False, (BFLOAT, BFLOAT), True, BFLOAT, BFLOAT, False, True),
    Build(DEVICE, 8, 16, 1, HALF, True, (), True, HALF, HALF, False, True),
    Build(DEVICE, 2, 64, 8, FLOAT, False, (BFLOAT,), True, FLOAT, BFLOAT, False, True),
    Build(DEVICE, 4, 72, 9, BFLOAT, False, (BFLOAT,), True, BFLOAT, FLOAT, True, False),
]


def run_training_step(model):
    ids = IDS.to(DEVICE)
    model.train().zero_grad()
    output = model(ids, labels=ids, use_cache=False)
    output.loss.backward()
    return {"logits": output.logits} | {name: p.grad for name, p in model.named_parameters() if p.grad is not None}


def create_converted(family="llama", **fields):
    return disturb(convert(source(family, **fields), hc_kind="gated", hc_backend="torch")).to(DEVICE)


@pytest.mark.parametrize("build", BUILDS, ids=lambda build: f"{build.n}x{build.channels}")
def test_outputs_and_gradients_match_the_reference_and_repeat(build, poisoned):
    expected, found = compute_results(build, True), compute_results(build, False)
    tolerance = {FLOAT: 1e-5, HALF: 4e-3, BFLOAT: 2e-2}[BFLOAT if BFLOAT in build.write_dtypes else build.dtype]
    assert found.keys() == expected.keys() and len(found) >= (7 if build.has_backward else 2)
    for name, value in expected.items():
        assert (found[name] - value).norm() <= tolerance * value.norm(), name
    assert_close(compute_results(build, False), found, atol=0, rtol=0)


@pytest.mark.parametrize("family, has_rms_norm", [("llama", True), ("gemma2", True), ("gpt_neox", False)])
def test_a_converted_model_is_the_same_on_both_backends(family, has_rms_norm, launches):
    model = create_converted(family)
    assert model.config.plans[0].rms_norm == has_rms_norm
    expected = run_training_step(model), model.generate(IDS.to(DEVICE), max_new_tokens=2, do_sample=False)
    model.config.hc_backend = "triton"
    found = run_training_step(model), model.generate(IDS.to(DEVICE), max_new_tokens=2, do_sample=False)
    assert_close(found, expected, atol=1e-4, rtol=1e-3)
    assert launches.count("gated_streams_backward") == len(connections(model))


@pytest.mark.parametrize("hooked_norm", [None, "input_layernorm", "post_attention_layernorm"])
def test_checkpointing_rebuilds_the_streams_also_around_a_norm_that_must_be_called(hooked_norm):
    model = create_converted(num_hidden_layers=4)
    expected = run_training_step(model)
    model.config.hc_backend = "triton"
    model.gradient_checkpointing_enable()
    if hooked_norm:
        getattr(model.model.layers[1], hooked_norm).register_forward_hook(lambda *_: None)
    assert_close(run_training_step(model), expected, atol=1e-4, rtol=1e-3)


def test_the_kernels_compile_into_one_graph():
    model = create_converted(num_hidden_layers=1)
    expected = run_training_step(model)
    model.config.hc_backend = "triton"
    torch.compiler.reset()
    model.compile(fullgraph=True, backend="aot_eager")
    assert_close(run_training_step(model), expected, atol=1e-4, rtol=1e-3)


def test_a_faulty_build_is_found_by_the_self_check(monkeypatch):
    model = create_converted(num_hidden_layers=1)
    run_backward = launch.GatedLauncher.run_backward
    monkeypatch.setattr(launch.GatedLauncher, "run_backward", lambda *args: [1.5 * t for t in run_backward(*args)])
    monkeypatch.setattr(self_check, "is_compiled", lambda: True)
    monkeypatch.setattr(self_check, "verdicts", {})
    monkeypatch.setattr("mhc_transformers.kernels.backends.GPUS", {DEVICE.type})
    expected = run_training_step(model)
    model.config.hc_backend = "auto"
    assert_close(run_training_step(model), expected, atol=1e-4, rtol=1e-3)
    model.config.hc_backend = "triton"
    with pytest.raises(RuntimeError, match="disagree with the PyTorch reference"):
        run_training_step(model)


@pytest.mark.parametrize("family", QWEN4)
def test_qwen4_has_the_same_logits_gradients_and_saves(tmp_path, family, launches):
    stock = tiny_model(family).to(DEVICE)
    model = apply_kernels(copy.deepcopy(stock), "triton")
    expected = run_training_step(stock)
    assert_close(run_training_step(model), expected, atol=1e-4, rtol=1e-3)
    assert launches.count("gated_streams_backward") == 7
    model.gradient_checkpointing_enable()
    assert_close(run_training_step(model), expected, atol=1e-4, rtol=1e-3)
    with torch.no_grad():
        outputs = [
            each.eval()(IDS.to(DEVICE), output_hidden_states=True, use_cache=False).hidden_states
            for each in (model, stock)
        ]
    assert_close(*outputs, atol=1e-4, rtol=1e-3)
    model.save_pretrained(tmp_path)
    loaded = AutoModelForCausalLM.from_pretrained(tmp_path).to(DEVICE)
    assert type(loaded) is type(stock)
    assert_close(loaded.state_dict(), stock.state_dict(), atol=0, rtol=0)


@pytest.mark.parametrize(
    "targets", [["input_mix_weight_up"], ["out_proj"], r".*1\.mlp_hyper_connection\.block_inject.*"]
)
def test_qwen4_keeps_the_adapters_on_its_gates(targets):
    stock = add_lora(tiny_model(QWEN4[0]), target_modules=targets, init_lora_weights=False).to(DEVICE)
    model = apply_kernels(copy.deepcopy(stock), "triton")
    model.gradient_checkpointing_enable()
    assert_close(run_training_step(model), run_training_step(stock), atol=1e-4, rtol=1e-3)


def test_qwen4_with_other_equations_is_refused(monkeypatch):
    model = tiny_model(QWEN4[0])
    monkeypatch.setattr(type(model.model.layers[0].attn_hyper_connection.hc_norm), "_norm", lambda self, x: x)
    with pytest.raises(UnsupportedModelError, match="doesn't compute the gates"):
        apply_kernels(model)
