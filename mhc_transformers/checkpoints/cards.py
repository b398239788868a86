"""The model cards of the directories that this package writes."""

import os
import re
from pathlib import Path
from typing import Any

import yaml
from huggingface_hub import ModelCard, ModelCardData
from transformers.utils import cached_file

from ..configuration import MHCConfig, get_auto_class_name
from .output_directory import HUB_ID

TASKS = {
    "ForCausalLM": "text-generation",
    "ForSequenceClassification": "text-classification",
    "ForTokenClassification": "token-classification",
    "ForQuestionAnswering": "question-answering",
    "ForImageTextToText": "image-text-to-text",
    "ForImageClassification": "image-classification",
}
INHERITED = ("license", "license_name", "license_link", "language")
NEEDS = "It has hyper-connections, so `import mhc_transformers` before loading it.\n"
FIRST_SOURCE = "source_model"


def format_code(text: str) -> str:
    """`text` as inline Markdown code, whatever it holds."""
    fence = "`" * (max(map(len, re.findall("`+", text)), default=0) + 1)
    return f"{fence} {' '.join(text.splitlines())} {fence}"


def get_public_name(source: str) -> str:
    """A Hub id as it is; of a local path only the last part, since cards get published."""
    if not source:
        return "a model that was never saved"
    return source if HUB_ID.fullmatch(source) and not os.path.exists(source) else Path(os.path.abspath(source)).name


def read_card_fields(source: str | Path) -> Any:
    """The metadata in the card of `source`, a directory or a Hub id."""
    try:
        text = Path(cached_file(source, "README.md")).read_text("utf-8-sig", "replace")
        return ModelCard(text, ignore_metadata_errors=True).data
    except (OSError, ValueError, yaml.YAMLError):
        return {}


def get_licenses(fields: Any) -> list[str]:
    found = fields.get("license") or []
    return list(map(str, found if isinstance(found, list) else [found]))


def write_card(
    directory: Path, source: str, source_directory: str | Path, body: str, adapter: str | None = None, **fields: Any
) -> None:
    """With the source's licence and languages, the `adapter`'s licence, and the first source of a chain of outputs."""
    given = read_card_fields(source_directory) if source else {}
    fields |= {name: given.get(name) for name in INHERITED if given.get(name)}
    is_ours = given.get(FIRST_SOURCE) or "mhc" in (given.get("tags") or ())
    if source and not Path(source).exists():
        fields["base_model"] = source
    elif is_ours and given.get("base_model"):
        fields["base_model"] = given.get("base_model")
    fields[FIRST_SOURCE] = first = (
        given.get(FIRST_SOURCE) or (is_ours and given.get("base_model")) or get_public_name(source)
    )
    licenses = get_licenses(fields)
    stated = format_code(", ".join(licenses)) if licenses else "not stated in its card"
    fields.setdefault("pipeline_tag", "text-generation")
    origin = f"The weights come from {format_code(str(first))}, whose licence applies to them: {stated}."
    if added := [name for name in get_licenses(read_card_fields(adapter) if adapter else {}) if name not in licenses]:
        fields["license"] = [*licenses, *added] if licenses or len(added) > 1 else added[0]
        origin += f" So does the adapter's: {format_code(', '.join(added))}."
    (directory / "README.md").write_text(
        f"---\n{ModelCardData(**fields).to_yaml()}\n---\n\n{body}\n{origin}\n", encoding="utf-8"
    )


def write_conversion_card(directory: Path, source: str, source_directory: Path, config: MHCConfig, head: str) -> None:
    settings = {"hc_kind": config.hc_kind} | config.settings.get_saved_values()
    values = ", ".join(f"{name}={value}" for name, value in settings.items())
    body = f"""\
# A model with hyper-connections

This is {format_code(get_public_name(source))} with {format_code(values)}.
Its tensors are the source's, and its connections are untrained, so until it is fine-tuned it
gives the source's outputs, with the source's abilities, limits and biases.

It needs the `mhc-transformers` package:

```python
import mhc_transformers
from transformers import {get_auto_class_name(head)}

model = {get_auto_class_name(head)}.from_pretrained("this-directory")
```
"""
    write_card(
        directory,
        source,
        source_directory,
        body,
        library_name="transformers",
        tags=["mhc"],
        pipeline_tag=TASKS.get(head),
    )


def write_finetuning_card(
    directory: Path, source: str, data: str, method: str, converted: bool, head: str, results: dict
) -> None:
    rows = [f"| {when} | {r['loss']:.4f} | {r['perplexity']:.2f} | {r['tokens']} |" for when, r in results.items()]
    table = "\n".join(["| Held-out data | Loss | Perplexity | Tokens |", "| --- | --- | --- | --- |", *rows])
    body = f"""\
# A fine-tuned {"adapter" if method == "lora" else "model"}

This is {format_code(get_public_name(source))}, fine-tuned on {format_code(data)} with the method `{method}`.
{NEEDS * converted}
{table}
"""
    library = "peft" if method == "lora" else "transformers"
    tags, task = ["mhc"] if converted else None, TASKS.get(head, TASKS["ForCausalLM"])
    write_card(directory, source, source, body, library_name=library, tags=tags, pipeline_tag=task)


def write_derived_card(
    directory: Path, adapter: str | None, base: str, change: str, converted: bool, head: str
) -> None:
    """For a model made from `base`, or from an `adapter` of it."""
    title = "A model with hyper-connections" if converted else "A plain model"
    body = f"# {title}\n\nThis is {format_code(get_public_name(adapter or base))}, {change}.\n{NEEDS * converted}"
    tags = ["mhc"] if converted else None
    write_card(
        directory, base, base, body, adapter, library_name="transformers", tags=tags, pipeline_tag=TASKS.get(head)
    )


def write_pretraining_card(directory: Path, config: str, data: str, converted: bool, results: dict) -> None:
    after, tokens = results["after"], results["curve"][-1]["tokens"]
    fields = ModelCardData(
        library_name="transformers", pipeline_tag="text-generation", tags=["mhc"] if converted else None
    )
    body = f"""\
# A model trained from scratch

It has the config and the tokenizer of {format_code(get_public_name(config))}, and none of its weights.
It was trained on
{tokens:,} tokens of {format_code(data)}, to a held-out loss of {after["loss"]:.4f} ± {after["standard_error"]:.4f}.
{NEEDS * converted}"""
    (directory / "README.md").write_text(f"---\n{fields.to_yaml()}\n---\n\n{body}", encoding="utf-8")
