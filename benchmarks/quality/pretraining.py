"""One run of `pretrain`, on bytes."""

import math
import tempfile
import time
from contextlib import nullcontext, redirect_stderr, redirect_stdout
from io import StringIO
from pathlib import Path
from typing import Any
from unittest.mock import patch

import torch
from tokenizers import Tokenizer, decoders, models, pre_tokenizers
from transformers import AutoModelForCausalLM, LlamaConfig, PreTrainedTokenizerFast

from mhc_transformers import HyperConnection, inspect_model, pretrain
from mhc_transformers.training import pretraining_job

from .runs import Run

SAMPLE_LENGTH = 8192  # the characters on which stream counts are measured


def save_config(directory: Path, layers: int, width: int) -> Path:
    names = [*sorted(pre_tokenizers.ByteLevel.alphabet()), "</s>"]
    core = Tokenizer(models.BPE({name: index for index, name in enumerate(names)}, []))
    core.pre_tokenizer, core.decoder = pre_tokenizers.ByteLevel(add_prefix_space=False), decoders.ByteLevel()
    PreTrainedTokenizerFast(tokenizer_object=core, eos_token="</s>").save_pretrained(directory)
    sizes = {"hidden_size": width, "intermediate_size": width * 11 // 4, "num_attention_heads": width // 32}
    LlamaConfig(vocab_size=len(names), num_hidden_layers=layers, eos_token_id=256, **sizes).save_pretrained(directory)
    return directory


@torch.no_grad()
def set_published_values(model: torch.nn.Module) -> None:
    """These values change the first outputs, since their `pre` sums to 1.1."""
    eye = torch.eye(4)
    for index, connection in enumerate(module for module in model.modules() if isinstance(module, HyperConnection)):
        connection.bias.copy_(torch.cat([6 * eye[index % 4] - 3, torch.zeros(4), (6 * eye - 3).flatten()]))


def files(data: Path) -> list[Path]:
    return sorted(data.glob("*.py")) if data.is_dir() else [data]


def train(run: Run) -> dict[str, Any]:
    """Settings are chosen on every other held-out window, and reported on the rest. Seconds are the processor's."""
    tokens = run.steps * run.batch * run.length
    options: dict[str, Any] = {"plain": True}
    if run.mixing:
        options = {"hc_mixing": run.mixing}
    if run.settings:
        options = dict(run.settings)
    if run.stream_dtype:
        options |= {"hc_stream_dtype": run.stream_dtype}
    options |= {"max_length": run.length, "per_device_train_batch_size": run.batch, "seed": run.seed}
    options |= {"learning_rate": run.learning_rate, "embedding_std": run.embedding_std}
    options |= {"eval_steps": run.steps, "save_strategy": "no", "disable_tqdm": True, "torch_compile": False}
    with tempfile.TemporaryDirectory() as name, redirect_stdout(StringIO()), redirect_stderr(StringIO()):
        config, start = save_config(Path(name, "config"), run.layers, run.width), time.process_time()
        try:
            initialization = patch.object(pretraining_job, "initialize_connections", set_published_values)
            with initialization if run.has_published_values else nullcontext():
                found = pretrain(config, files(run.data), Path(name, "run"), tokens, **options)
        except FloatingPointError:
            return {"loss": math.nan, "seconds": time.process_time() - start, "trainable": 0}
        seconds, model = time.process_time() - start, AutoModelForCausalLM.from_pretrained(f"{name}/run")
        text = files(run.data)[-1].read_text()[:SAMPLE_LENGTH]
        report = inspect_model(model, [text], max_length=run.length).to_dict() if run.settings else {}
    half = found["curve"][-1]["window_losses"][run.split == "report" :: 2]
    result = {"loss": 2 * math.fsum(half) / found["after"]["tokens"], "seconds": seconds}
    return result | {"trainable": model.num_parameters()} | {k: v for k, v in report.items() if "stream_count" in k}
