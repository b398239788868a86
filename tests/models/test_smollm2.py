"""A real checkpoint, whose huge activation channels are harder than any random model's. Downloads 270 MB."""

import pytest
import torch
from helpers import TEXT
from oracle import DEVICE, needs_triton
from transformers import AutoModelForCausalLM, AutoTokenizer

from mhc_transformers import convert, convert_checkpoint

NAME = "HuggingFaceTB/SmolLM2-135M"


@torch.no_grad()
def logits(model, tokens=48):
    ids = AutoTokenizer.from_pretrained(NAME)(TEXT[:600], return_tensors="pt").input_ids[:, :tokens]
    return model(ids.to(model.device)).logits.float().cpu()


def test_bfloat16_is_bit_for_bit(tmp_path):
    convert_checkpoint(NAME, tmp_path)
    found, expected = (logits(AutoModelForCausalLM.from_pretrained(n, dtype=torch.bfloat16)) for n in (tmp_path, NAME))
    assert torch.equal(found, expected)
    card = (tmp_path / "README.md").read_text()
    assert f"base_model: {NAME}" in card and "license: apache-2.0" in card


def test_float32_is_within_a_thousandth():
    expected = logits(AutoModelForCausalLM.from_pretrained(NAME, dtype=torch.float32))
    assert (logits(convert(NAME, dtype=torch.float32)) - expected).abs().max() < 1e-3


@needs_triton
@pytest.mark.slow
def test_triton_rounds_each_sublayer_once():
    """Logits would compare two draws of rounding noise. So follow the plain residual through all 60 sublayers."""
    model, reads, outputs = convert(NAME, dtype=torch.bfloat16, hc_backend="triton").to(DEVICE), [], []
    backbone, norms = model.model, []
    backbone.embed_tokens.register_forward_hook(lambda module, args, out: outputs.append(out))
    backbone.norm.register_forward_pre_hook(lambda module, args: reads.append(args[0]))
    for layer in backbone.layers:
        norms += layer.input_layernorm, layer.post_attention_layernorm
        for connection, block in ((layer.attn_hc, layer.self_attn.o_proj), (layer.ffn_hc, layer.mlp)):
            connection.register_forward_hook(lambda module, args, out: reads.append(out[0]))
            block.register_forward_hook(lambda module, args, out: outputs.append(out))
    logits(model, 8)
    x = outputs[0]
    for norm, h, y in zip(norms, reads[:-1], outputs[1:], strict=True):
        exact = torch.rms_norm(x.double(), x.shape[-1:], norm.weight.double(), norm.variance_epsilon)
        torch.testing.assert_close(h.double(), exact, rtol=1.001 * 2**-8, atol=0)  # half a step of bfloat16
        x = x + y
    assert torch.equal(reads[-1], x)
