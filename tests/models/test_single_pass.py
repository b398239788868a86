import json

import pytest
import torch
from helpers import IDS, assert_same_logits, disturb, logits, mhc, source
from oracle import BACKENDS, DEVICE, coefficients
from peft import PeftModel
from transformers import AutoConfig, AutoModelForCausalLM

from mhc_transformers import MHCConfig, MHCForCausalLM, add_lora, convert, inspect_model

each_backend = pytest.mark.parametrize("backend", BACKENDS)


def trained(family="llama", backend="torch", **fields):
    return disturb(convert(source(family, **fields), hc_single_pass=True, hc_backend=backend)).to(DEVICE)


@pytest.mark.parametrize(
    "family, mixing",
    [("llama", mixing) for mixing in ("birkhoff", "sinkhorn", "identity")]
    + [(family, "birkhoff") for family in ("cohere", "gpt2", "mamba", "gemma4_text", "mixtral")],
)
def test_conversion_is_bit_exact(family, mixing):
    plain = source(family, dtype=torch.bfloat16)
    assert torch.equal(logits(convert(plain, hc_single_pass=True, hc_mixing=mixing)), logits(plain))


@each_backend
def test_a_model_follows_the_equations(backend):
    """With MLPs alone, so that the oracle needs no attention."""
    model = trained(backend=backend)
    for layer in model.model.layers:
        layer.self_attn.o_proj.weight.data.zero_()
    x = model.model.embed_tokens(IDS.to(DEVICE))[..., None, :].expand(-1, -1, 4, -1)
    earlier = torch.eye(4, device=DEVICE)[0]
    for layer in model.model.layers:
        for hc, block in (
            (layer.attn_hc, torch.zeros_like),
            (layer.ffn_hc, torch.nn.Sequential(layer.post_attention_layernorm, layer.mlp)),
        ):
            pre, post, res = coefficients(x, hc)
            x, earlier = res @ x + post[..., None] * block((earlier[..., None] * x).sum(-2))[..., None, :], pre
    expected = model.lm_head(model.model.norm((earlier[..., None] * x).sum(-2)))
    torch.testing.assert_close(logits(model), expected.cpu(), atol=2e-5, rtol=0)


def gradients(model, **options):
    out = model.train()(IDS.to(DEVICE), labels=IDS.to(DEVICE), use_cache=False, **options)
    assert not options or {state.shape for state in out.hidden_states} == {(2, 9, 32)}
    out.loss.backward()
    return [p.grad for p in model.parameters()]


@each_backend
@pytest.mark.parametrize("route", ["checkpoint", "reentrant", "hook", "recorded"])
def test_every_route_between_layers_carries_the_pre(backend, route):
    model = trained(backend=backend, num_hidden_layers=3)
    if route == "hook":
        model.model.layers[1].register_forward_hook(lambda *_: None)
    elif route != "recorded":
        model.gradient_checkpointing_enable({"use_reentrant": route == "reentrant"})
    found = gradients(model, **{"output_hidden_states": True} if route == "recorded" else {})
    torch.testing.assert_close(found, gradients(trained(num_hidden_layers=3)), atol=1e-5, rtol=1e-4)


@each_backend
def test_compiles_without_a_break(backend):
    model = trained(backend=backend)
    model.config.hc_sinkhorn_iters = 2
    expected = [grad.clone() for grad in gradients(model)]
    model.zero_grad()
    model.forward = torch.compile(model.forward, backend="aot_eager", fullgraph=True)
    torch.testing.assert_close(gradients(model), expected, atol=1e-5, rtol=1e-4)


def test_it_is_saved_as_format_3(tmp_path, capsys, source_directory, converted_directory):
    mhc(capsys, "convert", source_directory, tmp_path / "model", "--hc-single-pass")
    MHCConfig(source().config, hc_single_pass=True).save_pretrained(tmp_path / "new")
    for name in ("model", "new"):
        assert json.loads((tmp_path / name / "config.json").read_text())["hc_format_version"] == 3
        assert MHCForCausalLM(AutoConfig.from_pretrained(tmp_path / name)).config.hc_single_pass
    assert "hc_single_pass" not in (converted_directory / "config.json").read_text()
    adapter = disturb(add_lora(AutoModelForCausalLM.from_pretrained(tmp_path / "model")))
    adapter.save_pretrained(tmp_path / "adapter")
    assert_same_logits(AutoModelForCausalLM.from_pretrained(tmp_path / "adapter"), adapter)
    assert inspect_model(tmp_path / "adapter", ["Some text."]).summary["parted"] > 0.01
    with pytest.raises(ValueError, match="single_pass"):
        PeftModel.from_pretrained(AutoModelForCausalLM.from_pretrained(converted_directory), tmp_path / "adapter")


def test_the_setting_cannot_be_edited(converted_directory):
    with pytest.raises(ValueError, match="can't change"):
        AutoModelForCausalLM.from_pretrained(converted_directory, hc_single_pass=True)
    with pytest.raises(ValueError, match="format version 1 doesn't have"):
        MHCConfig.from_dict(json.loads((converted_directory / "config.json").read_text()) | {"hc_single_pass": True})
    with pytest.raises(ValueError, match="True or False"):
        MHCConfig(source().config, hc_single_pass="yes")
