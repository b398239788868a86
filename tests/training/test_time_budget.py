"""`pretrain --max-seconds`, on a clock that only steps and evaluations advance."""

from types import SimpleNamespace

import pytest
from helpers import TEXT, mhc
from test_pretrain import SMALL, STEP, assert_same_weights, config_directory
from test_streaming import interrupt_after_saves

from mhc_transformers import pretrain
from mhc_transformers.training import schedule
from mhc_transformers.training.gradient_norms import summarize_gradient_norms

DATA, OPTIONS = [TEXT[:1000]], SMALL | {"save_steps": 5, "plain": True}


@pytest.fixture(scope="module")
def config(tmp_path_factory):
    return config_directory(tmp_path_factory.mktemp("config"), attention_dropout=0.1)


@pytest.fixture(autouse=True)
def clock(monkeypatch):
    clock = SimpleNamespace(seconds=0.0)
    monkeypatch.setattr(schedule, "time", SimpleNamespace(perf_counter=lambda: clock.seconds))
    for name, seconds in {"training_step": 0.5, "evaluate": 100, "_save_checkpoint": 100}.items():
        method = getattr(schedule.ScheduledTrainer, name)

        def advance_clock(*args, method=method, seconds=seconds, **kwargs):
            clock.seconds += seconds
            return method(*args, **kwargs)

        monkeypatch.setattr(schedule.ScheduledTrainer, name, advance_clock)


def test_a_budget_of_time_gives_the_run_of_as_many_tokens_also_resumed_and_extended(tmp_path, config, monkeypatch):
    expected = pretrain(config, DATA, tmp_path / "tokens", 30 * STEP, **OPTIONS)
    arguments = config, DATA, tmp_path / "seconds"
    for count in (1, 3):  # before the cool-down, and at its start
        interrupt_after_saves(monkeypatch, count, *arguments, max_seconds=10, **OPTIONS)
    curve = pretrain(*arguments, max_seconds=10, **OPTIONS)["curve"]
    assert [point["seconds"] for point in curve] == list(range(11)) and curve[-1]["tokens"] == 20 * STEP
    for seconds, cause in ((10, "Raise --max-seconds"), (9, "longer run")):
        with pytest.raises(FileExistsError, match=cause):
            pretrain(*arguments, max_seconds=seconds, **OPTIONS)
    found = pretrain(*arguments, max_seconds=15, **OPTIONS)
    assert found["gradient_norms"] == expected["gradient_norms"] and len(found["gradient_norms"]["maxima"]) == 30
    assert_same_weights(tmp_path / "tokens", tmp_path / "seconds")


def test_the_command_takes_one_budget(tmp_path, capsys, config, corpus):
    start = "pretrain", config, "--data", corpus, "--output", tmp_path, "--max-length", 16
    for options, cause in [
        ((), "Give one budget"),
        (("--max-seconds", 1, "--max-tokens", 999), "Give one budget"),
        (("--max-seconds", "nan"), "above 0"),
        (("--max-seconds", 1, "--compare"), "--compare needs --max-tokens"),
        (("--max-seconds", 1, "--connect-after", 999), "--connect-after needs --max-tokens"),
    ]:
        assert cause in mhc(capsys, *start, *options, status=2)
    assert mhc(capsys, *start, "--max-seconds", 2.5, "--json")["curve"][-1]["seconds"] == 2.5


def test_every_step_can_start_a_cool_down():
    for step in [*range(1, 500), 10**6 + 3]:
        assert schedule.get_cooldown_start(schedule.get_steps_for_cooldown(step)) == step


def test_a_spike_is_measured_against_the_steps_before_it():
    norms = [10 / (1 + step / 50) for step in range(1000)]
    assert summarize_gradient_norms(norms)["spike_count"] == 0
    norms[900], norms[950] = 2.5, float("inf")
    summary = summarize_gradient_norms(norms)
    assert (summary["spike_count"], summary["interval"], summary["maxima"][180]) == (1, 5, 2.5)
