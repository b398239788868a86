"""The few operations that NumPy and PyTorch spell differently, so that the per-token maths is written once for both.

Sinkhorn is a hundred tiny operations, and on a CPU with few tokens NumPy dispatches them three times as fast.
"""

from collections.abc import Callable
from functools import cache
from typing import Any

import numpy
import torch
from numpy import ndarray

Array = Any  # a tensor or a NumPy array
Sum = Callable[[Array], Array]
COLUMNS, ROWS = 0, 1  # the axis of res that such a sum runs over
PRODUCT_LIMIT = 2048  # entries of all tokens' matrices, up to which they are summed by a product


def library(a: Array) -> Any:
    return numpy if type(a) is ndarray else torch


def sigmoid(z: Array) -> Array:
    return 1 / (1 + numpy.exp(-z)) if type(z) is ndarray else z.sigmoid()


def get_maximum(a: ndarray) -> Any:
    """Return NumPy's `maximum`, or its counterpart for the symbols of `scalar_code.py`, which can't be compared."""
    return numpy.frompyfunc(lambda first, second: first.maximum(second), 2, 1) if a.dtype.hasobject else numpy.maximum


def largest(a: Array, axis: int) -> Array:
    return get_maximum(a).reduce(a, axis, keepdims=True) if type(a) is ndarray else a.amax(axis, keepdim=True)


def total(a: Array, axis: int) -> Array:
    return numpy.add.reduce(a, axis, keepdims=True) if type(a) is ndarray else a.sum(axis, keepdim=True)


def at_least(a: Array, bound: float) -> Array:
    return get_maximum(a)(a, bound) if type(a) is ndarray else a.clamp_min(bound)


def per_logit(scale: Array, n: int, count: int) -> Array:
    """The scale of each logit's part, [K, 1]."""
    counts = (n, n, count - 2 * n)
    if type(scale) is not ndarray:
        return torch.cat([scale[part].expand(size, 1) for part, size in enumerate(counts)])
    return scale.repeat(counts)[:, None]


def summing(m: Array) -> tuple[tuple[int, ...], Sum, Sum]:
    """A shape to give the matrices m [n, n, T], and functions that then sum their columns and their rows."""
    if type(m) is not ndarray or m.size > PRODUCT_LIMIT or m.dtype.hasobject:
        return m.shape, lambda a: total(a, COLUMNS), lambda a: total(a, ROWS)
    return _summing_by_product(len(m), m.dtype)


@cache
def _summing_by_product(n: int, dtype: numpy.dtype) -> tuple[tuple[int, ...], Sum, Sum]:
    """In NumPy, one product with a matrix of ones and zeros is quicker than a sum and a broadcast."""
    ones, eye = numpy.ones((n, n), dtype), numpy.eye(n, dtype=dtype)
    return (n * n, -1), numpy.kron(ones, eye).dot, numpy.kron(eye, ones).dot
