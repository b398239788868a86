"""Whole models, each beside its source as Transformers runs it: training step, prefill, decoding and peak memory.

    python -m benchmarks.models [--toy]

On a GPU: the Llama-3.2-1B and Llama-3.1-8B shapes in bfloat16. On a CPU: the SmolLM2-135M shape in float32. Weights are
random. A training step is forward, backward and, where it fits, AdamW. `benchmarks.training_step` has a faster source.
`--toy` runs the GPU's jobs at tiny sizes, under TRITON_INTERPRET=1 if need be, to show that the script works.
"""

import argparse
import copy
import functools
import gc
import itertools
import multiprocessing
from collections.abc import Callable, Iterator
from concurrent.futures import ProcessPoolExecutor
from typing import Any

import torch
from transformers import AutoModelForCausalLM, DeepseekV4Config, LlamaConfig, PreTrainedModel, StaticCache

from mhc_transformers import HyperConnection, MHCConfig, apply_kernels

from .timing import DEVICE, capture_graph, describe_hardware, header, race, reserve_device, row
from .tiny import tiny_config

FIELDS = (
    "hidden_size",
    "intermediate_size",
    "num_hidden_layers",
    "num_attention_heads",
    "num_key_value_heads",
    "vocab_size",
)
SHAPES = {
    "toy": (64, 128, 2, 2, 1, 128),
    "SmolLM2-135M": (576, 1536, 30, 9, 3, 49152),
    "124M": (768, 2048, 12, 12, 12, 50304),
    "Llama-3.2-1B": (2048, 8192, 16, 32, 8, 128256),
    "Llama-3.1-8B": (4096, 14336, 32, 32, 8, 128256),
}
PROMPT = 16
NATIVE = "DeepSeek-V4-Flash"
Job = Callable[[PreTrainedModel], Callable[[], object]]


def llama_config(shape: str, **fields: Any) -> LlamaConfig:
    return LlamaConfig(
        **dict(zip(FIELDS, SHAPES[shape], strict=True)) | {"tie_word_embeddings": "8B" not in shape} | fields
    )


def sharing_weights(model: PreTrainedModel) -> PreTrainedModel:
    """A copy of the modules, with the same parameters."""
    return copy.deepcopy(model, {id(p): p for p in model.parameters()})


def native_pair(toy: bool, **changes: int) -> dict[str, PreTrainedModel]:
    """Four layers at DeepSeek-V4-Flash's width, which is its config's default, with 8 of its 256 experts."""
    config = (
        tiny_config("deepseek_v4")
        if toy
        else DeepseekV4Config(**{"num_hidden_layers": 4, "n_routed_experts": 8} | changes)
    )
    with torch.device(DEVICE):
        source = AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16)
    return {"source": source, "ours": apply_kernels(sharing_weights(source), "triton")}


def add_connections(source: PreTrainedModel, **settings: Any) -> PreTrainedModel:
    """Return a converted model that shares the parameters of `source`, with connections as after training."""
    with torch.device(DEVICE):
        model = AutoModelForCausalLM.from_config(MHCConfig(source.config, **settings), dtype=source.dtype)
    model.load_state_dict(source.state_dict(keep_vars=True), strict=False, assign=True)
    for module in model.modules():
        if isinstance(module, HyperConnection):
            torch.nn.init.normal_(module.weight, std=0.1)
    return model


def create_models(config: LlamaConfig, dtype: torch.dtype, backend: str) -> dict[str, PreTrainedModel]:
    with torch.device(DEVICE):
        source = AutoModelForCausalLM.from_config(config, dtype=dtype)
    return {"source": source, "ours": add_connections(source, hc_backend=backend)}


def tokens(model: PreTrainedModel, *shape: int) -> torch.Tensor:
    return torch.randint(model.config.vocab_size, shape, device=DEVICE)


def training(
    batch: int,
    length: int,
    lora: bool = False,
    checkpointing: bool = False,
) -> Job:
    def job(model: PreTrainedModel) -> Callable[[], object]:
        ids = tokens(model, batch, length)
        model = sharing_weights(model).train().requires_grad_(True)
        if checkpointing:
            model.gradient_checkpointing_enable()
        if lora:
            from mhc_transformers import add_lora

            model = add_lora(model)
        trained = [p for p in model.parameters() if p.requires_grad]
        fits = sum(p.numel() for p in trained) < 2e9  # two sets of moments for an 8B model don't fit on one GPU
        optimizer = torch.optim.AdamW(trained, lr=1e-7, fused=True)

        def step() -> None:
            model(input_ids=ids, labels=ids, use_cache=False).loss.backward()
            if fits:
                optimizer.step()
            optimizer.zero_grad()

        return step

    return job


def prefill(length: int) -> Job:
    def job(model: PreTrainedModel) -> Callable[[], object]:
        ids = tokens(model.eval(), 1, length)
        return torch.no_grad()(lambda: model(ids, logits_to_keep=1))

    return job


def decoding(batch: int, steps: int) -> Job:
    def job(model: PreTrainedModel) -> Callable[[], object]:
        ids = tokens(model.eval(), batch, 1)
        return lambda: model.generate(ids, max_new_tokens=steps, min_new_tokens=steps, do_sample=False, pad_token_id=0)

    return job


def graphed_decoding(batch: int) -> Job:
    """One token on a static cache, replayed from a CUDA graph. On a CPU the same call runs without a graph."""

    @torch.no_grad()
    def job(model: PreTrainedModel) -> Callable[[], object]:
        ids, cache = tokens(model.eval(), batch, 1), StaticCache(model.config, max_cache_len=1024)
        model(tokens(model, batch, PROMPT), past_key_values=cache)
        mask = torch.ones(batch, 1, 1, 1024, dtype=torch.bool, device=DEVICE)
        inputs = {"past_key_values": cache, "attention_mask": mask, "position_ids": torch.full_like(ids, PROMPT)}
        step = torch.no_grad()(lambda: model(ids, **inputs))
        step()
        return capture_graph(step) if DEVICE == "cuda" else step

    return job


def gpu_jobs(toy: bool) -> Iterator[tuple[str, str, Job]]:
    """Shape, title and job."""
    small, large, batch, length = ("toy", "toy", 1, 16) if toy else ("Llama-3.2-1B", "Llama-3.1-8B", 4, 2048)
    yield small, "training, LoRA", training(batch, length, lora=True)
    yield small, "training, checkpointed", training(batch, length, checkpointing=True)
    yield NATIVE, "training, 4 layers, stock against apply_kernels", training(1, length)
    yield large, "prefill", prefill(batch * length)
    for rows in (1, 2 if toy else 32):
        yield large, f"decoding, batch {rows}", decoding(rows, 2 if toy else 16)
        yield large, f"decoding, batch {rows}, CUDA graph", graphed_decoding(rows)


def cpu_jobs() -> dict[str, Job]:
    return {
        "training, full, 512 tokens": training(2, 256),
        "training, full, 77 tokens": training(1, 77),
        "training, LoRA, 512 tokens": training(2, 256, lora=True),
        "prefill, 512 tokens": prefill(512),
        "decoding 16 tokens, batch 1": decoding(1, 16),
        "decoding 16 tokens, batch 8": decoding(8, 16),
    }


@functools.cache
def cpu_job(name: str, title: str) -> Callable[[], object]:
    run = cpu_jobs()[title](create_models(llama_config("SmolLM2-135M"), torch.float32, "torch")[name])
    run()
    return run


def call_cpu_job(name: str, title: str) -> None:
    cpu_job(name, title)()


def race_on_cpu(title: str) -> dict[str, float]:
    """Each model has its own process. In one, the smaller would reuse the other's heap and skip its page faults."""
    spawn = multiprocessing.get_context("spawn")
    with ProcessPoolExecutor(1, spawn) as source, ProcessPoolExecutor(1, spawn) as ours:
        pools = {"source": source, "ours": ours}
        return race({name: lambda name=name: pools[name].submit(call_cpu_job, name, title).result() for name in pools})


def peak_gib(run: Callable[[], object]) -> float | str:
    """The most that one call allocates beyond what is held between calls."""
    if DEVICE != "cuda":
        return ""
    torch.cuda.reset_peak_memory_stats()
    held = torch.cuda.memory_allocated()
    run()
    return (torch.cuda.max_memory_allocated() - held) / 2**30


def run_jobs(jobs: list[tuple[str, str, Job]], toy: bool, is_timed: bool) -> None:
    """Unless `is_timed`, run each job once on a small stack of the same width, which compiles its kernels."""
    for shape, group in itertools.groupby(jobs, lambda job: job[0]):
        changes = {} if is_timed else {"num_hidden_layers": 3, "vocab_size": 1024}
        if shape == NATIVE:
            models = native_pair(toy, **changes)
        else:
            models = create_models(llama_config(shape, **changes), torch.bfloat16, "triton")
        for _, title, job in group:
            runs = {name: job(model) for name, model in models.items()}
            if is_timed:
                source, ours = race(runs, rounds=1 if toy else 5).values()
                row([shape, title, source * 1e3, ours * 1e3, ours / source, *map(peak_gib, runs.values())])
            else:
                runs["ours"]()
            del runs
            gc.collect()
        del models


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--toy", action="store_true")
    parser.add_argument("--only", default="", help="run the jobs whose title contains this")
    args = parser.parse_args()
    print(describe_hardware())
    if DEVICE != "cuda" and not args.toy:
        header("SmolLM2-135M, float32", "Source, ms", "Ours, ms", "Ratio")
        for title in (title for title in cpu_jobs() if args.only in title):
            source, ours = race_on_cpu(title).values()
            row([title, source * 1e3, ours * 1e3, ours / source])
        return
    jobs = [job for job in gpu_jobs(args.toy) if args.only in job[1]]
    if DEVICE == "cuda":
        run_jobs(jobs, args.toy, is_timed=False)
    with reserve_device():
        header("Shape", "Job", "Source, ms", "Ours, ms", "Ratio", "Source, peak GiB", "Ours, peak GiB")
        run_jobs(jobs, args.toy, is_timed=True)


if __name__ == "__main__":
    main()
