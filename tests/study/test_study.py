"""`mhc study` on real runs of a tiny model."""

import itertools
import json
import logging
import os
import signal
import subprocess
import sys
from pathlib import Path

import pytest
from helpers import ROOT, TEXT, make_tokenizer, mhc

from benchmarks.tiny import tiny_config
from mhc_transformers import pretrain, run_study
from mhc_transformers.data import blocks, encoder
from mhc_transformers.study import training, workers
from mhc_transformers.study.journal import Journal
from mhc_transformers.study.stored_corpus import find_report_half, load_corpus

OPTIONS = {"max_length": 16, "per_device_train_batch_size": 4, "warmup_steps": 2, "per_device_eval_batch_size": 64}
QUICK = OPTIONS | {"seeds": 1, "max_trials": 1}
MAX_TOKENS = 5 * 64
# A worker that is killed when its second run has saved step 3.
KILLED_WORKER = """
import json, os, signal, sys
from mhc_transformers import run_study
from mhc_transformers.training.runs import CheckpointManifestCallback as Callback
save, steps = Callback.on_save, []
def save_then_die(self, args, state, control, **_):
    save(self, args, state, control)
    steps.append(state.global_step * ("runs" in args.output_dir))
    if steps.count(3) == 2:
        os.kill(os.getpid(), signal.SIGKILL)
Callback.on_save = save_then_die
arguments, options = json.loads(sys.argv[1])
run_study(*arguments, **options)
"""


def save_config(directory, **fields):
    tiny_config("llama", **{"vocab_size": 99, "num_hidden_layers": 1} | fields).save_pretrained(directory)
    make_tokenizer().save_pretrained(directory)
    return directory


@pytest.fixture(scope="module")
def config(tmp_path_factory):
    return save_config(tmp_path_factory.mktemp("config"), attention_dropout=0.1, tie_word_embeddings=True)


@pytest.fixture(scope="module")
def data(tmp_path_factory):
    (path := tmp_path_factory.mktemp("data") / "text.txt").write_text(TEXT[:3000])
    return path


@pytest.fixture
def trained_specs(monkeypatch):
    specs, train_run = [], workers.train_run
    monkeypatch.setattr(workers, "train_run", lambda *args: specs.append(args[2].spec) or train_run(*args))
    return specs


def test_the_command_estimates_reports_resumes_and_grows(tmp_path, capsys, config, data, trained_specs, monkeypatch):
    output = tmp_path / "out"
    start = ["study", config, "--data", data, "--output", output, "--max-tokens", MAX_TOKENS, "--max-trials", 2]
    start += [word for name, value in OPTIONS.items() for word in (f"--{name.replace('_', '-')}", value)]
    assert "About 16 runs" in mhc(capsys, *start, "--dry-run") and not output.exists() and not trained_specs
    study = mhc(capsys, *start, "--seeds", 1, "--json")
    plain, ours = study["arms"]["plain"], study["arms"]["mhc"]
    assert study == json.loads((output / "study.json").read_text()) and len(trained_specs) == study["run_count"] == 8
    assert ours["difference"] == ours["losses"][0] - plain["losses"][0] != 0
    assert ours["baseline_at_equal_parameters"]["parameter_count"] == pytest.approx(ours["parameter_count"], rel=0.01)
    assert [spec.max_seconds for spec in trained_specs if spec.max_seconds] == ours["seconds"]
    assert ours["parameter_count"] > plain["parameter_count"] and ours["peak_memory_gib"] > plain["peak_memory_gib"] > 0
    assert (
        ours["verdict"] in (output / "study.html").read_text() and ours["verdict"] in (output / "study.md").read_text()
    )
    assert not list(output.rglob("*.safetensors"))
    assert not any(bytes(tmp_path.parent) in path.read_bytes() for path in output.rglob("*") if path.is_file())

    chosen = {name: ours[name] for name in ("learning_rate", "embedding_std")}
    losses = pretrain(config, data, tmp_path / "one", MAX_TOKENS, seed=1, **chosen | OPTIONS)["curve"][-1][
        "window_losses"
    ]
    held_out = load_corpus(output).held_out
    half = find_report_half(held_out)
    assert 0.4 < half.mean() < 0.6
    assert ours["losses"] == [pytest.approx(sum(itertools.compress(losses, half)) / held_out.select(half).scored)]

    trained_specs.clear()
    monkeypatch.setattr(encoder.Encoder, "encode", None)  # nothing is tokenized again
    assert mhc(capsys, *start, "--seeds", 1, "--json") == study and not trained_specs
    arms = mhc(capsys, *start, "--seeds", 2, "--arms", "plain", "mhc", "plain", "--json")["arms"]
    assert {(spec.seed_index, spec.replica) for spec in trained_specs if not spec.max_seconds} == {
        (1, 1),
        (2, 0),
        (2, 1),
    }
    assert arms["plain (2)"]["confidence_interval"] == [0, 0] and arms["mhc"]["losses"][:1] == ours["losses"]
    assert "another max_tokens" in mhc(capsys, *start, "--max-tokens", 999, status=2)
    assert "another weight_decay" in mhc(capsys, *start, "--weight-decay", 0, status=2)
    assert "other data" in mhc(capsys, *start, "--data", ROOT / "LICENSE", status=2)


def test_diverged_runs_are_results(tmp_path, config, data):
    arms = ["plain", name := "mhc:hc_scale_learning_rate=1e30,hc_weight_learning_rate=1e30"]
    study = run_study(config, data, tmp_path, MAX_TOKENS, arms=arms, learning_rate=1e30, **QUICK | {"max_trials": 2})
    assert [trial["loss"] for trial in study["arms"][name]["trials"]] == [None, None]
    assert study["arms"][name]["losses"] == [None] and "diverged" in (tmp_path / "study.html").read_text()


def test_only_a_runs_warnings_are_shown(tmp_path, monkeypatch, capsys):
    logger = logging.getLogger("mhc_transformers")
    monkeypatch.setattr(training, "pretrain", lambda *_, **__: print("Step 1.") or logger.warning("A kernel failed."))
    training.Setup(tmp_path, 1, 2, 1, 0, "auto", {}).call_pretrain(None, None, tmp_path, {})
    assert capsys.readouterr() == ("", "A kernel failed.\n")


def test_a_study_reads_the_start_of_an_endless_stream_for_several_sizes(tmp_path, config, monkeypatch):
    monkeypatch.setattr(blocks, "BLOCK_CHARACTERS", 1000)
    rows = (f"{index} is {index**9}." for index in itertools.count())
    configs = [save_config(tmp_path / "deep", num_hidden_layers=2), config]
    study = run_study(
        configs, rows, tmp_path / "out", MAX_TOKENS, arms=["plain", "attention"], eval_data=[TEXT[:200]], **QUICK
    )
    assert list(study["configs"]) == [config.name, "deep"] and 4 * MAX_TOKENS < study["corpus_tokens"] < 8000


@pytest.mark.slow
def test_a_killed_worker_loses_only_its_last_steps_and_workers_share_the_rest(tmp_path, config, data, capfd):
    arguments, options = [str(config), str(data), str(tmp_path / "out"), MAX_TOKENS], QUICK | {"max_trials": 3}
    command = [sys.executable, "-c", KILLED_WORKER, json.dumps([arguments, options])]
    assert subprocess.run(command, cwd=ROOT, capture_output=True).returncode == -signal.SIGKILL
    with (tmp_path / "out/journal.log").open("a") as journal:
        journal.write('{"op_code": 4, "wor')
    (checkpoint,) = (tmp_path / "out/runs").glob("*/checkpoint-3")
    state = json.loads((checkpoint / "trainer_state.json").read_text())
    state["log_history"][-2]["seconds"] = 1000  # a result that has this time has resumed
    text = json.dumps(state)
    (checkpoint / "trainer_state.json").write_text(text.ljust((checkpoint / "trainer_state.json").stat().st_size))

    study = run_study(*arguments, workers=min(2, os.cpu_count()), **options)
    journal = Journal(Path(arguments[2]))
    assert journal.read_results()[checkpoint.parent.name]["seconds"] > 1000
    assert [trial.state.name for trial in journal.study.trials] == ["COMPLETE", "FAIL"] + ["COMPLETE"] * 9
    assert "[10/10, 0 s left]" in capfd.readouterr().err
    expected = run_study(config, data, tmp_path / "unbroken", MAX_TOKENS, **options)
    for name, arm in expected["arms"].items():
        assert [trial["loss"] for trial in study["arms"][name]["trials"]] == pytest.approx(
            [trial["loss"] for trial in arm["trials"]], abs=1e-5
        )


@pytest.mark.slow
def test_a_workers_error_or_death_reaches_the_caller():
    with pytest.raises(ValueError, match="invalid literal"):
        workers.call_in_workers([{"OMP_NUM_THREADS": "1"}], int, "x")
    with pytest.raises(OSError, match=r"status \[9\]"):
        workers.call_in_workers([{"OMP_NUM_THREADS": "1"}], os._exit, 9)


def test_a_run_that_finished_before_its_worker_died_is_not_repeated(tmp_path, config, data, monkeypatch):
    with monkeypatch.context() as patch, pytest.raises(ZeroDivisionError):
        patch.setattr(Journal, "finish_trial", lambda *_: 1 / 0)
        run_study(config, data, tmp_path, MAX_TOKENS, **QUICK)
    (directory,) = (path for path in (tmp_path / "runs").iterdir() if path.is_dir())
    outputs, function = [], training.pretrain
    monkeypatch.setattr(training, "pretrain", lambda *args, **kw: outputs.append(args[2]) or function(*args, **kw))
    assert run_study(config, data, tmp_path, MAX_TOKENS, **QUICK)["run_count"] == 6 and directory not in outputs


def test_invalid_studies_are_refused_before_any_run(tmp_path, config, data, trained_specs, monkeypatch):
    other = save_config(tmp_path / "other")
    tokenizer = make_tokenizer()
    tokenizer.add_tokens(["<new>"])
    tokenizer.save_pretrained(other)
    tiny_config("deepseek_v4", vocab_size=99).save_pretrained(native := save_config(tmp_path / "native"))
    for options, cause in [
        ({"config": [config, other]}, "different tokenizers"),
        ({"config": [config, config]}, "given twice"),
        ({"config": []}, "config must be"),
        ({"config": native}, "no plain baseline"),
        ({"output": other}, "something other than a study"),
        ({"eval_data": ["short"]}, "two halves"),
        ({"hc_mult": 2}, "write it in an arm"),
        ({"push_to_hub": True}, "keeps no model"),
        ({"max_steps": 2}, "its own schedule"),
        ({"learning_rate": 0}, "above 0"),
    ]:
        with pytest.raises((ValueError, FileExistsError), match=cause):
            run_study(
                **{"config": config, "data": data, "output": tmp_path / "out", "max_tokens": 99} | QUICK | options
            )
    monkeypatch.setenv("WORLD_SIZE", "2")
    with pytest.raises(ValueError, match="needs no launcher"):
        run_study(config, data, tmp_path / "out", 99)
    assert not trained_specs
