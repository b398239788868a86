"""The interface of a kind of connection, and the built-in kinds. Imports no Transformers."""

from .adaptive import AdaptiveConnection
from .attention import AttentionConnection
from .base import Connection, ParameterSpec, Position, StreamState
from .config import ConnectionConfig, define_setting
from .gated import GatedConnection
from .mhc import HyperConnection
from .registry import create_connection, create_settings, get_connection_class, register_connection

__all__ = [
    "AdaptiveConnection",
    "AttentionConnection",
    "Connection",
    "ConnectionConfig",
    "GatedConnection",
    "HyperConnection",
    "ParameterSpec",
    "Position",
    "StreamState",
    "create_connection",
    "create_settings",
    "define_setting",
    "get_connection_class",
    "register_connection",
]
