"""The settings of a connection, shared by both backends."""

import json
from functools import cache
from typing import NamedTuple

import torch
from torch import Tensor
from torch.compiler import is_dynamo_compiling

MIXINGS = ("birkhoff", "sinkhorn", "identity", "unconstrained")
MAX_DECODE_TOKENS = 128  # up to this token count, a read without gradients is one launch
MAX_STREAMS = 16
MAX_TRITON_STREAMS = 8
MAX_SINKHORN_ITERS = 100


class Variant(NamedTuple):
    """How a design departs from the paper's equations. The defaults are the paper's."""

    single_pass: bool = False  # a sublayer reads with the `pre` of the connection before it
    norm_eps: float = 1e-6  # in rms(X)
    eps: float = 0.0  # added to `pre`, to Sinkhorn's first softmax and to its later divisors
    magnitude: float = 2.0  # of `post`
    post_eps: float = 0.0  # added to `post`

    def encoded(self) -> str:
        """A variant is passed as a string, which a custom op takes and the compiler never makes symbolic."""
        return json.dumps(self)


PAPER, SINGLE_PASS = Variant().encoded(), Variant(single_pass=True).encoded()
_parsed = cache(lambda text: Variant(*json.loads(text)))


@torch.compiler.assume_constant_result
def _fields(text: str) -> tuple:
    return tuple(_parsed(text))


def decode_variant(text: str) -> Variant:
    return Variant(*_fields(text)) if is_dynamo_compiling() else _parsed(text)


class Parameters(NamedTuple):
    """One connection. K is `logit_count(n, mixing)`."""

    weight: Tensor  # [K, n·C]
    bias: Tensor  # [K]
    scale: Tensor  # [3]
    mixing: str
    iters: int
    variant: str = PAPER


class Norm(NamedTuple):
    """An RMSNorm for the kernels to apply: (offset + weight) · u / sqrt(mean(u²) + eps)."""

    weight: Tensor | None
    eps: float
    offset: float
    dtype: torch.dtype  # of its result


class Spec(NamedTuple):
    """What a kernel is compiled for, apart from its tensors' dtypes."""

    n: int
    channels: int
    mixing: str
    iters: int
    variant: str = PAPER


class GatedSpec(NamedTuple):
    """What a kernel of the gated read is compiled for, apart from its tensors' dtypes."""

    n: int
    channels: int
    rank: int
    operand_dtype: torch.dtype  # of its matrix products
    is_decoding: bool


def count_gated_logits(n: int, rank: int) -> int:
    """Return the width of a token's row of down | write, padded so that the matrix products are aligned."""
    return -(-(rank + n) // 16) * 16


def logit_count(n: int, mixing: str) -> int:
    """The number of logits per token: pre | post | res."""
    return 2 * n if mixing == "identity" else 2 * n + n * n


def get_logit_slices(n: int) -> tuple[slice, slice, slice]:
    """Where pre, post and res lie among a token's logits."""
    return slice(0, n), slice(n, 2 * n), slice(2 * n, None)


def rows_sum_to_one(mixing: str, variant: Variant) -> bool:
    return mixing != "unconstrained" and (mixing != "sinkhorn" or not variant.eps)


def write_columns(spec: Spec) -> int:
    """Of the kernels' `coefs`, which `fused/tiles.py` describes."""
    return 1 if spec.mixing == "identity" else spec.n + (not rows_sum_to_one(spec.mixing, decode_variant(spec.variant)))


def coefs_width(spec: Spec) -> int:
    return spec.n * (write_columns(spec) + decode_variant(spec.variant).single_pass)


def projection_width(spec: Spec) -> int:
    """The kernels' row for a token's logits and one more number, two in a single pass. `tl.dot` wants a power of 2."""
    return max(16, 1 << int(logit_count(spec.n, spec.mixing) + decode_variant(spec.variant).single_pass).bit_length())
