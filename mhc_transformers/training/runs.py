"""A run's directory: whose it is, and where it can resume."""

import json
import os
import shutil
from datetime import datetime
from pathlib import Path
from typing import Any

from transformers import TrainerCallback

from ..checkpoints.output_directory import (
    RECORD,
    check_directory_empty,
    list_entries,
    lock_directory,
    wrap_write_errors,
    write_atomically,
)
from ..checkpoints.source import read_json
from .recording import filter_recorded_fields, select_identity

MANIFEST_NAME = "whole"  # a checkpoint's files and their sizes, written after every process has finished saving
UNREAD = (MANIFEST_NAME, "training_args.bin")
# A run keeps the defaults that it began with, since they decide its batches, its objective and its optimizer's groups.
# A record without `defaults_version` has version 1.
DEFAULTS_VERSION = 2


class Run:
    """
    Attributes:
        settings: What this command would record.
        defaults: The command's default for each setting. A setting that is absent has that value.
        ignored_settings: Names that an earlier record may hold, and that had no effect on its run.
        may_restart: Whether other learning rates start it afresh, which they do once it has diverged.
    """

    def __init__(self, directory: Path) -> None:
        self.directory, self.settings, self.defaults = directory, dict[str, Any](), dict[str, Any]()
        self.ignored_settings: set[str] = set()
        if self.read_record().get("needs_cleanup"):
            self.complete_cleanup()
        record = self.read_unfinished_record()
        # A chat template may print the date, and a resumed run must get the same tokens.
        self.started = datetime.fromisoformat(record["started"]) if "started" in record else datetime.now()
        self.version = record["settings"].get("defaults_version", 1) if record else DEFAULTS_VERSION
        self.may_restart = bool(record.get("diverged"))

    def read_record(self) -> dict[str, Any]:
        return read_json(self.directory / RECORD) if (self.directory / RECORD).is_file() else {}

    def read_unfinished_record(self) -> dict[str, Any]:
        """The record of an unfinished run. A directory with none must be vacant."""
        if not (record := self.read_record()):
            check_directory_empty(self.directory)
        elif self.is_final(record):
            raise FileExistsError(f"{self.directory} holds a finished run. Name a new directory; nothing was changed.")
        return record

    def is_final(self, record: dict[str, Any]) -> bool:
        return "results" in record

    def set_settings(self, settings: dict[str, Any], defaults: dict[str, Any]) -> None:
        settings = settings | ({"defaults_version": self.version} if self.version > 1 else {})
        self.settings, self.defaults = filter_recorded_fields(json.loads(json.dumps(settings, default=str))), defaults

    def find_changed_settings(self) -> list[str]:
        if not (record := self.read_unfinished_record()) or list_entries(self.directory) == {RECORD}:
            return []  # nothing was saved
        theirs, ours = (select_identity(settings, self.defaults) for settings in (record["settings"], self.settings))
        return sorted(key for key in (theirs | ours).keys() - self.ignored_settings if theirs.get(key) != ours.get(key))

    def require_same_settings(self) -> bool:
        """An unfinished run must have these very settings. Returns whether it diverged, and now has other rates."""
        changed = self.find_changed_settings()
        if changed and not (self.may_restart and all(key.endswith("learning_rate") for key in changed)):
            hint = " An earlier release may have read held-out files too, as --split all does."
            raise FileExistsError(
                f"{self.directory} holds a run with another {', '.join(changed)}. Repeat its command to resume it, or "
                f"name a new directory; nothing was changed.{hint * (self.version == 1 and 'data' in changed)}"
            )
        return bool(changed)

    def begin(self) -> None:
        """In a claimed directory, where no other run can start."""
        afresh = self.require_same_settings()
        for path in self.list_checkpoints():
            if afresh or not (path / MANIFEST_NAME).exists():
                shutil.rmtree(path)
        self.remove_pickled_arguments()
        self.update_record()

    def remove_pickled_arguments(self) -> None:
        """Resuming doesn't read them, and an earlier release's may hold a token."""
        for path in self.directory.rglob("training_args.bin"):
            path.unlink()

    def update_record(self, **more: Any) -> None:
        self.write({"settings": self.settings, "started": self.started.isoformat(), **more})

    def finish(self, **record: Any) -> None:
        """A finished run needs no settings."""
        self.write(record | {"needs_cleanup": True})
        self.clean_up()

    def clean_up(self) -> None:
        """Delete what a finished run doesn't need."""
        self.prune_checkpoints(set())
        self.write({key: value for key, value in self.read_record().items() if key != "needs_cleanup"})

    def complete_cleanup(self) -> None:
        """Clean up after a command that has ended."""
        if os.environ.get("RANK", "0") == "0":
            with lock_directory(self.directory):
                self.clean_up()

    def after_saving(self) -> None:
        """Trainer rotates this run's checkpoints."""

    def prune_checkpoints(self, steps: set[int]) -> None:
        for path in self.list_checkpoints():
            if get_checkpoint_step(path) not in steps:
                shutil.rmtree(path)

    def write(self, record: dict[str, Any]) -> None:
        write_atomically(self.directory / RECORD, json.dumps(record, indent=2).encode())

    def list_checkpoints(self) -> list[Path]:
        numbered = (path for path in self.directory.glob("checkpoint-*") if path.name.partition("-")[2].isdigit())
        return sorted(numbered, key=get_checkpoint_step)

    def find_latest_checkpoint(self) -> str | None:
        """The checkpoint to resume from. Trainer would pass over a missing file, and give another result."""
        if not self.list_checkpoints():
            return None
        path = self.list_checkpoints()[-1]
        expected, found = read_json(path / MANIFEST_NAME), get_file_sizes(path)
        advice = f"Delete {path} to go on from the checkpoint before it, or from the start."
        if damaged := [name for name, size in expected.items() if found.get(name) != size]:
            raise ValueError(f"{path / damaged[0]} is missing or truncated. {advice}")
        if not any(name.startswith(("optimizer", "global_step")) or "optim_states" in name for name in expected):
            raise ValueError(f"{path} has no optimiser state, so the run can't resume to the same result. {advice}")
        return str(path)


def get_checkpoint_step(checkpoint: Path) -> int:
    return int(checkpoint.name.partition("-")[2])


def get_file_sizes(directory: Path) -> dict[str, int]:
    return {str(path.relative_to(directory)): path.stat().st_size for path in directory.rglob("*") if path.is_file()}


class CheckpointManifestCallback(TrainerCallback):
    """It adds the tokenizer too. Given that, Trainer would rewrite the special tokens in the model's config."""

    def __init__(self, accelerator: Any, tokenizer: Any, run: Run) -> None:
        self.accelerator, self.tokenizer, self.run = accelerator, tokenizer, run

    def on_save(self, args: Any, state: Any, control: Any, **_: Any) -> None:
        self.accelerator.wait_for_everyone()
        if args.should_save:
            directory = Path(args.output_dir, f"checkpoint-{state.global_step}")
            with wrap_write_errors(directory):
                self.tokenizer.save_pretrained(directory)
                sizes = {name: size for name, size in get_file_sizes(directory).items() if name not in UNREAD}
                (directory / "draft").write_text(json.dumps(sizes), encoding="utf-8")
                os.replace(directory / "draft", directory / MANIFEST_NAME)
            self.run.after_saving()
