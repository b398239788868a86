"""The settings of a kind of connection. A model's config, its stacks and its connections all share one object."""

import dataclasses
import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import torch

DEFAULT_KIND = "mhc"
STREAM_DTYPES = {"auto": None, "bfloat16": torch.bfloat16, "float16": torch.float16, "float32": torch.float32}


def define_setting(
    default: Any,
    help: str,
    *,
    choices: Sequence[Any] | None = None,
    bounds: tuple[float, float] | None = None,
    is_mutable: bool = False,
    is_saved: bool = True,
    format_version: int = 1,
) -> Any:
    """Define a field of a [`ConnectionConfig`][mhc_transformers.ConnectionConfig]. Its name must start with `hc_`.

    The field becomes an attribute of `MHCConfig`, an argument of `convert` and `pretrain`, and a command option.

    Args:
        default: A bool, an int, a float, a string or a tuple of ints. Other values must have its type.
        help: The description that `--hc-help` prints.
        choices: The valid values.
        bounds: The smallest and the largest valid value.
        is_mutable: Whether the value may change once parameters exist. If not, an adapter needs a base that matches.
        is_saved: Whether `config.json` holds the value.
        format_version: The first checkpoint format that has the setting. After format 1, the default is not written.
    """
    metadata = {"help": help, "choices": choices, "bounds": bounds, "is_mutable": is_mutable, "is_saved": is_saved}
    return dataclasses.field(default=default, metadata=metadata | {"format_version": format_version})


def check_setting(field: dataclasses.Field, value: Any) -> None:
    """Raise ValueError if `value` is invalid for the setting `field`."""
    choices, bounds, value_type = field.metadata["choices"], field.metadata["bounds"], type(field.default)
    has_type = type(value) is value_type or (value_type is float and type(value) is int)
    if value_type is tuple:
        if has_type and all(type(item) is int for item in value):
            return
        expected = "a list of integers"
    elif choices is not None and not (has_type and value in choices):
        expected = f"one of {', '.join(map(str, choices))}"
    elif (
        not has_type or (bounds and not bounds[0] <= value <= bounds[1]) or (value_type is float and math.isnan(value))
    ):
        expected = {bool: "True or False", int: "an integer", float: "a number", str: "a string"}[value_type]
        expected += f" from {bounds[0]} to {bounds[1]}" if bounds else ""
    else:
        return
    raise ValueError(f"{field.name} must be {expected}, not {value!r}.")


@dataclass(kw_only=True)
class ConnectionConfig:
    """The settings that every kind has. A kind's own are the fields of a dataclass that extends this one.

    Each field is made by [`define_setting`][mhc_transformers.define_setting], and checked whenever it is assigned.
    """

    hc_kind: str = define_setting(DEFAULT_KIND, "the kind of connection", format_version=4)
    hc_backend: str = define_setting(
        "auto", "which kernels run", choices=("auto", "triton", "torch"), is_mutable=True, is_saved=False
    )
    hc_stream_dtype: str = define_setting(
        "auto",
        "the dtype of the streams; auto is the residual's, and pretrain takes bfloat16 under bfloat16 autocast",
        choices=tuple(STREAM_DTYPES),
        is_mutable=True,
        format_version=4,
    )
    is_frozen = False  # parameters exist for these settings, in memory or in a checkpoint

    def __setattr__(self, name: str, value: Any) -> None:
        if name != "is_frozen":
            field, value = self.get_field(name), tuple(value) if type(value) is list else value
            check_setting(field, value)
            is_fixed = name in vars(self) and (self.is_frozen or name == "hc_kind") and not field.metadata["is_mutable"]
            if is_fixed and value != getattr(self, name):
                raise ValueError(
                    f"{name} can't change from {getattr(self, name)!r} to {value!r}: the connections' parameters were "
                    "made for it. Convert the source again with the new value, or build a new MHCConfig."
                )
        object.__setattr__(self, name, value)

    @classmethod
    def get_field(cls, name: str) -> dataclasses.Field:
        if name not in cls.__dataclass_fields__:
            raise ValueError(f"{name} is not a setting. The settings are {', '.join(cls.__dataclass_fields__)}.")
        return cls.__dataclass_fields__[name]

    def get_saved_values(self) -> dict[str, Any]:
        """Return the fields of `config.json`. A default that format 1 lacks is omitted, for earlier releases."""
        return {
            field.name: getattr(self, field.name)
            for field in dataclasses.fields(self)
            if field.metadata["is_saved"]
            and (field.metadata["format_version"] == 1 or getattr(self, field.name) != field.default)
        }

    def get_format_version(self, includes_mutable: bool = True) -> int:
        """Return the first checkpoint format that can hold these values."""
        metadata = [self.get_field(name).metadata for name in self.get_saved_values()]
        return max((m["format_version"] for m in metadata if includes_mutable or not m["is_mutable"]), default=1)

    def get_signature(self) -> str:
        """Return the text that an adapter records. It loads only on a base that has the same."""
        fields = (field for field in dataclasses.fields(self) if not field.metadata["is_mutable"])
        return "-".join(str(getattr(self, field.name)) for field in fields)
