"""The gated residual on both backends. Its write is mHC's with identity mixing, so only its read is here."""

from .read import read_gated_streams
from .reference import GatedParameters, compute_gates

__all__ = ["GatedParameters", "compute_gates", "read_gated_streams"]
