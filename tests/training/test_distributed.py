"""Two real processes against one."""

import json

import pytest
from helpers import ROOT, TEXT, launch, mhc, python, save_source
from transformers import AutoModelForCausalLM

from mhc_transformers import finetune, pretrain

pytestmark = pytest.mark.slow
JOB = ROOT / "tests/training/distributed_job.py"


@pytest.fixture(scope="module")
def alone(tmp_path_factory):
    directory = tmp_path_factory.mktemp("alone")
    python(JOB, directory, PYTHONPATH=f"{ROOT}:{ROOT / 'tests'}")
    return json.loads((directory / "found.json").read_text())


@pytest.mark.parametrize("kind", ["ddp", "fsdp2"])
def test_training_and_inspecting(tmp_path, alone, kind):
    launch(kind, JOB, tmp_path)
    found = json.loads((tmp_path / "found.json").read_text())
    assert found["sharded"] == (kind == "fsdp2")
    for key in ("losses", "curves", "report"):
        assert found[key] == pytest.approx(alone[key], rel=2e-3, abs=1e-6)


def test_fsdp_in_bfloat16_keeps_connections_float32(tmp_path, alone):
    launch("fsdp2", JOB, tmp_path, precision="bf16")
    found = json.loads((tmp_path / "found.json").read_text())
    assert found["sharded"] and found["dtypes"] == {"mlp": "torch.bfloat16", "attn_hc": "torch.float32"}
    assert found["losses"] == pytest.approx(alone["losses"], rel=2e-2)


@pytest.mark.parametrize("kind, method", [("ddp", "lora"), ("fsdp2", "lora"), ("fsdp2", "full")])
def test_the_command(tmp_path, capsys, converted_directory, corpus, kind, method):
    (held_out := tmp_path / "held.txt").write_text(TEXT[12000:13000])
    options = {"method": method, "max_length": 32, "max_steps": 4, "save_steps": 2, "learning_rate": 3e-3}
    expected = finetune(
        converted_directory, corpus, tmp_path / "alone", eval_data=held_out, per_device_train_batch_size=8, **options
    )
    flags = [f"--{name.replace('_', '-')}={value}" for name, value in options.items()]
    command = ("finetune", converted_directory, "--data", corpus, "--eval-data", held_out, "--output", tmp_path / "two")
    found = json.loads(launch(kind, "-m", "mhc_transformers", *command, *flags, "--json").stdout.splitlines()[-1])
    assert found["before"] == pytest.approx(expected["before"], rel=1e-4)
    assert found["after"] == pytest.approx(expected["after"], rel=1e-3)
    reloaded = mhc(capsys, "eval", tmp_path / "two", "--data", held_out, "--max-length", 32, "--json")
    assert reloaded == pytest.approx(found["after"], rel=1e-4)


def test_pretraining_a_comparison(tmp_path, source_directory, corpus):
    options = {"max_length": 32, "warmup_steps": 2, "save_steps": 2}
    expected = pretrain(source_directory, corpus, tmp_path / "alone", 1280, compare=True, **options)
    flags = [f"--{name.replace('_', '-')}={value}" for name, value in options.items()]
    command = (
        "pretrain",
        source_directory,
        "--data",
        corpus,
        "--output",
        tmp_path / "two",
        "--max-tokens=1280",
        "--compare",
    )
    printed = launch("fsdp2", "-m", "mhc_transformers", *command, *flags, "--per-device-train-batch-size=4", "--json")
    found = json.loads(printed.stdout.splitlines()[-1])
    for arm in ("plain", "mhc"):
        assert found[arm]["after"] == pytest.approx(expected[arm]["after"], rel=1e-3)
        assert (tmp_path / "two" / arm / "model.safetensors").is_file()


def test_deepseek_v4_pretrains_under_ddp_with_one_bias_update_for_both_processes(tmp_path, corpus):
    """Its indexer gets no gradient, which DDP must be told."""
    layers = {"layer_types": ["compressed_sparse_attention"] * 2, "mlp_layer_types": ["hash_moe", "moe"]}
    config = save_source(tmp_path / "config", "deepseek_v4", **layers)
    pretrain(config, corpus, tmp_path / "alone", 768, max_length=32, warmup_steps=1)
    options = ("--max-tokens=768", "--max-length=32", "--warmup-steps=1", "--per-device-train-batch-size=4")
    launch(
        "ddp", "-m", "mhc_transformers", "pretrain", config, "--data", corpus, "--output", tmp_path / "two", *options
    )
    alone, two = (AutoModelForCausalLM.from_pretrained(tmp_path / name).model.layers[1] for name in ("alone", "two"))
    assert two.mlp.gate.e_score_correction_bias.tolist() == alone.mlp.gate.e_score_correction_bias.tolist() != [0] * 4


def test_bare_accelerate_loop(tmp_path, capsys, converted_directory, corpus):
    launch("fsdp2", ROOT / "examples/accelerate_loop.py", converted_directory, tmp_path)
    assert mhc(capsys, "eval", converted_directory, tmp_path, "--data", corpus, "--json")["loss_difference"] < 0


def test_a_launched_process_lets_gloo_finish_before_it_exits():
    assert "finished" in python(JOB.with_name("late_gloo_job.py"), WORLD_SIZE="2").stdout
