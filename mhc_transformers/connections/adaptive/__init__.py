"""mHC with a stream count for each token."""

from .connection import AdaptiveConnection

__all__ = ["AdaptiveConnection"]
