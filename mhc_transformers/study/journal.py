"""A study's runs as the trials of an Optuna study, in a journal file that several workers share."""

from collections.abc import Iterable, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import asdict
from pathlib import Path
from typing import Any

import optuna
from filelock import FileLock, Timeout
from optuna.storages.journal import JournalFileBackend, JournalStorage
from optuna.trial import TrialState

from .plan import Result, Task

JOURNAL, RUNS = "journal.log", "runs"


class Journal:
    """A worker holds a run's file lock while it trains. The system releases the lock of a worker that was killed."""

    def __init__(self, directory: Path) -> None:
        self.directory = directory
        optuna.logging.set_verbosity(optuna.logging.ERROR)
        lock = FileLock(directory / ".journal.lock")  # Optuna's own lock would outlive a killed worker
        with lock, (directory / JOURNAL).open("a+b") as file:  # a full disk may have left half a line
            file.seek(0)
            file.truncate(file.read().rfind(b"\n") + 1)
        storage = JournalStorage(JournalFileBackend(str(directory / JOURNAL), lock))  # type: ignore[arg-type]
        self.study = optuna.create_study(storage=storage, study_name="mhc", load_if_exists=True)

    def get_settings(self) -> dict[str, Any] | None:
        return self.study.user_attrs.get("settings")

    def set_settings(self, settings: dict[str, Any]) -> None:
        self.study.set_user_attr("settings", settings)

    def read_results(self) -> dict[str, Result]:
        trials = self.study.get_trials(deepcopy=False, states=[TrialState.COMPLETE])
        return {trial.user_attrs["key"]: trial.user_attrs["result"] for trial in trials}

    def start_trial(self, task: Task) -> optuna.Trial:
        """The caller holds the run's lock, so another trial of this run that is still running has lost its worker."""
        for abandoned in self.study.get_trials(deepcopy=False, states=[TrialState.RUNNING]):
            if abandoned.user_attrs.get("key") == task.spec.key:
                self.study.tell(abandoned.number, state=TrialState.FAIL)
        trial = self.study.ask()
        trial.set_user_attr("key", task.spec.key)
        trial.set_user_attr("run", asdict(task.spec) | {"description": task.description})
        return trial

    @contextmanager
    def claim_task(self, tasks: Iterable[Task]) -> Iterator[tuple[Task, optuna.Trial] | None]:
        """Hold the first of `tasks` that is neither finished nor held by another worker, if there is one."""
        for task in tasks:
            with ExitStack() as stack:
                try:
                    stack.enter_context(FileLock(self.directory / RUNS / f"{task.spec.key}.lock", timeout=0))
                except Timeout:
                    continue
                if task.spec.key not in self.read_results():
                    yield task, self.start_trial(task)
                    return
        yield None

    def finish_trial(self, trial: optuna.Trial, result: Result) -> None:
        trial.set_user_attr("result", result)
        self.study.tell(trial, float("inf") if result["tuning_loss"] is None else result["tuning_loss"])
