"""A converted directory in `transformers serve`, and an export in llama.cpp."""

import json
import os
import re
import subprocess
import sys
from pathlib import Path

import pytest
import torch
from helpers import ROOT, TEXT, make_tokenizer, python, say, source, trained
from transformers import AutoTokenizer

from mhc_transformers import convert, convert_checkpoint, export
from tools.servers import post, server

TRANSFORMERS = Path(sys.executable).with_name("transformers")


@pytest.mark.slow
def test_transformers_serve_and_chat(tmp_path):
    model, tokenizer, chat = trained(), make_tokenizer(), [say("user", "Hello")]
    for part in (model, tokenizer):
        part.save_pretrained(directory := tmp_path / "model")
    prompt = tokenizer.apply_chat_template(chat, add_generation_prompt=True, return_tensors="pt")
    reply = model.generate(**prompt, max_new_tokens=8, do_sample=False)[0, prompt.input_ids.shape[1] :]
    expected = tokenizer.decode(reply, skip_special_tokens=True)
    private = {"HF_MODULES_CACHE": str(tmp_path), "HF_HUB_DISABLE_UPDATE_CHECK": "1"}
    with server(TRANSFORMERS, "serve", "--trust-remote-code", HF_HUB_OFFLINE="1", **private) as address:
        found = post(f"{address}/v1/chat/completions", model=str(directory), messages=chat, max_tokens=8, temperature=0)
        assert found["choices"][0]["message"]["content"] == expected
        command = ["env", *map("=".join, private.items()), TRANSFORMERS, "chat", directory, f"{address}/v1"]
        command += ["max_new_tokens=8", "do_sample=False"]
        typed = subprocess.run(
            command, input="Hello\nn\n!exit\n", capture_output=True, text=True, cwd=tmp_path, timeout=300
        )
        assert typed.returncode == 0 and all(word in typed.stdout for word in re.findall(r"\w+", expected)), (
            typed.stdout + typed.stderr
        )


def convert_to_gguf(directory):
    """With llama.cpp's own converter, from the source tree that LLAMA_CPP names."""
    path = directory.with_suffix(".gguf")
    python(Path(os.environ["LLAMA_CPP"], "convert_hf_to_gguf.py"), directory, "--outtype", "f32", "--outfile", path)
    return path


def tokenize_with_llama_cpp(path, text):
    command = ["llama-tokenize", "--model", path, "--prompt", text, "--ids", "--no-bos", "--log-disable"]
    return json.loads(subprocess.run(command, capture_output=True, text=True, check=True).stdout)


def read_gguf(path):
    """Return the tensors, and the fields that don't come from the directory's name or card."""
    reader = pytest.importorskip("gguf").GGUFReader(path)
    fields = {name: field.contents() for name, field in reader.fields.items() if not re.match("general|GGUF", name)}
    return fields, {tensor.name: tensor.data.tobytes() for tensor in reader.tensors}


@pytest.mark.llama_cpp
@pytest.mark.parametrize("family", ["llama", "gemma2"])
def test_llama_cpp_converts_and_tokenizes_a_sentencepiece_export_as_its_source(tmp_path, family):
    import sentencepiece

    source(family, vocab_size=600).save_pretrained(directory := tmp_path / "source")
    with (directory / "tokenizer.model").open("wb") as file:
        options = {"model_type": "bpe", "byte_fallback": True, "normalization_rule_name": "identity", "minloglevel": 2}
        sentencepiece.SentencePieceTrainer.train(
            sentence_iterator=iter(TEXT[:50000].splitlines()), model_writer=file, vocab_size=600, **options
        )
    (directory / "tokenizer_config.json").write_text(json.dumps({"tokenizer_class": "LlamaTokenizer"}))
    convert_checkpoint(directory, tmp_path / "converted")
    export(tmp_path / "converted", tmp_path / "exported", [TEXT[:200]])
    expected, found = map(convert_to_gguf, (directory, tmp_path / "exported"))
    assert read_gguf(found) == read_gguf(expected)
    text = " ".join(TEXT[60000:60400].split())
    pieces = sentencepiece.SentencePieceProcessor(str(directory / "tokenizer.model"))
    prefix = " " * (family == "gemma2")  # llama.cpp puts no blank before Gemma's text
    assert tokenize_with_llama_cpp(found, prefix + text) == pieces.encode(text)


@pytest.mark.llama_cpp
def test_llama_cpp_runs_an_export_of_smollm2(tmp_path):
    name = "HuggingFaceTB/SmolLM2-135M"
    model, tokenizer = convert(name, dtype=torch.float32), AutoTokenizer.from_pretrained(name)
    for layer in model.model.layers:
        layer.attn_hc.bias.data[4:8], layer.ffn_hc.bias.data[4:8] = 0.2 * torch.randn(2)
    for part in (model, tokenizer):
        part.save_pretrained(tmp_path / "model")
    export(tmp_path / "model", tmp_path / "plain", [(ROOT / "LICENSE").read_text()])
    text = " ".join(TEXT[:400].split())
    assert tokenize_with_llama_cpp(convert_to_gguf(tmp_path / "plain"), text) == tokenizer(text).input_ids
    ids = tokenizer("The capital of France is").input_ids
    with server("llama-server", "--model", tmp_path / "plain.gguf", "--ctx-size", 256) as address:
        steps = post(f"{address}/completion", prompt=ids, n_predict=8, temperature=0, n_probs=1)[
            "completion_probabilities"
        ]
    expected = (
        model(torch.tensor([ids + [step["id"] for step in steps]])).logits[0, len(ids) - 1 : -1].log_softmax(-1).max(-1)
    )
    assert expected.indices.tolist() == [step["id"] for step in steps] and len(steps) == 8
    assert expected.values.tolist() == pytest.approx([step["logprob"] for step in steps], abs=0.02)
