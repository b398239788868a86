"""The files and config fields that outputs carry over. tests/training/test_every_family.py sweeps the commands."""

import json
import shutil

import pytest
from helpers import CHAT_TEMPLATE, TEXT, make_tokenizer, save_source, say, source
from transformers import AutoConfig, AutoTokenizer

from mhc_transformers import convert, convert_checkpoint, export, finetune, pretrain

ROWS = [TEXT[start : start + 30] for start in range(0, 120, 30)]
SCALING = {"rope_type": "linear", "factor": 2.0}


def edit_json(path, removed=(), **fields):
    path.write_text(json.dumps({k: v for k, v in json.loads(path.read_text()).items() if k not in removed} | fields))


def read_config_fields(directory):
    return json.loads((directory / "config.json").read_text())


def test_only_the_models_own_files_are_copied(tmp_path, source_directory, caplog):
    kept = ("tokenizer.model", "modules.json", "2_Dense/model.safetensors", "prompts/a.txt", "handler.py")
    left = (".env", "runs/log", "onnx/model.onnx", "onnx/config.json", "consolidated.pth", "training_args.bin")
    directory = shutil.copytree(source_directory, tmp_path / "source")
    for name in (*kept, *left):
        (directory / name).parent.mkdir(exist_ok=True)
        (directory / name).write_text("[]")
    convert_checkpoint(directory, output := directory / "converted")
    assert [name for name in (*kept, *left, "converted") if (output / name).exists()] == [*kept]
    assert "consolidated.pth is not copied" in caplog.text


def test_an_export_restores_the_tokenizer_files_that_the_conversion_changed(tmp_path):
    directory = save_source(tmp_path / "source", "qwen2")  # AutoTokenizer corrects the class for this model type
    (directory / "chat_template.jinja").unlink()
    edit_json(directory / "tokenizer_config.json", tokenizer_class="LlamaTokenizer", chat_template=CHAT_TEMPLATE)
    convert_checkpoint(directory, converted := tmp_path / "converted")
    export(converted, tmp_path / "same", ROWS)
    for name in ("tokenizer.json", "tokenizer_config.json"):
        assert (
            (tmp_path / "same" / name).read_bytes()
            == (directory / name).read_bytes()
            != (converted / name).read_bytes()
        )

    (converted / "chat_template.json").write_text(json.dumps({"chat_template": CHAT_TEMPLATE}))
    chats, template = [[say("user", row), say("assistant", "Yes")] for row in ROWS], "New" + CHAT_TEMPLATE
    finetune(converted, chats, tmp_path / "tuned", method="connections", chat_template=template)
    export(tmp_path / "tuned", output := tmp_path / "new", ROWS)
    assert AutoTokenizer.from_pretrained(output).chat_template == template
    for name in ("tokenizer_config.json", "chat_template.json"):
        assert json.loads((output / name).read_text())["chat_template"] == template


def test_a_template_that_only_the_processor_has_is_used(tmp_path, source_directory):
    directory = shutil.copytree(source_directory, tmp_path / "source", ignore=shutil.ignore_patterns("*.jinja"))
    (directory / "chat_template.json").write_text(json.dumps({"chat_template": CHAT_TEMPLATE}))
    chats = [[say("user", row), say("assistant", "Yes")] for row in ROWS]
    assert finetune(directory, chats, tmp_path / "out")["after"]["tokens"] == len("Yes") + 1


@pytest.mark.parametrize("is_edited", [False, True])
def test_a_config_of_transformers_4_stays_readable_there(tmp_path, source_directory, is_edited):
    directory = shutil.copytree(source_directory, tmp_path / "source")
    fields = {"rope_theta": 5e5, "rope_scaling": SCALING, "torch_dtype": "float32", "_name_or_path": "/home/author"}
    edit_json(directory / "config.json", ["rope_parameters", "dtype"], **fields)
    convert_checkpoint(directory, tmp_path / "converted")
    if is_edited:
        text_config = read_config_fields(tmp_path / "converted")["text_config"]
        text_config["rope_parameters"]["rope_theta"] = 1e6
        edit_json(tmp_path / "converted/config.json", text_config=text_config)
    export(tmp_path / "converted", tmp_path / "exported", ROWS)
    found, theta = read_config_fields(tmp_path / "exported"), 1e6 if is_edited else 5e5
    assert (found["rope_theta"], found["rope_scaling"]) == (theta, SCALING) and "_name_or_path" not in found
    assert AutoConfig.from_pretrained(tmp_path / "exported").rope_parameters == SCALING | {"rope_theta": theta}
    pretrain(directory, [TEXT[:900]], tmp_path / "new", 99, plain=True, max_length=8, warmup_steps=0)
    assert read_config_fields(tmp_path / "new")["rope_theta"] == 5e5


def test_without_its_source_an_export_gets_the_fields_of_transformers_4(tmp_path):
    for part in (convert(source(rope_parameters=SCALING | {"rope_theta": 5e5})), make_tokenizer()):
        part.save_pretrained(tmp_path / "converted")
    export(tmp_path / "converted", tmp_path / "exported", ROWS)
    found = read_config_fields(tmp_path / "exported")
    assert (found["rope_theta"], found["rope_scaling"]) == (5e5, SCALING)
