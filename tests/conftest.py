import os
import shutil
import threading
from importlib.util import find_spec

import pytest
import torch

from tools.interpreter import speed_up_interpreter

if not torch.cuda.is_available():
    os.environ.setdefault("TRITON_INTERPRET", "1")
if os.environ.get("TRITON_INTERPRET") == "1" and find_spec("triton"):
    speed_up_interpreter()
if "HF_HUB_ETAG_TIMEOUT" in os.environ:  # huggingface_hub 2 overflows epoll's timeout above 24 days
    os.environ["HF_HUB_ETAG_TIMEOUT"] = str(min(int(os.environ["HF_HUB_ETAG_TIMEOUT"]), 24 * 86400))
if "PYTEST_XDIST_WORKER" in os.environ:
    torch.set_num_threads(1)
    os.environ["OMP_NUM_THREADS"] = "1"


def pytest_addoption(parser):
    parser.addoption("--no-skips", action="store_true", help="a skipped test fails")
    parser.addoption("--all-families", action="store_true", help="a test that is marked `families` takes every type")


def pytest_generate_tests(metafunc):
    if marker := metafunc.definition.get_closest_marker("families"):
        from transformers.models.auto import modeling_auto as auto

        every_type = auto.MODEL_FOR_CAUSAL_LM_MAPPING_NAMES | auto.MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING_NAMES
        metafunc.parametrize("model_type", list(every_type) if metafunc.config.option.all_families else marker.args)


def pytest_collection_modifyitems(config, items):
    has_llama_cpp = shutil.which("llama-server") and "LLAMA_CPP" in os.environ
    present = {"gpu": torch.cuda.is_available(), "vllm": find_spec("vllm"), "llama_cpp": has_llama_cpp}
    present["deepspeed"] = find_spec("deepspeed")
    for marker in (marker for marker, found in present.items() if not found):
        config.hook.pytest_deselected(items=[item for item in items if item.get_closest_marker(marker)])
        items[:] = [item for item in items if not item.get_closest_marker(marker)]


@pytest.hookimpl(wrapper=True)
def pytest_runtest_makereport(item):
    report = yield
    if report.skipped and item.config.getoption("no_skips"):
        report.outcome, report.longrepr = "failed", f"{report.longrepr[2]}, and --no-skips was given"
    return report


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)


@pytest.fixture
def poisoned(monkeypatch):
    """Fill the kernels' fresh buffers with NaN, so that whatever they fail to write shows."""
    new_empty, empty_like = torch.Tensor.new_empty, torch.empty_like

    def poison(t):
        return t.fill_(float("nan")) if t.is_floating_point() else t

    monkeypatch.setattr(torch.Tensor, "new_empty", lambda *args, **kwargs: poison(new_empty(*args, **kwargs)))
    monkeypatch.setattr(torch, "empty_like", lambda *args, **kwargs: poison(empty_like(*args, **kwargs)))


@pytest.fixture
def launches(monkeypatch):
    """The names of the kernels launched from now on. The self-check's, on its own thread, are left out."""
    from mhc_transformers.kernels.fused import builds

    names, original = [], builds.run

    def run_and_record(build, *arguments):
        if not threading.current_thread().name.startswith("ThreadPoolExecutor"):
            names.append(build.name)
        original(build, *arguments)

    monkeypatch.setattr(builds, "run", run_and_record)
    return names


@pytest.fixture(scope="session")
def source_directory(tmp_path_factory):
    from helpers import save_source

    return save_source(tmp_path_factory.mktemp("source"))


@pytest.fixture(scope="session")
def converted_directory(tmp_path_factory, source_directory):
    from mhc_transformers import convert_checkpoint

    directory = tmp_path_factory.mktemp("converted")
    convert_checkpoint(source_directory, directory)
    return directory


@pytest.fixture(scope="session")
def quantizable(tmp_path_factory):
    """A source and its conversion. On a CPU, bitsandbytes needs widths that are multiples of 64, as real ones are."""
    pytest.importorskip("bitsandbytes")
    from helpers import save_source

    from mhc_transformers import convert_checkpoint

    source = save_source(tmp_path_factory.mktemp("wide"), hidden_size=64, intermediate_size=128, head_dim=32)
    converted = tmp_path_factory.mktemp("wide-converted")
    convert_checkpoint(source, converted)
    return source, converted


@pytest.fixture(scope="session")
def corpus(tmp_path_factory):
    from helpers import TEXT

    path = tmp_path_factory.mktemp("data") / "corpus.txt"
    path.write_text(TEXT[:12000], encoding="utf-8")
    return path
