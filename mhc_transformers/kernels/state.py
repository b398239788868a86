"""The residual between two connections, as the models see it for any kind of connection."""

from abc import ABC, abstractmethod
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

ADDITIONS = (torch.add, Tensor.add, Tensor.__add__, Tensor.__radd__, Tensor.add_, Tensor.__iadd__)
SplitState = tuple[tuple[Tensor, ...], Callable[..., "ResidualState"]]


class Addable(ABC):
    """An object to which a tensor can be added, from either side, also under `torch.compile`."""

    __slots__ = ()

    @abstractmethod
    def __add__(self, y: Tensor) -> Any: ...

    def __radd__(self, y: Tensor) -> Any:
        return self.__add__(y)

    @classmethod
    def __torch_function__(cls, function: Any, types: Any, args: tuple = (), kwargs: dict | None = None) -> Any:
        """The compiler dispatches every `+` with a tensor to PyTorch, and never tries `__add__`."""
        if function not in ADDITIONS or len(args) != 2 or kwargs:
            return NotImplemented
        y, target = args if isinstance(args[0], Tensor) else args[::-1]
        return target.__add__(y)


class ResidualState(Addable):
    """An immutable residual. After a connection has read it, it is *open*, and `state + output` closes it.

    Attributes:
        shape: `[..., stream_count, hidden_size]`.
        fuses_norm: Whether a read can apply the sublayer's RMSNorm itself.
    """

    __slots__ = ()
    shape: torch.Size
    dtype: torch.dtype
    is_open: bool
    fuses_norm = False

    @abstractmethod
    def _write(self, y: Tensor) -> "ResidualState": ...

    @abstractmethod
    def _collapse(self) -> Tensor: ...

    @abstractmethod
    def carried(self) -> Tensor:
        """Return all that the next connection needs, as one tensor of shape `[..., row_count, hidden_size]`."""

    @abstractmethod
    def add_branch(self, opened: Any, y: Tensor) -> "ResidualState | Tensor":
        """Write the output `y` of one more parallel branch to this state, which writing to `opened` gave.

        Returns:
            The new state, or its `carried` tensor.
        """

    def split_tensors(self) -> SplitState | None:
        """Return this state's tensors and a function that restores it from them, if that is cheaper than `carried`."""
        return None

    def __add__(self, y: Tensor) -> Any:
        if not self.is_open:
            raise ValueError("The streams take one output for each connection that reads them, and none is due.")
        *lead, _, channels = self.shape
        if y.shape != (*lead, channels):
            raise ValueError(
                f"An output of shape {list(y.shape)} can't be added to streams of shape {list(self.shape)}."
            )
        return self._write(y)

    def collapse(self) -> Tensor:
        """Return the hidden states, of shape `[..., hidden_size]`."""
        self._require_closed()
        return self._collapse()

    def __getitem__(self, tokens: Any) -> Tensor:
        """Gemma 4 drops the tokens that its last layers don't need."""
        return self.carried()[tokens]

    def _require_closed(self) -> None:
        if self.is_open:
            raise ValueError("A connection has read these streams. Add its sublayer's output first: streams + y.")


def cast(t: Tensor, dtype: torch.dtype) -> Tensor:
    return t if t.dtype == dtype else t.to(dtype)
