"""`python -m pytest -p tools.ptxrun.plugin --ptx sm_90` runs every Triton launch through the executor."""

import os
from collections import Counter
from typing import Any

import pytest

from . import install, mhc

GPU = pytest.StashKey[Any]()


def pytest_addoption(parser: pytest.Parser) -> None:
    parser.addoption("--ptx", choices=["sm_80", "sm_89", "sm_90"], help="run Triton's PTX for this target on the CPU")


@pytest.hookimpl(tryfirst=True)
def pytest_load_initial_conftests(early_config: pytest.Config) -> None:
    if early_config.known_args_namespace.ptx:
        os.environ["TRITON_INTERPRET"] = "0"  # before a conftest asks for the interpreter


def pytest_sessionstart(session: pytest.Session) -> None:
    if target := session.config.getoption("ptx"):
        session.config.stash[GPU] = install(target)
        mhc.admit_cpu_tensors()


def pytest_terminal_summary(terminalreporter: Any, config: pytest.Config) -> None:
    """Show that the kernels really ran here. Under xdist they ran in the workers, which report nothing."""
    if (gpu := config.stash.get(GPU, None)) and not config.getoption("numprocesses", None):
        names, builds = Counter(run.name for run in gpu.launches), len({run.hash for run in gpu.launches})
        terminalreporter.write_line(f"{gpu.target}: {names.total()} launches of {builds} builds: {dict(names)}")
