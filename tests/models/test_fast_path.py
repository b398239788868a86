"""An ordinary run launches two kernels for each sublayer, or one in decoding, with the norm and no extra store."""

from types import MethodType
from unittest import mock

import helpers
import pytest
import torch
from helpers import ROOT, logits, python, trained
from oracle import DEVICE, needs_triton
from torch import nn
from transformers.models.llama.modeling_llama import LlamaRMSNorm

from mhc_transformers import HyperConnection, convert
from mhc_transformers.kernels.norms import get_fusable_norm

pytestmark = needs_triton
IDS = helpers.IDS[:1, :3].to(DEVICE)
TWO_LAYERS = ["project", "read"] * 4 + ["project"]


def model_of(family="llama", **fields):
    return trained(family, "triton", **fields).to(DEVICE)


def input_norms(model):
    return [module for layer in model.model.layers for name, module in layer.named_children() if "norm" in name]


def called_norms(model, **options):
    """How many of the layers' norms a forward pass calls. A hook would itself stop them from being fused."""
    call = nn.Module.__call__
    with torch.no_grad(), mock.patch.object(nn.Module, "__call__", autospec=True, side_effect=call) as spy:
        model(IDS, **options)
    return len({each.args[0] for each in spy.call_args_list} & set(input_norms(model)))


def assert_fast(model, launches):
    launches.clear()
    assert called_norms(model) == 0
    assert launches == ["decode"] * 4 + ["project"]


@pytest.mark.parametrize("family", ["llama", "gemma", "gpt_oss", "llama4_text", "qwen3_moe", "helium"])
def test_every_kind_of_rms_norm_is_fused(launches, family):
    assert_fast(model_of(family), launches)
    torch.testing.assert_close(logits(model_of(family)), logits(trained(family, "torch")), atol=2e-4, rtol=0)


@pytest.mark.parametrize("name", ["olmo2.Olmo2RMSNorm", "deepseek_v4.DeepseekV4RMSNorm", "llama.LlamaRMSNorm"])
def test_float32_norm_weights_on_bfloat16_streams(monkeypatch, name):
    family, cls = name.split(".")
    norm = getattr(pytest.importorskip(f"transformers.models.{family}.modeling_{family}"), cls)(32, 1e-3).to(DEVICE)
    nn.init.normal_(norm.weight)
    x = 0.05 * torch.randn(3, 4, 32, device=DEVICE, dtype=torch.bfloat16)
    expected, _ = HyperConnection(32, 0, hc_backend="torch", device=DEVICE)(x, norm)
    monkeypatch.setattr(type(norm), "__call__", None)
    found, _ = HyperConnection(32, 0, hc_backend="triton", device=DEVICE)(x, norm)
    torch.testing.assert_close(found, expected, atol=0, rtol=2e-2)  # and in the dtype that the norm returns


def test_hub_kernels_bound_to_the_norms(launches):
    model = model_of()
    for norm in input_norms(model):  # as `kernels.kernelize` leaves them
        norm.forward, norm._kernel_repo = MethodType(lambda self, h: LlamaRMSNorm.forward(self, h), norm), object()
    assert_fast(model, launches)


def test_liger_bound_to_the_norms(launches):
    patch = pytest.importorskip("liger_kernel.transformers.monkey_patch")._patch_rms_norm_module
    model = model_of("gemma")
    expected = logits(model)
    for norm in input_norms(model):
        patch(norm, offset=1.0, casting_mode="gemma")
    assert_fast(model, launches)
    assert torch.equal(logits(model), expected)


@pytest.mark.parametrize("recorded", ["output_hidden_states", "output_router_logits"])
def test_after_a_call_that_recorded_outputs(launches, recorded):
    model = model_of("mixtral")
    assert called_norms(model, **{recorded: True}) == 0
    assert_fast(model, launches)


def test_checkpointing_stores_the_streams_no_more_often(launches):
    model = model_of().train()
    model.gradient_checkpointing_enable()
    model(IDS)
    assert launches == TWO_LAYERS


@pytest.mark.slow
@pytest.mark.parametrize("kind", ["paper", "single pass", "native"])
def test_fsdp_stores_the_streams_no_more_often(kind):
    environment = {"PYTHONPATH": f"{ROOT}:{ROOT / 'tests'}", "CUDA_VISIBLE_DEVICES": "", "TRITON_INTERPRET": "1"}
    assert python(ROOT / "tests/models/sharded_job.py", kind, **environment).stdout.endswith("same\n")


def test_a_patched_or_hooked_norm_is_called():
    model = model_of()
    patched, hooked, *_ = input_norms(model)
    patched.forward = MethodType(lambda self, h: 2 * LlamaRMSNorm.forward(self, h), patched)
    hooked.register_forward_hook(lambda *_: None)
    assert called_norms(model) == 2


@pytest.mark.parametrize(
    "forward",
    [
        lambda self, h: LlamaRMSNorm.forward(self, h - h.mean(-1, keepdim=True)),
        lambda self, h: LlamaRMSNorm.forward(self, h.clamp(-1000, 1000)),
        lambda self, h: self.weight * h / (h.square().mean(-1, keepdim=True).sqrt() + self.variance_epsilon),
        lambda self, h: (
            self.weight * torch.rms_norm(h.unflatten(-1, (2, 16)), [16], None, self.variance_epsilon).flatten(-2)
        ),
        lambda self, h: nn.functional.dropout(LlamaRMSNorm.forward(self, h), 0.1),
        lambda self, h, gate: LlamaRMSNorm.forward(self, h) * gate,
    ],
    ids=["centred", "clamped", "eps outside", "grouped", "random", "gated"],
)
def test_a_norm_that_only_looks_like_one_is_not_fused(forward):
    assert get_fusable_norm(type("Own", (LlamaRMSNorm,), {})(32), 32, torch.float32) is not None
    assert get_fusable_norm(type("Own", (LlamaRMSNorm,), {"forward": forward})(32), 32, torch.float32) is None


@pytest.mark.parametrize("single_pass", [False, True])
def test_a_checkpoint_repeats_its_reads_bit_for_bit_without_projecting(launches, single_pass):
    model = helpers.source(num_hidden_layers=4, dtype=torch.bfloat16)
    model = helpers.disturb(convert(model, hc_backend="triton", hc_single_pass=single_pass)).to(DEVICE).train()
    expected = torch.autograd.grad(model(IDS, labels=IDS).loss, list(model.parameters()))
    model.gradient_checkpointing_enable()
    loss = model(IDS, labels=IDS).loss
    launches.clear()
    torch.testing.assert_close(torch.autograd.grad(loss, list(model.parameters())), expected, atol=0, rtol=0)
    # Two layers rebuild their input. The last layer's first read and its closing write run in full.
    assert (launches.count("read"), launches.count("project")) == (8, 4 + 7 * single_pass)
