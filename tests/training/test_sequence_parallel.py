"""Sequence parallelism on real processes, against one process."""

import json
from unittest.mock import Mock

import pytest
import torch
from accelerate import ParallelismConfig
from helpers import ROOT, TEXT, launch, make_tokenizer, make_trainer, mhc, save_source, source, torchrun, trained
from safetensors.torch import load_file
from torch import distributed
from transformers import AutoModelForImageTextToText

from benchmarks.scaling import compute_rank_share, create_fake_mesh
from benchmarks.tiny import tiny_model
from mhc_transformers import MHCTrainer, add_lora, apply_sequence_parallel, finetune, pretrain
from mhc_transformers.training.tensor_parallel import require_supported

JOBS = ROOT / "tests/training"
COMMON = {"max_length": 31, "learning_rate": 3e-3, "warmup_steps": 1, "save_steps": 2}
COMMON |= {"adam_epsilon": 1e-4}  # Adam would turn the rounding errors in a gradient of zero into whole steps


@pytest.mark.slow
@pytest.mark.parametrize("processes, cases", [(2, ()), (4, ("llama", "experts", "kernels"))])
def test_losses_and_gradients_are_those_of_one_process(tmp_path, processes, cases):
    assert torchrun(processes, JOBS / "sequence_parallel_job.py", *cases, cwd=tmp_path).returncode == 0


@pytest.mark.slow
@pytest.mark.parametrize("processes", [2, 4])
def test_the_commands_train_resume_and_save_as_one_process(tmp_path, processes):
    for part in (trained(vocab_size=100), make_tokenizer()):
        part.save_pretrained(converted := tmp_path / "converted")
    config = save_source(tmp_path / "config", "qwen2_moe", vocab_size=100, tie_word_embeddings=True)
    jobs = {
        "full": ("finetune", converted, COMMON | {"method": "full", "max_steps": 4, "gradient_checkpointing": True}),
        "lora": ("finetune", converted, COMMON | {"max_steps": 4, "gradient_accumulation_steps": 2}),
        "new": (
            "pretrain",
            config,
            COMMON | {"max_tokens": 4 * 4 * 31, "connect_after": 200, "report_to": "tensorboard"},
        ),
    }
    (tmp_path / "jobs.json").write_text(json.dumps(jobs, default=str))
    if processes == 2:
        torchrun(2, JOBS / "fsdp_on_cpu.py", JOBS / "parallel_commands_job.py", tmp_path)
    else:
        options = "--num_processes", 4, "--parallelism_config_tp_size", 2
        launch("fsdp2_tp", JOBS / "parallel_commands_job.py", tmp_path, options=options)
    results = json.loads((tmp_path / "results.json").read_text())
    for name, (command, start, options) in jobs.items():
        # The same micro-batches, since a balancing loss is not a sum over sequences.
        pass_count = options.get("gradient_accumulation_steps", 1) * processes // 2
        options = options | {"per_device_train_batch_size": 8 // processes, "gradient_accumulation_steps": pass_count}
        options |= {"eval_data": [TEXT[-150:]]}
        function = pretrain if command == "pretrain" else finetune
        expected = function(start, [TEXT[:2000]], tmp_path / f"{name}-alone", **options)["after"]
        assert results[name] == pytest.approx(expected, rel=1e-4), name
        found, reference = (load_file(next((tmp_path / n).glob("*.safetensors"))) for n in (name, f"{name}-alone"))
        torch.testing.assert_close(found, reference, atol=1e-4, rtol=0)


def create_patched_model():
    model = trained()
    model.model.layers[0].mlp.forward = model.model.layers[0].mlp.forward
    return model


def create_edited_model(**attributes):
    vars(model := trained()).update(attributes)
    return model


@pytest.mark.parametrize(
    "create_model, cause",
    [
        (lambda: source("gpt2"), "no tensor-parallel plan"),
        (lambda: source(num_key_value_heads=1), "num_key_value_heads is 1"),
        (lambda: source(intermediate_size=47), "output size of .*gate_proj is 47"),
        (lambda: source("gemma4_text"), "call per_layer_input_gate themselves"),
        (lambda: add_lora(trained(), use_dora=True), "plain LoRA"),
        (lambda: tiny_model("llava", auto=AutoModelForImageTextToText), "multimodal"),
        (lambda: tiny_model("qwen4_text"), "gated streams"),
        (lambda: create_edited_model(is_quantized=True), "quantized"),
        (lambda: create_edited_model(_tp_plan={"model.layers.*.mlp.up_proj": "other"}), "style 'other'"),
        (create_patched_model, "patched its modules"),
        (lambda: torch.nn.Linear(2, 2), "not a Linear"),
    ],
)
def test_a_model_that_cannot_be_sharded_is_refused_and_unchanged(create_model, cause):
    model = create_model()
    parts = [(type(module), [*map(id, module.parameters())]) for module in model.modules()]
    with create_fake_mesh(2) as mesh, pytest.raises(ValueError, match=cause):
        apply_sequence_parallel(model, mesh)
    assert parts == [(type(module), [*map(id, module.parameters())]) for module in model.modules()]


def test_a_sharded_model_needs_its_mesh_in_the_trainer_and_is_not_sharded_again(tmp_path):
    with create_fake_mesh(2) as mesh:
        model = apply_sequence_parallel(trained(), mesh)
        with pytest.raises(ValueError, match="sharded already"):
            apply_sequence_parallel(model, mesh)
        with pytest.raises(ValueError, match='axis named "tp"'):
            apply_sequence_parallel(trained(), distributed.init_device_mesh("cpu", (1, 2)))
    with pytest.raises(ValueError, match="sharded over 2 ranks, and tp_size is 1"):
        make_trainer(model, tmp_path, MHCTrainer)


@pytest.mark.parametrize(
    "sizes, fields, cause",
    [
        ({"dp_replicate_size": 2}, {}, "only FSDP2"),
        ({"cp_size": 2}, {}, "context parallelism"),
        ({}, {"use_liger_kernel": True}, "use_liger_kernel"),
    ],
)
def test_the_trainer_refuses_what_tensor_parallelism_cannot_be_combined_with(sizes, fields, cause):
    accelerator = Mock(parallelism_config=ParallelismConfig(tp_size=2, **sizes), is_fsdp2=False)
    args = Mock(**{"use_liger_kernel": False, "load_best_model_at_end": False} | fields)
    with pytest.raises(ValueError, match=cause):
        require_supported(Mock(accelerator=accelerator, args=args, is_deepspeed_enabled=False))


def test_the_commands_refuse_other_axes(tmp_path, capsys, converted_directory, corpus):
    command = "finetune", converted_directory, "--data", corpus, "--output", tmp_path / "out"
    assert "not tp" in mhc(capsys, *command, "--parallelism-config", "tp=2", status=2)
    with pytest.raises(ValueError, match="no cp_size or sp_size"):
        finetune(converted_directory, corpus, tmp_path / "out", parallelism_config=ParallelismConfig(cp_size=2))


@pytest.mark.slow
def test_a_rank_moves_and_saves_its_share_of_the_bytes():
    whole, share = (compute_rank_share(256, 32, 34, rank_count) for rank_count in (1, 2))
    assert (2 * share <= 1.1 * whole).all() and (2 * share >= whole).all()
