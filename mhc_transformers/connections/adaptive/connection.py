"""`AdaptiveConnection`: a router picks each token's stream count once, and each count has mHC parameters of its own."""

import operator
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional

from ...kernels import Parameters
from ...kernels.norms import get_fusable_norm
from ...kernels.spec import PAPER, Variant
from ...kernels.state import cast
from ..base import Connection, ParameterSpec, StreamState, create_normal_values
from ..mhc.connection import describe_mhc_parameters, expand_streams, read_with_norm
from ..mhc.metrics import compute_mhc_metrics
from ..registry import register_connection
from .config import AdaptiveConfig
from .state import GroupedStreams, get_mixing, pack_routing

ROUTER_SIZE = 32
PREFERRED_COUNT = 4  # the router starts with this logit's advantage for the nearest count:
PREFERRED_LOGIT = 1.0
ONE_STREAM = Variant(eps=0.5).encoded()  # pre = σ(0) + 0.5 reads one stream whole, which no sigmoid alone can
METRICS = ("row_sum", "column_sum", "parted", "effective_streams", "saturated", "write_gate")


class AttachParameters(torch.autograd.Function):
    """Gives `parameters` zero gradients. DDP and FSDP need them for a count that only other processes' tokens chose."""

    @staticmethod
    def forward(ctx: Any, hidden_states: Tensor, *parameters: Tensor) -> Tensor:
        ctx.shapes = [(parameter.shape, parameter.dtype) for parameter in parameters]
        return hidden_states.detach()

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple:
        return grad, *(grad.new_zeros(shape, dtype=dtype) for shape, dtype in ctx.shapes)


@register_connection("adaptive")
class AdaptiveConnection(Connection):
    config_class = AdaptiveConfig
    has_learned_input = True
    has_static_shapes = False
    token_label = "stream_count"
    maximized_metrics = ("row_sum", "column_sum")
    unsupported_reasons = {"prune_parameters": "its tokens have different stream counts. Raise hc_stream_penalty"}
    hidden_weight: Tensor
    logit_weight: Tensor
    logit_bias: Tensor

    def describe_parameters(self) -> dict[str, ParameterSpec]:
        self.settings.check_stream_counts()
        if self.position.role == "input":
            return self.describe_router_parameters()
        specs: dict[str, ParameterSpec] = {}
        for count in self.settings.hc_stream_counts:
            own = describe_mhc_parameters(count, get_mixing(count), self.hidden_size, self.index)
            own |= {"bias": ParameterSpec((2,), lambda: torch.zeros(2), "bias")} if count == 1 else {}
            specs |= {f"{name}_{count}": spec for name, spec in own.items()}
        return specs

    def describe_router_parameters(self) -> dict[str, ParameterSpec]:
        counts, hidden_shape = self.settings.hc_stream_counts, (ROUTER_SIZE, self.hidden_size)
        if len(counts) > self.hidden_size:
            raise ValueError(f"hc_stream_counts has {len(counts)} entries, more than hidden_size={self.hidden_size}.")
        preferred = min(counts, key=lambda count: abs(count - PREFERRED_COUNT))
        logit_shape, logits = (len(counts), ROUTER_SIZE), [PREFERRED_LOGIT * (count == preferred) for count in counts]
        return {
            "hidden_weight": ParameterSpec(hidden_shape, lambda: create_normal_values(hidden_shape, 0), "projection"),
            "logit_weight": ParameterSpec(logit_shape, lambda: torch.zeros(logit_shape), "projection"),
            "logit_bias": ParameterSpec(logit_shape[:1], lambda: torch.tensor(logits), "projection"),
        }

    def read_embeddings(self, hidden_states: Tensor, config: AdaptiveConfig) -> tuple[Tensor, Tensor]:
        """Sample each token's count by a straight-through Gumbel-softmax in training, and else take the likeliest."""
        features = functional.rms_norm(cast(hidden_states, self.logit_bias.dtype), [self.hidden_size], eps=1e-6)
        features = functional.silu(functional.linear(features, self.hidden_weight))
        logits = functional.linear(features, self.logit_weight, self.logit_bias)
        choices = torch.arange(logits.shape[-1], device=logits.device)
        probabilities = logits.softmax(-1)
        if self.training:
            logits = logits - torch.empty_like(logits).exponential_().clamp_min(1e-20).log()
        routing = cast(logits.argmax(-1, keepdim=True) == choices, logits.dtype)
        if self.training:
            relaxed = logits.softmax(-1)
            routing = routing + (relaxed - relaxed.detach())
        terms = [probabilities[..., index] * count for index, count in enumerate(config.hc_stream_counts)]
        return routing, config.hc_stream_penalty * torch.stack(terms).sum(0)

    def get_kernel_parameters(self, count: int, config: AdaptiveConfig) -> Parameters:
        weight, bias, scale = (getattr(self, f"{name}_{count}") for name in ("weight", "bias", "scale"))
        variant = PAPER if count > 1 else ONE_STREAM
        return Parameters(weight, bias, scale, get_mixing(count), config.hc_sinkhorn_iters, variant)

    def read_state(
        self, state: GroupedStreams, norm: Any, config: AdaptiveConfig, input_dtype: torch.dtype | None
    ) -> tuple[Tensor, GroupedStreams]:
        is_fused = state.fuses_norm and isinstance(norm, nn.Module)
        is_fused = is_fused and bool(
            get_fusable_norm(norm, operator.index(state.shape[-1]), input_dtype or state.dtype)
        )
        reads = [
            read_with_norm(group, self.get_kernel_parameters(count, config), norm if is_fused else None, input_dtype)
            for count, group in zip(state.partition.counts, state.groups, strict=True)
        ]
        hidden_states = state.merge_tokens([read[0] for read in reads])
        unused_counts = [count for count in config.hc_stream_counts if count not in state.partition.counts]
        if unused_counts and torch.is_grad_enabled():
            unused = [tensor for count in unused_counts for tensor in self.get_kernel_parameters(count, config)[:3]]
            hidden_states = AttachParameters.apply(hidden_states, *unused)
        opened = state.replace_groups([read[1] for read in reads])
        return hidden_states if is_fused or norm is None else norm(hidden_states), opened

    @classmethod
    def open_state(cls, packed_state: Tensor, config: Any, is_precise: bool = False) -> GroupedStreams:
        return GroupedStreams.from_packed_state(packed_state, config.hc_stream_counts, config.hc_backend, is_precise)

    def read_input(self, state: StreamState, config: AdaptiveConfig) -> tuple[Tensor, StreamState]:
        hidden_states, opened = self.read_state(open_reference_state(state, config), None, config, None)
        return hidden_states, StreamState(state.streams, (opened, None))

    @classmethod
    def write_output(cls, state: StreamState, output: Tensor, config: AdaptiveConfig) -> StreamState:
        opened, written = state.pending
        written = opened + output if written is None else written.add_branch(opened, output)
        return StreamState(written.carried(), (opened, written))

    @classmethod
    def count_state_rows(cls, config: AdaptiveConfig) -> int:
        return config.hc_stream_counts[-1] + 1

    @classmethod
    def count_residual_rows(cls, config: AdaptiveConfig) -> int:
        return config.hc_stream_counts[-1]

    @classmethod
    def create_state(cls, hidden_states: Tensor, config: AdaptiveConfig, routing: Any = None) -> StreamState:
        """Without `routing`, every token has the smallest count."""
        streams = expand_streams(hidden_states, config.hc_stream_counts[-1])
        routing = torch.ones_like(hidden_states[..., :1]) if routing is None else routing
        return StreamState(torch.cat([streams, pack_routing(routing, streams)], -2))

    @classmethod
    def open_embeddings(cls, hidden_states: Tensor, config: Any, is_precise: bool, *features: Tensor) -> GroupedStreams:
        return GroupedStreams.group_tokens(
            hidden_states, features[0], config.hc_stream_counts, config.hc_backend, is_precise
        )

    @classmethod
    def collapse_state(cls, state: StreamState, config: AdaptiveConfig) -> Tensor:
        return open_reference_state(state, config).collapse()

    @classmethod
    def compute_write_gate(cls, state: StreamState, config: AdaptiveConfig) -> Tensor:
        opened = state.pending[0]
        return opened.merge_tokens([group.post().mean(-1) for group in opened.groups])

    def compute_metrics(self, state: StreamState, config: AdaptiveConfig, earlier: Any) -> dict[str, Tensor]:
        grouped, parts = open_reference_state(state, config), []
        for count, group in zip(grouped.partition.counts, grouped.groups, strict=True):
            metrics = compute_mhc_metrics(group.tensor(), self.get_kernel_parameters(count, config), None)
            parts.append(metrics | {"stream_count": torch.full_like(metrics["parted"], count)})
        return {
            name: grouped.merge_tokens([part[name].double() for part in parts]) for name in (*METRICS, "stream_count")
        }


def open_reference_state(state: StreamState, config: AdaptiveConfig) -> GroupedStreams:
    return GroupedStreams.from_packed_state(state.streams, config.hc_stream_counts, "torch", is_precise=False)
