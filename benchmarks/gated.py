"""The gated residual beside its peers, per sublayer, forward and backward, on 8,192 tokens in bfloat16.

    python -m benchmarks.gated [--hidden 2048 4096]

On a GPU it measures time. Without one, under TRITON_INTERPRET=1, it counts bytes, in hidden vectors per token (C).
Every launch counts each of its tensors once: our kernels, the matrix products, and the kernels that Inductor fuses.
Counts are the difference between two token counts, which leaves out the parameters.
"""

import argparse
import sys
from collections.abc import Callable
from typing import Any
from unittest import mock

import torch
from torch import Tensor, nn
from torch._inductor import compile_fx
from torch._inductor.graph import GraphLowering
from torch._inductor.virtualized import V
from torch.nn import functional
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves
from transformers.models.qwen4_exp import modeling_qwen4_exp as qwen

from mhc_transformers.kernels import wrap_streams
from mhc_transformers.kernels.triton_streams import TritonStreams
from mhc_transformers.modeling.native_gated import read_native_streams

from .peer_imports import import_torchtitan_norm
from .timing import DEVICE, describe_hardware, header, race, reserve_device, row

N, TOKENS, DEPTH = 4, 8192, 8


@torch.library.custom_op("benchmark::sublayer", mutates_args=())
def run_sublayer(h: Tensor) -> Tensor:
    """A sublayer that does no work, and across which the compiler can't fuse."""
    return torch.empty_like(h) if DEVICE == "cpu" else h.clone()


run_sublayer.register_fake(torch.empty_like)
run_sublayer.register_autograd(lambda _, grad: run_sublayer(grad))


class TransformersStack(nn.Module):
    """Transformers' module, with the write of its layer. Subclasses run the same parameters."""

    def __init__(self, hidden_size: int, depth: int) -> None:
        super().__init__()
        config = qwen.Qwen4ExpTextConfig(hidden_size=hidden_size, hc_count=N, hc_lowrank=hidden_size // 8)
        self.connections = nn.ModuleList(qwen.Qwen4ExpTextGatedResidual(config) for _ in range(depth)).bfloat16()

    def read_streams(self, connection: Any, x: Tensor) -> tuple[Tensor, ...]:
        return connection(x)

    def forward(self, x: Tensor) -> Tensor:
        for connection in self.connections:
            h, x, post = self.read_streams(connection, x)
            x = x + (run_sublayer(h).unsqueeze(-2) * post.unsqueeze(-1)).flatten(-2)
        return x


class TorchtitanStack(TransformersStack):
    """torchtitan's override: its own Triton norm, and one product for both sets of logits, with the rest compiled."""

    def __init__(self, hidden_size: int, depth: int) -> None:
        super().__init__(hidden_size, depth)
        self.normalize = import_torchtitan_norm().grouped_offset_rms_norm

    def read_streams(self, connection: Any, x: Tensor) -> tuple[Tensor, ...]:
        norm, down = connection.hc_norm, connection.input_mix_weight_down.weight
        u = self.normalize(x, norm.weight, eps=norm.eps, group_size=norm.group_size)
        weight = torch.cat([down, connection.block_inject_weight.weight, down.new_zeros(16 - N, down.shape[1])])
        low_rank, write, _ = (functional.linear(u, weight) / N).split([len(down), N, 16 - N], -1)
        gates = connection.input_mix_weight_up(functional.silu(low_rank)).sigmoid()
        return (gates * u).unflatten(-1, (N, -1)).mean(-2), x, 2 * write.sigmoid()


class OurStack(TransformersStack):
    def forward(self, x: Tensor) -> Tensor:
        x = x.unflatten(-1, (N, -1))
        streams: Any = TritonStreams.of(x) if x.is_meta else wrap_streams(x, "triton", "identity")
        for connection in self.connections:
            h, streams = read_native_streams(connection, streams)
            streams = streams + run_sublayer(h)
        return streams.tensor().flatten(-2)


def create_step(stack: Any, token_count: int, hidden_size: int, device: str) -> Callable[[], object]:
    x = torch.randn(token_count, N * hidden_size, dtype=torch.bfloat16, device=device, requires_grad=True)
    grad, inputs = torch.randn_like(x), [x, *stack.parameters()]
    return lambda: torch.autograd.grad(stack(x), inputs, grad)


class LaunchMeter(TorchDispatchMode):
    byte_count = 0

    def add_tensors(self, *values: Any) -> None:
        tensors = {id(t): t for t in tree_leaves(values) if isinstance(t, Tensor)}.values()
        sizes = [[size for size, stride in zip(t.shape, t.stride(), strict=True) if stride] for t in tensors]
        self.byte_count += sum(t.itemsize * torch.Size(size).numel() for t, size in zip(tensors, sizes, strict=True))

    def __torch_dispatch__(self, func: Any, types: tuple, args: tuple = (), kwargs: dict | None = None) -> Any:
        output, name = func(*args, **(kwargs or {})), func.overloadpacket.__name__
        if not func.is_view and "empty" not in name and name not in ("_unsafe_view", "sublayer"):
            self.add_tensors(args, kwargs, output)
        return output


def count_eager_bytes(stack_class: type, token_count: int, hidden_size: int, depth: int) -> int:
    with torch.device("meta"):
        step = create_step(stack_class(hidden_size, depth), token_count, hidden_size, "meta")
    meter = LaunchMeter()
    with mock.patch("mhc_transformers.kernels.fused.builds.run", meter.add_tensors), meter:
        step()
    return meter.byte_count


class InductorMeter:
    """In place of Inductor's compiler: fuses each graph as for Triton, and adds up the bytes that Inductor counts."""

    byte_count = 0

    def __call__(self, module: Any, inputs: list, **_: Any) -> Callable:
        with V.set_fake_mode(torch._guards.detect_fake_mode(inputs)), compile_fx.DebugContext():
            compile_fx.record_original_output_strides(module)
            compile_fx._recursive_post_grad_passes(module)
            graph = GraphLowering(module, inputs)
            with V.set_graph_handler(graph), V.set_extern_kernel_nodes([]):
                graph.run(*inputs)
                graph.init_wrapper_code()
                graph._update_scheduler()
                nodes = [
                    node
                    for node in graph.scheduler.nodes
                    if "sublayer" not in str(getattr(node.node, "op_overload", ""))
                ]
                self.byte_count += sum(node.get_read_write_buffers_sizes() for node in nodes)
        values = [getattr(node, "meta", {}).get("val") for node in module.graph.output_node().args[0]]

        def create_outputs(_: list) -> list:
            return [None if v is None else torch.empty_strided(v.shape, v.stride(), dtype=v.dtype) for v in values]

        create_outputs._boxed_call = True
        return create_outputs


def count_compiled_bytes(stack_class: type, token_count: int, hidden_size: int, depth: int) -> int:
    meter, stack = InductorMeter(), stack_class(hidden_size, depth)
    torch.compiler.reset()
    stack.compile(
        backend=lambda *graph: compile_fx.compile_fx(*graph, inner_compile=meter), fullgraph=True, dynamic=False
    )
    # With Triton as its backend for a CPU, Inductor fuses as it does for a GPU.
    with torch._inductor.config.patch(cpu_backend="triton", fx_graph_cache=False):
        create_step(stack, token_count, hidden_size, "cpu")()
    return meter.byte_count


def count_traffic(count_bytes: Callable[..., int], stack_class: type, hidden_size: int) -> float:
    """Return C for a sublayer in the middle of a stack."""
    counts = {(t, depth): count_bytes(stack_class, t, hidden_size, depth) for t in (1024, 2048) for depth in (2, 4)}
    return (counts[2048, 4] - counts[2048, 2] - counts[1024, 4] + counts[1024, 2]) / (2 * 1024 * 2 * hidden_size)


def time_contenders(hidden_size: int, missing: list[str]) -> None:
    steps = {}
    for name, stack_class, is_compiled in (
        ("ours", OurStack, False),
        ("ours, compiled", OurStack, True),
        ("Transformers", TransformersStack, False),
        ("Transformers, compiled", TransformersStack, True),
        ("torchtitan, compiled", TorchtitanStack, True),
    ):
        try:
            stack = stack_class(hidden_size, DEPTH).cuda()
            step = create_step(
                torch.compile(stack, dynamic=False) if is_compiled else stack, TOKENS, hidden_size, DEVICE
            )
            step()
            steps[name] = step
        except Exception as error:  # the others still race
            missing.append(f"{name} did not run at {hidden_size}: {error!r:.600}")
    with reserve_device():
        times = race(steps)
    fastest = min(time for name, time in times.items() if not name.startswith("ours"))
    for name, time in times.items():
        row([hidden_size, name, time / DEPTH * 1e3, f"{fastest / time:.2f}x"])


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--hidden", nargs="+", type=int, default=[2048, 4096])
    hidden_sizes, missing = parser.parse_args().hidden, list[str]()
    print(describe_hardware())
    if DEVICE == "cuda":
        header("Hidden", "Implementation", "ms", "Against the fastest peer")
        for hidden_size in hidden_sizes:
            time_contenders(hidden_size, missing)
        sys.exit("\n".join(missing) or None)
    header("Hidden", "Ours, C", "Transformers, compiled", "Transformers, eager")
    for hidden_size in hidden_sizes:
        ours, eager = (count_traffic(count_eager_bytes, cls, hidden_size) for cls in (OurStack, TransformersStack))
        row([hidden_size, ours, count_traffic(count_compiled_bytes, TransformersStack, hidden_size), eager])


if __name__ == "__main__":
    main()
