import itertools
import re

import pytest
import transformers
from helpers import ROOT, python
from PIL import Image

from mhc_transformers import MHCForImageClassification


def example(name, *arguments, **options):
    return python(ROOT / "examples" / f"{name}.py", *arguments, **options).stdout


def test_convert_finetune_generate(tmp_path, source_directory):
    example("convert", source_directory, tmp_path / "converted")
    assert "mhc/forward_gain" in example("finetune", tmp_path / "converted", tmp_path / "adapter")
    assert example("generate", tmp_path / "adapter", "A class is").startswith("A class is")


def test_own_block():
    first, *_, last = map(float, re.findall(r"loss (\S+)", example("own_block")))
    assert last < first / 10


def test_demo(tmp_path, source_directory):
    output = example("demo", source_directory, cwd=tmp_path)
    before, after = map(float, re.search(r"perplexity: (\S+) before, (\S+) after", output).groups())
    assert "logits: 0.0\n" in output and after < before and "Nothing is broken" in output


@pytest.mark.slow
def test_vision(tmp_path):
    """The real ViT learns to tell red from blue. Downloads 350 MB."""
    for name, shade in itertools.product(("red", "blue"), range(4)):
        (tmp_path / "images" / name).mkdir(parents=True, exist_ok=True)
        Image.new("RGB", (32 + shade, 32), name).save(tmp_path / "images" / name / f"{shade}.png")
    example("vision", "google/vit-base-patch16-224", tmp_path / "images", tmp_path / "out")
    classify = transformers.pipeline("image-classification", str(tmp_path / "out" / "tuned"))
    assert isinstance(classify.model, MHCForImageClassification)
    assert [classify(Image.new("RGB", (9, 9), name))[0]["label"] for name in ("red", "blue")] == ["red", "blue"]
