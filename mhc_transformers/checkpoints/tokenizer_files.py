"""Loading a tokenizer and its chat template, and changing only the files that a new one requires."""

import json
import os
from pathlib import Path
from typing import Any

from transformers import AutoTokenizer
from transformers.utils import has_file

from .output_directory import HUB_ID
from .source import explain_load_errors, read_json, read_optional_json, write_json

TEMPLATE_HOLDERS = ("tokenizer_config.json", "processor_config.json", "chat_template.json")
# `save_pretrained` doesn't write these, and old ones would override what it does write.
OVERRIDING_FILES = ("special_tokens_map.json", "added_tokens.json", "chat_template.jinja")
TOKENIZER_SETTINGS = ("special_tokens_map", "model_input_names", "model_max_length", "padding_side", "truncation_side")


def use_processor_template(tokenizer: Any, source: str) -> Any:
    """Give a `tokenizer` without a chat template the one that Transformers 4 saved for the processor, if any."""
    if not tokenizer.chat_template:
        tokenizer.chat_template = (read_optional_json(source, "chat_template.json") or {}).get("chat_template")
    return tokenizer


def load_tokenizer(*sources: str | Path | None) -> Any:
    """Load it from the first of `sources` that has one."""
    for source in map(str, filter(None, sources)):
        with explain_load_errors(source):
            if any(has_file(source, name) for name in ("tokenizer_config.json", "tokenizer.json")):
                return use_processor_template(AutoTokenizer.from_pretrained(source, trust_remote_code=False), source)
    raise FileNotFoundError(
        f"{sources[0] or sources[-1]} has no tokenizer. Save one into it, with tokenizer.save_pretrained()."
    )


def read_chat_template(source: str) -> Any:
    """From a Jinja file, from another model's tokenizer, or the template itself."""
    if "{{" in source or "{%" in source:
        return source
    if os.path.isfile(source):
        return Path(source).read_text("utf-8-sig")
    if not os.path.isdir(source) and (source.endswith(".jinja") or not HUB_ID.fullmatch(source)):
        raise FileNotFoundError(f"There is no such chat template as {source}.")
    if not (template := load_tokenizer(source).chat_template):
        raise ValueError(f"{source} has no chat template.")
    return template


def describe_tokenizer(tokenizer: Any) -> list[Any]:
    """Return all that decides a tokenizer's output, apart from its chat template."""
    if not tokenizer.is_fast:
        core = [type(tokenizer), tokenizer.get_vocab()]
    else:  # each call sets the padding and the truncation
        core = json.loads(tokenizer.backend_tokenizer.to_str()) | {"padding": None, "truncation": None}
    return [core, *(getattr(tokenizer, name) for name in TOKENIZER_SETTINGS)]


def write_chat_template(directory: Path, template: Any) -> None:
    """Replace the template in every file that has one: processors and other runtimes don't all read the same file."""
    for path in (path for name in TEMPLATE_HOLDERS for path in directory.glob(f"*{name}")):
        if "chat_template" in (fields := read_json(path)):
            if isinstance(template, str):
                write_json(path, fields | {"chat_template": template})
            elif path.name.endswith("chat_template.json"):  # it can't hold several templates
                path.unlink()
            else:
                write_json(path, {key: value for key, value in fields.items() if key != "chat_template"})
    if isinstance(template, str):
        for path in {directory / "chat_template.jinja", *directory.glob("*chat_template.jinja")}:
            path.write_text(template, encoding="utf-8")


def update_tokenizer_files(directory: Path, tokenizer: Any) -> None:
    """Make `tokenizer` what loads from `directory`, which has its config and the source's files already.

    The files are compared by loading them, since `AutoTokenizer` corrects the declared class by the model type.
    """
    try:
        current = load_tokenizer(directory)
    except (OSError, ValueError):  # there are no files, or they load only under the source's model type
        current = None
    template = tokenizer.chat_template
    has_new_template = current is not None and current.chat_template != template
    if has_new_template:
        write_chat_template(directory, template)
    if (
        current is None
        or describe_tokenizer(current) != describe_tokenizer(tokenizer)
        or (has_new_template and not isinstance(template, str))
    ):
        for name in OVERRIDING_FILES:
            (directory / name).unlink(missing_ok=True)
        tokenizer.save_pretrained(directory)
