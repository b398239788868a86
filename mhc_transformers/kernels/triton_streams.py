"""The Triton backend's streams."""

from operator import index
from typing import Any, Self

import torch
from torch import Tensor

from . import ops
from .decoding import DecodeState, get_decode_state, get_plan_key
from .read_cache import ReadCache
from .spec import Norm, Parameters, Spec, decode_variant, write_columns
from .state import cast
from .streams import Streams
from .torch_streams import TorchStreams


class TritonStreams(Streams):
    """Stored streams `x`, pending `writes` and autograd's `grad_anchor`, as `ops.py` describes them.

    `coefs` is the write's coefficients while the streams are open, and `spec` is that of the last read.
    `decode_state` is set for few tokens without gradients, and `read_cache` is set inside a checkpointed layer.
    """

    __slots__ = (
        "x",
        "grad_anchor",
        "writes",
        "coefs",
        "spec",
        "decode_state",
        "read_cache",
        "shape",
        "dtype",
        "is_open",
    )
    fuses_norm = True

    def __init__(
        self,
        x: Tensor,
        grad_anchor: Tensor,
        writes: tuple[Tensor, ...],
        coefs: Tensor | None,
        spec: Any,
        decode_state: DecodeState | None = None,
        read_cache: ReadCache | None = None,
    ) -> None:
        self.decode_state, self.read_cache = decode_state, read_cache
        self.x, self.grad_anchor, self.writes, self.coefs, self.spec = x, grad_anchor, writes, coefs, spec
        self.shape, self.dtype, self.is_open = x.shape, x.dtype, coefs is not None

    @classmethod
    def of(cls, x: Tensor) -> Self:
        return cls(ops.make_kernel_layout(x.detach()), x, (), None, None, get_decode_state(x))

    @property
    def single_pass(self) -> bool:  # type: ignore[override]
        return self.spec is not None and decode_variant(self.spec.variant).single_pass

    def _read(self, p: Parameters, norm: Norm | None) -> tuple[Tensor, Streams]:
        x, writes, state = self.x, self.writes, self.decode_state
        if writes and (p.mixing != self.spec.mixing or p.variant != self.spec.variant):
            # A kernel is compiled for one kind of connection.
            return self.in_pytorch()._read(p, norm) if self.single_pass else self.of(self._tensor())._read(p, norm)
        if (
            state is not None
            and self.is_decoding()
            and state.plans
            and (plan := state.plans.get(get_plan_key(x, writes, p, norm)))
        ):
            u, coefs, *stored = plan[1](x, writes, *p[:3], norm and norm.weight)
            x, writes = (stored[0], ()) if stored else (x, writes)
            return u, type(self)(x, x, writes, coefs, plan[0], state)
        # Under the compiler, `index` makes a symbolic number a constant.
        spec = Spec(index(self.shape[-2]), index(self.shape[-1]), p.mixing, index(p.iters), p.variant)
        return self._read_with(spec, p, norm)

    def is_decoding(self) -> bool:
        return self.decode_state is not None and self.read_cache is None and not torch.is_grad_enabled()

    def _read_with(self, spec: Spec, p: Parameters, norm: Norm | None) -> tuple[Tensor, Streams]:
        weight, eps, offset, dtype = (None, None, 0.0, self.dtype) if norm is None else norm
        parameters = (
            make_contiguous_float32(p.weight),
            make_contiguous_float32(p.bias),
            make_contiguous_float32(p.scale),
            None if weight is None else weight.contiguous(),
        )
        settings = (p.mixing, p.iters, p.variant, eps, offset, dtype)
        x, writes, cache, grad_anchor = self.x, self.writes, self.read_cache, None
        if self.decode_state is not None and self.is_decoding():
            counters = self.decode_state.counters
            if (key := get_plan_key(x, writes, p, norm)) is None:
                u, coefs, *stored = ops.run_decode(counters, x, list(writes), *parameters, *settings)
            else:
                run_plan = ops.plan_decode(counters, x, writes, parameters, settings)
                self.decode_state.plans[key] = spec, run_plan
                u, coefs, *stored = run_plan(x, writes, *parameters)
        elif cache is None and not torch.is_grad_enabled():
            u, coefs, _, *stored = ops.run_read(x, list(writes), *parameters, *settings)
        else:
            cached = None if cache is None else cache.get_next_outputs(stores=len(writes) == 4)
            grad_anchor, u, coefs, proj, *stored = ops.Read.apply(
                settings, cached, x, self.grad_anchor, *parameters, *writes
            )
            if cache is not None:
                cache.record_outputs(coefs, proj)
        if stored:
            x, writes = stored[0], ()
        if grad_anchor is None or not torch.is_grad_enabled():
            grad_anchor = x
        return u, type(self)(x, grad_anchor, writes, coefs, spec, self.decode_state, cache)

    def _write(self, y: Tensor) -> Streams:
        assert self.coefs is not None
        y = y if y.device == self.x.device else y.to(self.x.device)
        writes = (*self.writes, y.contiguous(), self.coefs)
        return type(self)(self.x, self.grad_anchor, writes, None, self.spec, self.decode_state, self.read_cache)

    def _tensor(self) -> Tensor:
        return self._stored(collapsed=False) if self.writes else self.grad_anchor

    def _collapse(self) -> Tensor:
        return self._stored(collapsed=True) if self.writes else ops.Mean.apply(self.grad_anchor)

    def _stored(self, collapsed: bool) -> Tensor:
        settings = (self.spec.mixing, self.spec.variant, collapsed)
        if not torch.is_grad_enabled():  # torch 2.11's compiler would call `Store.forward` without its `ctx`
            return ops.run_store(self.x, list(self.writes), *settings)
        return ops.Store.apply(settings, self.x, self.grad_anchor, *self.writes)

    def post(self) -> Tensor:
        return unpack_coefficients(self.coefs, self.spec)[0].reshape(self.shape[:-1])

    def pre(self) -> Tensor:
        return unpack_coefficients(self.coefs, self.spec)[2].reshape(self.shape[:-1])

    def in_pytorch(self) -> TorchStreams:
        """The same streams on the other backend, with no kernel run. They must not be open."""
        if not self.writes:
            return TorchStreams.of(self.grad_anchor)
        x = self.x
        for y, coefs in zip(self.writes[::2], self.writes[1::2], strict=True):
            post, res, pre = unpack_coefficients(coefs, self.spec)
            x = TorchStreams.opened(x.detach(), post, res, write_columns(self.spec) == self.spec.n)._write(y)._tensor()
        return TorchStreams.of(ops.Rejoin.apply(x, self.grad_anchor), pre if self.single_pass else None)


def unpack_coefficients(coefs: Any, spec: Spec) -> tuple[Tensor, Tensor | None, Tensor]:
    """The kernels' `coefs` as the reference's post, res and, in a single pass, pre."""
    n, m = spec.n, write_columns(spec)
    post, res = coefs[:, : n * m].unflatten(1, (n, m)).tensor_split([1], 2)
    if m == n:
        res = torch.cat([1 - res.sum(2, keepdim=True), res], 2)
    return post, res if m > 1 else None, coefs[:, None, n * m :]


def make_contiguous_float32(t: Tensor) -> Tensor:
    return cast(t, torch.float32).contiguous()
