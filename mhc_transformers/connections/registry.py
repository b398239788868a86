"""The kinds of connection, by name."""

import dataclasses
from collections.abc import Callable
from importlib.metadata import entry_points
from typing import Any

from torch import nn

from .base import Connection, Position
from .config import DEFAULT_KIND, ConnectionConfig

ENTRY_POINT_GROUP = "mhc_transformers.connections"
REQUIRED_METHODS = ("describe_parameters", "read_input", "write_output")
connection_classes: dict[str, type[Connection]] = {}


def register_connection[T: type[Connection]](name: str) -> Callable[[T], T]:
    """Return a class decorator that makes a [`Connection`][mhc_transformers.Connection] available as `hc_kind=name`.

    The commands and vLLM find a kind in another package through an entry point of that name, in the group
    `mhc_transformers.connections`.

    Raises:
        ValueError: If another class has the name, or the class doesn't implement the interface.
    """

    def register_class(cls: T) -> T:
        if not issubclass(cls, Connection):
            raise ValueError(f"Can't register {cls.__name__} as {name!r}: it must extend Connection.")
        existing = connection_classes.get(name, cls)
        if (existing.__module__, existing.__qualname__) != (
            cls.__module__,
            cls.__qualname__,
        ):  # a notebook may rerun it
            raise ValueError(f"Can't register {cls.__name__} as {name!r}: {existing.__name__} has that name.")
        if missing := [method for method in REQUIRED_METHODS if not cls.has_method(method)]:
            raise ValueError(f"Can't register {cls.__name__} as {name!r}: it must implement {', '.join(missing)}.")
        config_class = cls.config_class
        undeclared = [key for key, value in vars(config_class).items() if isinstance(value, dataclasses.Field)]
        fields = dataclasses.fields(config_class)
        if invalid := undeclared + [f.name for f in fields if not (f.name.startswith("hc_") and f.metadata)]:
            raise ValueError(
                f"Can't register {cls.__name__} as {name!r}: {config_class.__name__}.{invalid[0]} must be a field of a "
                "@dataclass, start with hc_, and come from define_setting()."
            )
        connection_classes[name], cls.kind_name = cls, name
        return cls

    return register_class


def get_connection_class(name: str) -> type[Connection]:
    """Return the class of the kind `name`, and import the package that declares it if necessary."""
    if name not in connection_classes:
        for entry_point in entry_points(group=ENTRY_POINT_GROUP, name=name):
            entry_point.load()
    if name not in connection_classes:
        names = sorted({*connection_classes, *entry_points(group=ENTRY_POINT_GROUP).names} - {name})
        raise ValueError(
            f"hc_kind is {name!r}, and no kind of that name is registered. The kinds are {', '.join(names)}. Install "
            "the package that defines it, or import the module that calls register_connection()."
        )
    return connection_classes[name]


def create_settings(**values: Any) -> ConnectionConfig:
    """Return the checked settings of the kind that `values` names in `hc_kind`."""
    return get_connection_class(values.get("hc_kind", DEFAULT_KIND)).create_config(**values)


def create_connection(
    hidden_size: int, index: int, settings: ConnectionConfig, device: Any = None, position: Position | None = None
) -> Connection:
    """Create a connection that shares a model's `settings`."""
    connection = get_connection_class(settings.hc_kind)(hidden_size, index, settings, device=device, position=position)
    if undescribed := sorted(connection.state_dict().keys() - connection.describe_parameters().keys()):
        raise ValueError(
            f"The kind {settings.hc_kind!r} has the tensor {undescribed[0]}, which a conversion could not initialize. "
            "Return it from describe_parameters() instead of creating it in __init__."
        )
    return connection


def require_registered_classes(model: nn.Module, settings: ConnectionConfig) -> None:
    """Raise ValueError if a connection of `model` would load again as another class."""
    expected = get_connection_class(settings.hc_kind)
    for path, module in model.named_modules():
        if isinstance(module, Connection):  # FSDP and parametrizations put a class of their own in front
            found = next(cls for cls in type(module).__mro__ if not cls.__module__.startswith("torch."))
            if (found.__module__, found.__qualname__) != (expected.__module__, expected.__qualname__):
                raise ValueError(
                    f"Can't save {path}: it is a {found.__name__}, and would load as a {expected.__name__}. Register "
                    f'its class with @register_connection("name"), and convert the source with hc_kind="name".'
                )
