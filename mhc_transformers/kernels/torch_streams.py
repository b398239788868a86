"""The PyTorch backend's streams."""

from typing import Any, Self

import torch
from torch import Tensor

from . import gradients, reference
from .invariance import apply_to_tokens
from .spec import Norm, Parameters, decode_variant, rows_sum_to_one
from .state import cast
from .streams import Streams


class TorchStreams(Streams):
    """`x` is [T, n, C]. While the streams are open it is float32 or wider, and `pending` is how to write them.

    `next_pre` [T, 1, n] is for the next read of a single pass.
    """

    __slots__ = ("x", "shape", "dtype", "is_open", "pending", "next_pre", "single_pass")
    arithmetic = torch.float32

    def __init__(
        self, x: Tensor, shape: torch.Size, dtype: torch.dtype, pending: tuple | None = None, next_pre: Any = None
    ) -> None:
        self.x, self.shape, self.dtype, self.pending, self.is_open = x, shape, dtype, pending, pending is not None
        self.next_pre, self.single_pass = next_pre, next_pre is not None

    @classmethod
    def of(cls, x: Tensor, next_pre: Tensor | None = None) -> Self:
        return cls(x.reshape(-1, *x.shape[-2:]), x.shape, x.dtype, None, next_pre)

    @classmethod
    def opened(cls, x: Tensor, post: Tensor, res: Tensor | None, rows_sum_to_one: bool) -> Self:
        """Streams whose coefficients are known already."""
        wide = cast(cls.of(x).x, post.dtype)
        return cls(wide, x.shape, x.dtype, (False, post, res, rows_sum_to_one and x.dtype != wide.dtype))

    def _read(self, p: Parameters, norm: Norm | None) -> tuple[Tensor, Streams]:
        wide = torch.float64 if self.dtype == torch.float64 else self.arithmetic
        x = cast(self.x, wide).contiguous()
        variant, earlier = decode_variant(p.variant), None
        if variant.single_pass:  # the first sublayer reads stream 0
            first = torch.eye(1, x.shape[1], dtype=wide, device=x.device).expand(len(x), 1, -1)
            earlier = cast(self.next_pre, wide) if self.single_pass else first
        args = (x, cast(p.weight, wide), cast(p.bias, wide), cast(p.scale, wide), earlier, (p.mixing, p.iters, variant))
        by_hand = torch.is_grad_enabled() and not gradients.is_traced()
        with gradients.disable_autocast(x):
            if by_hand:
                x, u, pre, post, res = apply_to_tokens(gradients.EagerRead.apply, (0, 4), *args)
            else:
                u, pre, post, res, _ = apply_to_tokens(gradients.read_one_token, (0, 4), *args)
        # Rounding to 16 bits would turn an error in float32's last bit into a visible one.
        differences = rows_sum_to_one(p.mixing, variant) and self.dtype != wide
        u = cast(u, self.dtype) if norm is None else cast(reference.rms_norm(u, *norm[:3]), norm.dtype)
        opened = type(self)(
            x, self.shape, self.dtype, (by_hand, post, res, differences), pre if variant.single_pass else None
        )
        return u.view(*self.shape[:-2], x.shape[2]), opened

    def _write(self, y: Tensor) -> Streams:
        assert self.pending is not None
        by_hand, *coefficients = self.pending
        args: tuple = (self.x, cast(y.reshape(-1, 1, self.shape[-1]), self.x.dtype), *coefficients)
        with gradients.disable_autocast(y):
            x = apply_to_tokens(gradients.EagerWrite.apply if by_hand else reference.write, (0, 1, 2, 3), *args)
        return type(self)(cast(x, self.dtype), self.shape, self.dtype, None, self.next_pre)

    def post(self) -> Tensor:
        assert self.pending is not None
        return self.pending[1].reshape(self.shape[:-1])

    def pre(self) -> Tensor:
        return self.next_pre.reshape(self.shape[:-1])

    def _collapse(self) -> Tensor:
        if not self.single_pass:
            return self._tensor().mean(-2)
        with gradients.disable_autocast(self.x):
            u = apply_to_tokens(reference.read, (0, 1), cast(self.x, self.next_pre.dtype), self.next_pre)
        return cast(u, self.dtype).view(*self.shape[:-2], self.shape[-1])

    def _tensor(self) -> Tensor:
        return self.x.view(self.shape)


class PreciseStreams(TorchStreams):
    """For a float32 residual in a 16-bit model. Float64 arithmetic keeps equal streams equal to float32's last bit."""

    __slots__ = ()
    arithmetic = torch.float64
