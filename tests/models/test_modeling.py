import copy
import pickle

import pytest
import torch
from helpers import IDS, assert_same_logits, connections, logits, source, trained
from oracle import coefficients
from transformers import LlamaConfig

from benchmarks.tiny import tiny_config
from mhc_transformers import HyperConnection, MHCConfig, MHCForCausalLM, MHCModel, convert


@pytest.mark.parametrize("mixing", ["birkhoff", "sinkhorn", "identity", "unconstrained"])
@pytest.mark.parametrize("n", [2, 3, 16])
def test_conversion_is_exact_for_every_setting(mixing, n):
    plain = source(dtype=torch.bfloat16)
    assert torch.equal(logits(convert(plain, hc_mult=n, hc_mixing=mixing)), logits(plain))


def test_trained_model_computes_the_papers_equations():
    model = trained("gemma2")
    backbone = model.model
    with torch.no_grad():
        h = backbone.embed_tokens(IDS[:, :4])
        rope = backbone.rotary_emb(h, torch.arange(4)[None])
        mask = torch.full((4, 4), -torch.inf).triu(1)[None, None]
        x = h[:, :, None].repeat(1, 1, 4, 1)
        for layer in backbone.layers:
            pre, post, res = coefficients(x, layer.attn_hc)
            y, _ = layer.self_attn(layer.input_layernorm((pre[..., None] * x).sum(2)), rope, mask)
            x = res @ x + post[..., None] * layer.post_attention_layernorm(y)[:, :, None]
            pre, post, res = coefficients(x, layer.ffn_hc)
            y = layer.mlp(layer.pre_feedforward_layernorm((pre[..., None] * x).sum(2)))
            x = res @ x + post[..., None] * layer.post_feedforward_layernorm(y)[:, :, None]
        torch.testing.assert_close(backbone(IDS[:, :4]).last_hidden_state, backbone.norm(x.mean(2)))


def test_first_values_follow_the_design():
    model = MHCForCausalLM(MHCConfig(text_config=tiny_config("llama")))
    for k, connection in enumerate(connections(model)):
        pre = torch.full((4,), 0.1)
        pre[k % 4] = 0.7
        torch.testing.assert_close(connection.bias[:4].sigmoid(), pre)
        assert connection.bias[4:].tolist() == [0] * 4 + (4 * torch.eye(4)).flatten().tolist()
        assert connection.weight.shape == (24, 128) and not connection.weight.any()
        assert connection.scale.eq(0.01).all()
    assert isinstance(model, MHCForCausalLM) and model.config.model_type == "mhc"


def test_attentions_and_router_logits_are_recorded():
    plain = source("mixtral")
    model = convert(plain)
    for m in (plain, model):
        m.set_attn_implementation("eager")
    found, expected = (m(IDS, labels=IDS, output_attentions=True, output_router_logits=True) for m in (model, plain))
    torch.testing.assert_close(found.attentions, expected.attentions)
    torch.testing.assert_close(found.aux_loss, expected.aux_loss)


def test_pruned_layers_still_collapse():
    plain = source(num_hidden_layers=3)
    model = convert(plain)
    for m in (plain, model):
        del m.model.layers[-1]
    assert_same_logits(model, plain)


@pytest.mark.parametrize("clone", [copy.deepcopy, lambda model: pickle.loads(pickle.dumps(model))])
def test_copies(clone):
    model = trained()
    copied = clone(model)
    assert torch.equal(logits(copied), logits(model))
    assert copied.model.hc_config is copied.config and copied.model.config is copied.config.text_config


def test_casting_the_model_leaves_connections_float32():
    model = trained()
    before = model.model.layers[0].attn_hc.bias.clone()
    model.to(torch.bfloat16).half()
    assert model.dtype == torch.float16
    assert torch.equal(model.model.layers[0].attn_hc.bias, before)


@pytest.mark.parametrize("name", ["weight", "bias", "scale"])
def test_a_connection_refuses_sixteen_bit_parameters(name):
    model = trained()
    parameter = getattr(connections(model)[1], name)
    parameter.data = parameter.data.bfloat16()  # as DeepSpeed casts them
    with pytest.raises(TypeError, match="cast to torch.bfloat16"):
        model(IDS)


def test_native_overrides_survive():
    plain = source("phi3")
    model = convert(plain)
    assert type(model).prepare_inputs_for_generation is type(plain).prepare_inputs_for_generation
    assert model._tp_plan == plain._tp_plan


def test_resize_token_embeddings(tmp_path):
    model = trained(tie_word_embeddings=True)
    model.resize_token_embeddings(120)
    model.save_pretrained(tmp_path)
    again = MHCForCausalLM.from_pretrained(tmp_path)
    assert again.config.vocab_size == again.config.text_config.vocab_size == 120
    assert torch.equal(logits(again), logits(model))


def test_backend_is_a_run_time_choice():
    model = convert(source(), hc_mixing="unconstrained")
    model.config.hc_backend = "triton"
    with pytest.raises(RuntimeError, match="can't run"):
        model(IDS)


@pytest.mark.parametrize(
    "field, value",
    [("hc_mult", 1), ("hc_mult", 17), ("hc_mult", 4.0), ("hc_sinkhorn_iters", 0), ("hc_sinkhorn_iters", 10**6)]
    + [("hc_mixing", "Birkhoff"), ("hc_backend", "cuda"), ("hc_mul", 4)],
)
def test_bad_settings_are_named(field, value):
    with pytest.raises(ValueError, match=field):
        MHCConfig(text_config=LlamaConfig(), **{field: value})
    with pytest.raises(ValueError, match=field):
        setattr(MHCConfig(text_config=LlamaConfig()), field, value)


def test_config_has_no_default_backbone():
    with pytest.raises(ValueError, match="needs a backbone"):
        MHCConfig()
    with pytest.raises(ValueError, match="needs an MHCConfig"):
        MHCModel(LlamaConfig())


def test_config_forwards_the_backbones_fields():
    backbone = LlamaConfig(pad_token_id=0)
    config = MHCConfig(text_config=backbone, use_cache=False)
    config.pad_token_id = 7
    assert (config.text_config.pad_token_id, config.text_config.use_cache, config.hidden_size) == (7, False, 4096)
    assert (backbone.pad_token_id, backbone.use_cache) == (0, True)
    assert "pad_token_id" not in config.to_dict()


def test_misused_connection_says_what_is_wrong():
    connection, x = HyperConnection(8, 0), torch.randn(3, 4, 8)
    with pytest.raises(ValueError, match="expand_streams"):
        connection(x[:, 0])
    h, opened = connection(x)
    with pytest.raises(ValueError, match="output first"):
        opened.tensor()
    with pytest.raises(ValueError, match="can't be added"):
        opened + h[:1]
    with pytest.raises(ValueError, match="none is due"):
        opened + h + h
