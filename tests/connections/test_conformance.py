"""The built-in kinds, the example, and kinds that use the rest of the interface pass the shipped suite."""

from dataclasses import dataclass
from typing import NamedTuple

import diffusion_connection  # noqa: F401
import torch

from mhc_transformers import (
    Connection,
    ConnectionConfig,
    HyperConnection,
    ParameterSpec,
    define_setting,
    register_connection,
)
from mhc_transformers.testing import ConnectionConformance


@register_connection("test-damped")
class DampedConnection(HyperConnection):
    """Overrides one method of mHC, so it runs mHC's other methods in place of its kernels."""

    def read_input(self, state, config):
        hidden_states, state = super().read_input(state, config)
        return hidden_states * (1 + self.weight.mean()), state


class MomentumState(NamedTuple):
    position: torch.Tensor
    velocity: torch.Tensor


@dataclass(kw_only=True)
class MomentumConfig(ConnectionConfig):
    hc_decay: float = define_setting(0.5, "the share of the velocity that a sublayer keeps", bounds=(0, 1))


@register_connection("test-momentum")
class MomentumConnection(Connection):
    """Has a state of its own, no `hc_mult` and no optional method, and is not the plain residual at first."""

    config_class = MomentumConfig
    is_identity_at_init = False

    def describe_parameters(self):
        return {"gain": ParameterSpec((self.hidden_size,), lambda: torch.full((self.hidden_size,), 0.9), "bias")}

    def read_input(self, state, config):
        return state.position * self.gain, state

    @classmethod
    def write_output(cls, state, output, config):
        velocity = config.hc_decay * state.velocity + output
        return MomentumState(state.position + velocity, velocity)

    count_state_rows = classmethod(lambda cls, config: 2)
    create_state = classmethod(lambda cls, hidden_states, config: MomentumState(hidden_states, 0 * hidden_states))
    collapse_state = classmethod(lambda cls, state, config: state.position)
    pack_state = classmethod(lambda cls, state, config: torch.stack(list(state), -2))
    unpack_state = classmethod(lambda cls, packed_state, config: MomentumState(*packed_state.unbind(-2)))


class TestMHC(ConnectionConformance):
    settings = {"hc_sinkhorn_iters": 3}


class TestSinglePass(ConnectionConformance):
    settings = {"hc_single_pass": True, "hc_mixing": "identity"}


class TestUnconstrained(ConnectionConformance):
    settings = {"hc_mixing": "unconstrained", "hc_mult": 3}


class TestGated(ConnectionConformance):
    settings = {"hc_kind": "gated", "hc_mult": 3}


class TestAttention(ConnectionConformance):
    settings = {"hc_kind": "attention", "hc_block_count": 2}


class TestAdaptive(ConnectionConformance):
    settings = {"hc_kind": "adaptive", "hc_mult": 4, "hc_sinkhorn_iters": 2}


class TestDiffusion(ConnectionConformance):
    settings = {"hc_kind": "diffusion", "hc_mult": 3, "hc_max_rate": 0.25}


class TestSubclassOfMHC(ConnectionConformance):
    settings = {"hc_kind": "test-damped", "hc_sinkhorn_iters": 1, "hc_single_pass": True}


class TestMomentum(ConnectionConformance):
    settings = {"hc_kind": "test-momentum"}
