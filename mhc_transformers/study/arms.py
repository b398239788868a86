"""An arm of a study, from text such as `plain` or `mhc:hc_mult=2,hc_mixing=identity`."""

import dataclasses
import re
from collections.abc import Sequence
from typing import Any, NamedTuple

from ..connections import create_settings, get_connection_class
from ..training.pretrain import RATES

PLAIN = "plain"
BOOLEANS = {"true": True, "false": False}
NEXT_SETTING = re.compile(r",(?=\s*[A-Za-z_])")  # other commas are inside a list of integers


class Arm(NamedTuple):
    """
    Attributes:
        options: Keyword arguments of `pretrain`.
        replica: The number of earlier arms with the same options. Such an arm is a control, and trains its seeds again.
    """

    name: str
    options: dict[str, Any]
    replica: int = 0


def parse_value(name: str, text: str, default: Any) -> Any:
    """Return `text` as a value of the type of `default`."""
    try:
        if isinstance(default, bool):
            return BOOLEANS[text.lower()]
        return [int(item) for item in text.split(",")] if isinstance(default, tuple) else type(default)(text)
    except (KeyError, ValueError):
        expected = {bool: "true or false", int: "an integer", float: "a number", tuple: "integers"}[type(default)]
        raise ValueError(f"{name} must be {expected}, not {text!r}.") from None


def parse_options(text: str) -> dict[str, Any]:
    kind, _, assignments = (part.strip() for part in text.partition(":"))
    defaults: dict[str, Any] = {"muon": False}
    if kind != PLAIN:
        fields = dataclasses.fields(get_connection_class(kind).config_class)
        defaults |= {field.name: field.default for field in fields if field.name != "hc_kind"} | dict.fromkeys(
            RATES, 0.0
        )
    options: dict[str, Any] = {}
    for assignment in filter(None, NEXT_SETTING.split(assignments)):
        name, _, value = (part.strip() for part in assignment.partition("="))
        if name not in defaults:
            raise ValueError(f"{kind} has no setting {name!r}. Its settings are {', '.join(defaults)}.")
        if name in options:
            raise ValueError(f"{name} is given twice.")
        options[name] = parse_value(name, value, defaults[name])
    if kind == PLAIN:
        return options | {"plain": True}
    create_settings(hc_kind=kind, **{name: options[name] for name in options.keys() - {"muon", *RATES}})
    return options | {"hc_kind": kind}


def parse_arms(texts: Sequence[str]) -> list[Arm]:
    if isinstance(texts, str) or len(texts) < 2:
        raise ValueError(f"arms must be a list of two or more, of which the first is the baseline, not {texts!r}.")
    arms: list[Arm] = []
    for index, text in enumerate(texts):
        try:
            options = parse_options(text)
        except ValueError as error:
            raise ValueError(f"Can't use the arm {text!r}: {error}") from None
        repeat_count = list(texts[:index]).count(text)
        name = f"{text} ({repeat_count + 1})" if repeat_count else text
        arms.append(Arm(name, options, sum(arm.options == options for arm in arms)))
    return arms
