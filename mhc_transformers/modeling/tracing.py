"""Finding a model's plan by running it, which also proves that its conversion computes what it does."""

import copy
import dataclasses
import functools
from collections.abc import Iterator
from contextlib import contextmanager
from types import SimpleNamespace
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils._python_dispatch import TorchDispatchMode
from transformers import PreTrainedConfig, PreTrainedModel

from ..connections import ConnectionConfig, Position, create_connection
from ..kernels.isolation import run_isolated
from .layer import Stack
from .native import explain_missing_connections, has_gated_streams, has_native_mhc
from .plan import SUBLAYER_NAMES, Plan, Tower, UnsupportedModelError, find_towers, get_base_model
from .stack import install_connections
from .zero3 import suspend_zero3

SUPPORTED_MODELS_HINT = "docs/families.md lists the models that convert."
TOKEN_COUNT = 6
MAX_PRODUCT_TERMS = 16  # terms that each matrix product of a trial sums


class ShallowProducts(TorchDispatchMode):
    """Cuts every matrix product to its first few terms, so that it costs little at any width."""

    def __torch_dispatch__(
        self, func: torch._ops.OpOverload, types: tuple, args: tuple = (), kwargs: dict | None = None
    ) -> object:
        if func.overloadpacket in (torch.ops.aten.mm, torch.ops.aten.addmm, torch.ops.aten.bmm):
            *bias, left, right = args
            args = (*bias, left[..., :MAX_PRODUCT_TERMS], right[..., :MAX_PRODUCT_TERMS, :])
        return func(*args, **(kwargs or {}))


def create_dummy_tensor(like: Tensor, generator: torch.Generator) -> Tensor:
    """A random tensor like this one, in almost no memory: its rows are overlapping windows on one vector."""
    if not like.is_floating_point():
        return torch.zeros((), dtype=like.dtype, device="cpu").expand(like.shape)
    values = torch.rand(sum(like.shape) + 1, generator=generator, device="cpu") - (0.5 if like.ndim > 1 else 0)
    return values.to(like.dtype).as_strided(like.shape, (1,) * like.ndim)


@contextmanager
def use_eval_mode(model: nn.Module) -> Iterator[None]:
    """Evaluation mode, after which each module has its own mode back."""
    modes = {module: module.training for module in model.modules()}
    try:
        model.eval()
        yield
    finally:
        for module, training in modes.items():
            module.training = training


@torch.no_grad()
def compute_tower_output(module: Any, kind: str) -> Tensor:
    """A tower's first output, on a few tokens or one image."""
    config, weight = module.config, next(module.parameters())
    if kind == "text":
        inputs = {"input_ids": torch.arange(3, 3 + TOKEN_COUNT, device=weight.device)[None] % config.vocab_size}
        inputs |= {"use_cache": False} if hasattr(config, "use_cache") else {}
    else:
        size = (config.image_size,) * 2 if isinstance(config.image_size, int) else config.image_size
        image = torch.rand(1, getattr(config, "num_channels", 3), *size, generator=torch.Generator().manual_seed(0))
        inputs = {"pixel_values": image.to(weight.device, module.dtype)}
    with use_eval_mode(module):
        return module(**inputs)[0]


def trace_stack_plans(
    native: Any, source: PreTrainedConfig, settings: ConnectionConfig, stacks: str | None = None
) -> list[Plan]:
    """The plans of a `native` model's stacks. Raises UnsupportedModelError unless they give its outputs bit for bit.

    The model runs at its real shape on dummy weights, which takes seconds and little memory at any size.
    """
    if has_native_mhc(source):
        raise UnsupportedModelError(
            f"Can't convert {source.model_type!r}: it has hyper-connections of its own. The commands take it as it is, "
            "and in Python apply_kernels(model) runs it on our kernels."
        )
    if has_gated_streams(source):
        raise UnsupportedModelError(f"Can't convert {source.model_type!r}: it {explain_missing_connections(source)}")
    try:
        with torch.random.fork_rng([]), suspend_zero3():
            return run_isolated(lambda: trace_towers(create_meta_model(native, source), settings, stacks))
    except Exception as error:  # whatever a family does that we did not foresee, the answer is a refusal
        raise UnsupportedModelError(
            f"Can't convert {source.model_type!r}: {explain_trace_error(error)}. {SUPPORTED_MODELS_HINT}"
        ) from error


def create_meta_model(native: Any, source: PreTrainedConfig) -> PreTrainedModel:
    source = copy.deepcopy(source)
    for name in ("mamba_chunk_size", "chunk_size"):
        if isinstance(getattr(source.get_text_config(), name, None), int):
            setattr(source.get_text_config(), name, TOKEN_COUNT)  # inputs are padded to it, at gigabytes per chunk
    options = {"dtype": torch.bfloat16, "attn_implementation": "eager", "experts_implementation": "eager"}
    with suspend_zero3(), torch.device("meta"):
        return native._from_config(source, **options)


def trace_towers(model: PreTrainedModel, settings: ConnectionConfig, stacks: str | None) -> list[Plan]:
    return [trace_tower(get_base_model(model), tower, settings) for tower in find_towers(model, stacks)]


def install_trial_connections(base: PreTrainedModel, plan: Plan, settings: ConnectionConfig) -> Stack:
    """Install one new connection for all sublayers, on the PyTorch backend."""
    settings = dataclasses.replace(settings, hc_backend="torch", hc_stream_dtype="auto")
    get_connection = functools.cache(lambda size, role: create_connection(size, 0, settings, None, Position(role)))
    config = SimpleNamespace(settings=settings)
    return install_connections(base, plan, config, lambda size, _, position: get_connection(size, position.role))


def trace_tower(base: PreTrainedModel, tower: Tower, settings: ConnectionConfig) -> Plan:
    """Run the tower as it is, then with as many connections in each layer as it could want, and see which it uses."""
    layers, dtypes = base.get_submodule(tower.path), []
    fill_dummy_tensors(tower.module)
    watch = layers[-1].register_forward_hook(
        lambda _, __, out: dtypes.append((out if torch.is_tensor(out) else out[0]).dtype)
    )
    with ShallowProducts():
        expected = compute_tower_output(tower.module, tower.kind)
    watch.remove()

    plan = Plan(tower.path, len(SUBLAYER_NAMES), float32=dtypes == [torch.float32])
    stack = install_trial_connections(base, plan, settings)
    counts = stack.sublayers = []
    with ShallowProducts():
        found = compute_tower_output(tower.module, tower.kind)
    if len(counts) != len(layers) or not all(counts):
        raise UnsupportedModelError("it doesn't run each of its layers once")
    if stack.rms_norm_count == sum(counts) and not (stack.plan.parallel or stack.plan.float32):
        stack.plan, stack.sublayers = stack.plan._replace(rms_norm=True), []
        with ShallowProducts():
            found = compute_tower_output(tower.module, tower.kind)
    if stack.kind.is_identity_at_init and not torch.equal(found, expected):
        raise UnsupportedModelError(
            f"its outputs change when its residual is split into the streams of hc_kind={settings.hc_kind!r}"
        )
    return stack.plan._replace(sublayers=counts[0] if len(set(counts)) == 1 else counts)


def explain_trace_error(error: Exception) -> str:
    detail = f"{type(error).__name__}: {str(error)[:200]}"
    if isinstance(error, UnsupportedModelError):
        return str(error)
    if "Streams" in detail or "State" in detail:
        return "it uses its hidden states between layers"
    if any(name in detail for name in ("ResidualProxy", "SubmoduleProxy")):
        return "its layers do more with their residual than read it and add to it"
    return f"a trial run failed ({detail})"


def fill_dummy_tensors(model: Any) -> None:
    """Give a model on the meta device dummy weights."""
    generator = torch.Generator().manual_seed(0)
    for module in model.modules():
        for table in (module._parameters, module._buffers):
            table.update({name: create_dummy_tensor(t, generator) for name, t in table.items() if t is not None})
