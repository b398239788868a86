"""Bytes moved, activations saved and kernels launched, counted without a GPU.

    TRITON_INTERPRET=1 python -m benchmarks.traffic [--hidden 1024] [--layers 16]

The unit is C: one hidden vector of 16-bit values, per token and sublayer. A kernel moves the distinct addresses of each
of its loads and stores, and a PyTorch operator moves its inputs and outputs. Parameters and their gradients are left
out, since their cost doesn't grow with the tokens. The model is a converted Llama whose attention and MLP return their
input, so all that is counted belongs to the connections, the norms and the two ends of the stack.
"""

import argparse
import math
from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any
from unittest import mock

import numpy
import torch
from torch import Tensor, distributed, nn
from torch.distributed.fsdp import MixedPrecisionPolicy, fully_shard
from torch.multiprocessing.reductions import StorageWeakRef
from torch.utils._python_dispatch import TorchDispatchMode, _disable_current_modes
from torch.utils._pytree import tree_leaves
from transformers import AutoModel, LlamaConfig
from triton.runtime import interpreter

from mhc_transformers import HyperConnection, MHCConfig, apply_kernels
from mhc_transformers.modeling.recomputation import MAX_RECOMPUTED_LAYERS
from tools.interpreter import speed_up_interpreter

from . import peers
from .models import llama_config
from .timing import header, row
from .tiny import Hollow, replace_sublayers, tiny_native

TOKENS = 17  # a prime that no other dimension is a multiple of, so a tensor's size shows whether it is per token


def per_token(t: object) -> bool:
    return isinstance(t, Tensor) and t.numel() > 0 and t.numel() % TOKENS == 0


def distinct_bytes(t: Tensor) -> int:
    return t.itemsize * math.prod(size for size, stride in zip(t.shape, t.stride(), strict=True) if stride)


class Meter(TorchDispatchMode):
    """Counts `moved` bytes by operator or kernel, and the kernels' `launches`."""

    def __init__(self) -> None:
        super().__init__()
        self.moved: Counter[str] = Counter()
        self.launches = 0
        self.kernel, self.ranges = "", []

    def __torch_dispatch__(self, func: Any, types: tuple, args: tuple = (), kwargs: dict | None = None) -> Any:
        out = func(*args, **(kwargs or {}))
        name = func.overloadpacket.__name__
        if name in ("index_select", "index_copy_"):  # these touch only the indexed rows of the larger tensor
            rows = out if name == "index_select" else args[3]
            self.moved[name] += 2 * distinct_bytes(rows) * per_token(rows)
        elif not func.is_view and "empty" not in name and name not in ("_unsafe_view", "is_set_to"):
            inputs = () if name.endswith("_like") or name.startswith("new_") else (args, kwargs)
            self.moved[name] += sum(distinct_bytes(t) for t in tree_leaves((inputs, out)) if per_token(t))
        return out

    def access(self, pointers: Any, mask: Any) -> None:
        addresses = pointers.data[numpy.broadcast_to(mask.data, pointers.data.shape).astype(bool)]
        if len(addresses) and any(start <= int(addresses[0]) < end for start, end in self.ranges):
            self.moved[self.kernel] += len(set(addresses.tolist())) * pointers.get_element_ty().primitive_bitwidth // 8

    @contextmanager
    def counting(self) -> Iterator[None]:
        def launch(executor: Any, *args: Any, **kwargs: Any) -> Any:
            self.launches += 1
            self.kernel = executor.fn.__name__
            storages = [t.untyped_storage() for t in tree_leaves((args, kwargs)) if per_token(t)]
            self.ranges = [(s.data_ptr(), s.data_ptr() + s.nbytes()) for s in storages]
            with _disable_current_modes():
                return run(executor, *args, **kwargs)

        def spy(name: str, mask_at: int, passes: int = 1) -> Any:
            original = getattr(builder, name)

            def counted(*args: Any, **kwargs: Any) -> Any:
                for _ in range(passes):
                    self.access(args[mask_at == 3], args[mask_at])
                return original(*args, **kwargs)

            return mock.patch.object(builder, name, counted)

        speed_up_interpreter()
        run, builder = interpreter.GridExecutor.__call__, interpreter.interpreter_builder
        with (
            mock.patch.object(interpreter.GridExecutor, "__call__", launch),
            spy("create_masked_load", 1),
            spy("create_masked_store", 2),
            spy("create_atomic_rmw", 3, passes=2),
            self,
        ):
            yield


class Uncounted(torch.autograd.Function):
    """A sublayer's own work: it takes any dtype and gives bfloat16, as under autocast. Like any, it saves its input."""

    @staticmethod
    def forward(ctx: Any, h: Tensor) -> Tensor:
        ctx.save_for_backward(h)
        with _disable_current_modes():
            return h.to(torch.bfloat16, copy=True)

    @staticmethod
    def backward(ctx: Any, g: Tensor) -> Tensor:
        (h,) = ctx.saved_tensors
        with _disable_current_modes():
            return g.to(h.dtype)


class Echo(Hollow):
    def forward(self, hidden_states: Tensor, **_: Any) -> Any:
        return self.returned(Uncounted.apply(hidden_states))


def hollow_model(
    hidden: int,
    layers: int,
    dtype: torch.dtype = torch.bfloat16,
    family: str = "",
    stock: bool = False,
    **settings: Any,
) -> nn.Module:
    """A converted Llama, or a `family` with mHC of its own: on our kernels unless it is `stock`."""
    if family:
        model = tiny_native(family, dtype, hidden_size=hidden, num_hidden_layers=layers).get_decoder()
        model = model if stock else apply_kernels(model, settings.get("hc_backend", "triton"))
    else:
        heads = {"num_attention_heads": 1, "num_key_value_heads": 1, "head_dim": 2}
        config = llama_config("toy", hidden_size=hidden, num_hidden_layers=layers, intermediate_size=2, **heads)
        model = AutoModel.from_config(MHCConfig(config, hc_backend="triton", **settings), dtype=dtype).base_model
    model.norm = nn.Identity()
    replace_sublayers(model, Echo)
    return model.train()


def count(forward: Callable[[Tensor], Tensor], x: Tensor, sublayers: int) -> tuple[float, float, Counter[str]]:
    """C forward, C in all, and C by operator."""
    meter, unit, dout = Meter(), 2 * x.shape[-1] * TOKENS * sublayers, torch.randn_like(x)
    with meter.counting():
        out = forward(x.requires_grad_())
        moved_forward = meter.moved.total()
        out.backward(dout)
    return moved_forward / unit, meter.moved.total() / unit, Counter({k: v / unit for k, v in meter.moved.items()})


def without_norms(model: nn.Module) -> None:
    for layer in model.layers:
        layer.input_layernorm = layer.post_attention_layernorm = nn.Identity()


def hooked(model: nn.Module) -> None:
    model.layers[0].register_forward_hook(lambda *_: None)


def checkpointed(model: nn.Module) -> None:
    model.gradient_checkpointing_enable()


def sharded(model: nn.Module) -> None:
    """FSDP2 over this one process."""
    if not distributed.is_initialized():
        distributed.init_process_group("gloo", store=distributed.HashStore(), rank=0, world_size=1)
    policy, mesh = MixedPrecisionPolicy(torch.bfloat16), distributed.init_device_mesh("cpu", (1,))
    connections = [module for module in model.modules() if isinstance(module, HyperConnection)]
    for module in (*connections, *model.layers, model):
        fully_shard(module, mesh=mesh, mp_policy=policy)


def model_traffic(
    hidden: int,
    layers: int,
    arrange: Callable[[nn.Module], None] | None = None,
    is_autocast: bool = False,
    **settings: Any,
) -> tuple[float, float, Counter[str]]:
    """Models of two and three layers are counted. Each further layer launches what the third does."""

    def counted(depth: int) -> tuple[float, float, Counter[str]]:
        model = hollow_model(hidden, depth, **settings)
        x = torch.randn(1, TOKENS, hidden, dtype=model.embed_tokens.weight.dtype)
        if arrange is not None:
            arrange(model)
        forward = torch.autocast("cpu", torch.bfloat16, enabled=is_autocast)(model)
        return count(lambda x: forward(inputs_embeds=x, use_cache=False).last_hidden_state, x, 2 * layers)

    if arrange is checkpointed:  # its layers differ, since most of them rebuild their input
        return counted(layers)

    def extended(two: float, three: float) -> float:
        return two + (layers - 2) * (three - two)

    two, three = counted(2), counted(3)
    parts = Counter({name: extended(two[2][name], three[2][name]) for name in three[2]})
    return extended(two[0], three[0]), extended(two[1], three[1]), parts


@torch.no_grad()
def decoding_launches(layers: int, **settings: Any) -> int:
    model, meter = hollow_model(64, layers, **settings).eval(), Meter()
    with meter.counting():
        model(inputs_embeds=torch.randn(1, 1, 64, dtype=torch.bfloat16))
    return meter.launches


class Allocations(TorchDispatchMode):
    """Remembers every per-token buffer, without keeping it alive."""

    def __init__(self) -> None:
        super().__init__()
        self.sizes: dict[StorageWeakRef, int] = {}

    def __torch_dispatch__(self, func: Any, types: tuple, args: tuple = (), kwargs: dict | None = None) -> Any:
        out = func(*args, **(kwargs or {}))
        self.sizes |= {
            StorageWeakRef(t.untyped_storage()): t.untyped_storage().nbytes() for t in tree_leaves(out) if per_token(t)
        }
        return out

    def alive(self) -> int:
        return sum(size for storage, size in self.sizes.items() if not storage.expired())


def saved_per_layer(config: LlamaConfig, converted: bool, checkpointing: bool = False, **settings: Any) -> float:
    """C per token that a layer in the middle of the stack keeps alive for the backward."""

    def saved(layers: int) -> int:
        config.num_hidden_layers = layers
        with torch.device("meta"):
            model = AutoModel.from_config(
                MHCConfig(config, hc_backend="triton", **settings) if converted else config, dtype=torch.bfloat16
            )
        model.to_empty(device="cpu").train()
        if checkpointing:
            model.gradient_checkpointing_enable()
        # Only sizes matter, so the kernels need not run.
        with mock.patch("mhc_transformers.kernels.fused.builds.run", lambda *_, **__: None), Allocations() as seen:
            output = model(torch.zeros(1, TOKENS, dtype=torch.long), use_cache=False)
        assert output.last_hidden_state.requires_grad
        return seen.alive()

    return (saved(2 + MAX_RECOMPUTED_LAYERS) - saved(2)) / (MAX_RECOMPUTED_LAYERS * 2 * config.hidden_size * TOKENS)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--hidden", type=int, default=1024)
    parser.add_argument("--layers", type=int, default=16)
    args = parser.parse_args()

    def report(name: str, forward: float, total: float, parts: Counter[str]) -> None:
        row([name, forward, total, ", ".join(f"{part} {moved:.1f}" for part, moved in parts.most_common(6))])

    header("Implementation", "Forward, C", "In all, C", "Largest parts")
    report("ours", *model_traffic(args.hidden, args.layers))
    report("ours, identity", *model_traffic(args.hidden, args.layers, hc_mixing="identity"))
    report("ours, single pass", *model_traffic(args.hidden, args.layers, hc_single_pass=True))
    for stream_dtype in ("bfloat16", "auto"):
        options = {"is_autocast": True, "dtype": torch.float32, "hc_stream_dtype": stream_dtype}
        report(f"ours, autocast, {stream_dtype} streams", *model_traffic(args.hidden, args.layers, **options))
    for arrange in (without_norms, sharded, checkpointed, hooked):
        report(f"ours, {arrange.__name__}", *model_traffic(args.hidden, args.layers, arrange))
    for name in ("Liger", "DeepSeek-V4"):
        x = torch.randn(1, TOKENS, peers.N, args.hidden, dtype=torch.float16)
        report(f"{name}, without a norm", *count(peers.PEERS[name](args.hidden, 2, x.dtype, norm=False), x, 2))

    header("Shape", "Checkpointing", "Source saves, C per layer", "We save", "Ratio")
    for shape in ("Llama-3.2-1B", "Llama-3.1-8B"):
        for checkpointing in (False, True):
            source, ours = (
                saved_per_layer(llama_config(shape, vocab_size=8), converted, checkpointing)
                for converted in (False, True)
            )
            row([shape, checkpointing, source, ours, f"{ours / source:.3f}"])
    print(f"\nLaunches to decode one token through {2 * args.layers} sublayers: {decoding_launches(args.layers)}")


if __name__ == "__main__":
    main()
