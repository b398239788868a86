"""Giving an existing model hyper-connections, in memory or from directory to directory."""

from .checkpoint import convert_checkpoint
from .in_memory import convert

__all__ = ["convert", "convert_checkpoint"]
