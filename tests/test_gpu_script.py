"""`make gpu` passes only what ran to its end."""

import sys

from helpers import ROOT, python

from benchmarks import gpu


def test_a_stage_fails_with_any_command_or_past_its_time(capsys):
    good, bad, endless = ([sys.executable, "-c", code] for code in ("", "exit(1)", "import time; time.sleep(600)"))
    assert gpu.passes([[good, good], [good]], 60)
    assert not gpu.passes([[good, bad], [good]], 60)
    assert not gpu.passes([[endless]], 0.1) and "Out of time" in capsys.readouterr().out


def test_a_skipped_test_fails(tmp_path):
    (tmp_path / "test_skip.py").write_text("import pytest\ndef test_it(): pytest.skip('no reason')")
    done = python(*gpu.pytest("-p", "conftest", tmp_path)[1:], check=False, PYTHONPATH=str(ROOT / "tests"))
    assert done.returncode == 1 and "no reason, and --no-skips" in done.stdout
