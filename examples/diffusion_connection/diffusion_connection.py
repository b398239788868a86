"""A kind of connection in which each stream moves towards the streams' mean, at a rate that depends on the token.

Its mixing matrix, (1 − rate) · I + rate / n, is doubly stochastic without Sinkhorn's iterations.
"""

from dataclasses import dataclass

import torch
from torch import Tensor

from mhc_transformers import (
    Connection,
    ConnectionConfig,
    ParameterSpec,
    StreamState,
    define_setting,
    register_connection,
)


@dataclass(kw_only=True)
class DiffusionConfig(ConnectionConfig):
    hc_mult: int = define_setting(4, "the number of streams", bounds=(2, 16))
    hc_max_rate: float = define_setting(0.5, "the largest share of the mean that a stream takes", bounds=(0, 1))


@register_connection("diffusion")
class DiffusionConnection(Connection):
    config_class = DiffusionConfig

    def describe_parameters(self) -> dict[str, ParameterSpec]:
        n = self.settings.hc_mult
        shape = (2 * n + 1, n * self.hidden_size)  # the logits are read weights | write gates | rate

        def create_bias() -> Tensor:
            bias = torch.zeros(2 * n + 1)
            bias[self.index % n], bias[-1] = 2, -2  # with a uniform read, the streams would stay equal
            return bias

        return {
            "weight": ParameterSpec(shape, lambda: torch.zeros(shape), "weight"),
            "bias": ParameterSpec(shape[:1], create_bias, "bias"),
        }

    def read_input(self, state: StreamState, config: DiffusionConfig) -> tuple[Tensor, StreamState]:
        streams, n = state.streams.float(), config.hc_mult
        features = torch.nn.functional.rms_norm(streams.flatten(-2), [n * self.hidden_size], eps=1e-6)
        logits = torch.nn.functional.linear(0.01 * features, self.weight, self.bias).unsqueeze(-1)
        read, write, rate = logits.split([n, n, 1], -2)
        differences = (
            streams - streams[..., :1, :]
        )  # they are exactly 0 for equal streams, which keeps a conversion exact
        mixed = streams + config.hc_max_rate * rate.sigmoid() * (differences.mean(-2, keepdim=True) - differences)
        hidden_states = streams[..., 0, :] + (read.softmax(-2) * differences).sum(-2)
        return hidden_states, state._replace(pending=(mixed, 2 * write.sigmoid()))

    @classmethod
    def write_output(cls, state: StreamState, output: Tensor, config: DiffusionConfig) -> StreamState:
        mixed, gates = state.pending
        streams = (mixed + gates * output.unsqueeze(-2)).to(state.streams.dtype)
        return StreamState(streams, (streams, gates))  # a parallel branch is added without mixing again

    @classmethod
    def compute_write_gate(cls, state: StreamState, config: DiffusionConfig) -> Tensor:
        return state.pending[1].mean((-2, -1))
