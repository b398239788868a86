"""A whole training step beside that of the fastest plain model.

    python -m benchmarks.training_step [--shape 8B 1B 124M] [--toy]

Each model runs under `torch.compile` and with Liger's patches, and the ratio is between the best time of each. A step
is forward, backward and fused AdamW. The 8B and 1B stacks are cut to 4 layers so that all models fit side by side, and
their vocabularies are cut in proportion, so that the head keeps its share of the step.
"""

import argparse
import copy
from collections.abc import Callable
from contextlib import ExitStack
from importlib import import_module
from typing import Any, NamedTuple
from unittest import mock

import torch
from transformers import AutoModelForCausalLM, LlamaConfig
from transformers.models.llama import modeling_llama

from mhc_transformers.integrations.transformers import assume_unpacked_rows

from .models import add_connections, llama_config, peak_gib, sharing_weights, tokens
from .timing import DEVICE, describe_hardware, header, kernel_seconds, race, reserve_device, row


class Shape(NamedTuple):
    config: LlamaConfig
    batch_size: int
    sequence_length: int
    dtype: torch.dtype  # of the weights. Float32 runs under bfloat16 autocast, with bfloat16 streams.
    modes: tuple[str, ...] = ("compiled", "Liger", "Liger, fused head")


SHAPES = {
    "8B": Shape(llama_config("Llama-3.1-8B", num_hidden_layers=4, vocab_size=16000), 2, 4096, torch.bfloat16),
    "1B": Shape(llama_config("Llama-3.2-1B", num_hidden_layers=4, vocab_size=32000), 4, 2048, torch.bfloat16),
    "124M": Shape(llama_config("124M"), 8, 1024, torch.float32, ("compiled, CUDA graphs", "Liger")),
    "toy": Shape(llama_config("toy"), 1, 16, torch.float32, ("eager",)),
}
VARIANTS = {"mHC": {}, "single-pass": {"hc_single_pass": True}}


def patch_with_liger(model: Any, has_fused_head: bool) -> Any:
    """Return a copy of `model` with Liger's norms, SwiGLU and loss. Its rotary embedding is patched in each step."""
    liger = import_module("liger_kernel.transformers")
    model = sharing_weights(model)
    with mock.patch.dict(vars(modeling_llama)):  # Liger also replaces the classes, for every later model
        liger.apply_liger_kernel_to_llama(model=model, fused_linear_cross_entropy=has_fused_head)
    if not has_fused_head:
        criterion = liger.LigerCrossEntropyLoss()

        def compute_loss(logits: torch.Tensor, labels: torch.Tensor, **_: Any) -> torch.Tensor:
            return criterion(logits.flatten(0, 1), torch.nn.functional.pad(labels[:, 1:], (0, 1), value=-100).flatten())

        model.loss_function = compute_loss
    return model


def create_step(model: Any, mode: str, input_ids: torch.Tensor, optimizers: list[Any]) -> Callable[[], object]:
    is_autocast = model.dtype == torch.float32
    if mode.startswith("Liger"):
        model = patch_with_liger(model, "fused head" in mode)

    def compute_loss() -> torch.Tensor:
        return model(input_ids=input_ids, labels=input_ids, use_cache=False).loss

    if mode.startswith("compiled"):
        compile_mode = "reduce-overhead" if "graphs" in mode else None
        compute_loss = torch.compile(compute_loss, fullgraph=True, dynamic=False, mode=compile_mode)

    def run_step() -> torch.Tensor:
        with ExitStack() as context:
            context.enter_context(assume_unpacked_rows())
            context.enter_context(torch.autocast(DEVICE, torch.bfloat16, enabled=is_autocast))
            if mode.startswith("Liger"):
                rotary = import_module("liger_kernel.transformers").liger_rotary_pos_emb
                context.callback(setattr, modeling_llama, "apply_rotary_pos_emb", modeling_llama.apply_rotary_pos_emb)
                modeling_llama.apply_rotary_pos_emb = rotary
            torch.compiler.cudagraph_mark_step_begin()
            loss = compute_loss()
        loss.backward()
        for optimizer in optimizers:
            optimizer.step()
            optimizer.zero_grad()
        return loss.detach()

    return run_step


def create_steps(shape: Shape) -> dict[tuple[str, str], Callable[[], object]]:
    """Return a step for each model and mode. All share the source's parameters and its optimizer's state."""
    with torch.device(DEVICE):
        source = AutoModelForCausalLM.from_config(copy.deepcopy(shape.config), dtype=shape.dtype)
    input_ids, shared = tokens(source, shape.batch_size, shape.sequence_length), set(source.parameters())
    stream_dtype = "bfloat16" if shape.dtype == torch.float32 else "auto"
    models = {"plain": source}
    for name, settings in VARIANTS.items():
        models[name] = add_connections(source, hc_backend="triton", hc_stream_dtype=stream_dtype, **settings)
    steps, source_optimizer = {}, torch.optim.AdamW(source.parameters(), lr=1e-7, fused=True)
    for name, model in models.items():
        own = [parameter for parameter in model.parameters() if parameter not in shared]
        optimizers = [source_optimizer, torch.optim.AdamW(own, lr=1e-7, fused=True)] if own else [source_optimizer]
        for mode in shape.modes:
            steps[name, mode] = step = create_step(model.train(), mode, input_ids, optimizers)
            print(f"{name}, {mode}: loss {[step().item() for _ in range(3)][-1]:.3f}", flush=True)
    return steps


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--shape", nargs="+", choices=SHAPES, default=["8B", "1B", "124M"])
    parser.add_argument("--toy", action="store_true")
    args = parser.parse_args()
    for name in ["toy"] if args.toy else args.shape:
        torch.compiler.reset()
        steps = create_steps(SHAPES[name])
        with reserve_device():
            times = race(steps, rounds=1 if args.toy else 7, burst=0.2)
            fastest = min(seconds for (model, _), seconds in times.items() if model == "plain")
            print(describe_hardware())
            header("Shape", "Model", "Mode", "ms", "Against the fastest plain", "Kernels alone, ms", "Peak GiB")
            for key, step in steps.items():
                kernels = kernel_seconds(step) * 1e3 if DEVICE == "cuda" else ""
                row([name, *key, f"{times[key] * 1e3:.2f}", f"{times[key] / fastest:.3f}", kernels, peak_gib(step)])


if __name__ == "__main__":
    main()
