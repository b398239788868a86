"""Whenever a run stops, its finished results stay, and a command that can go on from it does."""

import json
import shutil
from contextlib import contextmanager
from unittest import mock

import pytest
import torch
from helpers import TEXT, save_source
from safetensors.torch import load_file

from mhc_transformers import finetune, pretrain
from mhc_transformers.training import checked, jobs, runs

STEP = 2 * 16
OPTIONS = {"max_length": 16, "per_device_train_batch_size": 2, "warmup_steps": 1, "eval_data": [TEXT[900:930]]}
# Each function at which a command is interrupted, from its first step to its last deletion.
INTERRUPTION_POINTS = {
    "step": (checked.CheckedTrainer, "training_step"),
    "checkpoint": (runs, "get_file_sizes"),
    "scoring": (jobs, "score_as_saved"),
    "publishing": (jobs, "publish_stage"),
    "cleanup": (runs.Run, "prune_checkpoints"),
}


@pytest.fixture(scope="module")
def config(tmp_path_factory):
    return save_source(tmp_path_factory.mktemp("config"), "gpt2")  # which has dropout


def train(config, output, step_count, **options):
    return pretrain(config, [TEXT[:800]], output, step_count * STEP, **OPTIONS | options)


@contextmanager
def interrupt_at(point):
    with (
        mock.patch.object(*INTERRUPTION_POINTS[point], side_effect=KeyboardInterrupt),
        pytest.raises(KeyboardInterrupt),
    ):
        yield


def read_results(directory):
    """Return every file of the finished model, and the results in its record."""
    files = {path.name: path.read_bytes() for path in directory.iterdir() if path.is_file()}
    return files | {runs.RECORD: json.loads(files[runs.RECORD])["results"]}


def assert_same_weights(*directories):
    torch.testing.assert_close(*(load_file(path / "model.safetensors") for path in directories), atol=0, rtol=0)


@pytest.fixture(scope="module")
def finished(tmp_path_factory, config):
    """Runs of 4 and of 12 steps, which evaluate at different steps."""
    directory = tmp_path_factory.mktemp("finished")
    for step_count in (4, 12):
        train(config, directory / str(step_count), step_count)
    return directory


@pytest.mark.parametrize("point", INTERRUPTION_POINTS)
def test_an_interrupted_extension_keeps_the_finished_model_and_goes_on(tmp_path, config, finished, point):
    output = shutil.copytree(finished / "4", tmp_path / "out")
    with interrupt_at(point):
        train(config, output, 10**6 if point == "step" else 12, eval_steps=99)
    assert read_results(output) == read_results(finished / "4")
    with pytest.raises(FileExistsError, match="finished run"):
        train(config, output, 4)
    train(config, output, 12, logging_steps=1, save_steps=7, seed=42, eval_steps=0.5)
    assert_same_weights(output, finished / "12")
    assert [path.name for path in output.glob("checkpoint-*")] == ["checkpoint-10"]


def test_repeating_a_finished_command_completes_its_cleanup(tmp_path, config):
    commands = {
        "pretrain": (["checkpoint-4"], lambda output: train(config, output, 5, save_steps=3)),
        "finetune": ([], lambda output: finetune(config, [TEXT[:99]], output, save_steps=1, **OPTIONS)),
    }
    for name, (kept, run_command) in commands.items():
        run_class = runs.Run if name == "finetune" else runs.Run.__subclasses__()[0]
        with mock.patch.object(run_class, "clean_up", side_effect=KeyboardInterrupt), pytest.raises(KeyboardInterrupt):
            run_command(tmp_path / name)
        assert list((tmp_path / name).rglob("training_args.bin"))
        with pytest.raises(FileExistsError, match="finished run"):
            run_command(tmp_path / name)
        assert [path.name for path in (tmp_path / name).glob("checkpoint-*")] == kept
        assert not [*(tmp_path / name).rglob("training_args.bin"), *(tmp_path / name).glob(".*")]


def test_the_identity_has_the_config_and_the_attention_but_not_the_version(tmp_path, config, finished):
    output, edited = shutil.copytree(finished / "4", tmp_path / "out"), shutil.copytree(config, tmp_path / "config")
    with pytest.raises(FileExistsError, match="another attn_implementation"):
        train(config, output, 5, attn_implementation="eager")
    fields = json.loads((config / "config.json").read_text()) | {"transformers_version": "9.0.0"}
    (edited / "config.json").write_text(json.dumps(fields | {"attn_pdrop": 0.5}))
    with pytest.raises(FileExistsError, match="another config"):
        train(edited, output, 5)
    (edited / "config.json").write_text(json.dumps(fields))
    with mock.patch("transformers.configuration_utils.__version__", "9.0.0"):
        assert train(edited, output, 5)["curve"][-1]["tokens"] == 5 * STEP


def test_a_run_of_defaults_version_1_keeps_its_groups_and_resumes_under_another_transformers(tmp_path):
    config = save_source(tmp_path / "config", "mamba")
    with mock.patch.object(runs, "DEFAULTS_VERSION", 1):
        train(config, tmp_path / "whole", 5)
        train(config, tmp_path / "parts", 3)
    with mock.patch("transformers.configuration_utils.__version__", "9.0.0"):
        train(config, tmp_path / "parts", 5)
    assert_same_weights(tmp_path / "whole", tmp_path / "parts")
    train(config, tmp_path / "new", 5)
    old, new = (torch.load(tmp_path / name / "checkpoint-4/optimizer.pt")["param_groups"] for name in ("parts", "new"))
    assert len(old[0]["params"]) - len(new[0]["params"]) == 2 * 2 + 1  # A_log, D and norm_f take no weight decay


def test_an_extension_without_a_checkpoint_says_that_it_starts_again(tmp_path, capsys, config, finished):
    output = shutil.copytree(finished / "4", tmp_path / "out", ignore=shutil.ignore_patterns("checkpoint-*"))
    train(config, output, 5)
    assert "starts at step 0" in capsys.readouterr().err


def test_a_comparison_outlasts_its_extension_and_restarts_both_arms_after_one_diverges(tmp_path, config):
    (tmp_path / "comparison.md").write_text("Notes")
    with pytest.raises(FileExistsError, match="other than a comparison"):
        train(config, tmp_path, 3, compare=True)
    output = tmp_path / "out"
    with pytest.raises(FloatingPointError, match="starts afresh"):
        train(config, output, 3, compare=True, hc_mixing="unconstrained", hc_learning_rate=1e30, learning_rate=0.01)
    options = {"compare": True, "hc_mixing": "unconstrained", "learning_rate": 0.001}
    found = train(config, output, 3, **options)
    assert found["plain"]["learning_rate"] == found["mhc"]["learning_rate"] == 0.001
    page = (output / "comparison.md").read_text()
    with interrupt_at("step"):
        train(config, output, 9, **options)
    assert (output / "comparison.md").read_text() == page


def test_the_upload_is_the_finished_directory_and_a_failed_one_loses_nothing(tmp_path, config, finished):
    client, uploads = mock.MagicMock(), []

    def record_upload(folder_path, commit_message, **_):
        uploads.append((folder_path, (output / "model.safetensors").read_bytes()))
        if commit_message == "End of training":
            raise OSError("no network")
        return mock.MagicMock()

    client.upload_folder.side_effect, output = record_upload, shutil.copytree(finished / "4", tmp_path / "out")
    with (
        mock.patch("transformers.trainer.hf_api", lambda: client),
        pytest.raises(OSError, match="is saved in.*network"),
    ):
        train(config, output, 12, push_to_hub=True)
    weights = [(finished / name / "model.safetensors").read_bytes() for name in ("4", "12")]
    assert uploads[0][1] == weights[0] and uploads[-1] == (str(output), weights[1])
    assert {path.name for path in output.iterdir()} == {path.name for path in (finished / "12").iterdir()}
