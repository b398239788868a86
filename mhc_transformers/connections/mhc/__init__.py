"""The kind "mhc": manifold-constrained, single-pass and plain hyper-connections. `kernels` has its equations."""

from .connection import HyperConnection, collapse_streams, expand_streams

__all__ = ["HyperConnection", "collapse_streams", "expand_streams"]
