import json
import shutil

import pytest
import torch
from helpers import assert_same_logits, logits, make_tokenizer, mhc, python, save_source, source
from safetensors.torch import load_file, save_file
from transformers import AutoModelForCausalLM, AutoTokenizer, Gemma3Config, Gemma3ForConditionalGeneration, LlamaConfig

from benchmarks.tiny import tiny_config
from mhc_transformers import convert, convert_checkpoint
from mhc_transformers.checkpoints import tensors, weights
from mhc_transformers.checkpoints.output_directory import STAGE, lock_directory

load = AutoModelForCausalLM.from_pretrained


def contents(directory):
    return {path.name: path.read_bytes() for path in directory.iterdir()}


@pytest.fixture
def copied(tmp_path, source_directory):
    return shutil.copytree(source_directory, tmp_path / "copy")


def test_directory_keeps_tokenizer_generation_config_and_licence(source_directory, converted_directory):
    chat = [{"role": "user", "content": "Hello"}]
    first, second = (
        AutoTokenizer.from_pretrained(f).apply_chat_template(chat) for f in (source_directory, converted_directory)
    )
    assert first == second
    assert (
        load(converted_directory).generation_config.eos_token_id
        == convert(source_directory).generation_config.eos_token_id
        == [2, 3]
    )
    card = (converted_directory / "README.md").read_text()
    assert "license: apache-2.0" in card and source_directory.name in card and str(source_directory.parent) not in card
    assert (converted_directory / "LICENSE").read_text() == "The source's licence."
    assert not any(
        path.is_symlink() or path.stat().st_nlink > 1 or path.name[0] == "." for path in converted_directory.iterdir()
    )


@pytest.mark.parametrize("family", ["qwen2", "olmo2", "granite", "phi3"])
def test_tokenizer_class_corrected_by_model_type_is_kept(tmp_path, family):
    directory = save_source(tmp_path / "source", family)
    declared = json.loads((directory / "tokenizer_config.json").read_text()) | {"tokenizer_class": "LlamaTokenizer"}
    (directory / "tokenizer_config.json").write_text(json.dumps(declared))
    convert_checkpoint(directory, tmp_path / "out")
    found, expected = (
        AutoTokenizer.from_pretrained(f)("Two words, 123.").input_ids for f in (tmp_path / "out", directory)
    )
    assert found == expected


def test_loaded_source_is_left_alone(source_directory):
    plain = load(source_directory).train()
    before, config = logits(plain), plain.config.to_dict()
    model = convert(plain, dtype=torch.bfloat16)
    assert torch.equal(logits(model), logits(load(source_directory, dtype=torch.bfloat16)))
    for parameter in convert(plain).parameters():
        parameter.data.zero_()
    assert torch.equal(logits(plain), before) and plain.config.to_dict() == config
    assert model.name_or_path == model.config.name_or_path == convert(source_directory).name_or_path == ""


def test_patched_source_is_refused():
    plain = source()
    plain.model.layers[0].forward = lambda hidden_states, **_: 2 * hidden_states
    with pytest.raises(ValueError, match="patched"):
        convert(plain)


@pytest.mark.parametrize("kind", ["sharded", "tied", "bin", "sharded bin"])
def test_kinds_of_checkpoint(tmp_path, kind, monkeypatch):
    monkeypatch.setattr(tensors, "PIECE", 1024)
    monkeypatch.setattr(tensors, "BUFFER", 1000)
    plain, directory = source(dtype=torch.bfloat16, tie_word_embeddings=kind != "sharded"), tmp_path / "source"
    plain.save_pretrained(directory, max_shard_size=10_000 if kind == "sharded" else "1GB")
    if "bin" in kind:
        (directory / "model.safetensors").unlink()
        state = {name: t.T.contiguous().T if "q_proj" in name else t for name, t in plain.state_dict().items()}
        files = {name: f"pytorch_model{f'-{len(name) % 2}' * (kind != 'bin')}.bin" for name in state}
        for file in set(files.values()):
            torch.save({name: t for name, t in state.items() if files[name] == file}, directory / file)
        if kind != "bin":
            (directory / "pytorch_model.bin.index.json").write_text(json.dumps({"metadata": {}, "weight_map": files}))
    convert_checkpoint(directory, tmp_path / "out")
    assert torch.equal(logits(load(tmp_path / "out")), logits(load(directory)))


def test_text_only(tmp_path, capsys):
    vision = {
        "hidden_size": 16,
        "intermediate_size": 16,
        "num_hidden_layers": 1,
        "num_attention_heads": 2,
        "image_size": 32,
    }
    whole = Gemma3ForConditionalGeneration(
        Gemma3Config(text_config=tiny_config("gemma3_text"), vision_config=vision, mm_tokens_per_image=4)
    )
    whole.save_pretrained(tmp_path / "source")
    mhc(capsys, "convert", tmp_path / "source", tmp_path / "out", "--text-only")
    convert(tmp_path / "source", text_only=True).save_pretrained(tmp_path / "saved")
    for name in ("out", "saved"):
        assert_same_logits(load(tmp_path / name), whole)
        assert all(
            key.startswith("model.") and "vision" not in key for key in load_file(tmp_path / name / "model.safetensors")
        )


def truncate(directory):
    weights = directory / "model.safetensors"
    weights.write_bytes(weights.read_bytes()[:-100])


def edit_tensors(change):
    return lambda directory: (
        save_file(change(load_file(directory / "model.safetensors")), directory / "edited")
        or (directory / "edited").replace(directory / "model.safetensors")
    )


@pytest.mark.parametrize(
    "damage, message",
    [
        (shutil.rmtree, "no such directory"),
        (lambda directory: (directory / "config.json").unlink(), "no config.json"),
        (lambda directory: (directory / "config.json").write_text("{"), "not a valid JSON"),
        (lambda directory: (directory / "model.safetensors").unlink(), "model.safetensors"),
        (truncate, "truncated"),
        (
            edit_tensors(lambda t: {k: v for k, v in t.items() if "1.mlp.up" not in k}),
            "lacks 1 .* model.layers.1.mlp.up_proj",
        ),
        (edit_tensors(lambda t: t | {"model.norm.weight": torch.ones(3)}), r"model.norm.weight has shape \[3\]"),
        (lambda directory: convert(directory).save_pretrained(directory), "already converted"),
        (lambda directory: source("doge").save_pretrained(directory), "'doge'.*more with their residual"),
        (lambda directory: source("openai-gpt").save_pretrained(directory), "'openai-gpt'.*post-LayerNorm"),
    ],
)
def test_bad_source_gets_one_error_and_no_output(tmp_path, copied, damage, message):
    damage(copied)
    for attempt in (lambda: convert(copied), lambda: convert_checkpoint(copied, tmp_path / "out")):
        with pytest.raises((ValueError, OSError), match=message):
            attempt()
    assert not (tmp_path / "out").exists()


def test_bad_output_loses_nothing(tmp_path, copied, capsys):
    before = contents(copied)
    (tmp_path / "link").symlink_to(copied)
    assert "is the source" in mhc(capsys, "convert", copied, tmp_path / "link", status=2)
    assert "not an empty directory" in mhc(capsys, "convert", copied, tmp_path, status=2)
    assert "not an empty directory" in mhc(capsys, "convert", copied, copied / "LICENSE", status=2)
    assert "hc_mult" in mhc(capsys, "convert", copied, tmp_path / "out", "--hc-mult", 17, status=2)
    with lock_directory(tmp_path / "busy"):
        assert "Another run" in mhc(capsys, "convert", copied, tmp_path / "busy", status=2)
    assert contents(copied) == before


def test_interrupted_conversion_leaves_nothing(tmp_path, source_directory, monkeypatch):
    def interrupt(*_):
        raise KeyboardInterrupt

    monkeypatch.setattr(weights, "has_same_prefix", interrupt)
    with pytest.raises(KeyboardInterrupt):
        convert_checkpoint(source_directory, tmp_path / "out")
    assert not (tmp_path / "out").exists()


def test_killed_conversion_can_be_repeated(tmp_path, source_directory):
    (tmp_path / STAGE).mkdir()
    (tmp_path / STAGE / "model.safetensors").write_bytes(b"half")
    convert_checkpoint(source_directory, tmp_path)
    assert_same_logits(load(tmp_path), load(source_directory))


def test_checking_a_huge_architecture_takes_little_memory(tmp_path):
    shape = {"hidden_size": 8192, "intermediate_size": 28672, "num_attention_heads": 64, "vocab_size": 128256}
    LlamaConfig(**shape, num_hidden_layers=80).save_pretrained(tmp_path)
    make_tokenizer().save_pretrained(tmp_path)
    script = """
import re, sys, mhc_transformers
try:
    mhc_transformers.convert_checkpoint(sys.argv[1], sys.argv[1] + "/out")
except FileNotFoundError:  # for the weights, which are read after the check
    print(re.search(r"VmHWM:\\s*(\\d+)", open("/proc/self/status").read())[1])
"""
    assert int(python("-c", script, tmp_path).stdout) < 1.5 * 2**20
