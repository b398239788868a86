"""Every command on one model type of each kind. `make test-families` runs these on every type."""

import copy
import json
import re
from contextlib import contextmanager
from unittest import mock

import pytest
import torch
from helpers import TEXT, make_tokenizer
from safetensors.torch import load_file, save_file
from torch.nn.modules.module import register_module_forward_hook
from torch.optim.optimizer import register_optimizer_step_pre_hook
from transformers import CONFIG_MAPPING, AutoModelForCausalLM, AutoModelForImageTextToText

from benchmarks.tiny import tiny_model
from mhc_transformers import convert_checkpoint, evaluate_model, export, finetune, merge, pretrain, prune
from mhc_transformers.checkpoints.loading import open_checkpoint
from mhc_transformers.checkpoints.source import get_conversion_renamings, rename_key
from mhc_transformers.modeling.native import has_native_mhc
from mhc_transformers.modeling.plan import UnsupportedModelError, is_connection
from mhc_transformers.training import jobs, routing, runs

ROWS = [TEXT[100 * index :][: 4 + 6 * index] for index in range(4)]
OPTIONS = {"eval_data": [TEXT[900:930]], "max_length": 32, "disable_tqdm": True}
OTHER_FILES = {"tokenizer.model": b"pieces", "notes/usage.txt": b"How to prompt it.", "LICENSE": b"The licence."}
OWN_FILES = ("config.json", "README.md", "model.safetensors")


def save_source(directory, model_type, dtype=torch.float32):
    """Save a tiny model without dropout, or skip the test if none of this type runs."""
    is_multimodal = "text_config" in CONFIG_MAPPING[model_type].sub_configs
    auto_class = AutoModelForImageTextToText if is_multimodal else AutoModelForCausalLM
    try:
        model = tiny_model(model_type, dtype, auto_class)
        model.save_pretrained(directory)
        text = (directory / "config.json").read_text()
        (directory / "config.json").write_text(re.sub(r'(drop\w*|jitter\w*)": [\d.]+', r'\1": 0.0', text))
        loaded, report = auto_class.from_pretrained(directory, output_loading_info=True)
        copy.deepcopy(loaded).save_pretrained(directory)  # with the tensors that the family keeps in float32
        ids = torch.arange(3, 9)[None]
        assert not report["missing_keys"] and loaded(ids, attention_mask=ids > 0).logits.isfinite().all()
    except Exception:
        pytest.skip("no tiny source runs")
    make_tokenizer().save_pretrained(directory)
    return directory


def convert_if_possible(source, output):
    try:
        convert_checkpoint(source, output)
    except UnsupportedModelError:
        return None
    return output


def read_inventory(directory):
    files = {str(path.relative_to(directory)): path.read_bytes() for path in directory.rglob("*") if path.is_file()}
    tensors = {name: (t.shape, t.dtype) for name, t in load_file(directory / "model.safetensors").items()}
    return {name: content for name, content in files.items() if name not in OWN_FILES}, tensors


def assert_carried_over(source, output):
    (files, tensors), (output_files, output_tensors) = read_inventory(source), read_inventory(output)
    config = json.loads((output / "config.json").read_text())
    if config["model_type"] == "mhc":
        files = {name: content for name, content in files.items() if f"mhc_source_{name}" not in output_files}
        mapping = get_conversion_renamings(open_checkpoint(output).config)
        tensors = {rename_key(name, mapping): value for name, value in tensors.items()}
        output_tensors = {name: value for name, value in output_tensors.items() if not is_connection(name)}
    else:
        assert config == json.loads((source / "config.json").read_text())
    assert output_tensors == tensors, output.name
    assert [name for name, content in files.items() if output_files.get(name) != content] == []
    assert load_file(output / "model.safetensors")["mtp.norm.weight"].tolist() == [1, 2]


@contextmanager
def interrupt_after_first_checkpoint():
    def save_and_interrupt(*args, save=runs.CheckpointManifestCallback.on_save, **kwargs):
        save(*args, **kwargs)
        raise KeyboardInterrupt

    with (
        mock.patch.object(runs.CheckpointManifestCallback, "on_save", save_and_interrupt),
        pytest.raises(KeyboardInterrupt),
    ):
        yield


@pytest.mark.families("gpt2", "mixtral", "qwen3_5", "llava", "deepseek_v4", "param2moe", "laguna", "mamba2")
def test_every_command_keeps_what_it_does_not_change(tmp_path, monkeypatch, model_type):
    monkeypatch.setattr(jobs, "DEFAULT_MAX_LOSS_INCREASE", 9)  # or noise could widen the output to float32
    source = save_source(tmp_path / "source", model_type, torch.bfloat16)
    tensors = load_file(source / "model.safetensors") | {"mtp.norm.weight": torch.tensor([1.0, 2.0])}
    save_file(tensors, source / "model.safetensors", {"format": "pt"})
    fields = json.loads((source / "config.json").read_text()) | {"publisher": "x", "transformers_version": "4.45.0"}
    (source / "config.json").write_text(json.dumps(fields))
    (source / "generation_config.json").write_text('{"eos_token_id": 2}')
    for name, content in OTHER_FILES.items():
        (source / name).parent.mkdir(exist_ok=True)
        (source / name).write_bytes(content)
    options = OPTIONS | {"max_steps": 1, "learning_rate": 3e-2}

    full = finetune(source, ROWS, tmp_path / "full", method="full", **options | {"learning_rate": 1e-2})["after"]
    assert evaluate_model(tmp_path / "full", OPTIONS["eval_data"])["loss"] == pytest.approx(full["loss"], abs=1e-4)
    outputs = ["full"]
    converted = convert_if_possible(source, tmp_path / "converted")
    adapted = finetune(converted or source, ROWS, tmp_path / "adapter", **options)["after"]
    merge(tmp_path / "adapter", tmp_path / "merged", dtype="float32")
    assert evaluate_model(tmp_path / "merged", OPTIONS["eval_data"])["loss"] == pytest.approx(adapted["loss"], abs=1e-3)
    merge(tmp_path / "adapter", tmp_path / "rounded")
    outputs += ["rounded"] * (json.loads((tmp_path / "rounded/config.json").read_text())["dtype"] == "bfloat16")
    if converted or has_native_mhc(open_checkpoint(source).config):
        finetune(converted or source, ROWS, tmp_path / "connections", method="connections", **options)
        outputs += ["connections"]
    if converted:
        prune(tmp_path / "connections", tmp_path / "pruned", 2, ROWS, max_loss_increase=9)
        export(tmp_path / "pruned", tmp_path / "exported", ROWS, max_loss_increase=9)
        outputs += ["converted", "pruned", "exported"]
    for name in outputs:
        assert_carried_over(source, tmp_path / name)


@pytest.mark.families("qwen3_5", "paligemma", "mbart", "mamba")
def test_accumulated_gradients_are_those_of_the_mean_token_loss(tmp_path, model_type):
    source = save_source(tmp_path / "source", model_type)
    directory = convert_if_possible(source, tmp_path / "converted") or source
    if directory == source and not has_native_mhc(open_checkpoint(source).config):
        pytest.skip("this type can't have connections")
    model, token_count = open_checkpoint(directory).load().train(), sum(map(len, ROWS))
    rows = [{"input_ids": make_tokenizer()(row + "</s>").input_ids} for row in ROWS]
    for ids in (torch.tensor([row["input_ids"]]) for row in rows):
        logits = model(input_ids=ids, attention_mask=torch.ones_like(ids), use_cache=False).logits[0, :-1]
        (torch.nn.functional.cross_entropy(logits, ids[0, 1:], reduction="sum") / token_count).backward()
    expected, norms = torch.nn.utils.get_total_norm([p.grad for p in model.parameters() if p.grad is not None]), []

    def record_norm(optimizer, *_):
        gradients = [p.grad for group in optimizer.param_groups for p in group["params"] if p.grad is not None]
        norms.append(torch.nn.utils.get_total_norm(gradients))

    options = OPTIONS | {"per_device_train_batch_size": 1, "gradient_accumulation_steps": 4, "max_grad_norm": 0}
    with register_optimizer_step_pre_hook(record_norm):
        finetune(directory, rows, tmp_path / "out", method="full", learning_rate=1e-3, **options)
    assert norms[0].item() == pytest.approx(expected.item(), rel=1e-3)


@pytest.mark.families("gpt2", "mixtral", "glm4_moe", "deepseek_v4", "deepseek_v32")
def test_pretraining_resumes_balances_and_names_what_it_does_not_train(tmp_path, capsys, model_type):
    if "text_config" in CONFIG_MAPPING[model_type].sub_configs:
        pytest.skip("pretrain takes text models")
    source = save_source(tmp_path / "source", model_type)
    options = OPTIONS | {"per_device_train_batch_size": 2, "warmup_steps": 1, "save_steps": 1, "weight_decay": 0.0}
    options |= {"eval_steps": 9, "plain": not has_native_mhc(open_checkpoint(source).config)}
    if convert_if_possible(source, tmp_path / "converted"):
        options["plain"] = False
    balancing_losses, models, with_gradient = [], [], set()

    def record_outputs(module, args, output):
        if module.training and hasattr(output, "logits"):
            models.append(module)
            balancing_losses.extend(filter(torch.is_tensor, [output.get("aux_loss")]))

    def record_gradients(*_):
        with_gradient.update(p for p in models[-1].parameters() if p.grad is not None and p.grad.any())

    with register_module_forward_hook(record_outputs), register_optimizer_step_pre_hook(record_gradients):
        pretrain(source, [TEXT[:800]], tmp_path / "whole", 3 * 64, **options)
    printed = capsys.readouterr().err
    with interrupt_after_first_checkpoint():
        pretrain(source, [TEXT[:800]], tmp_path / "resumed", 3 * 64, **options)
    pretrain(source, [TEXT[:800]], tmp_path / "resumed", 3 * 64, **options)
    weights = [load_file(tmp_path / name / "model.safetensors") for name in ("whole", "resumed")]
    torch.testing.assert_close(*weights, atol=0, rtol=0)

    model = models[-1]
    named = re.search(r"get no gradient, so they are not trained: (.*)\.\n", printed)
    unchanged = [name for name, p in model.named_parameters() if p.requires_grad and p not in with_gradient]
    pattern = named[1].replace(", ", "|") if named else "(?!)"
    assert [name for name in unchanged if not re.match(pattern, name) and not is_connection(name)] == []
    biases = [getattr(*owner) for owner in routing.find_selection_biases(model).values()]
    assert all(bias.any() for bias in biases)
    has_learned_routing = any("experts" in name for name in model.state_dict()) and "hash_moe" not in str(model.config)
    assert not has_learned_routing or biases or balancing_losses or "is not balanced" in printed
