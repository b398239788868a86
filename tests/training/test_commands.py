import json
import shutil

import pytest
import torch
from helpers import TEXT, logits, make_tokenizer, mhc, python, save_source
from transformers import AutoModelForCausalLM, AutoTokenizer

from mhc_transformers import convert_checkpoint, finetune
from mhc_transformers.checkpoints.loading import Checkpoint, open_checkpoint
from mhc_transformers.training.runs import CheckpointManifestCallback

SHORT = ("--max-length", 32, "--max-steps", 8, "--learning-rate", 3e-3)


def test_eval_is_the_loss_per_token(tmp_path, capsys, source_directory, converted_directory):
    texts = ["A short one.", "And one that is a good deal longer than it.", "Odd."]
    (tmp_path / "a.json").write_text(json.dumps(texts))
    model, rows = (
        AutoModelForCausalLM.from_pretrained(source_directory),
        [make_tokenizer()(t + "</s>", return_tensors="pt").input_ids for t in texts],
    )
    tokens = sum(row.numel() - 1 for row in rows)
    expected = sum(model(row, labels=row).loss.item() * (row.numel() - 1) for row in rows) / tokens
    found = mhc(
        capsys,
        "eval",
        source_directory,
        converted_directory,
        "--data",
        tmp_path / "a.json",
        "--batch-size",
        2,
        "--json",
    )
    assert (found["loss"], found["tokens"]) == (pytest.approx(expected, rel=1e-5), tokens)
    assert found["perplexity"] == pytest.approx(torch.tensor(expected).exp().item(), rel=1e-4)
    assert abs(found["loss_difference"]) < 1e-5


@pytest.mark.parametrize(
    "method, plain", [("lora", False), ("full", False), ("connections", False), ("lora", True), ("full", True)]
)
def test_finetune_writes_what_it_measured(
    tmp_path, capsys, source_directory, converted_directory, corpus, method, plain
):
    model, data = source_directory if plain else converted_directory, ("--data", corpus)
    (other := tmp_path.with_suffix(".txt")).write_text(TEXT[12000:14000])
    results = mhc(
        capsys,
        "finetune",
        model,
        *data,
        "--eval-data",
        other,
        "--output",
        tmp_path,
        "--method",
        method,
        *SHORT,
        "--json",
    )
    assert results["after"]["loss"] < results["before"]["loss"]
    for directory, when in ((model, "before"), (tmp_path, "after")):
        assert mhc(capsys, "eval", directory, "--data", other, *SHORT[:2], "--json") == pytest.approx(
            results[when], rel=1e-5
        )
    assert AutoTokenizer.from_pretrained(tmp_path).chat_template
    card = (tmp_path / "README.md").read_text()
    assert "license: apache-2.0" in card and f"{results['after']['loss']:.4f}" in card
    assert "finished run" in mhc(capsys, "finetune", model, *data, "--output", tmp_path, status=2)


@pytest.mark.parametrize(
    "method, family, converted", [("lora", "llama", True), ("full", "mixtral", True), ("full", "mixtral", False)]
)
def test_killed_run_resumes_to_the_same_result(tmp_path, corpus, monkeypatch, method, family, converted):
    model = save_source(tmp_path / "source", family)
    if converted:
        convert_checkpoint(model, model := tmp_path / "converted")
    options = {"method": method, "max_length": 32, "max_steps": 6, "save_steps": 2, "learning_rate": 3e-3}
    expected = finetune(model, corpus, tmp_path / "whole", **options)

    def die_while_saving(self, args, state, control, **_):
        if state.global_step == 4:
            (tmp_path / "killed" / "checkpoint-4" / "optimizer.pt").write_bytes(b"half")
            raise KeyboardInterrupt
        mark(self, args, state, control)

    mark = CheckpointManifestCallback.on_save
    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(CheckpointManifestCallback, "on_save", die_while_saving)
        finetune(model, corpus, tmp_path / "killed", **options)
    with pytest.raises(FileExistsError, match="another learning_rate"):
        finetune(model, corpus, tmp_path / "killed", **options | {"learning_rate": 1e-3})
    assert finetune(model, corpus, tmp_path / "killed", **options) == expected
    assert torch.equal(*(logits(open_checkpoint(tmp_path / name).load()) for name in ("whole", "killed")))


def test_run_killed_after_its_last_step_takes_no_further_one(tmp_path, converted_directory, corpus, monkeypatch):
    options = {"max_length": 32, "max_steps": 3, "learning_rate": 3e-3, "lr_scheduler_type": "constant"}
    expected = finetune(converted_directory, corpus, tmp_path / "whole", **options)
    with monkeypatch.context() as patch, pytest.raises(TypeError):
        patch.setattr("mhc_transformers.training.jobs.publish_stage", None)
        finetune(converted_directory, corpus, tmp_path / "killed", **options)
    assert finetune(converted_directory, corpus, tmp_path / "killed", **options) == expected


def test_non_finite_loss_stops_the_run(tmp_path, capsys, converted_directory, corpus):
    options = ("--method", "full", "--max-length", 32, "--learning-rate", 1e30, "--warmup-steps", 0)
    assert "The loss is nan at step" in mhc(
        capsys, "finetune", converted_directory, "--data", corpus, "--output", tmp_path, *options, status=2
    )
    assert not (tmp_path / "config.json").exists()
    assert "Wrote" in mhc(capsys, "finetune", converted_directory, "--data", corpus, "--output", tmp_path, *SHORT)


def test_mistakes_are_refused_before_the_model_loads(tmp_path, capsys, source_directory, corpus, monkeypatch):
    monkeypatch.setattr(Checkpoint, "load", None)
    start, before = ("finetune", source_directory, "--data"), set(source_directory.iterdir())
    assert "no such file" in mhc(capsys, *start, tmp_path / "absent.csv", "--output", tmp_path / "out", status=2)
    assert "not an empty directory" in mhc(capsys, *start, corpus, "--output", source_directory, status=2)
    start += (corpus, "--output", tmp_path / "out")
    assert "no hyper-connections" in mhc(capsys, *start, "--method", "connections", status=2)
    assert "at most 64 tokens" in mhc(capsys, *start, "--max-length", 65, status=2)
    assert "--lerning-rate" in mhc(capsys, *start, "--lerning-rate", 1, status=2)
    assert not (tmp_path / "out").exists() and set(source_directory.iterdir()) == before


def test_missing_weights_are_not_made_up(tmp_path, capsys, source_directory, converted_directory, corpus):
    shutil.copytree(converted_directory, tmp_path, dirs_exist_ok=True)
    shutil.copy(source_directory / "model.safetensors", tmp_path)
    assert "lacks 12" in mhc(capsys, "eval", tmp_path, "--data", corpus, status=2)


def test_help_imports_nothing_heavy():
    done = python("-X", "importtime", "-m", "mhc_cli", "finetune", "--help")
    assert "--method" in done.stdout and "torch" not in done.stderr
