"""The package works from outside the checkout. Its dependencies are this environment's."""

import shutil
import subprocess

import pytest
from helpers import ROOT, python

GENERATE = """
import sys, torch, transformers, mhc_transformers
assert mhc_transformers.__file__.startswith(sys.argv[1])
model = transformers.AutoModelForCausalLM.from_pretrained("converted")
print(model.generate(torch.tensor([[5]]), min_new_tokens=3, max_new_tokens=3).numel())
"""


@pytest.mark.parametrize("route", ["wheel", "git"])
def test_installed_package_converts_and_generates(tmp_path, source_directory, route):
    project, site = tmp_path / "project", tmp_path / "site"
    for package in ("mhc_cli", "mhc_transformers"):
        shutil.copytree(ROOT / package, project / package, ignore=shutil.ignore_patterns("__pycache__"))
    for name in ("pyproject.toml", "README.md", "LICENSE"):
        shutil.copy(ROOT / name, project)
    if route == "wheel":
        python("-m", "build", "--wheel", project)
        (requirement,) = project.glob("dist/*.whl")
    else:
        for command in ("init", "add .", "-c user.name=test -c user.email=test@example.com commit -m test"):
            subprocess.run(["git", *command.split()], cwd=project, check=True, capture_output=True)
        requirement = f"git+{project.as_uri()}"
    python("-m", "pip", "install", "--no-deps", "--target", site, requirement)

    outside = {"cwd": tmp_path, "PYTHONPATH": str(site)}
    python(site / "bin" / "mhc", "convert", source_directory, "converted", **outside)
    assert python("-c", GENERATE, site, **outside).stdout == "4\n"
    assert (site / "mhc_transformers/diagnostics/page.html.jinja").is_file()
