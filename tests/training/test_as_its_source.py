"""Wherever a library goes by a class's name or a `model_type`, a converted model gets what its source gets."""

import types

import datasets
import peft
import pytest
import torch
from helpers import IDS, TEXT, assert_same_logits, connections, logits, make_trainer, python, source, trained
from transformers import AutoModel, AutoModelForCausalLM

from mhc_transformers import add_lora, convert
from mhc_transformers.integrations.patching import wrap_function

ARGUMENTS = [
    {"label_smoothing_factor": 0.1},
    {"label_smoothing_factor": 0.1, "gradient_accumulation_steps": 2},
    {"gradient_accumulation_steps": 4},
    {"gradient_checkpointing": True},
    {"neftune_noise_alpha": 5.0},
    {"bf16": True},
    {"train_sampling_strategy": "group_by_length"},
    {"average_tokens_across_devices": False, "include_num_input_tokens_seen": "all"},
    {"optim": "adafactor", "max_grad_norm": 0.0},
    {"remove_unused_columns": False, "label_names": ["labels"]},
    {"eval_on_start": True, "eval_strategy": "steps", "use_cache": True},
]


@pytest.mark.parametrize("fields", ARGUMENTS, ids=lambda fields: "-".join(fields))
@pytest.mark.parametrize("family, lora", [("llama", False), ("mixtral", True), ("gpt2", False)])
def test_first_loss_is_the_sources(tmp_path, family, lora, fields):
    plain, results = source(family), []
    for model in (convert(plain), plain):
        trainer = make_trainer(add_lora(model) if lora else model, tmp_path, max_steps=1, **fields)
        results.append(trainer.train().training_loss)
    assert results[0] == pytest.approx(results[1], rel=1e-3 if "bf16" in fields else 1e-5)


def test_trl_peft_config_trains_the_connections(tmp_path, converted_directory):
    trl = pytest.importorskip("trl")
    args = trl.SFTConfig(str(tmp_path), max_steps=2, use_cpu=True, bf16=False, save_strategy="no")
    data, adapter = datasets.Dataset.from_dict({"text": [TEXT[:40]] * 8}), peft.LoraConfig()
    trainer = trl.SFTTrainer(str(converted_directory), args, train_dataset=data, peft_config=adapter)
    trainer.train()
    trainer.save_model()
    assert sum(bool(c.weight.any()) for c in connections(peft.AutoPeftModelForCausalLM.from_pretrained(tmp_path))) >= 3
    assert adapter.modules_to_save is None


def test_liger_patches_what_it_patches_in_the_source(converted_directory):
    pytest.importorskip("liger_kernel")
    script = """
import sys, transformers, mhc_transformers
from transformers.integrations.liger import apply_liger_kernel
model = transformers.AutoModelForCausalLM.from_pretrained(sys.argv[1])
apply_liger_kernel(model, {})
layer = model.model.layers[0]
owners = [m.forward.__module__.partition(".")[0] for m in (model, layer.mlp, layer.input_layernorm)]
print(model.config.model_type, *owners)
"""
    assert python("-c", script, converted_directory).stdout.split()[-4:] == ["mhc", *["liger_kernel"] * 3]


@pytest.mark.parametrize("kind", [peft.PrefixTuningConfig, peft.PromptTuningConfig])
def test_prompt_learning(kind):
    results = []
    for model in (convert(source()), source()):
        torch.manual_seed(0)
        results.append(logits(peft.get_peft_model(model, kind(task_type="CAUSAL_LM", num_virtual_tokens=3))))
    torch.testing.assert_close(*results)


def test_a_merge_that_unties_the_embeddings_says_so(tmp_path):
    model = add_lora(convert(source(tie_word_embeddings=True)), modules_to_save=["embed_tokens", "lm_head"])
    model.get_output_embeddings().modules_to_save["default"].weight.data.mul_(2)
    expected = logits(model)
    model.merge_and_unload().save_pretrained(tmp_path)
    merged = AutoModelForCausalLM.from_pretrained(tmp_path)
    assert merged.config.tie_word_embeddings is False
    torch.testing.assert_close(logits(merged), expected)


def test_every_name_of_pefts_state_dict_holds_unfrozen_connections():
    import peft.functional

    model = peft.get_peft_model(trained(), peft.LoraConfig())
    for connection in connections(model):
        connection.requires_grad_(True)
    for module in (peft, peft.functional, peft.utils):
        assert sum("_hc." in name for name in module.get_peft_model_state_dict(model)) == 12


def test_a_batch_of_several_adapters_is_refused():
    with pytest.raises(ValueError, match="set_adapter"):
        add_lora(trained()).eval()(input_ids=IDS, adapter_names=["default", "__base__"])


def test_hotswapping_connections_is_refused(tmp_path):
    from peft.utils.hotswap import hotswap_adapter

    model = add_lora(trained())
    model.save_pretrained(tmp_path)
    with pytest.raises(ValueError, match="load_adapter"):
        hotswap_adapter(model, tmp_path, "default")


def test_lora_on_a_model_without_a_head(tmp_path, converted_directory):
    model = add_lora(AutoModel.from_pretrained(converted_directory), init_lora_weights=False)
    model.save_pretrained(tmp_path)
    again = peft.PeftModel.from_pretrained(AutoModel.from_pretrained(converted_directory), tmp_path)
    torch.testing.assert_close(again(IDS).last_hidden_state, model.eval()(IDS).last_hidden_state)


def test_a_layer_takes_its_sources_argument_names():
    from transformers import DynamicCache

    model, cache, h = convert(source()), DynamicCache(), torch.randn(1, 3, 32)
    model.model.layers[0](
        h, position_embeddings=model.model.rotary_emb(h, torch.arange(3)[None]), past_key_values=cache
    )
    assert cache.get_seq_length() == 3


def test_an_adapters_connections_follow_the_models_settings(tmp_path):
    model = add_lora(trained())
    before = logits(model)
    model.config.hc_sinkhorn_iters = 1
    assert not torch.allclose(logits(model), before)
    model.merge_and_unload().save_pretrained(tmp_path)
    assert_same_logits(AutoModelForCausalLM.from_pretrained(tmp_path), model)


def test_a_workaround_whose_target_is_gone_fails_loudly():
    with pytest.raises(ImportError, match="library.function"):
        wrap_function(types.ModuleType("library"), "function", print)
