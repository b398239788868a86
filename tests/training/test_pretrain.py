import json
import shutil

import numpy
import pytest
import torch
from helpers import TEXT, make_tokenizer, make_trainer, mhc, source
from safetensors.torch import load_file
from transformers import AutoConfig, AutoModelForCausalLM

from benchmarks.tiny import tiny_config
from mhc_transformers import MHCCallback, evaluate_model, inspect_model, pretrain
from mhc_transformers.data.concatenated import ConcatenatedDataset
from mhc_transformers.data.windows import read_windows
from mhc_transformers.training import runs
from mhc_transformers.training.initialization import scale_embeddings
from mhc_transformers.training.pretrain import compute_default_learning_rate

SMALL = {"max_length": 32, "per_device_train_batch_size": 4, "warmup_steps": 3, "eval_data": [TEXT[-300:]]}
STEP = 4 * 32


def config_directory(directory, family="llama", **fields):
    tiny_config(family, vocab_size=99, num_hidden_layers=2, **fields).save_pretrained(directory)
    make_tokenizer().save_pretrained(directory)
    return directory


@pytest.fixture(scope="module")
def config(tmp_path_factory):
    return config_directory(tmp_path_factory.mktemp("config"), attention_dropout=0.1)


def assert_same_weights(*directories):
    torch.testing.assert_close(
        *(load_file(directory / "model.safetensors") for directory in directories), atol=0, rtol=0
    )


def test_documents_lie_end_to_end():
    texts = [TEXT[:100], "ab", TEXT[100:115], TEXT[200:260]]
    sequences = ConcatenatedDataset(read_windows(texts, make_tokenizer(), 16), 16, 1)
    ids = numpy.concatenate([sequence["input_ids"] for sequence in sequences])
    assert make_tokenizer().decode(ids) == "</s>".join(texts)[:-4]  # 181 tokens make 11 sequences
    with pytest.raises(ValueError, match="fewer than one step"):
        ConcatenatedDataset(read_windows(texts, make_tokenizer(), 16), 16, 99)


def test_compare_pairs_the_runs_and_writes_both_models(tmp_path, capsys, config, corpus):
    (held_out := tmp_path / "held.txt").write_text(TEXT[-900:])
    start = (
        "pretrain",
        config,
        "--data",
        corpus,
        "--eval-data",
        held_out,
        "--max-length",
        32,
        "--output",
        tmp_path / "out",
    )
    start += ("--warmup-steps", 3, "--compare", "--hc-mult", 2, "--max-tokens", "5e3")
    found = mhc(capsys, *start, "--json")
    first, *_, last = found["comparison"]
    assert (
        abs(first["loss_difference"]) < 1e-5 and last["tokens"] == 5120 and last["mhc_loss"] < first["mhc_loss"] - 0.5
    )
    scores = evaluate_model([tmp_path / "out" / arm for arm in ("plain", "mhc")], held_out, max_length=32)
    for key in ("loss_difference", "difference_standard_error"):
        assert found[key] == pytest.approx(scores[key], abs=1e-5)
    assert f"{found['loss_difference']:+.4f}" in (tmp_path / "out/comparison.md").read_text()
    assert (tmp_path / "out/comparison.png").read_bytes().startswith(b"\x89PNG")
    assert AutoModelForCausalLM.from_pretrained(tmp_path / "out/mhc").config.hc_mult == 2
    assert not any(bytes(tmp_path) in path.read_bytes() for path in (tmp_path / "out").rglob("*") if path.is_file())
    assert "finished run" in mhc(capsys, *start, status=2)
    assert "| 6,144 |" in mhc(capsys, *start[:-1], 6000)


def test_with_still_connections_it_follows_the_baseline(tmp_path, config, corpus):
    """So the two have the same weights and batches."""
    rates = dict.fromkeys(("hc_learning_rate", "hc_weight_learning_rate", "hc_scale_learning_rate"), 0)
    found = pretrain(config, corpus, tmp_path, 10 * STEP, compare=True, max_grad_norm=0, **SMALL | rates)
    assert all(abs(row["loss_difference"]) < 1e-4 for row in found["comparison"]) and len(found["comparison"]) == 11


def test_connections_can_join_midway(tmp_path, config, corpus):
    found = pretrain(config, corpus, tmp_path, 10 * STEP, compare=True, connect_after=5 * STEP, **SMALL)
    assert [abs(row["loss_difference"]) > 2e-6 for row in found["comparison"]][::2] == [False] * 3 + [True] * 3


@pytest.mark.parametrize(
    "options", [{}, {"muon": True, "hc_single_pass": True, "connect_after": 6 * STEP}, {"plain": True}]
)
def test_resuming_and_extending_give_the_whole_run_bit_for_bit(tmp_path, config, monkeypatch, options):
    """Over several passes of the data, and with dropout."""
    data, options, mark = [TEXT[:1000]], SMALL | options | {"save_steps": 4}, runs.CheckpointManifestCallback.on_save
    expected = pretrain(config, data, tmp_path / "whole", 20 * STEP, **options)

    def stop(*args, **more):
        mark(*args, **more)
        raise KeyboardInterrupt

    with monkeypatch.context() as patch:
        patch.setattr(runs.CheckpointManifestCallback, "on_save", stop)
        for _ in range(2):
            with pytest.raises(KeyboardInterrupt):
                pretrain(config, data, tmp_path / "parts", 12 * STEP, **options)
    pretrain(config, data, tmp_path / "parts", 12 * STEP, **options)
    assert [path.name for path in (tmp_path / "parts").glob("checkpoint-*")] == ["checkpoint-10"]
    assert pretrain(config, data, tmp_path / "parts", 20 * STEP, **options)["after"] == expected["after"]
    assert_same_weights(tmp_path / "whole", tmp_path / "parts")
    with pytest.raises(FileExistsError, match="longer run"):
        pretrain(config, data, tmp_path / "parts", 12 * STEP, **options)
    with pytest.raises(FileExistsError, match="another seed"):
        pretrain(config, data, tmp_path / "parts", 30 * STEP, seed=1, **options)


@pytest.mark.parametrize("family", ["gpt2", "mixtral", "gemma2", "deepseek_v4"])
def test_other_families(tmp_path, corpus, family):
    found = pretrain(config_directory(tmp_path / "config", family), corpus, tmp_path / "out", 10 * STEP, **SMALL)
    assert found["after"]["loss"] < found["before"]["loss"] - 0.3
    assert inspect_model(tmp_path / "out", ["Some text."]).trained


@pytest.mark.parametrize("tied, width, std", [(False, 64, 0.1), (True, 64, 1 / 8), (True, 4096, 0.02)])
def test_the_embeddings_default_scale(tied, width, std):
    model = source(hidden_size=width, num_hidden_layers=1, tie_word_embeddings=tied)
    torch.nn.init.normal_(model.get_input_embeddings().weight, std=0.02)
    scale_embeddings(model, None)
    assert model.get_input_embeddings().weight.std().item() == pytest.approx(std, rel=0.02)


@pytest.mark.parametrize(
    "width, tokens, rate", [(64, 2048, 4e-3), (256, 2048, 1e-3), (512, 8192, 1e-3), (4096, 4_000_000, 3.3e-4)]
)
def test_the_default_rate_follows_the_width_and_the_batch(width, tokens, rate):
    assert compute_default_learning_rate(width, tokens) == rate


def test_accumulated_steps_count_towards_the_default_rate(tmp_path, config, corpus):
    options = SMALL | {"plain": True, "gradient_accumulation_steps": 2}
    rate = compute_default_learning_rate(AutoConfig.from_pretrained(config).hidden_size, 2 * STEP)
    expected = pretrain(config, corpus, tmp_path / "given", 6 * STEP, learning_rate=rate, **options)
    assert pretrain(config, corpus, tmp_path / "default", 6 * STEP, **options)["after"] == expected["after"]


@pytest.mark.parametrize("options", [{}, {"hc_mult": 3}, {"hc_mixing": "identity"}, {"connect_after": STEP}])
def test_only_the_default_connections_start_split_by_depth(tmp_path, corpus, options):
    config, frozen = config_directory(tmp_path / "config"), {"hc_learning_rate": 0.0}
    found = pretrain(config, corpus, tmp_path / "out", 3 * STEP, compare=True, **SMALL, **frozen, **options)
    assert found["mhc"]["before"]["loss"] == pytest.approx(found["plain"]["before"]["loss"], abs=1e-6)
    n, weights = options.get("hc_mult", 4), load_file(tmp_path / "out/mhc/model.safetensors")
    first, last = (2 * weights[f"model.layers.{name}_hc.bias"][n : 2 * n].sigmoid() for name in ("0.attn", "1.ffn"))
    expected = [1] * 2 * n if options else [0.15, 0.15, 1.85, 1.85, 0.15, 1.85, 1.85, 0.15]
    assert [*first.tolist(), *last.tolist()] == pytest.approx(expected, abs=1e-6)


def test_weights_are_not_read_and_settings_are(tmp_path, converted_directory, corpus):
    directory = shutil.copytree(converted_directory, tmp_path / "config")
    (directory / "model.safetensors").write_text("not weights")
    (directory / "config.json").write_text(
        json.dumps(json.loads((directory / "config.json").read_text()) | {"hc_mult": 3})
    )
    pretrain(directory, corpus, tmp_path / "out", STEP, embedding_std=0.5, **SMALL)
    model = AutoModelForCausalLM.from_pretrained(tmp_path / "out")
    assert model.config.hc_mult == 3 and model.get_input_embeddings().weight.std().item() == pytest.approx(
        0.5, abs=0.02
    )


def test_mistakes_are_refused(tmp_path, config, corpus):
    native, out = config_directory(tmp_path / "native", "deepseek_v4"), tmp_path / "out"
    tiny_config("llava").save_pretrained(multimodal := shutil.copytree(config, tmp_path / "multimodal"))
    for directory, output, options, cause in [
        (config, out, {"plain": True, "compare": True}, "leave --plain out"),
        (config, out, {"connect_after": 999}, "below max_tokens"),
        (config, out, {"embedding_std": 0}, "embedding_std must be"),
        (config, out, {"max_steps": 3}, "takes no max_steps"),
        (config, out, {"warmup_steps": 0.1}, "share of steps"),
        (config, out, {"hc_mult": 1}, "hc_mult must be"),
        (config, native, {"compare": True}, "other than a comparison"),
        (config, native, {}, "not an empty directory"),
        (native, out, {"plain": True}, "no plain baseline"),
        (multimodal, out, {}, "multimodal"),
    ]:
        with pytest.raises((ValueError, FileExistsError), match=cause):
            pretrain(directory, corpus, output, 999, **options)
    assert not out.exists()


def test_the_callback_is_harmless_on_a_plain_model(tmp_path):
    trainer = make_trainer(source(), tmp_path)
    trainer.add_callback(callback := MHCCallback(trainer, every=1))
    assert trainer.train().global_step == 4 and callback.report is None
