"""What Transformers leaves to the trainer: routing, isolation of packed rows, and which optimizer a parameter gets."""

import pytest
import torch
from helpers import TEXT, make_trainer, save_source, source
from transformers import AutoModelForCausalLM, AutoModelForTokenClassification

from mhc_transformers import MHCTrainer, add_lora, convert, finetune, pretrain
from mhc_transformers.training import optimizers, routing

OPTIONS = {"max_length": 16, "per_device_train_batch_size": 4, "warmup_steps": 1, "eval_data": [TEXT[900:930]]}


@pytest.mark.parametrize("expert_count, top_k", [(8, 2), (7, 3), (4, 4)])
def test_a_hash_table_has_distinct_experts_in_equal_shares(expert_count, top_k):
    model = source("deepseek_v4", n_routed_experts=expert_count, num_experts_per_tok=top_k, vocab_size=999)
    routing.fill_hash_tables(model, 0)
    first, second = (layer.mlp.gate.tid2eid for layer in model.model.layers)
    assert all(len(set(row)) == top_k for row in first.tolist()) and not torch.equal(first, second)
    assert first.flatten().bincount().tolist() == pytest.approx([999 * top_k / expert_count] * expert_count, rel=0.05)


def test_the_bias_moves_against_the_load_of_the_whole_step(tmp_path):
    config, loads = save_source(tmp_path / "config", "glm4_moe", n_routed_experts=8), torch.zeros(8)

    def record_routes(module, args):
        if module.training and type(module).__name__.endswith("Experts"):
            loads.add_(args[1].flatten().bincount(minlength=8))

    with torch.nn.modules.module.register_module_forward_pre_hook(record_routes):
        pretrain(config, [TEXT[:800]], tmp_path / "out", 1, gradient_accumulation_steps=2, **OPTIONS)
    bias = AutoModelForCausalLM.from_pretrained(tmp_path / "out").model.layers[1].mlp.gate.e_score_correction_bias
    assert loads.sum() == 2 * 4 * 16 * 2
    torch.testing.assert_close(bias, 1e-3 * (loads.mean() - loads).sign())


def test_packing_is_probed_beyond_the_compression_window(tmp_path):
    layers = {"layer_types": ["heavily_compressed_attention"] * 2, "max_position_embeddings": 512}
    model, rows = save_source(tmp_path / "model", "deepseek_v4", **layers), [TEXT[:20], TEXT[20:50]]
    with pytest.raises(ValueError, match="would see the row before"):
        finetune(model, rows, tmp_path / "long", packing=True, max_length=200)
    assert finetune(model, rows, tmp_path / "short", packing=True, max_length=100)["after"]["tokens"]


def list_muon_names(model, optimizer):
    names = {parameter: name for name, parameter in model.named_parameters()}
    return [names[parameter] for group in optimizer.param_groups if group["muon"] for parameter in group["params"]]


@pytest.mark.parametrize("has_adapter", [False, True])
def test_muon_leaves_every_head_to_adamw_unless_a_saved_state_has_it(tmp_path, monkeypatch, has_adapter):
    def train(step_count, resume=None):
        if has_adapter:
            model = add_lora(convert(source("gpt2", auto=AutoModelForTokenClassification, num_labels=99)))
        else:
            model = convert(source("biogpt", tie_word_embeddings=False))
        trainer = make_trainer(model, tmp_path, MHCTrainer, {"muon": True}, max_steps=step_count, save_strategy="steps")
        assert trainer.train(resume).global_step == step_count
        return [
            name for name in list_muon_names(model, trainer.optimizer) if "classifier" in name or "output_pro" in name
        ]

    with monkeypatch.context() as patch:
        patch.setattr(optimizers, "find_head_parameters", lambda model: set())
        head_names = train(1)
    assert len(head_names) == 1 and train(2, resume=True) == head_names and train(1) == []
