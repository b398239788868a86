"""Tiny models, a tokenizer and real text, with no download."""

import json
import os
import re
import shutil
import socket
import subprocess
import sys
from itertools import groupby
from pathlib import Path
from pydoc_data.topics import topics
from unittest import mock

import pytest
import torch
from tokenizers import Tokenizer, decoders, models
from transformers import PreTrainedTokenizerFast, Trainer, TrainingArguments

from benchmarks.tiny import tiny_model
from mhc_cli import main
from mhc_transformers import Connection, convert
from mhc_transformers.data.windows import read_windows

ROOT = Path(__file__).parents[1]
FORKING_LAUNCHER = ROOT / "tests/forking_launcher.py"
TEXT = "\n".join(topics[name] for name in sorted(topics)).encode("ascii", "ignore").decode()
IDS = torch.arange(3, 21).view(2, 9)
CHAT_TEMPLATE = (
    "{% for m in messages %}<s>{{ m.role }}:{{ m.content }}</s>{% endfor %}"
    "{% if add_generation_prompt %}<s>assistant:{% endif %}"
)
VOCABULARY = ["<pad>", "<s>", "</s>", "\n", *map(chr, range(32, 127))]


def make_tokenizer():
    """One token per ASCII character."""
    tokenizer = Tokenizer(models.BPE({token: i for i, token in enumerate(VOCABULARY)}, [], unk_token="?"))
    tokenizer.decoder = decoders.Fuse()
    return PreTrainedTokenizerFast(
        tokenizer_object=tokenizer, pad_token="<pad>", bos_token="<s>", eos_token="</s>", chat_template=CHAT_TEMPLATE
    )


def source(model_type="llama", **fields):
    return tiny_model(model_type, **{"vocab_size": len(VOCABULARY), "num_hidden_layers": 2} | fields)


def save_source(directory, model_type="llama", **fields):
    model = source(model_type, **fields)
    model.generation_config.eos_token_id = [2, 3]
    model.save_pretrained(directory)
    make_tokenizer().save_pretrained(directory)
    (directory / "README.md").write_text("---\nlicense: apache-2.0\n---\n# Source\n")
    (directory / "LICENSE").write_text("The source's licence.")
    return directory


def connections(model):
    return [module for module in model.modules() if isinstance(module, Connection)]


def disturb(model):
    """Move the connections as training would, so that the streams differ."""
    generator = torch.Generator().manual_seed(1)
    for connection in connections(model):
        for parameter in connection.parameters():
            parameter.data += 0.3 * torch.randn(parameter.shape, generator=generator)
    return model


def trained(model_type="llama", hc_backend="auto", **fields):
    return disturb(convert(source(model_type, **fields), hc_backend=hc_backend))


@torch.no_grad()
def logits(model):
    return model.eval()(IDS.cuda() if model.device.type == "cuda" else IDS).logits.cpu()


def assert_same_logits(first, second, atol=2e-5):
    torch.testing.assert_close(logits(first), logits(second), atol=atol, rtol=0)


def say(role, content, **more):
    return {"role": role, "content": content, **more}


def shown(data, length=64, tokenizer=None, **options):
    """Each window as text, with its scored stretches in ⟦ ⟧."""
    tokenizer, texts = tokenizer or make_tokenizer(), []
    for window in read_windows(data, tokenizer, length, **options):
        assert 1 < len(window["input_ids"]) <= length
        runs = groupby(zip(window["input_ids"], window["labels"], strict=True), lambda pair: pair[1] != -100)
        texts.append(
            "".join(("⟦{}⟧" if on else "{}").format(tokenizer.decode([t for t, _ in run])) for on, run in runs)
        )
    return texts


def scored(*args, **options):
    """The scored text of each window."""
    return ["".join(re.findall("⟦(.*?)⟧", text, re.DOTALL)) for text in shown(*args, **options)]


def text_dataset(start, count, length=24):
    ids = make_tokenizer()(TEXT[start : start + count * length]).input_ids
    return [{"input_ids": row, "labels": row} for row in torch.tensor(ids).view(count, length)]


def make_trainer(model, directory, cls=Trainer, options=(), **fields):
    defaults = {"max_steps": 4, "learning_rate": 3e-3, "per_device_train_batch_size": 4, "save_strategy": "no"}
    args = TrainingArguments(
        str(directory), **defaults | {"use_cpu": True} | fields, disable_tqdm=True, logging_steps=1
    )
    data = {"train_dataset": text_dataset(0, 128), "eval_dataset": text_dataset(4000, 16)}
    return cls(model, args, **data | dict(options))


def losses(trainer):
    return [entry["loss"] for entry in trainer.state.log_history if "loss" in entry]


def mhc(capsys, *arguments, status=0):
    """Run the command in this process. Returns its JSON, or its output if it printed none, or its error."""
    capsys.readouterr()
    with pytest.raises(SystemExit) as stop:
        main(list(map(str, arguments)))
    out, err = capsys.readouterr()
    assert stop.value.code == status, err
    return err if status == 2 else json.loads(out) if "--json" in arguments else out


def python(*arguments, cwd=ROOT, check=True, **environment):
    """Run a fresh interpreter. A variable given as None is unset."""
    env = {name: value for name, value in (os.environ | environment).items() if value is not None}
    done = subprocess.run([sys.executable, *map(str, arguments)], cwd=cwd, env=env, capture_output=True, text=True)
    assert not check or done.returncode == 0, done.stdout[-2000:] + done.stderr[-9000:]
    return done


def torchrun(processes, *arguments, cwd=ROOT, launcher=FORKING_LAUNCHER):
    """On the CPU, over loopback."""
    with socket.socket() as spare:
        spare.bind(("127.0.0.1", 0))
        address = ("--master-addr", "127.0.0.1", "--master-port", spare.getsockname()[1])
    path = f"{ROOT}:{ROOT / 'tests'}:{os.environ.get('PYTHONPATH', ROOT)}"
    environment = {"PYTHONPATH": path, "CUDA_VISIBLE_DEVICES": "", "TRITON_INTERPRET": "1", "OMP_NUM_THREADS": "1"}
    return python(
        launcher, "torch.distributed.run", "--nproc-per-node", processes, *address, *arguments, cwd=cwd, **environment
    )


def launch(kind, *arguments, precision="no", path="", options=("--num_processes", 2)):
    """`accelerate launch` with the examples' config, on the CPU. `path` is added to PYTHONPATH."""
    with socket.socket() as spare:
        spare.bind(("127.0.0.1", 0))
        port = spare.getsockname()[1]
    config = (
        "--config_file",
        ROOT / f"examples/accelerate/{kind}.yaml",
        *options,
        "--mixed_precision",
        precision,
    )
    arguments = (ROOT / "tests/training/fsdp_on_cpu.py", *arguments) if kind.startswith("fsdp2") else arguments
    address = ("--main_process_ip", "127.0.0.1", "--main_process_port", port)
    environment = {
        "PYTHONPATH": f"{ROOT}:{ROOT / 'tests'}:{path}",
        "CUDA_VISIBLE_DEVICES": "",
        "ACCELERATE_USE_CPU": "true",
    }
    return python(
        FORKING_LAUNCHER,
        "accelerate.commands.launch",
        *config,
        *address,
        *arguments,
        OMP_NUM_THREADS="1",
        **environment,
    )


def run_with_interruption(function, *arguments, **options):
    """Stop `finetune` or `pretrain` after its first checkpoint, and return the results of resuming it."""
    from mhc_transformers.training.runs import CheckpointManifestCallback

    on_save = CheckpointManifestCallback.on_save

    def save_and_stop(*args, **kwargs):
        on_save(*args, **kwargs)
        raise KeyboardInterrupt

    with mock.patch.object(CheckpointManifestCallback, "on_save", save_and_stop), pytest.raises(KeyboardInterrupt):
        function(*arguments, **options)
    return function(*arguments, **options)


def install_example_package(directory):
    """Install the example kind under `directory`, and return the path to put on PYTHONPATH."""
    project = shutil.copytree(ROOT / "examples/diffusion_connection", directory / "project")
    python("-m", "pip", "install", "--no-deps", "--target", directory / "site", project)
    return directory / "site"
