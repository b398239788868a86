"""`inspect_model`: run a model on text or images, and report on its streams."""

import math
from typing import Any

import torch
from accelerate import PartialState

from ..checkpoints.cards import get_public_name
from ..checkpoints.loading import open_checkpoint, require_base_used, resolve_max_length
from ..checkpoints.source import is_multimodal
from ..data.images import list_images
from ..data.layouts import as_data
from ..data.sources import format_source_name
from ..data.summary import log_scoring_data
from ..data.windows import read_checkpoint_windows
from ..modeling.native import has_native_mhc
from ..modeling.native_kernels import apply_kernels
from ..modeling.stack import HyperConnectedBackbone
from .ablation import use_one_stream
from .evaluation_loop import run_evaluation_loop
from .measurements import MetricRecorder
from .report import Losses, Report

REDUCTIONS = {"prune": "prune_parameters", "export": "compute_write_gate"}  # each command, and the method that it needs


def get_rank() -> int:
    return (
        torch.distributed.get_rank() if torch.distributed.is_available() and torch.distributed.is_initialized() else 0
    )


def decode_labelled_tokens(tokenizer: Any, token_ids: list[int], labels: list[int]) -> list[tuple[str, int]]:
    """Return the text that each token adds, with its label. A character of several tokens goes to the last of them."""
    sample, length = [], 0
    for end, label in enumerate(labels[: len(token_ids)], 1):
        text = tokenizer.decode(token_ids[:end], clean_up_tokenization_spaces=False).rstrip("\N{REPLACEMENT CHARACTER}")
        sample.append((text[length:], label))
        length = max(length, len(text))
    return sample


def inspect_model(
    model: Any,
    data: Any,
    tokenizer: Any = None,
    *,
    max_length: int | None = None,
    batch_size: int = 4,
    base: Any = None,
    chat_template: Any = None,
    **load_options: Any,
) -> Report:
    """Measure the streams of a model on all of `data`.

    Under DDP or FSDP, every process calls this function with the same data, and gets the same report.

    Args:
        model: A directory, a Hub id, an adapter or a loaded model.
        data: A `Data`, or its `source`. For a vision stack, a directory or a list of images.
        tokenizer: Required for a loaded model that was never saved. For a vision stack, the image processor.
        max_length: The tokens in a window. By default 1024, or the model's limit.
        chat_template: A Jinja file, or a model whose template replaces the tokenizer's.
        batch_size: The windows in one forward pass.
        base: The location of an adapter's base, if it has moved.
        load_options: `dtype`, `quantize`, `hc_backend` and `attn_implementation`, as for `finetune`.
    """
    images = list_images(data)
    checkpoint = open_checkpoint(
        model, base=base, tokenizer=tokenizer, chat_template=chat_template, images=bool(images)
    )
    checkpoint.require_connections()
    require_base_used(base, [checkpoint])
    rows: Any = images or read_checkpoint_windows(checkpoint, data, resolve_max_length(checkpoint.config, max_length))
    if not images:
        log_scoring_data(rows, checkpoint.tokenizer, data, chat_template)
    if checkpoint.model is None:
        device = PartialState(cpu=not torch.accelerator.is_available()).device
        model = checkpoint.load(as_saved=True, **load_options).to(device)
    if has_native_mhc(checkpoint.config) and not any(isinstance(m, HyperConnectedBackbone) for m in model.modules()):
        apply_kernels(getattr(model, "module", model))
    recorder = MetricRecorder(model, images=bool(images))
    has_loss = not images and recorder.outer.can_generate()
    # A tower of a larger model runs alone, since the whole would want its other inputs too.
    run = model if has_loss or not is_multimodal(checkpoint.config) else recorder.backbone
    loss = run_evaluation_loop(run, rows, batch_size, "Inspecting", recorder, checkpoint.tokenizer if images else None)
    kind = recorder.backbone.hc_stack.kind
    has_gate = kind.has_method("compute_write_gate")
    sublayers, losses = recorder.collect(), Losses(loss, loss if has_gate else None, loss)
    if has_loss and math.isfinite(loss) and any(sublayer["trained"] for sublayer in sublayers):
        with use_one_stream(recorder.backbone, gated=True):
            one = run_evaluation_loop(model, rows, batch_size, "With one stream") if has_gate else None
        with use_one_stream(recorder.backbone, gated=False):
            losses = Losses(loss, one, run_evaluation_loop(model, rows, batch_size, "Without connections"))
    name = checkpoint.adapter or checkpoint.base
    names = name and get_public_name(name), format_source_name(as_data(data).source, get_public_name)
    commands = [name for name, method in REDUCTIONS.items() if checkpoint.converted and kind.has_method(method)]
    # The first batch starts with this process's first row, whose padding was not measured.
    token_ids = [] if images else rows[min(get_rank(), len(rows) - 1)]["input_ids"].tolist()
    sample = decode_labelled_tokens(checkpoint.tokenizer, token_ids, recorder.first_labels)
    return Report(sublayers, *names, math.isfinite(loss), losses if has_loss else None, commands, sample)
