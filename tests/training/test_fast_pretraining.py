"""`pretrain`'s defaults for speed: the streams' dtype, the micro-batch, compilation and the reported throughput."""

import json
import math
from types import SimpleNamespace

import pytest
import torch
from helpers import TEXT, make_trainer, source, trained
from safetensors.torch import load_file
from test_pretrain import SMALL, STEP, config_directory
from transformers import TrainerCallback

from mhc_transformers import MHCCallback, pretrain
from mhc_transformers.integrations.transformers import assume_unpacked_rows
from mhc_transformers.training import micro_batch, runs, throughput
from mhc_transformers.training.checked import CheckedTrainer
from mhc_transformers.training.pretraining_job import drop_training_logits

ON_CPU = SMALL | {"use_cpu": True, "hc_sinkhorn_iters": 2}


@pytest.fixture(scope="module")
def config(tmp_path_factory):
    return config_directory(tmp_path_factory.mktemp("config"))


def get_saved_stream_dtype(directory):
    return json.loads((directory / "config.json").read_text()).get("hc_stream_dtype", "auto")


@pytest.mark.parametrize(
    "options, expected",
    [({}, "auto"), ({"bf16": True}, "bfloat16"), ({"bf16": True, "hc_stream_dtype": "auto"}, "auto")],
)
def test_streams_are_bfloat16_under_autocast(tmp_path, config, corpus, options, expected):
    found = pretrain(config, corpus, tmp_path, 3 * STEP, **ON_CPU | options)
    assert get_saved_stream_dtype(tmp_path) == expected
    assert found["throughput"] == {"tokens_per_second": pytest.approx(3 * STEP / found["curve"][-1]["seconds"])}


def test_a_run_with_no_defaults_version_resumes_with_float32_streams(tmp_path, config, monkeypatch):
    data, options, mark = (
        [TEXT[:1000]],
        ON_CPU | {"bf16": True, "save_steps": 2},
        runs.CheckpointManifestCallback.on_save,
    )
    with monkeypatch.context() as patch:
        patch.setattr(runs, "DEFAULTS_VERSION", 1)
        pretrain(config, data, tmp_path / "whole", 6 * STEP, hc_stream_dtype="auto", **options)

    def save_and_interrupt(*args, **more):
        mark(*args, **more)
        raise KeyboardInterrupt

    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(runs.CheckpointManifestCallback, "on_save", save_and_interrupt)
        patch.setattr(runs, "DEFAULTS_VERSION", 1)
        pretrain(config, data, tmp_path / "parts", 6 * STEP, **options)
    settings = json.loads((tmp_path / "parts" / runs.RECORD).read_text())["settings"]
    assert not settings.keys() & {"defaults_version", "hc_stream_dtype"}
    pretrain(config, data, tmp_path / "parts", 6 * STEP, **options)
    weights = (load_file(tmp_path / name / "model.safetensors") for name in ("whole", "parts"))
    torch.testing.assert_close(*weights, atol=0, rtol=0)
    assert get_saved_stream_dtype(tmp_path / "parts") == "auto"


@pytest.mark.parametrize(
    "given, fitting_count, may_grow, expected",
    [
        ((8, 1), 100, True, (8, 1)),
        ((8, 8), 40, True, (32, 2)),
        ((8, 8), 40, False, (8, 8)),
        ((12, 1), 5, False, (4, 3)),
        ((7, 1), 6, True, (1, 7)),
    ],
)
def test_the_micro_batch_is_the_largest_divisor_that_fits(monkeypatch, given, fitting_count, may_grow, expected):
    monkeypatch.setattr(micro_batch, "count_fitting_sequences", lambda *_: fitting_count)
    args = SimpleNamespace(device="cpu", world_size=1)
    args.per_device_train_batch_size, args.gradient_accumulation_steps = given
    micro_batch.fit_micro_batch(None, args, 32, may_grow)
    assert (args.per_device_train_batch_size, args.gradient_accumulation_steps) == expected


def test_flops_count_the_head_and_only_the_active_experts():
    dense, sparse = source(tie_word_embeddings=False), source("mixtral", tie_word_embeddings=False)
    attention, embeddings, expert = 12 * 2 * 32 * 10, 99 * 32, 3 * 32 * 48
    assert throughput.count_flops_per_token(dense, 10) == 6 * (dense.num_parameters() - embeddings) + attention
    active_count = sparse.num_parameters() - embeddings - 2 * (4 - 2) * expert
    assert throughput.count_flops_per_token(sparse, 10) == 6 * active_count + attention
    names = ("NVIDIA H100 80GB HBM3", "NVIDIA H100 PCIe", "Tesla T4")
    assert list(map(throughput.get_peak_flops, names)) == [989e12, 756e12, None]


def test_a_compiled_step_has_causal_attention_and_returns_no_logits():
    model, input_ids, graphs = source().train(), torch.arange(3, 21).view(2, 9), []
    expected = model(input_ids, labels=input_ids).loss
    drop_training_logits(model)
    compiled = torch.compile(model, fullgraph=True, backend=lambda graph, _: graphs.append(graph) or graph)
    with assume_unpacked_rows():
        found = compiled(input_ids, labels=input_ids, use_cache=False)
    assert found == {"loss": expected, "aux_loss": None} and "is_causal = True" in graphs[0].code
    assert model.eval()(input_ids, labels=input_ids).logits.shape == (2, 9, 99)


def test_the_callback_measures_a_compiled_model(tmp_path):
    torch.compiler.reset()
    trainer = make_trainer(trained(num_hidden_layers=1), tmp_path, max_steps=2, torch_compile_backend="eager")
    trainer.add_callback(callback := MHCCallback(trainer, every=2))
    trainer.train()
    assert len(callback.report.sublayers) == 2


@pytest.mark.gpu
def test_losses_that_are_read_late_name_the_first_bad_step(tmp_path):
    class Poison(TrainerCallback):
        def on_step_end(self, args, state, control, model=None, **_):
            model.lm_head.weight.data += math.nan if state.global_step == 2 else 0

    trainer = make_trainer(source(), tmp_path, CheckedTrainer, use_cpu=False, logging_strategy="no")
    trainer.add_callback(Poison())
    with pytest.raises(FloatingPointError, match="at step 3,"):
        trainer.train()


@pytest.mark.gpu
@pytest.mark.parametrize("family, fitting_count", [("llama", None), ("mixtral", 2)])
def test_the_defaults_on_a_gpu_follow_an_eager_run(tmp_path, corpus, monkeypatch, family, fitting_count):
    config, options = config_directory(tmp_path / "config", family), SMALL | {"save_steps": 4}
    expected = pretrain(
        config, corpus, tmp_path / "eager", 10 * STEP, torch_compile=False, hc_stream_dtype="auto", **options
    )
    if fitting_count:
        monkeypatch.setattr(micro_batch, "count_fitting_sequences", lambda *_: fitting_count)
    found = pretrain(config, corpus, tmp_path / "default", 10 * STEP, **options)
    assert found["after"]["loss"] == pytest.approx(expected["after"]["loss"], abs=0.02)
    assert found["after"]["loss"] < found["before"]["loss"] - 0.3 and found["throughput"]["peak_memory_gib"] > 0
