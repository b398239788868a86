"""Attention residuals (arXiv 2603.15031), in the block form: a sublayer reads a softmax mixture of earlier outputs.

The sources v_j are the embedding, the sum of each finished block of sublayers, and the current block's partial sum:

    p = softmax_j(query · v_j / rms(v_j))        h = residual + Σ_j (L·p_j − 1) v_j

for L sources, whose sum is the plain residual. So h is L times the paper's Σ_j p_j v_j, a factor that the sublayer's
norm removes, and a zero query gives the plain residual to the bit. The query absorbs the gain of the paper's key norm.
"""

import math
from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor

from ..kernels.reference import weighted_sums
from ..kernels.state import cast
from .base import Connection, ParameterSpec
from .config import ConnectionConfig, define_setting
from .registry import register_connection

NORM_EPS = 1e-6


@dataclass(kw_only=True)
class AttentionConfig(ConnectionConfig):
    hc_block_count: int = define_setting(8, "the largest number of blocks of sublayers", bounds=(1, 64))


class AttentionState(NamedTuple):
    residual: Tensor  # [..., C]
    partial: Tensor  # [..., C]: the sum of the current block's outputs; before the first sublayer, the embedding
    blocks: Tensor  # [..., L, C]: the embedding and each finished block's sum. A block's sublayers share this tensor.


def resize_blocks(blocks: Tensor, count: int) -> Tensor:
    """Return `count` rows. A packed state has spare rows, and a stack with removed layers lacks some."""
    missing_count = count - blocks.shape[-2]
    return torch.nn.functional.pad(blocks, (0, 0, 0, missing_count)) if missing_count > 0 else blocks[..., :count, :]


def concatenate_rows(*parts: Tensor) -> Tensor:
    """Autocast on a CPU refuses to concatenate float16 tensors if its own dtype is bfloat16."""
    with torch.autocast("cpu", enabled=False):
        return torch.cat(parts, -2)


@register_connection("attention")
class AttentionConnection(Connection):
    config_class = AttentionConfig
    has_learned_output = has_tensor_state = True
    unsupported_reasons = {
        "prune_parameters": "it has no streams to merge",
        "compute_write_gate": "it learns only its reads, which no weight of a plain model can absorb",
    }
    query: Tensor

    def describe_parameters(self) -> dict[str, ParameterSpec]:
        return {"query": ParameterSpec((self.hidden_size,), lambda: torch.zeros(self.hidden_size), "projection")}

    def get_sources(self, state: AttentionState, config: AttentionConfig) -> tuple[AttentionState, list[Tensor]]:
        """Return the state after finishing a block if this sublayer starts one, and the sources as `[..., L, C]`."""
        _, sublayer_index, sublayer_count = self.position
        block_size = math.ceil(sublayer_count / config.hc_block_count)
        block_index, offset = divmod(min(sublayer_index, sublayer_count - 1), block_size)
        partial = state.partial.unsqueeze(-2)
        if offset or self.position.role == "output":
            blocks = resize_blocks(state.blocks, block_index + 1)
            return AttentionState(state.residual, state.partial, blocks), [blocks, partial]
        blocks = concatenate_rows(resize_blocks(state.blocks, block_index), partial)
        return AttentionState(state.residual, torch.zeros_like(state.partial), blocks), [blocks]

    def compute_weights(self, sources: list[Tensor]) -> Tensor:
        """Return L·p − 1, of shape `[..., L]`. No float32 copy of a source is made, since autograd would keep it."""
        dtype = torch.promote_types(sources[0].dtype, torch.float32)
        products = torch.cat([cast(source @ cast(self.query, source.dtype), dtype) for source in sources], -1)
        lengths = torch.cat([torch.linalg.vector_norm(source, dim=-1, dtype=dtype) for source in sources], -1)
        logits = products * torch.rsqrt(lengths.square() / self.hidden_size + NORM_EPS)
        exponentials = (logits - logits.detach().amax(-1, keepdim=True)).exp()
        return exponentials * logits.shape[-1] / exponentials.sum(-1, keepdim=True) - 1

    def read_input(self, state: AttentionState, config: AttentionConfig) -> tuple[Tensor, AttentionState]:
        state, sources = self.get_sources(state, config)
        weights, block_count = cast(self.compute_weights(sources), state.residual.dtype), state.blocks.shape[-2]
        block_weights = weights[..., :block_count].reshape(-1, 1, block_count)
        change = weighted_sums(block_weights, state.blocks.flatten(0, -3)).view(state.residual.shape)
        if len(sources) > 1:
            change = torch.addcmul(change, weights[..., block_count:], state.partial)
        return state.residual + change, state

    @classmethod
    def write_output(cls, state: AttentionState, output: Tensor, config: AttentionConfig) -> AttentionState:
        dtype = state.residual.dtype
        return AttentionState(cast(state.residual + output, dtype), cast(state.partial + output, dtype), state.blocks)

    @classmethod
    def count_state_rows(cls, config: AttentionConfig) -> int:
        return 2 + config.hc_block_count

    @classmethod
    def count_residual_rows(cls, config: AttentionConfig) -> int:
        return 2

    @classmethod
    def create_state(cls, hidden_states: Tensor, config: AttentionConfig) -> AttentionState:
        return AttentionState(hidden_states, hidden_states, hidden_states.unsqueeze(-2)[..., :0, :])

    @classmethod
    def collapse_state(cls, state: AttentionState, config: AttentionConfig) -> Tensor:
        return state.residual

    @classmethod
    def pack_state(cls, state: AttentionState, config: AttentionConfig) -> Tensor:
        blocks = resize_blocks(state.blocks, config.hc_block_count)
        return concatenate_rows(state.residual.unsqueeze(-2), state.partial.unsqueeze(-2), blocks)

    @classmethod
    def unpack_state(cls, packed_state: Tensor, config: AttentionConfig) -> AttentionState:
        return AttentionState(packed_state[..., 0, :], packed_state[..., 1, :], packed_state[..., 2:, :])

    def compute_metrics(self, state: AttentionState, config: AttentionConfig, earlier: object) -> dict[str, Tensor]:
        weights = self.compute_weights(self.get_sources(state, config)[1])
        shares = (weights + 1) / weights.shape[-1]
        return {
            "source_share": torch.nn.functional.pad(shares, (0, config.hc_block_count + 1 - shares.shape[-1])),
            "embedding_share": shares[:, 0],
            "latest_source_share": shares[:, -1],
            "effective_sources": 1 / shares.square().sum(-1),
            "distance_from_plain": weights.abs().mean(-1) / 2,
        }
