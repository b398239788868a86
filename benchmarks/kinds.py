"""Each kind of connection beside the source: time and memory, and the Triton backend's bytes and saved activations.

    python -m benchmarks.kinds                              # the Llama-3.2-1B shape on a GPU, else SmolLM2-135M's
    TRITON_INTERPRET=1 python -m benchmarks.kinds --counts

Weights are random. The adaptive kind's router has its initial values, so it samples every count in training.
"""

import argparse
import multiprocessing
import resource
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from contextlib import ExitStack
from functools import cache
from typing import Any

import torch
from torch import Tensor
from transformers import AutoModelForCausalLM

from . import models
from .timing import DEVICE, describe_hardware, header, race, row
from .traffic import TOKENS, count, hollow_model, saved_per_layer

KINDS = ("mhc", "gated", "adaptive", "attention")
IS_GPU = DEVICE == "cuda"
SHAPE = "Llama-3.2-1B" if IS_GPU else "SmolLM2-135M"
JOBS = {"training": models.training(4, 2048) if IS_GPU else models.training(2, 256), "decoding": models.decoding(1, 16)}


def count_adaptive_traffic(hidden_size: int, layer_count: int, chosen_counts: list[int], **settings: Any) -> float:
    """Return `benchmarks.traffic`'s C per sublayer, if equal shares of the tokens have each of `chosen_counts`."""

    def force_routing(router: Any, _: tuple, output: tuple[Tensor, Tensor]) -> tuple[Tensor, Tensor]:
        choices = torch.tensor([router.hc_stream_counts.index(k) for k in chosen_counts]).repeat(TOKENS)
        return output[0] - output[0].detach() + torch.eye(output[0].shape[-1])[choices], output[1]

    def count_model(depth: int) -> float:
        model = hollow_model(hidden_size, depth, hc_kind="adaptive", hc_sinkhorn_iters=1, **settings)
        model.input_hc.register_forward_hook(force_routing)
        x = torch.randn(1, TOKENS * len(chosen_counts), hidden_size, dtype=torch.bfloat16)
        return count(lambda x: model(inputs_embeds=x, use_cache=False)[0], x, 2 * layer_count * len(chosen_counts))[1]

    two, three = count_model(2), count_model(3)
    return two + (layer_count - 2) * (three - two)


def print_counts() -> None:
    header("Adaptive, with the tokens' counts", "Forward and backward, C")
    row(["2, of [2]", count_adaptive_traffic(1024, 16, [2], hc_stream_counts=[2])])
    for chosen_counts in ([1], [2], [4], [1, 2, 4]):
        row([", ".join(map(str, chosen_counts)), count_adaptive_traffic(1024, 16, chosen_counts)])
    header("Shape", "Source saves, C per layer", "Gated", "Ratio")
    for shape in ("Llama-3.2-1B", "Llama-3.1-8B"):
        config = models.llama_config(shape, vocab_size=8)
        source, gated = saved_per_layer(config, False), saved_per_layer(config, True, hc_kind="gated")
        row([shape, source, gated, f"{gated / source:.3f}"])


@cache
def create_model(kind: str) -> Any:
    with torch.device(DEVICE):
        source = AutoModelForCausalLM.from_config(models.llama_config(SHAPE), dtype=torch.bfloat16 if IS_GPU else None)
    return source if kind == "source" else models.add_connections(source, hc_kind=kind)


@cache
def create_job(kind: str, name: str) -> Callable[[], object]:
    return JOBS[name](create_model(kind))


def run_job(kind: str, name: str) -> None:
    create_job(kind, name)()
    if IS_GPU:
        torch.cuda.synchronize()


def get_size(kind: str) -> tuple[float, float]:
    """Return the model's parameters in millions, and this process's peak memory in GiB."""
    peak = torch.cuda.max_memory_allocated() if IS_GPU else resource.getrusage(resource.RUSAGE_SELF).ru_maxrss << 10
    return create_model(kind).num_parameters() / 1e6, peak / 2**30


def print_times() -> None:
    """Each model has its own process and its own peak of memory. On a GPU, only one model fits beside the source."""
    header(SHAPE, "Parameters, M", "Training, ms", "Ratio", "Peak GiB", "Decoding 16 tokens, ms", "Ratio")
    for kinds in [[kind] for kind in KINDS] if IS_GPU else [list(KINDS)]:
        with ExitStack() as stack:
            context = multiprocessing.get_context("spawn")
            pools = {kind: stack.enter_context(ProcessPoolExecutor(1, context)) for kind in ("source", *kinds)}
            times = [
                race({k: lambda k=k, p=p, n=name: p.submit(run_job, k, n).result() for k, p in pools.items()}, rounds=5)
                for name in JOBS
            ]
            for kind, pool in pools.items():
                parameter_count, peak = pool.submit(get_size, kind).result()
                training, decoding = ([found[kind] * 1e3, found[kind] / found["source"]] for found in times)
                row([kind, parameter_count, *training, peak, *decoding])


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--counts", action="store_true", help="count bytes and saved activations, and time nothing")
    has_counts = parser.parse_args().counts
    print(describe_hardware())
    if has_counts:
        print_counts()
    else:
        print_times()


if __name__ == "__main__":
    main()
