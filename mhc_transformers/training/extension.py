"""A pretraining run, which a larger budget extends."""

import shutil
from pathlib import Path
from typing import Any

import xxhash

from ..checkpoints.source import read_json, read_optional_json
from .recording import filter_recorded_fields
from .runs import Run, get_checkpoint_step
from .schedule import UNKNOWN_STEPS, get_cooldown_start

# The fields of config.json that a model from scratch doesn't depend on.
UNHASHED_FIELDS = ("transformers_version", "_name_or_path", "architectures", "dtype", "torch_dtype", "auto_map")


def sort_hashed_fields(fields: dict[str, Any]) -> Any:
    return [
        (key, sort_hashed_fields(value) if isinstance(value, dict) else value)
        for key, value in sorted(fields.items())
        if key not in UNHASHED_FIELDS
    ]


def hash_config_file(name: str) -> str:
    return xxhash.xxh3_64_hexdigest(repr(sort_hashed_fields(read_optional_json(name, "config.json"))).encode())


class ExtendableRun(Run):
    """A run of `steps` steps, which may go on from a finished or unfinished one of another budget.

    In its record, `steps` is the budget under which its checkpoints were written. `results` are those of the model in
    the directory, which stays until a run has finished, and `finished_steps` is that model's budget. A run with
    `max_seconds` has `UNKNOWN_STEPS` until its cool-down.
    """

    def __init__(self, directory: Path, steps: int = 0) -> None:
        self.steps = steps
        self.max_seconds: float | None = None
        super().__init__(directory)

    def resolve_time_budget(self, max_seconds: float) -> int:
        """Return the steps that `max_seconds` came to in this directory, or else `UNKNOWN_STEPS`."""
        record, self.max_seconds = self.read_unfinished_record(), max_seconds
        if record.get("max_seconds") == max_seconds:
            return record["steps"]
        finished_seconds = record["results"]["curve"][-1]["seconds"] if "results" in record else 0
        if max_seconds < record.get("max_seconds", finished_seconds):
            raise FileExistsError(f"{self.directory} holds a longer run. Name a new directory; nothing was changed.")
        return UNKNOWN_STEPS

    def get_streaming(self) -> bool | None:
        """Return whether the run in this directory streams its data, or None if there is no run."""
        record = self.read_unfinished_record()
        return record["settings"].get("streaming", False) if record else None

    def hash_config(self, name: str, source: Any) -> str:
        """Hash the config as it is written in `name`, so that another version of Transformers gives the same hash.

        Version 1 hashed the resolved `source` config with Transformers' version, which its checkpoints record.
        """
        if self.version > 1:
            return hash_config_file(name)
        text, current = source.to_json_string(), source.to_dict()["transformers_version"]
        paths = (path / "config.json" for path in (*self.list_checkpoints(), self.directory))
        saved = next((read_json(path)["transformers_version"] for path in paths if path.is_file()), current)
        return xxhash.xxh3_64_hexdigest(text.replace(f'"{current}"', f'"{saved}"').encode())

    def is_final(self, record: dict[str, Any]) -> bool:
        return "results" in record and "steps" not in record

    def get_finished_steps(self) -> int:
        record = self.read_unfinished_record()
        return record.get("finished_steps", record["steps"]) if "results" in record else 0

    def require_same_settings(self) -> bool:
        afresh = super().require_same_settings()
        is_shorter = self.steps < self.read_unfinished_record().get("steps", 0)
        reached = max(map(get_checkpoint_step, self.list_checkpoints()), default=0)
        has_passed = is_shorter and reached > get_cooldown_start(self.steps) and not self.get_results()
        if not afresh and (has_passed or self.get_finished_steps() > self.steps):
            raise FileExistsError(f"{self.directory} holds a longer run. Name a new directory; nothing was changed.")
        return afresh

    def get_results(self) -> dict[str, Any] | None:
        """Of this very run, if it has finished."""
        is_finished = self.get_finished_steps() == self.steps and not self.find_changed_settings()
        return self.read_unfinished_record()["results"] if is_finished else None

    def begin(self) -> None:
        if self.require_same_settings() and "results" in self.read_unfinished_record():
            self.write(self.read_unfinished_record() | {"finished_steps": 0})  # they are of other learning rates
        if (earlier := self.read_unfinished_record().get("steps", self.steps)) < self.steps:
            for path in (
                path for path in self.list_checkpoints() if get_checkpoint_step(path) > get_cooldown_start(earlier)
            ):
                shutil.rmtree(path)
        super().begin()

    def update_record(self, **more: Any) -> None:
        record = self.read_unfinished_record()
        finished = (
            {"results": record["results"], "finished_steps": self.get_finished_steps()} if "results" in record else {}
        )
        budget = {"max_seconds": self.max_seconds} if self.max_seconds else {}
        super().update_record(steps=self.steps, **budget | finished | more)

    def after_saving(self) -> None:
        self.prune_checkpoints(
            {get_cooldown_start(self.steps), *map(get_checkpoint_step, self.list_checkpoints()[-2:])}
        )

    def finish(self, **record: Any) -> None:
        self.update_record(finished_steps=self.steps, **record)
        self.clean_up()

    def clean_up(self) -> None:
        """The checkpoints of an unfinished extension stay."""
        record = self.read_unfinished_record()
        if record["steps"] == self.get_finished_steps():
            self.prune_checkpoints({get_cooldown_start(record["steps"])})
        self.remove_pickled_arguments()
        self.write(record | {"settings": filter_recorded_fields(record["settings"])})
