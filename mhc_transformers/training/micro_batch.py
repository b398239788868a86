"""Splitting a step's sequences into the largest micro-batches that fit in a GPU's memory."""

import math
from typing import Any

import torch
from transformers import TrainingArguments

from .arguments import is_checkpointed

USABLE_MEMORY_SHARE = 0.85  # the rest is for fragmentation and workspaces


def measure_pass_bytes(model: Any, args: TrainingArguments, sequence_count: int, sequence_length: int) -> float:
    """Return the peak bytes that an eager forward and backward pass adds, or infinity if it runs out of memory."""
    input_ids = torch.arange(sequence_count * sequence_length, device=args.device).view(sequence_count, -1)
    input_ids = input_ids % model.config.vocab_size
    torch.cuda.reset_peak_memory_stats(args.device)
    allocated_bytes = torch.cuda.memory_allocated(args.device)
    try:
        with torch.autocast("cuda", torch.float16 if args.fp16 else torch.bfloat16, enabled=args.bf16 or args.fp16):
            loss = model(input_ids=input_ids, labels=input_ids, use_cache=False).loss
        loss.backward()
    except torch.OutOfMemoryError:
        return math.inf
    return torch.cuda.max_memory_allocated(args.device) - allocated_bytes


def count_fitting_sequences(model: Any, args: TrainingArguments, sequence_length: int) -> int:
    """Extrapolate from passes of one and two sequences. The model moves to the GPU, and its state doesn't change."""
    model.to(args.device).train()
    if is_checkpointed(args):
        model.gradient_checkpointing_enable(args.gradient_checkpointing_kwargs)
    buffers = {name: buffer.clone() for name, buffer in model.named_buffers()}
    with torch.random.fork_rng([args.device]):  # the first pass allocates the gradients
        _, one, two = (measure_pass_bytes(model, args, count, sequence_length) for count in (1, 1, 2))
    model.zero_grad()
    for name, buffer in model.named_buffers():
        buffer.copy_(buffers[name])
    torch.cuda.empty_cache()
    free_bytes = torch.cuda.mem_get_info(args.device)[0]
    # Gradients, AdamW's two moments, and DDP's buckets.
    state_bytes = sum(parameter.nbytes for parameter in model.parameters()) * (3 + (args.world_size > 1))
    spare_bytes = USABLE_MEMORY_SHARE * free_bytes - state_bytes - two
    return 1 if spare_bytes < 0 else 2 + int(spare_bytes / max(1, two - one))


def fit_micro_batch(model: Any, args: TrainingArguments, sequence_length: int, may_grow: bool) -> int:
    """Set the batch size and the accumulation steps of `args`, whose product stays the same.

    Args:
        may_grow: Whether the micro-batch may exceed `args.per_device_train_batch_size`.

    Returns:
        The number of sequences that would fit.
    """
    sequence_count = args.per_device_train_batch_size * args.gradient_accumulation_steps
    limit = torch.tensor(count_fitting_sequences(model, args, sequence_length), device=args.device)
    if args.world_size > 1:
        torch.distributed.all_reduce(limit, torch.distributed.ReduceOp.MIN)
    largest = min(int(limit), sequence_count if may_grow else args.per_device_train_batch_size)
    size = next(size for size in range(largest, 0, -1) if sequence_count % size == 0)
    args.per_device_train_batch_size, args.gradient_accumulation_steps = size, sequence_count // size
    return int(limit)
