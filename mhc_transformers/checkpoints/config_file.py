"""Writing a plain model's config.json in its source's spelling, which runtimes on Transformers 4 can read."""

import json
from pathlib import Path
from typing import Any

from transformers import PreTrainedConfig
from transformers.utils import CONFIG_NAME

from ..configuration import MHCConfig
from .auxiliary_files import ORIGINAL_PREFIX
from .source import read_json, write_json

Fields = dict[str, Any]
UNCOMPARED_FIELDS = ("_name_or_path", "transformers_version", "auto_map")


def get_compared_fields(fields: Fields) -> Fields:
    return {
        key: get_compared_fields(value) if isinstance(value, dict) else value
        for key, value in fields.items()
        if key not in UNCOMPARED_FIELDS
    }


def apply_changes(original: Fields, before: Fields, after: Fields) -> Fields:
    """Return `original` with the values that differ between two resolved configs."""
    removed = {"_name_or_path", *(before.keys() - after.keys())}
    fields = {key: value for key, value in original.items() if key not in removed}
    for key, value in after.items():
        if key in before and before[key] == value:
            continue
        is_sub_config = isinstance(value, dict) and "model_type" in value and isinstance(fields.get(key), dict)
        fields[key] = apply_changes(fields[key], before[key], value) if is_sub_config else value
        if key == "dtype" and "torch_dtype" in fields:
            fields["torch_dtype"] = value
    return fields


def add_transformers_4_fields(fields: Fields) -> Fields:
    """Transformers 4 ignores `rope_parameters`, and would take its default for `rope_theta`."""
    fields = {key: add_transformers_4_fields(value) if key == "text_config" else value for key, value in fields.items()}
    rope = dict(fields.get("rope_parameters") or {})
    if "rope_theta" in rope:
        fields["rope_theta"] = rope.pop("rope_theta")
        if "partial_rotary_factor" in rope:
            fields["partial_rotary_factor"] = rope.pop("partial_rotary_factor")
        if rope not in ({}, {"rope_type": "default"}):
            fields["rope_scaling"] = rope
    return fields


def write_config(directory: Path, config: PreTrainedConfig, source: Path | None) -> None:
    """Write `config`. If it is plain, the fields that it shares with the checkpoint in `source` stay as they are there.

    Each spelling is used only if it loads as `config`.
    """

    def resolve_fields(fields: Fields) -> Fields:
        write_json(directory / CONFIG_NAME, fields)
        return get_compared_fields(
            json.loads(type(config).from_json_file(directory / CONFIG_NAME).to_json_string(False))
        )

    config.save_pretrained(directory)
    if isinstance(config, MHCConfig):
        return
    saved = read_json(directory / CONFIG_NAME)
    expected, candidates = resolve_fields(saved), [add_transformers_4_fields(saved)]
    for path in (source / CONFIG_NAME, source / (ORIGINAL_PREFIX + CONFIG_NAME)) if source else ():
        if path.is_file() and (original := read_json(path)).get("model_type") == config.model_type:
            candidates.insert(0, apply_changes(original, resolve_fields(original), expected))
    write_json(directory / CONFIG_NAME, next((f for f in candidates if resolve_fields(f) == expected), saved))
