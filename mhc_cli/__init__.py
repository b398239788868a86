"""The `mhc` command. It is a package of its own, so that `mhc --help` imports neither PyTorch nor Transformers."""

from .arguments import main

__all__ = ["main"]
