"""A stack of sublayers on each implementation of mHC, with an RMSNorm and no other work between read and write.

The peers are installed apart from the package: `make peers` puts them in `.peers`, where `make gpu` finds them.
Each gets its fastest documented settings. Those that call a norm run with PyTorch's fused RMSNorm and with Liger's.
"""

import sys
from collections.abc import Callable
from importlib import import_module
from typing import Any

import torch
from torch import Tensor, nn
from transformers import DeepseekV4Config
from transformers.models.deepseek_v4.modeling_deepseek_v4 import DeepseekV4HyperConnection

from mhc_transformers import HyperConnection

from .peer_imports import import_transformer_engine, import_vllm_deep_gemm

N = 4


class Stack(nn.Module):
    """Our connections. Subclasses run the same parameters through a peer."""

    def __init__(self, hidden: int, depth: int, dtype: torch.dtype, norm: bool = True, **settings: Any) -> None:
        super().__init__()
        self.connections = nn.ModuleList(HyperConnection(hidden, k, **settings) for k in range(depth))
        self.norms = nn.ModuleList(
            nn.RMSNorm(hidden, 1e-6, dtype=dtype) if norm else nn.Identity() for _ in range(depth)
        )
        self.hidden, self.dtype = hidden, dtype
        generator = torch.Generator().manual_seed(0)
        for connection in self.connections:  # as after training: Sinkhorn does not converge early
            nn.init.normal_(connection.weight, generator=generator)
        self.prepare()

    def prepare(self) -> None:
        """Lay the parameters out as the implementation wants them."""

    def arrange(self, x: Tensor) -> Tensor:
        """Streams [B, S, n, C] in the implementation's layout."""
        return x

    def forward(self, streams: Any) -> Tensor:
        for connection, norm in zip(self.connections, self.norms, strict=True):
            h, streams = connection(streams, norm)
            streams = streams + h
        return streams.tensor()


class DeepSeek(Stack):
    def prepare(self) -> None:
        ours, self.connections = self.connections, nn.ModuleList()
        for connection in ours:
            theirs = DeepseekV4HyperConnection(DeepseekV4Config(hidden_size=self.hidden, hc_mult=N))
            theirs.load_state_dict({"fn": connection.weight, "base": connection.bias, "scale": connection.scale})
            self.connections.append(theirs)
        self.sublayer = deepseek_sublayer

    def forward(self, x: Tensor) -> Tensor:
        for connection, norm in zip(self.connections, self.norms, strict=True):
            x = self.sublayer(connection, norm, x)
        return x


def deepseek_sublayer(connection: nn.Module, norm: nn.Module, x: Tensor) -> Tensor:
    post, comb, h = connection(x)
    return post.to(x.dtype).unsqueeze(-1) * norm(h).unsqueeze(-2) + comb.to(x.dtype).mT @ x


class CompiledDeepSeek(DeepSeek):
    """One sublayer is compiled and every sublayer runs it, since a whole stack takes minutes to compile."""

    def prepare(self) -> None:
        super().prepare()
        self.sublayer = torch.compile(deepseek_sublayer, fullgraph=True, dynamic=False)


class Liger(Stack):
    def prepare(self) -> None:
        self.sublayer = import_module("liger_kernel.transformers.functional").liger_mhc_forward
        for connection in self.connections:  # a 16-bit weight selects its fast path
            connection.weight = nn.Parameter(connection.weight.T.contiguous().to(self.dtype))

    def forward(self, x: Tensor) -> Tensor:
        for hc, norm in zip(self.connections, self.norms, strict=True):
            x = self.sublayer(x, norm, hc.weight, hc.bias, *hc.scale)
        return x


class TileKernelsBound(Stack):
    """A lower bound on TileKernels 2, which has kernels and no autograd layer. Its results are not meaningful.

    It runs the kernels that touch the streams, with DeepGEMM for the projection and cuBLAS for its gradients. It leaves
    out all per-token kernels, Sinkhorn included, and the gradient through rms(X).
    """

    def create_step(self, x: Tensor) -> Callable[[], object]:
        kernels, project = import_module("tile_kernels.mhc"), import_vllm_deep_gemm().tf32_hc_prenorm_gemm
        token_count, grad = x.shape[1], torch.randn_like(x)
        pre, post, res = (torch.rand(1, token_count, N, width, device=x.device) for width in (1, 1, N))
        logits, squares = pre.new_empty(1, token_count, 24), pre.new_empty(1, token_count)
        flat_x, flat_pre, grad_logits = x.view(token_count, -1), pre.view(-1, N), x.new_empty(token_count, 24).normal_()
        weights = [(hc.weight.detach(), hc.weight.detach().to(x.dtype)) for hc in self.connections]

        def run_step() -> None:
            for (weight, narrow_weight), norm in zip(weights, self.norms, strict=True):
                project(flat_x, weight, logits, squares, 1)
                u = torch.empty_like(x[:, :, 0])
                kernels.mhc_pre_apply_mix_fwd(x[0], flat_pre, u[0])
                h = norm(u.requires_grad_())
                kernels.mhc_post_fwd(h.detach(), x, post, res)
                grad_h, grad_x, *_ = kernels.mhc_post_bwd(h.detach(), x, post, res, grad)
                grad_u, _ = torch.autograd.grad(h, (u, norm.weight), grad_h)
                kernels.mhc_pre_apply_mix_bwd(grad_u[0], x[0], flat_pre, grad_x[0])
                grad_x.view_as(flat_x).addmm_(grad_logits, narrow_weight)
                torch.mm(grad_logits.T, flat_x)

        return run_step


class TransformerEngine(Stack):
    """Without a `norm_weight` it copies the streams to float32 for cuBLAS. With one of ones it stays in Triton."""

    accumulates = False

    def prepare(self) -> None:
        self.kernels = import_transformer_engine()
        self.register_buffer("ones", torch.ones(N * self.hidden))

    def arrange(self, x: Tensor) -> Tensor:
        return x.permute(1, 0, 3, 2).contiguous()

    def forward(self, x: Tensor) -> Tensor:
        shared = {"fused_grad_x_acc_buffer": torch.empty_like(x, dtype=torch.float32) if self.accumulates else None}
        for hc, norm in zip(self.connections, self.norms, strict=True):
            h, post, res = self.kernels.mhc_generate_mix_and_aggregate(
                x, hc.weight, hc.scale, hc.bias[None], norm_weight=self.ones, use_split_k=True, **shared
            )
            x = self.kernels.mhc_fused_expand_combine(norm(h), None, post, x, res, N, **shared)
        return x


class AccumulatingTransformerEngine(TransformerEngine):
    """Its kernels add the streams' gradients into one float32 buffer, in place of autograd."""

    accumulates = True


def replace_norms_with_ligers(stack: Stack) -> Stack:
    norm = import_module("liger_kernel.transformers.rms_norm").LigerRMSNorm
    stack.norms = nn.ModuleList(norm(stack.hidden, 1e-6, in_place=False).to(stack.dtype) for _ in stack.norms)
    return stack


def clear_tuning() -> None:
    """Have Transformer Engine's kernels tune again, since other processes may have disturbed their first timings."""
    for kernel in getattr(sys.modules.get("transformer_engine.common.triton.mhc"), "__dict__", {}).values():
        if hasattr(kernel, "configs"):
            kernel.cache.clear()


PEERS: dict[str, type[Stack]] = {
    "TileKernels, lower bound": TileKernelsBound,
    "Transformer Engine": TransformerEngine,
    "Transformer Engine, one buffer": AccumulatingTransformerEngine,
    "Liger": Liger,
    "DeepSeek-V4, compiled": CompiledDeepSeek,
    "DeepSeek-V4": DeepSeek,
}


def step(stack: Stack, x: Tensor, backward: bool, compiled: bool = False) -> Callable[[], object]:
    """One call of `stack`: forward only, or forward and backward."""
    if isinstance(stack, TileKernelsBound):
        return stack.create_step(x)
    x = stack.arrange(x).detach().requires_grad_(backward)
    dout, inputs = torch.randn_like(x), [x, *stack.parameters()]
    forward = torch.compile(stack, fullgraph=True, dynamic=False) if compiled else stack
    if backward:
        return lambda: torch.autograd.grad(forward(x), inputs, dout, allow_unused=True)
    return torch.no_grad()(lambda: forward(x))
