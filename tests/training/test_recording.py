"""No command writes a token or a local path from its options, in a run's directory or in an upload."""

import dataclasses
import json
from pathlib import Path
from unittest import mock

import pytest
import torch
from transformers import TrainingArguments

from mhc_transformers import finetune, pretrain
from mhc_transformers.training import recording, runs

MARKER = "marker-of-a-secret"
FREE_TEXT = ("hub_token", "hub_model_id", "hub_revision", "run_name", "project")
COMMANDS = {
    "finetune": lambda *args, **options: finetune(*args, method="full", max_steps=4, **options),
    "pretrain": lambda *args, **options: pretrain(*args, 4 * 8 * 32, **options),
}


def find_leaking_files(directory, *texts):
    files = [path for path in Path(directory).rglob("*") if path.is_file()]
    return [path.name for path in files if any(text.encode() in path.read_bytes() for text in texts)]


def test_every_text_field_is_left_out_unless_it_is_on_the_allow_list():
    given = {field.name: MARKER for field in dataclasses.fields(TrainingArguments)}
    recorded = recording.filter_recorded_fields(given)
    assert {name for name, value in recorded.items() if value == MARKER} == recording.SAVED_TEXT_FIELDS
    assert recording.filter_recorded_fields(recorded) == recorded
    assert recording.filter_recorded_fields({"deepspeed": "other.json"})["deepspeed"] != recorded["deepspeed"]


@pytest.mark.parametrize("command", COMMANDS)
def test_no_file_or_upload_holds_an_option_or_a_path(tmp_path, converted_directory, corpus, command):
    (accelerator_config := tmp_path / "accelerator.json").write_text("{}")
    options = dict.fromkeys(FREE_TEXT, MARKER) | {"accelerator_config": str(accelerator_config), "push_to_hub": True}
    client, uploads = mock.MagicMock(), []
    client.create_repo.return_value.repo_id = "organization/model"
    client.upload_folder.side_effect = lambda folder_path, **_: (
        uploads.append(find_leaking_files(folder_path, MARKER, str(tmp_path))) or mock.MagicMock()
    )
    with mock.patch("transformers.trainer.hf_api", lambda: client):
        COMMANDS[command](
            converted_directory,
            corpus,
            tmp_path / "out",
            max_length=32,
            save_steps=2,
            report_to="tensorboard",
            **options,
        )
    assert uploads and not any(uploads) and client.create_repo.call_args.kwargs["token"] == MARKER
    assert not find_leaking_files(tmp_path / "out", MARKER, str(tmp_path))


@pytest.mark.parametrize("command", COMMANDS)
def test_resuming_removes_a_token_that_an_earlier_release_saved(tmp_path, converted_directory, corpus, command):
    def run_until_checkpoint(**options):
        with (
            mock.patch.object(runs.CheckpointManifestCallback, "on_save", save_and_interrupt),
            pytest.raises(KeyboardInterrupt),
        ):
            COMMANDS[command](converted_directory, corpus, tmp_path, max_length=32, save_steps=1, **options)

    def save_and_interrupt(*args, save=runs.CheckpointManifestCallback.on_save, **more):
        save(*args, **more)
        raise KeyboardInterrupt

    run_until_checkpoint()
    record = json.loads((tmp_path / runs.RECORD).read_text())
    record["settings"]["hub_token"] = MARKER
    (tmp_path / runs.RECORD).write_text(json.dumps(record))
    torch.save({"hub_token": MARKER}, tmp_path / "checkpoint-1/training_args.bin")
    assert len(find_leaking_files(tmp_path, MARKER)) == 2
    run_until_checkpoint(hub_token="another token")
    assert (tmp_path / "checkpoint-2").is_dir() and not find_leaking_files(tmp_path, MARKER, "another token")
