"""The state of mHC: one interface over the PyTorch and the Triton backend."""

from abc import abstractmethod
from typing import Any

import torch
from torch import Tensor

from .spec import Norm, Parameters
from .state import ResidualState, cast


class Streams(ResidualState):
    """Streams of shape `[..., n, C]`. A backend may defer a write until the next read, or until `tensor()`.

    Attributes:
        single_pass: Whether a single-pass connection has read them, whose `pre` the next read takes.
    """

    __slots__ = ()
    single_pass = False

    @abstractmethod
    def _read(self, p: Parameters, norm: Norm | None) -> tuple[Tensor, "Streams"]: ...

    @abstractmethod
    def _tensor(self) -> Tensor: ...

    # The next three methods are for open streams.

    def _write(self, y: Tensor) -> "Streams":
        raise NotImplementedError

    def post(self) -> Tensor:
        """Return the share of the output that each stream will get, of shape `[..., n]`."""
        raise NotImplementedError

    def pre(self) -> Tensor:
        """In a single pass, return the share of each stream that the next sublayer will read, of shape `[..., n]`."""
        raise NotImplementedError

    def read(self, p: Parameters, norm: Norm | None = None) -> tuple[Tensor, "Streams"]:
        """Return the sublayer's input, of shape `[..., C]`, and the open streams."""
        if self.is_open:
            self._require_closed()
        return self._read(p, norm)

    def tensor(self) -> Tensor:
        """Return the streams as a tensor of shape `[..., n, C]`."""
        self._require_closed()
        return self._tensor()

    def carried(self) -> Tensor:
        """In a single pass, row n is the next sublayer's input."""
        return append_input(self.tensor(), self.collapse()) if self.single_pass else self.tensor()

    def add_branch(self, opened: Any, y: Tensor) -> Tensor:
        return add_gated_output(self.tensor(), opened, y)


class WithInput(Streams):
    """Single-pass streams that came as a tensor, with the next sublayer's input `u` in place of the last `pre`."""

    __slots__ = ("streams", "u", "shape", "dtype", "is_open")
    single_pass = True

    def __init__(self, streams: Streams, u: Tensor) -> None:
        self.streams, self.u, self.shape, self.dtype, self.is_open = streams, u, streams.shape, streams.dtype, False

    def _read(self, p: Parameters, norm: Norm | None) -> tuple[Tensor, Streams]:
        return self.u, self.streams.read(p)[1]

    def _tensor(self) -> Tensor:
        return self.streams.tensor()

    def _collapse(self) -> Tensor:
        return self.u


def append_input(x: Tensor, u: Tensor) -> Tensor:
    return torch.cat([x, u.unsqueeze(-2)], -2)


def add_gated_output(x: Tensor, opened: Streams, y: Tensor) -> Tensor:
    """Write `y` to the streams `x` with the `post` of `opened`, without mixing again. Returns the carried tensor.

    Each parallel branch is written on its own, since the source rounds its residual after each.
    """
    x = cast(torch.addcmul(x, opened.post().unsqueeze(-1), y.unsqueeze(-2)), x.dtype)
    return append_input(x, cast((opened.pre().unsqueeze(-1) * x).sum(-2), x.dtype)) if opened.single_pass else x
