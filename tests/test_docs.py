"""Every example in the README and the docs runs as typed, in a copy of the clone where Hub ids name tiny models."""

import re
import shlex
import shutil
import subprocess
import sys

import pytest
import torch
from helpers import ROOT, make_tokenizer, mhc, python, save_source, torchrun

from benchmarks.tiny import tiny_native

PAGES = [ROOT / "README.md", ROOT / "model_card.md", ROOT / "CONTRIBUTING.md", *sorted((ROOT / "docs").glob("*.md"))]


def examples(page):
    return re.findall(r"^```(\w*)\n(.*?)^```", page.read_text("utf-8"), re.MULTILINE | re.DOTALL)


def commands(script):
    return [words for line in script.replace("\\\n", "").splitlines() if (words := shlex.split(line, comments=True))]


def run(words, capsys, directory):
    match words:
        case ["mhc", *arguments]:
            mhc(capsys, *arguments)
        case ["accelerate", *arguments]:  # with no GPU, it starts the processes of a config only for a CPU
            arguments[1:1] = [] if torch.cuda.is_available() else ["--cpu"]
            python("-m", "accelerate.commands.accelerate_cli", *arguments, cwd=directory)
        case ["torchrun", "--nproc-per-node", processes, *arguments]:
            torchrun(processes, *arguments, cwd=directory, launcher="-m")
        case ["transformers", "serve" | "chat", *_] | ["vllm", "serve", *_]:  # tests/serving starts these
            assert any((directory / word / "config.json").is_file() for word in words) or words[1] == "serve"
        case ["python", "-m", module, *arguments] if module.startswith("benchmarks."):  # hours
            assert "usage" in python("-m", module, *arguments, "--help").stdout
        case ["make", *targets]:  # each is this suite, or runs an example that has a test of its own
            subprocess.run(["make", "--dry-run", *targets], cwd=ROOT, check=True, capture_output=True)
        case _:
            assert words in (["pip", "install", "."], ["pip", "install", ".[vllm]"]), (
                f"No test runs {words}."
            )  # test_installation.py


@pytest.fixture(scope="module")
def clone(tmp_path_factory):
    directory = tmp_path_factory.mktemp("clone")
    for name in ("docs", "examples"):
        shutil.copytree(ROOT / name, directory / name)
    shutil.copy(ROOT / "README.md", directory)
    for name in ("SmolLM2-135M", "SmolLM2-135M-Instruct"):
        save_source(directory / "HuggingFaceTB" / name, max_position_embeddings=1024, num_hidden_layers=4)
    for part in (tiny_native("deepseek_v4", vocab_size=99), make_tokenizer()):
        part.save_pretrained(directory / "deepseek-ai" / "DeepSeek-V4-Flash")
    return directory


@pytest.mark.slow
def test_every_example(clone, capsys, monkeypatch):
    """In the README's order, then the docs', since those go on from it."""
    monkeypatch.chdir(clone)
    found = [example for page in PAGES for example in examples(page)]
    for language, code in found:
        print(code, file=sys.stderr)
        assert language in ("python", "sh", "")
        if language == "python":
            exec(code, {"__name__": "__main__"})
        for words in commands(code) if language == "sh" else ():
            run(words, capsys, clone)
    assert len(found) > 10 and (clone / "out" / "tuned" / "adapter_config.json").is_file()
