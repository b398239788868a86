import pytest
import torch
from helpers import assert_same_logits, connections, logits, losses, make_trainer, source
from peft import AutoPeftModelForCausalLM, LoraConfig, PeftModel, get_peft_model
from safetensors.torch import load_file
from transformers import AutoModelForCausalLM

from mhc_transformers import MHCTrainer, add_lora, convert, convert_checkpoint
from mhc_transformers.checkpoints.loading import create_quantization_config

load = AutoModelForCausalLM.from_pretrained


@pytest.fixture(scope="module")
def tuned(tmp_path_factory, converted_directory):
    directory, model = tmp_path_factory.mktemp("adapter"), add_lora(load(converted_directory))
    make_trainer(model, directory, MHCTrainer, gradient_checkpointing=True).train()
    model.save_pretrained(directory)
    return model, directory


def test_adapter_holds_the_connections(tuned, converted_directory):
    model, directory = tuned
    saved = load_file(directory / "adapter_model.safetensors")
    assert sum("_hc." in name for name in saved) == 12 and saved["base_model.model.model.layers.1.attn_hc.weight"].any()
    for reloaded in (
        PeftModel.from_pretrained(load(converted_directory), directory),
        AutoPeftModelForCausalLM.from_pretrained(directory),
        load(directory),
    ):
        assert_same_logits(reloaded, model)


def test_disable_and_merge(tmp_path, tuned, converted_directory, source_directory):
    model = PeftModel.from_pretrained(load(converted_directory), tuned[1])
    with model.disable_adapter():
        assert_same_logits(model, load(source_directory))
    model.merge_and_unload().save_pretrained(tmp_path)
    assert_same_logits(load(tmp_path), tuned[0])


def test_adapter_refuses_the_wrong_base(tuned, source_directory):
    with pytest.raises(ValueError, match="plain one"):
        PeftModel.from_pretrained(load(source_directory), tuned[1])
    with pytest.raises(ValueError, match="4-birkhoff-20.*4-sinkhorn-20"):
        PeftModel.from_pretrained(convert(source_directory, hc_mixing="sinkhorn"), tuned[1])


def test_model_converted_in_memory_does_not_name_its_source(source_directory):
    assert not add_lora(convert(source_directory)).peft_config["default"].base_model_name_or_path


@pytest.mark.parametrize(
    "family, targets", [("llama", None), ("mixtral", "all-linear"), ("qwen3_moe", ["q_proj", "down_proj"])]
)
def test_peft_treats_it_as_its_source(tmp_path, family, targets):
    plain, converted = (
        get_peft_model(m, LoraConfig(target_modules=targets, init_lora_weights=False))
        for m in (source(family), convert(source(family)))
    )
    names = [[name for name, p in m.named_parameters() if p.requires_grad] for m in (plain, converted)]
    assert names[0] == names[1] and (family == "llama" or any("experts" in name for name in names[1]))
    plain.save_pretrained(tmp_path)
    assert_same_logits(PeftModel.from_pretrained(convert(source(family)), tmp_path), plain, atol=1e-4)


def test_connections_unfrozen_by_hand_are_saved(tmp_path, converted_directory):
    model = get_peft_model(load(converted_directory), LoraConfig())
    for connection in connections(model):
        connection.requires_grad_(True)
    make_trainer(model, tmp_path, save_strategy="steps", save_steps=2).train()
    assert_same_logits(PeftModel.from_pretrained(load(converted_directory), tmp_path / "checkpoint-4"), model)


@pytest.mark.parametrize("kind", ["4bit", "8bit"])
def test_qlora(tmp_path, quantizable, kind):
    source_directory, converted_directory = quantizable
    options = {"quantization_config": create_quantization_config(kind), "device_map": "cpu", "dtype": torch.bfloat16}
    plain, model = load(source_directory, **options), load(converted_directory, **options)
    assert torch.equal(logits(model), logits(plain)) and torch.equal(
        logits(convert(source_directory, **options)), logits(plain)
    )
    assert "bitsandbytes" in type(model.model.layers[0].mlp.up_proj).__module__

    load(source_directory, **options).save_pretrained(tmp_path / "packed")
    convert_checkpoint(tmp_path / "packed", tmp_path / "converted")
    assert torch.equal(*(logits(load(tmp_path / name, device_map="cpu")) for name in ("packed", "converted")))

    trainer = make_trainer(add_lora(model), tmp_path, MHCTrainer, max_steps=12, learning_rate=1e-2)
    trainer.train()
    assert losses(trainer)[-1] < losses(trainer)[0] - 0.2
    assert {p.dtype for connection in connections(model) for p in connection.parameters()} == {torch.float32}
