"""The connection's maths, on two backends behind one interface. Imports no Transformers, and loads Triton lazily."""

from .backends import wrap_streams
from .spec import Norm, Parameters
from .streams import Streams, WithInput

__all__ = ["Norm", "Parameters", "Streams", "WithInput", "wrap_streams"]
