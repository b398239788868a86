"""FSDP2's groups, and building a model that no process holds whole."""

import pytest
import torch
from helpers import ROOT, source, torchrun, trained
from torch.distributed.fsdp import MixedPrecisionPolicy, fully_shard
from transformers import AutoModelForCausalLM, set_seed

from benchmarks.scaling import create_fake_mesh, trace_fsdp_step
from benchmarks.tiny import tiny_config, tiny_native
from mhc_transformers import apply_kernels, convert
from mhc_transformers.integrations import fsdp
from mhc_transformers.integrations.accelerate import create_wrap_policy
from mhc_transformers.training.deferred import DeferredWeights
from mhc_transformers.training.initialization import scale_embeddings


@pytest.mark.parametrize("settings", [{"hc_backend": "torch"}, {"hc_backend": "triton"}, {"hc_kind": "attention"}])
def test_the_collectives_are_the_sources_in_its_order(settings):
    expected = trace_fsdp_step(source(num_hidden_layers=3))
    assert expected.count("reduce-scatter") == 4
    assert trace_fsdp_step(convert(source(num_hidden_layers=3), **settings)) == expected


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_connections_get_their_own_groups_only_beside_trained_16_bit_weights(dtype):
    model = convert(source(dtype=dtype), hc_kind="gated")
    is_group = create_wrap_policy(lambda *_: None, None, model)
    assert bool(is_group and is_group(model.model.output_hc)) == (dtype == torch.bfloat16)
    assert ("model.layers.*.attn_hc" in model._fsdp_plan) == (dtype == torch.bfloat16)


def test_a_users_own_override_still_applies():
    layer = trained().model.layers[0]
    kept = layer.input_layernorm.weight
    policy = MixedPrecisionPolicy(torch.bfloat16, param_dtype_override_fn=lambda p: p.dtype if p is kept else None)
    with create_fake_mesh(2) as mesh:
        fully_shard(layer, mesh=mesh, mp_policy=policy).unshard()
    wide = {name.partition(".")[0] for name, p in layer.named_parameters() if p.dtype == torch.float32}
    assert wide == {"attn_hc", "ffn_hc", "input_layernorm"}


def test_a_native_model_that_was_sharded_without_the_patch_is_refused(monkeypatch):
    monkeypatch.setattr(fsdp, "exempt_connections", lambda policy, _: policy)
    with create_fake_mesh(2) as mesh, pytest.raises(ValueError, match="would gather .* in torch.bfloat16"):
        apply_kernels(
            fully_shard(tiny_native("deepseek_v4"), mesh=mesh, mp_policy=MixedPrecisionPolicy(torch.bfloat16))
        )


@pytest.mark.families("llama", "gpt2", "mamba2", "qwen3_moe", "deepseek_v4", "modernbert-decoder")
def test_deferred_weights_are_those_of_a_whole_model(model_type):
    def build_model():
        set_seed(0)
        return AutoModelForCausalLM.from_config(tiny_config(model_type))

    try:
        source(model_type, num_hidden_layers=4)
        scale_embeddings(expected := build_model(), None)
    except Exception:
        pytest.skip("it has no tiny causal model")
    random_state = torch.get_rng_state()
    with DeferredWeights() as deferred:
        with deferred.defer_new_matrices():
            model = build_model()
        scale_embeddings(model, None)
    deferred.move_to_meta(model)
    assert sum(p.numel() for p in model.parameters() if p.is_meta) > 0.8 * model.num_parameters()
    deferred.materialize_matrices()
    torch.testing.assert_close(model.state_dict(), expected.state_dict(), atol=0, rtol=0)
    assert torch.equal(torch.get_rng_state(), random_state) and model.num_parameters() == expected.num_parameters()


def test_a_write_that_cannot_be_recorded_is_refused():
    with DeferredWeights() as deferred, deferred.defer_new_matrices(), pytest.raises(NotImplementedError, match="eye"):
        torch.nn.init.eye_(torch.nn.Linear(2, 2).weight)


@pytest.mark.slow
def test_context_parallelism_and_transformers_own_fsdp2(tmp_path):
    trained().save_pretrained(tmp_path / "converted")
    tiny_native("deepseek_v4").save_pretrained(tmp_path / "native")
    jobs = ROOT / "tests/training"
    printed = torchrun(2, jobs / "fsdp_on_cpu.py", jobs / "context_parallel_job.py", tmp_path).stdout
    assert "context parallelism matches" in printed
