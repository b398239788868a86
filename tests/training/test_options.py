"""Every option applies or is refused, and a run's identity is the options that change its weights."""

import io
from contextlib import redirect_stderr

import pytest
import torch
from helpers import CHAT_TEMPLATE, TEXT, mhc, save_source
from safetensors.torch import load_file
from transformers import AutoModelForCausalLM

from mhc_cli.arguments import build_parser
from mhc_cli.commands import build_settings_parser
from mhc_transformers import finetune, pretrain
from mhc_transformers.training.arguments import FIXED_VALUES, REFUSED_FIELDS, REQUIREMENTS
from mhc_transformers.training.recording import FIELD_NAMES, select_identity

ROWS = [TEXT[start : start + 20 + start % 7] for start in range(0, 150, 30)]
BASE = {"max_steps": 3, "per_device_train_batch_size": 2, "eval_data": [TEXT[900:930]], "method": "full"}
CHANGE_WEIGHTS = {
    "per_device_train_batch_size": 3, "max_steps": 2, "learning_rate": 1e-3, "lr_scheduler_type": "cosine",
    "warmup_steps": 1, "optim": "sgd", "weight_decay": 0.5, "adam_beta1": 0.5, "adam_beta2": 0.5, "adam_epsilon": 1e-3,
    "gradient_accumulation_steps": 2, "max_grad_norm": 1e-6, "label_smoothing_factor": 0.1, "neftune_noise_alpha": 5,
    "seed": 1, "data_seed": 1, "dataloader_drop_last": True, "train_sampling_strategy": "sequential", "bf16": True,
}  # fmt: skip
KEEP_WEIGHTS = {
    "gradient_checkpointing": True, "activation_checkpointing": True, "use_cache": True, "torch_empty_cache_steps": 1,
    "logging_strategy": "steps", "logging_steps": 1, "logging_first_step": True, "log_on_each_node": False,
    "include_num_input_tokens_seen": "all", "log_level": "error", "log_level_replica": "error", "disable_tqdm": True,
    "report_to": "tensorboard", "eval_strategy": "steps", "eval_steps": 1, "per_device_eval_batch_size": 1,
    "save_strategy": "steps", "save_steps": 1, "save_total_limit": 1, "save_only_model": True, "hub_token": "unused",
    "save_on_each_node": True, "dataloader_num_workers": 1, "dataloader_pin_memory": False,
    "dataloader_multiprocessing_context": "fork",
    "skip_memory_metrics": False, "restore_callback_states_from_checkpoint": True, "ddp_timeout": 9,
}  # fmt: skip
# Trainer applies these on a GPU, under a launcher, with another library or on a signal, or test_recording.py does.
TESTED_ELSEWHERE = """average_tokens_across_devices fp16 bf16_full_eval fp16_full_eval tf32 torch_compile use_cpu
torch_compile_backend torch_compile_mode use_liger_kernel auto_find_batch_size enable_jit_checkpoint push_to_hub
load_best_model_at_end full_determinism accelerator_config parallelism_config ddp_find_unused_parameters debug fsdp
ddp_bucket_cap_mb ddp_broadcast_buffers ddp_static_graph ddp_backend deepspeed local_rank"""
CONDITIONAL = {name for names, _, _ in REQUIREMENTS for name in names}


def train_weights(model, output, **options):
    finetune(model, ROWS, output, **BASE | options)
    return torch.cat([t.flatten() for _, t in sorted(load_file(next(output.glob("*model.safetensors"))).items())])


@pytest.fixture(scope="module")
def base_weights(tmp_path_factory, converted_directory):
    return train_weights(converted_directory, tmp_path_factory.mktemp("base"))


def test_every_training_argument_has_a_case():
    tested = {*CHANGE_WEIGHTS, *KEEP_WEIGHTS, *TESTED_ELSEWHERE.split(), *REFUSED_FIELDS, *FIXED_VALUES, *CONDITIONAL}
    assert FIELD_NAMES - tested == set()


@pytest.mark.parametrize("name", CHANGE_WEIGHTS)
def test_a_field_that_changes_the_weights_is_in_the_identity(tmp_path, converted_directory, base_weights, name):
    given = {name: CHANGE_WEIGHTS[name]}
    assert not torch.equal(train_weights(converted_directory, tmp_path, **given), base_weights)
    assert select_identity(given, {}) == given


def test_the_other_fields_are_not(tmp_path, converted_directory, base_weights):
    assert torch.equal(train_weights(converted_directory, tmp_path, **KEEP_WEIGHTS), base_weights)
    assert select_identity(KEEP_WEIGHTS | {"seed": 42, "learning_rate": 0.1}, {"learning_rate": 0.1}) == {}


def test_a_field_without_effect_is_refused(tmp_path, converted_directory):
    cases = [{name: 1} for name in REFUSED_FIELDS] + [{name: not value} for name, (value, _) in FIXED_VALUES.items()]
    values = {"hub_strategy": "end", "dataloader_multiprocessing_context": "spawn", "metric_for_best_model": "loss"}
    others = {"save_strategy": "no", "logging_strategy": "no", "lr_scheduler_type": "constant"}
    for name in CONDITIONAL - {"dataloader_prefetch_factor"}:  # TrainingArguments refuses that itself
        cases.append({name: {"use_reentrant": False} if name.endswith(("kwargs", "config")) else values.get(name, 1)})
    cases += [{name: value} for name in ("per_device_train_batch_size", "max_steps") for value in (0, -2)]
    cases += [{"learning_rate": float("nan")}, {"weight_decay": -1}, {"optim": "sgd", "muon": True}]
    cases += [{"deepspeed": "config.json", "muon": True}]
    for options in [*cases, {"eval_steps": 1, "eval_strategy": "epoch"}]:
        with pytest.raises(ValueError, match=f"--{next(iter(options)).replace('_', '-')} "):
            finetune(converted_directory, ROWS, tmp_path / "out", **BASE | others | options)
    assert not (tmp_path / "out").exists()


# For each option of a command, the arguments that make it pointless or invalid, and a part of the error. None marks an
# option that always applies; the tests of its command show how.
POINTLESS = {
    "--revision": ("main", "applies to a Hub id"),
    "--base": (".", "applies to an adapter"),
    "--subset": ("en", "applies to a Hub data set"),
    "--split": ("test", "no split 'test'"),
    "--eval-split": ("test", "no split 'test'"),
    **{f"--{role}-column": ("body", "applies to a table") for role in ("text", "prompt", "completion", "messages")},
    "--max-length": (0, "at least 2"),
    "--batch-size": (0, "at least 1"),
    "--lora-rank": (0, "above 0"),
    "--lora-alpha": (0, "above 0"),
    "--lora-targets": ("q_proj,v_prj", "'v_prj'"),
    "--connect-after": (1, "rounds to 0"),
    **dict.fromkeys(("--embedding-std", "--seeds", "--max-trials"), (0, "above 0")),
    "--max-seconds": (1, "one budget"),
    "--workers": (0, "from 1 to"),
    "--arms": ("plain", "two or more"),
    "--max-loss-increase": ("nan", "a number"),
    "--hc-mult": (1, "hc_mult"),
    "--hc-mixing": ("none", "hc_mixing"),
    "--hc-sinkhorn-iters": (0, "hc_sinkhorn_iters"),
    "--hc-stream-dtype": ("int8", "hc_stream_dtype"),
    **dict.fromkeys(("--hc-kind", "--hc-help"), ("absent", "no kind of that name")),
    "--attn-implementation": ("none", "attn_implementation"),
    "--chat-template": ("absent.jinja", "no such chat template"),
    "--eval-data": ("absent.txt", "no such file"),
    "--html": ("absent/report.html", "no directory"),
    **{f"--hc-{kind}learning-rate": (-1, "not negative") for kind in ("", "weight-", "scale-")},
    **dict.fromkeys(
        """--help --json --data --output --max-tokens --plain --compare --muon --method --packing --dtype --quantize
        --hc-backend --hc-single-pass --text-only --stacks --no-streaming --dry-run""".split()  # noqa: SIM905
    ),
}
COMMANDS = build_parser()._subparsers._group_actions[0].choices


@pytest.mark.parametrize("command", COMMANDS)
def test_a_pointless_value_of_any_option_is_one_message(
    tmp_path, capsys, source_directory, converted_directory, command
):
    (data := tmp_path / "data.txt").write_text(TEXT[:600])
    output, reading = tmp_path / "out", ["--data", data, "--max-length", 16]
    arguments = {
        "convert": [source_directory, output],
        "finetune": [converted_directory, *reading, "--output", output],
        "pretrain": [source_directory, *reading, "--output", output, "--max-tokens", 999],
        "study": [source_directory, *reading, "--output", output, "--max-tokens", 999],
        "merge": [converted_directory, output],
        "prune": [converted_directory, output, *reading, "--hc-mult", 2],
        "export": [converted_directory, output, *reading],
    }.get(command, [converted_directory, *reading])
    options = [action.option_strings[-1] for action in COMMANDS[command]._actions if action.option_strings]
    settings = [action.option_strings[0] for action in build_settings_parser("mhc")._actions]
    for option in options + settings * ("--hc-kind" in options):
        if POINTLESS[option] is not None:
            value, cause = POINTLESS[option]
            error = mhc(capsys, command, *arguments, option, value, status=2)
            assert ("is no adapter" if command == "merge" else cause) in error and "Traceback" not in error, option


def test_pretrain_refuses_what_its_schedule_or_its_baseline_ignores(tmp_path, source_directory):
    connection_options = [{"hc_mult": 2}, {"hc_single_pass": True}, {"hc_learning_rate": 0.0}, {"connect_after": 256}]
    for options, cause in [
        *((options | {"plain": True}, "no effect with --plain") for options in connection_options),
        ({"lr_scheduler_kwargs": {"min_lr": 0}}, "--lr-scheduler-kwargs"),
        ({"save_strategy": "epoch"}, "steps or no"),
        ({"compare": True, "push_to_hub": True}, "takes one model"),
        ({"tokenizer": None}, "tokenizer is neither an option"),
    ]:
        with pytest.raises(ValueError, match=cause):
            pretrain(source_directory, [TEXT[:900]], tmp_path / "out", 999, **options)
    with pytest.raises(ValueError, match="config must be a directory"):
        pretrain(AutoModelForCausalLM.from_pretrained(source_directory), ROWS, tmp_path / "out", 999)


@pytest.mark.parametrize(
    "old, new, cause",
    [
        ('"vocab_size": 99', '"vocab_size": "99"', "vocab_size"),
        ('"silu"', '"SiLU"', "hidden_act is 'SiLU'"),
        ('"num_key_value_heads": 2', '"num_key_value_heads": 3', "can't run|trial run"),
        ('"num_attention_heads": 2', '"num_attention_heads": 0', "Check its config"),
        ("{", "\ufeff{", "byte-order mark"),
    ],
)
def test_an_invalid_config_is_named(tmp_path, source_directory, old, new, cause):
    for path in source_directory.iterdir():
        content = path.read_bytes()
        (tmp_path / path.name).write_bytes(content.replace(old.encode(), new.encode(), path.name == "config.json"))
    with pytest.raises(ValueError, match=cause):
        pretrain(tmp_path, [TEXT[:900]], tmp_path / "out", 99, max_length=8, plain=True)


def test_what_a_command_decides_or_cannot_apply_is_printed(
    tmp_path, capsys, caplog, source_directory, converted_directory
):
    for split, start in (("train", 0), ("test", 2000)):
        (tmp_path / "data").mkdir(exist_ok=True)
        (tmp_path / f"data/{split}.txt").write_text(TEXT[start : start + 600])
    reading = ("--data", tmp_path / "data", "--max-length", 16)

    def read_messages(*arguments):
        with redirect_stderr(io.StringIO()) as stream:
            mhc(capsys, *arguments, *reading)
        return stream.getvalue()

    options = ("--max-steps", 2, source_directory, "--output", tmp_path / "a", "--hc-learning-rate", 1)
    printed = read_messages("finetune", *options, "--eval-split", "test")
    assert "--hc-learning-rate has no effect" in printed and "(split test: test.txt)" in printed
    settings = ("--hc-mixing", "identity", "--hc-sinkhorn-iters", 3)
    printed = read_messages("pretrain", source_directory, "--output", tmp_path / "b", "--max-tokens", 256, *settings)
    assert "--hc-sinkhorn-iters has no effect" in caplog.text.replace(")", "")
    assert "learning rate of 0.002." in printed and "reaches only 2%" in printed and "as by convert" in printed
    assert "--chat-template has no effect" in read_messages(
        "inspect", converted_directory, "--chat-template", CHAT_TEMPLATE
    )


def test_stacked_experts_are_lora_targets(tmp_path):
    finetune(save_source(tmp_path / "moe", "qwen3_moe"), ROWS, tmp_path / "out", lora_targets=["q_proj", "down_proj"])
    assert any("experts" in name for name in load_file(tmp_path / "out/adapter_model.safetensors"))
