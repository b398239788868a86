"""Qwen's gated residual (arXiv 2608.30320): a read gate for each stream and channel, and no mixing.

`kernels/gated/reference.py` has the equations.
"""

import operator
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn

from ..kernels import Norm, Streams, wrap_streams
from ..kernels.gated import GatedParameters, compute_gates, read_gated_streams
from ..kernels.norms import get_fusable_norm
from ..kernels.spec import MAX_STREAMS
from ..kernels.streams import add_gated_output
from .base import Connection, ParameterSpec, StreamState, create_normal_values
from .config import ConnectionConfig, define_setting
from .metrics import TINY, compute_stream_metrics
from .mhc.metrics import SATURATION_MARGIN
from .registry import register_connection

NORM_EPS = 1e-6
CHANNELS_PER_RANK = 8


@dataclass(kw_only=True)
class GatedConfig(ConnectionConfig):
    hc_mult: int = define_setting(4, "the number of streams", bounds=(2, MAX_STREAMS))
    hc_rank: int = define_setting(0, "the rank of the read gates; 0 is an eighth of the hidden size", bounds=(0, 4096))


@register_connection("gated")
class GatedConnection(Connection):
    config_class = GatedConfig
    has_learned_output = replaces_norm = True
    unsupported_reasons = {"prune_parameters": "its read gates differ by channel, so no two streams can be merged"}
    gain: Tensor
    down_weight: Tensor
    up_weight: Tensor

    def describe_parameters(self) -> dict[str, ParameterSpec]:
        n, width = self.settings.hc_mult, self.settings.hc_mult * self.hidden_size
        rank = self.settings.hc_rank or max(1, self.hidden_size // CHANNELS_PER_RANK)

        def create_gain() -> Tensor:
            """One stream leads, or the streams would get equal gradients at first. The mean is exactly 1."""
            return (0.5 + n / 2 * torch.eye(n)[self.index % n]).repeat_interleave(self.hidden_size)

        specs = {
            "gain": ParameterSpec((width,), create_gain, "projection"),
            "down_weight": ParameterSpec(
                (rank, width), lambda: n * create_normal_values((rank, width), self.index), "projection"
            ),
            "up_weight": ParameterSpec((width, rank), lambda: torch.zeros(width, rank), "projection"),
        }
        if self.position.role == "output":
            return specs
        return specs | {"write_weight": ParameterSpec((n, width), lambda: torch.zeros(n, width), "projection")}

    def get_kernel_parameters(self) -> GatedParameters:
        write_weight = None if self.position.role == "output" else self.write_weight
        return GatedParameters(self.gain, self.down_weight, self.up_weight, write_weight, NORM_EPS, 2.0)  # type: ignore[arg-type]

    @classmethod
    def open_state(cls, packed_state: Tensor, config: Any, is_precise: bool = False) -> Streams:
        return wrap_streams(packed_state, config.hc_backend, "identity", is_precise)

    def read_state(self, state: Streams, norm: Any, config: Any, input_dtype: torch.dtype | None) -> tuple[Tensor, Any]:
        dtype = input_dtype or state.dtype
        if state.fuses_norm and isinstance(norm, nn.Module):
            fused = get_fusable_norm(norm, operator.index(state.shape[-1]), dtype)
            norm = norm if fused is None else Norm(*fused[:3], input_dtype or fused.dtype)
        return read_gated_streams(state, self.get_kernel_parameters(), norm, dtype)

    def read_input(self, state: StreamState, config: GatedConfig, norm: Any = None) -> tuple[Tensor, StreamState]:
        hidden_states, opened = self.read_state(wrap_streams(state.streams, "torch", "identity"), norm, config, None)
        return hidden_states, StreamState(state.streams, opened)

    @classmethod
    def write_output(cls, state: StreamState, output: Tensor, config: GatedConfig) -> StreamState:
        return StreamState(add_gated_output(state.streams, state.pending, output), state.pending)

    @classmethod
    def compute_write_gate(cls, state: StreamState, config: GatedConfig) -> Tensor:
        return state.pending.post().mean(-1)

    def compute_metrics(self, state: StreamState, config: GatedConfig, earlier: Any) -> dict[str, Tensor]:
        gates, post = compute_gates(state.streams, self.get_kernel_parameters())
        reads = (gates * self.gain.view(gates.shape[1:])).abs().mean(-1)
        return compute_stream_metrics(state.streams) | {
            "read_share": reads / reads.sum(1, keepdim=True).clamp_min(TINY),
            "write_share": post / post.sum(1, keepdim=True).clamp_min(TINY),
            "read_gate": 2 * gates.mean((1, 2)),
            "read_gate_spread": 2 * gates.std(-1, correction=0).mean(-1),
            "saturated": ((gates - 0.5).abs() > 0.5 - SATURATION_MARGIN).float().mean((1, 2)),
            "write_gate": post.mean(1),
            "coefficients": torch.cat([gates.mean(-1), post], 1),
        }
