"""What a run learns, what its directory holds, and whether that opens later."""

import json
import shutil
from datetime import datetime, timedelta

import numpy
import pytest
import torch
from helpers import CHAT_TEMPLATE, TEXT, make_tokenizer, mhc, save_source, say, source
from peft import PeftModel
from safetensors.torch import load_file
from transformers import AutoModelForCausalLM, AutoTokenizer

from mhc_transformers import add_lora, convert, convert_checkpoint, evaluate_model, finetune
from mhc_transformers.checkpoints.loading import Checkpoint
from mhc_transformers.data.batches import PackedDataset, collate_examples, collate_flat
from mhc_transformers.data.windows import read_windows
from mhc_transformers.training import runs
from mhc_transformers.training.checked import CheckedTrainer

LINES = [f"This is line {number}." for number in range(20)]
CHATS = [[say("user", f"{number}?"), say("assistant", "Yes")] for number in range(20)]


@pytest.fixture
def interrupted(monkeypatch):
    def run(*args, **options):
        mark = runs.CheckpointManifestCallback.on_save

        def stop(*given, **more):
            mark(*given, **more)
            raise KeyboardInterrupt

        with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
            patch.setattr(runs.CheckpointManifestCallback, "on_save", stop)
            finetune(*args, **options)

    return run


def test_a_run_of_one_step_learns_and_one_that_cannot_says_so(tmp_path, converted_directory):
    results = finetune(converted_directory, LINES[:4], tmp_path / "a")
    assert results["after"]["loss"] < results["before"]["loss"]
    with pytest.raises(FloatingPointError, match="changed nothing"):
        finetune(converted_directory, LINES[:4], tmp_path / "b", warmup_steps=5)
    assert not (tmp_path / "b" / "adapter_config.json").exists()


@pytest.mark.parametrize("method", ["lora", "full", "connections"])
def test_the_directory_is_fit_to_publish(tmp_path, method):
    save_source(tmp_path / "first-source")
    source(tie_word_embeddings=True).bfloat16().save_pretrained(tmp_path / "first-source")
    convert_checkpoint(tmp_path / "first-source", model := tmp_path / "converted")
    (model / "generation_config.json").write_text('{"temperature": 0.5, "eos_token_id": 2}')
    (data := tmp_path / "data.json").write_text(json.dumps(LINES))
    options = {"method": method, "eval_data": LINES[:3], "learning_rate": 1e-2, "save_steps": 1}
    after = finetune(model, f"{data.parent}/*.json", output := tmp_path / "out", **options)["after"]
    assert evaluate_model(output, LINES[:3]) == pytest.approx(after, rel=1e-4)
    assert all(path.is_file() for path in output.iterdir())
    leaks = [path.name for path in output.iterdir() if bytes(tmp_path) in path.read_bytes()]
    assert leaks == ["adapter_config.json"] * (method == "lora")
    assert "source_model: first-source" in (output / "README.md").read_text()
    assert (output / "LICENSE").read_text() == "The source's licence."
    for name in ["generation_config.json", *["config.json"] * (method != "lora")]:
        assert json.loads((output / name).read_text()) == json.loads((model / name).read_text())
    if method != "lora":
        kinds = [{n: t.dtype for n, t in load_file(f / "model.safetensors").items()} for f in (model, output)]
        assert kinds[0] == kinds[1]


@pytest.mark.parametrize(
    "method, tied, known",
    [("full", False, False), ("lora", False, False), ("lora", True, False), ("lora", False, True)],
)
def test_a_base_model_learns_to_stop_at_an_untrained_token(tmp_path, method, tied, known):
    tokenizer, plain = make_tokenizer(), source(vocab_size=100, tie_word_embeddings=tied, eos_token_id=2)
    tokenizer.add_tokens(["<end>"], special_tokens=True)
    tokenizer.chat_template = None
    plain.lm_head.weight.data[99] = 0
    plain.generation_config.eos_token_id = [2, 99] if known else 2
    convert(plain).save_pretrained(model := tmp_path / "base")
    tokenizer.save_pretrained(model)
    (template := tmp_path / "chat.jinja").write_text(CHAT_TEMPLATE.replace("</s>", "<end>"))
    finetune(model, CHATS, tmp_path / "out", method=method, chat_template=template, max_steps=60, learning_rate=1e-2)
    tokenizer = AutoTokenizer.from_pretrained(tmp_path / "out")
    prompt = tokenizer.apply_chat_template(CHATS[0][:1], add_generation_prompt=True, return_tensors="pt")
    tuned = [AutoModelForCausalLM.from_pretrained(tmp_path / "out")]
    if method == "lora":
        tuned.append(PeftModel.from_pretrained(AutoModelForCausalLM.from_pretrained(model), tmp_path / "out"))
    for network in tuned:
        reply = network.generate(**prompt, max_new_tokens=9)[0, prompt.input_ids.shape[1] :]
        assert tokenizer.decode(reply) == "Yes<end>" + "</s>" * (method == "lora" and not known)


def test_generation_stops_at_the_end_token_that_was_taught(tmp_path, converted_directory):
    model = shutil.copytree(converted_directory, tmp_path / "model")
    (model / "generation_config.json").write_text('{"eos_token_id": 3}')
    finetune(model, LINES, tmp_path / "out", method="full")
    assert AutoModelForCausalLM.from_pretrained(tmp_path / "out").generation_config.eos_token_id == [3, 2]


def test_an_adapter_knows_its_base_by_content(tmp_path, converted_directory):
    old, new = tmp_path / "old", tmp_path / "new"
    shutil.copytree(converted_directory, old / "models" / "base")
    finetune(old / "models" / "base", LINES, old / "runs" / "adapter", learning_rate=1e-2)
    expected = evaluate_model(old / "runs" / "adapter", LINES)
    adapter, base = old.rename(new) / "runs" / "adapter", new / "runs" / "renamed"
    assert evaluate_model(adapter, LINES) == expected
    (new / "models" / "base").rename(base)
    assert evaluate_model(adapter, LINES) == expected
    weights = bytearray((base / "model.safetensors").read_bytes())
    weights[len(weights) // 2] ^= 1
    (base / "model.safetensors").write_bytes(weights)
    with pytest.raises(ValueError, match="is gone.*--base"):
        evaluate_model(adapter, LINES)
    with pytest.raises(ValueError, match="other weights"):
        evaluate_model(adapter, LINES, base=base)
    assert evaluate_model(adapter, LINES, base=converted_directory) == expected


def test_an_adapter_that_grew_the_vocabulary(tmp_path, converted_directory):
    model, tokenizer = AutoModelForCausalLM.from_pretrained(converted_directory), make_tokenizer()
    tokenizer.add_tokens(["<mood>"])
    model.resize_token_embeddings(len(tokenizer))
    model = add_lora(model, modules_to_save=["embed_tokens", "lm_head"])
    for parameter in (p for p in model.parameters() if p.requires_grad):
        parameter.data += 0.1 * torch.randn_like(parameter)
    model.save_pretrained(tmp_path)
    tokenizer.save_pretrained(tmp_path)
    assert evaluate_model(tmp_path, ["a<mood>b"]) == pytest.approx(
        evaluate_model(model, ["a<mood>b"], tokenizer=tokenizer)
    )


def test_a_run_resumes_on_another_day_and_in_another_place(tmp_path, converted_directory, interrupted, monkeypatch):
    options = {"chat_template": "{{ strftime_now('%d %b') }}" + CHAT_TEMPLATE, "save_steps": 2}
    expected = finetune(converted_directory, CHATS, tmp_path / "whole", **options)
    interrupted(converted_directory, CHATS, tmp_path / "out", **options)
    tomorrow = type("Tomorrow", (datetime,), {"now": lambda: datetime.now() + timedelta(1)})
    monkeypatch.setattr(runs, "datetime", tomorrow)
    moved = shutil.copytree(converted_directory, tmp_path / "moved")
    assert finetune(moved, CHATS, tmp_path / "out", **options) == expected


@pytest.mark.parametrize("cause", ["optimizer.pt is missing or truncated", "no optimiser state"])
def test_a_resume_without_the_optimiser_is_refused(tmp_path, converted_directory, interrupted, cause):
    options = {"save_steps": 2, "save_only_model": "state" in cause}
    interrupted(converted_directory, LINES, tmp_path, **options)
    for path in tmp_path.glob("*/optimizer.pt"):
        path.write_bytes(path.read_bytes()[:99])
    with pytest.raises(ValueError, match=cause):
        finetune(converted_directory, LINES, tmp_path, **options)


def test_a_lower_rate_after_a_non_finite_loss_starts_afresh(tmp_path, converted_directory):
    options = {"method": "full", "save_steps": 1}
    with pytest.raises(FloatingPointError, match="lower learning rate"):
        finetune(converted_directory, LINES, tmp_path / "a", learning_rate=1e30, **options)
    assert (tmp_path / "a" / "checkpoint-1").exists()
    assert finetune(converted_directory, LINES, tmp_path / "a", **options) == finetune(
        converted_directory, LINES, tmp_path / "b", **options
    )


def test_the_balancing_loss_does_not_grow_with_accumulation(tmp_path, monkeypatch):
    model, norms, log = (
        save_source(tmp_path / "moe", "mixtral", output_router_logits=True, router_aux_loss_coef=9.0),
        [],
        CheckedTrainer.log,
    )
    monkeypatch.setattr(CheckedTrainer, "log", lambda self, logs, *rest: norms.append(logs) or log(self, logs, *rest))
    for steps in (1, 4):
        options = {"per_device_train_batch_size": 4 // steps, "gradient_accumulation_steps": steps, "logging_steps": 1}
        finetune(model, LINES[:1] * 4, tmp_path / str(steps), eval_data=LINES[1:], method="full", **options)
    one, four = ([logs["loss"], logs["grad_norm"]] for logs in norms if "grad_norm" in logs)
    assert one == pytest.approx(four, rel=1e-4) and one[0] > 9


@pytest.mark.parametrize("attention", ["sdpa", "eager"])
def test_packed_rows_give_the_loss_of_padded_ones(tmp_path, converted_directory, attention):
    model = AutoModelForCausalLM.from_pretrained(converted_directory, attn_implementation=attention)
    windows = read_windows(LINES, make_tokenizer(), 64)
    packs = list(PackedDataset(windows, windows.index["length"], 64))
    expected = model(**collate_examples(list(windows))).loss
    torch.testing.assert_close([model(**join(packs)).loss for join in (collate_examples, collate_flat)], [expected] * 2)
    results = finetune(converted_directory, LINES, tmp_path, packing=True, attn_implementation=attention)
    assert results["after"]["loss"] < results["before"]["loss"]


def test_packing_is_refused_where_rows_would_leak(tmp_path):
    with pytest.raises(ValueError, match="would see the row before"):
        finetune(save_source(tmp_path / "mamba", "mamba"), LINES, tmp_path / "out", packing=True)


def test_loaded_models(tmp_path, converted_directory):
    model = AutoModelForCausalLM.from_pretrained(converted_directory).train()
    assert evaluate_model(model, LINES) == evaluate_model(converted_directory, LINES)
    assert model.training and model.config.use_cache
    assert finetune(model, LINES, tmp_path / "a") == finetune(converted_directory, LINES, tmp_path / "b")
    assert evaluate_model(tmp_path / "a", LINES) == evaluate_model(tmp_path / "b", LINES)
    for given, options, cause in [
        (source(), {}, "needs its tokenizer"),
        (source(), {"tokenizer": make_tokenizer(), "quantize": "4bit"}, "loaded model"),
        (torch.nn.Linear(1, 1), {}, "not a Linear"),
    ]:
        with pytest.raises(ValueError, match=cause):
            evaluate_model(given, LINES, **options)


def test_eval_compares_any_number_of_models_in_pairs(tmp_path, capsys, source_directory, converted_directory):
    rows = [TEXT[start : start + 20] for start in range(1000, 1240, 20)]
    for name, part in (("a.json", rows[:5]), ("b.json", rows[5:])):
        (tmp_path / name).write_text(json.dumps(part))
    data = ("--data", tmp_path / "a.json", "--data", tmp_path / "b.json")
    lora = ("--lora-alpha", 4, "--lora-targets", "q_proj,v_proj", "--learning-rate", 0.01)
    mhc(capsys, "finetune", *data, converted_directory, "--output", tmp_path / "out", *lora)
    adapter = json.loads((tmp_path / "out" / "adapter_config.json").read_text())
    assert (adapter["lora_alpha"], sorted(adapter["target_modules"])) == (4, ["q_proj", "v_proj"])
    found = mhc(capsys, "eval", source_directory, converted_directory, tmp_path / "out", *data, "--json")
    ids = [make_tokenizer()(row + "</s>", return_tensors="pt").input_ids for row in rows]
    models = map(AutoModelForCausalLM.from_pretrained, (source_directory, tmp_path / "out"))
    before, after = (numpy.array([model(row, labels=row).loss.item() for row in ids]) for model in models)
    assert found["standard_error"] == pytest.approx(before.std(ddof=1) / 12**0.5, rel=1e-3)
    assert found["others"][1]["loss_difference"] == pytest.approx((after - before).mean(), rel=1e-3)
    assert found["others"][1]["difference_standard_error"] == pytest.approx(
        (after - before).std(ddof=1) / 12**0.5, rel=1e-2
    )
    assert abs(found["others"][0]["loss_difference"]) < 1e-5


def test_models_are_compared_only_on_the_same_tokens(tmp_path, converted_directory):
    other = shutil.copytree(converted_directory, tmp_path / "other")
    (other / "chat_template.jinja").write_text(CHAT_TEMPLATE.replace(":", ">"))
    with pytest.raises(ValueError, match="different tokens.*--chat-template"):
        evaluate_model([converted_directory, other], CHATS)
    assert evaluate_model([converted_directory, other], iter(CHATS), chat_template=other)["loss_difference"] == 0


@pytest.mark.parametrize("name", ["adapter_config.json", "adapter_model.safetensors", "tokenizer.json", "mhc_run.json"])
def test_a_truncated_file_is_named(tmp_path, capsys, converted_directory, corpus, name):
    finetune(converted_directory, LINES[:4], tmp_path)
    (tmp_path / name).write_bytes((tmp_path / name).read_bytes()[:40])
    error = mhc(capsys, "eval", tmp_path, "--data", corpus, status=2)
    assert f"{name} is truncated" in error and "Traceback" not in error


def test_failures_are_one_message(tmp_path, capsys, converted_directory, corpus, monkeypatch):
    def failing(message):
        def fail(*_, **__):
            raise RuntimeError(message)

        return fail

    start = ("finetune", converted_directory, "--data", corpus, "--output", tmp_path, "--max-steps", 1)
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_OFFLINE", True)
    assert "no such directory as out/tuned" in mhc(capsys, "eval", "out/tuned", *start[2:4], status=2)
    assert "no such chat template" in mhc(capsys, *start, "--chat-template", "absent.jinja", status=2)
    assert "don't apply" in mhc(capsys, *start, "--method", "full", "--lora-alpha", 1, status=2)
    monkeypatch.setattr(torch, "save", failing("file write failed"))
    assert f"Can't write {tmp_path}/checkpoint-1" in mhc(capsys, *start, status=2)
    monkeypatch.setattr(Checkpoint, "load", failing("DefaultCPUAllocator: can't allocate memory"))
    error = mhc(capsys, *start, status=2)
    assert "not enough memory" in error and "Traceback" not in error
