"""The quality benchmark's evidence: separate splits, paired runs, tuning and resuming."""

import json
import math
from dataclasses import replace

import pytest
import torch
from helpers import TEXT, logits, make_tokenizer
from transformers import AutoConfig, AutoModelForCausalLM

from benchmarks.quality import evidence, finetuning, ledger, pretraining
from benchmarks.quality.__main__ import main
from benchmarks.quality.corpus import read, splits
from benchmarks.quality.runs import Run
from mhc_transformers.training import optimizers


@pytest.fixture
def run(tmp_path):
    (tmp_path / "data.txt").write_text(TEXT[:4000])
    return Run(tmp_path / "data.txt", steps=4, batch=2, length=16, scored=64, learning_rate=3e-3, layers=1, width=32)


@pytest.fixture
def trained_runs(monkeypatch):
    """In place of training: a loss that is least at a rate of 0.012 and embeddings of 0.1, and not finite from 0.02."""
    runs = []

    def train(run):
        runs.append(run)
        loss = abs(math.log(run.learning_rate / 0.012)) if run.learning_rate < 0.02 else math.nan
        loss += abs(math.log((run.embedding_std or 0.1) / 0.1)) + run.seed - 0.1 * bool(run.mixing)
        return {"loss": loss, "seconds": 2 if run.mixing else 1, "trainable": 2 if run.mixing else 1}

    monkeypatch.setattr(ledger, "train", train)
    return runs


def test_splits_share_no_token(run, source_directory):
    parts = splits(run.data, source_directory, 16)
    assert [len(parts[name]) for name in ("train", "choose", "report")] == [226, 12, 12]
    assert make_tokenizer().decode(torch.cat(list(parts.values())).flatten()) == run.data.read_text()
    with pytest.raises(ValueError, match="has 4000 tokens"):
        splits(run.data, source_directory, 1000)


def test_rows_become_text(tmp_path):
    rows = [{"question": "Why?", "answer": "So."}, {"question": "How many?", "answer": 2}]
    (tmp_path / "rows.jsonl").write_bytes(("\ufeff" + "\r\n\r\n".join(map(json.dumps, rows))).encode())
    assert read(tmp_path / "rows.jsonl") == "Why?\nSo.\n\nHow many?\n2"


def test_tuning_leaves_the_best_rate_inside_and_reports_elsewhere(tmp_path, run, trained_runs):
    arm = evidence.measure_arm(ledger.Ledger(tmp_path), "Plain", run, is_tuned=True)
    tried = {each.learning_rate for each in arm.grid}
    assert arm.run.learning_rate == 0.012 and tried >= {0.006, 0.024}
    expected = [(0, "choose")] * len(tried) + [(seed, "report") for seed in (1, 2, 3)]
    assert [(each.seed, each.split) for each in trained_runs] == expected


def test_only_unfinished_or_changed_runs_are_trained(tmp_path, run, trained_runs, monkeypatch):
    runs = [run, replace(run, mixing="birkhoff")]
    first = ledger.Ledger(tmp_path).results(runs)
    assert ledger.Ledger(tmp_path).results(runs) == first and trained_runs == runs
    monkeypatch.setattr(optimizers, "BIAS_FACTOR", 3)
    ledger.Ledger(tmp_path).results(runs)
    assert trained_runs[2:] == runs[1:]
    run.data.write_text(TEXT[4000:8000])
    ledger.Ledger(tmp_path).results(runs)
    assert trained_runs[3:] == runs


def test_a_seed_pairs_the_runs(run, source_directory):
    """Its one step is at a rate of 0, so the conversion must score as its source does."""
    run = replace(run, model=str(source_directory), lora_rank=2, seed=1)
    plain, converted = (finetuning.train(replace(run, steps=1, mixing=mixing)) for mixing in (None, "birkhoff"))
    assert converted["loss"] == pytest.approx(plain["loss"], abs=1e-4)
    first, again, other = (finetuning.train(replace(run, seed=seed))["loss"] for seed in (1, 1, 2))
    assert first == again != other


def test_a_run_from_scratch_is_scored_on_either_half(run):
    halves = [pretraining.train(replace(run, mixing="identity", split=split)) for split in ("choose", "report")]
    assert halves[0]["loss"] != halves[1]["loss"] and all(4 < half["loss"] < 6.5 for half in halves)


def test_wide_products_round_as_bfloat16_does(tmp_path):
    config = AutoConfig.from_pretrained(pretraining.save_config(tmp_path, layers=1, width=32))
    model = AutoModelForCausalLM.from_config(config, dtype="bfloat16")
    with finetuning.WideProducts():
        found = logits(model)
    torch.testing.assert_close(found, logits(model), atol=0.01, rtol=0)


def test_the_fine_tuning_study_tabulates_its_runs(tmp_path, run, trained_runs, capsys):
    main(["retrofit", "--data", str(run.data), "--output", str(tmp_path), "--steps", "4", "--length", "16"])
    row = "| Source, equal parameters (rank 16) | 0.011 | 1 | 1.087 | -0.201 | 1 | 1.00 |"
    assert row in capsys.readouterr().out.splitlines()
    assert (tmp_path / "retrofit.png").read_bytes().startswith(b"\x89PNG")
    main(["recipe", "--data", str(run.data), "--output", str(tmp_path)])
    assert "| 64 | 1.099 | 2.207 | 1.514 |" in capsys.readouterr().out.splitlines()


def test_the_defaults_are_tried_at_other_sizes(tmp_path, run, trained_runs, capsys):
    main(["defaults", "--data", str(run.data), "--output", str(tmp_path)])
    printed = capsys.readouterr().out
    assert "| 64 | 2048 | 0.004 | 1.099 | 1.792 | 0.405 | 2.708 | 0.999 |" in printed
    assert "| 128 | 8192 | 0.0026 | 1.529 | 2.223 | 0.836 |  |  |" in printed
    assert {run.width for run in trained_runs} == {64, 128, 256}


def test_the_published_initial_values_apply(run):
    default = replace(run, mixing="birkhoff")
    assert pretraining.train(replace(default, has_published_values=True))["loss"] != pretraining.train(default)["loss"]
