"""`hc_stream_dtype`: streams in another dtype than the model's."""

import json

import helpers
import pytest
import torch
from helpers import disturb, logits, source
from oracle import BACKENDS, DEVICE, error
from transformers import AutoConfig, AutoModel, AutoModelForCausalLM

from mhc_transformers import MHCConfig, convert, pipeline_stages

IDS = helpers.IDS[:1, :3].to(DEVICE)


def create_model(family="llama", dtype=torch.float32, **settings):
    return disturb(convert(source(family, dtype=dtype), hc_sinkhorn_iters=3, **settings)).to(DEVICE)


@pytest.mark.parametrize("backend", BACKENDS)
@pytest.mark.parametrize(
    "family, dtype, stream_dtype, is_autocast, input_dtype",
    [
        ("llama", torch.float32, "bfloat16", True, torch.bfloat16),
        ("gemma", torch.float32, "bfloat16", False, torch.float32),
        ("gpt_neox", torch.float32, "float16", False, torch.float32),
        ("llama", torch.bfloat16, "float32", False, torch.bfloat16),
    ],
)
def test_only_the_streams_change_dtype(backend, family, dtype, stream_dtype, is_autocast, input_dtype):
    model, seen = create_model(family, dtype, hc_backend=backend, hc_stream_dtype=stream_dtype).train(), set()
    for module in helpers.connections(model):
        module.register_forward_hook(lambda _, args, out: seen.add((out[0].dtype, out[1].dtype)))
    results = []
    for model.config.hc_stream_dtype in ("auto", stream_dtype):
        seen.clear()
        torch.manual_seed(0)
        with torch.autocast(DEVICE, torch.bfloat16, enabled=is_autocast):
            output = model(IDS, labels=IDS, output_hidden_states=not is_autocast)
        gradients = torch.autograd.grad(output.loss, list(model.parameters()))
        results.append((output.logits, torch.cat([gradient.double().flatten() for gradient in gradients])))
    assert seen == {(input_dtype, getattr(torch, stream_dtype))}
    assert is_autocast or {state.dtype for state in output.hidden_states} == {dtype}
    assert all(0 < error(found, expected.double()) < 0.05 for expected, found in zip(*results, strict=True))


def test_pipeline_stages_pass_the_streams_in_their_dtype():
    model = create_model(hc_stream_dtype="bfloat16", hc_backend="torch").eval()
    first, last = pipeline_stages(model, 2)
    assert first(IDS).dtype == torch.bfloat16
    torch.testing.assert_close(last(first(IDS)), model(IDS).logits)


@pytest.mark.parametrize(
    "family, settings, version", [("llama", {}, 1), ("gpt2", {}, 2), ("llama", {"hc_single_pass": True}, 3)]
)
def test_only_a_model_with_the_setting_is_saved_as_format_4(tmp_path, family, settings, version):
    model = create_model(family, hc_stream_dtype="bfloat16", hc_backend="torch", **settings)
    model.save_pretrained(tmp_path / "narrow")
    saved = json.loads((tmp_path / "narrow/config.json").read_text())
    assert (saved["hc_format_version"], saved["hc_stream_dtype"]) == (4, "bfloat16")
    loaded = AutoModelForCausalLM.from_pretrained(tmp_path / "narrow", hc_backend="torch").to(DEVICE)
    assert torch.equal(logits(loaded), logits(model))
    assert not any(AutoModel.from_pretrained(tmp_path / "narrow", output_loading_info=True)[1]["missing_keys"])

    AutoModelForCausalLM.from_pretrained(tmp_path / "narrow", hc_stream_dtype="auto").save_pretrained(tmp_path / "auto")
    saved = json.loads((tmp_path / "auto/config.json").read_text())
    assert saved["hc_format_version"] == version and "hc_stream_dtype" not in saved


def test_a_config_without_a_model_keeps_the_setting(tmp_path):
    MHCConfig(source("gpt2").config, hc_stream_dtype="float16").save_pretrained(tmp_path)
    model = AutoModelForCausalLM.from_config(AutoConfig.from_pretrained(tmp_path))
    assert model.config.hc_stream_dtype == "float16" and logits(model).isfinite().all()


@pytest.mark.parametrize("value", ["float64", torch.bfloat16, None])
def test_an_unknown_dtype_is_refused(value):
    with pytest.raises(ValueError, match="hc_stream_dtype must be one of auto, bfloat16, float16, float32, not"):
        convert(source(), hc_stream_dtype=value)
