"""One pass of a model over a data set, shared between the processes."""

import inspect
import math
from typing import Any

import torch
from tqdm.auto import tqdm

from ..data.batches import collate_examples, compute_token_losses
from ..data.images import compute_pixel_values
from ..data.layouts import IGNORED
from ..modeling.plan import find_parallel_state
from ..modeling.tracing import use_eval_mode
from .measurements import MetricRecorder


@torch.no_grad()
def run_evaluation_loop(
    model: Any,
    dataset: Any,
    batch_size: int,
    title: str,
    recorder: MetricRecorder | None = None,
    image_processor: Any = None,
) -> float:
    """A language model's loss per token. Any other gives 0, or NaN if an output is not finite."""
    distributed = torch.distributed.is_available() and torch.distributed.is_initialized()
    rank, ranks = (torch.distributed.get_rank(), torch.distributed.get_world_size()) if distributed else (0, 1)
    group_size = state.group.size() if (state := find_parallel_state(model)) else 1  # adjacent ranks share a batch
    batch_index, batch_count = rank // group_size, ranks // group_size
    outer = next(module for module in model.modules() if hasattr(type(module), "can_generate"))
    device = next(outer.parameters()).device
    device = "cpu" if device.type == "meta" else device
    options = {"use_cache": False} if "use_cache" in inspect.signature(outer.forward).parameters else {}
    totals = torch.zeros(2, dtype=torch.float64)
    with use_eval_mode(model):
        for first in tqdm(range(0, len(dataset), batch_size * batch_count), title, disable=rank > 0 or None):
            mine = range(len(dataset))[first + batch_index : first + batch_size * batch_count : batch_count]
            rows = [dataset[index] for index in mine or [0]]  # with nothing left it still runs, as FSDP needs
            if image_processor is None:
                inputs = {key: t.to(device) for key, t in collate_examples(rows).items()}
            else:
                inputs = {"pixel_values": compute_pixel_values(rows, image_processor).to(device, outer.dtype)}
            labels = inputs.pop("labels", None)
            if mine and recorder:
                recorder.attach()
            try:
                output = model(**inputs, **options, return_dict=True)
            finally:
                if recorder:
                    recorder.detach()
            if mine and labels is not None and outer.can_generate():
                totals[0] += compute_token_losses(output["logits"], labels).cpu().double().sum()
                totals[1] += int((labels != IGNORED).sum())
            elif not output[0].isfinite().all():
                totals[0] = math.nan
    shares = [totals] * ranks
    if distributed:
        torch.distributed.all_gather_object(shares, totals)
    loss, tokens = torch.stack(shares).sum(0).tolist()
    return loss / max(1, tokens)
