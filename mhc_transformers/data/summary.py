"""What a command understood of its data, in words."""

import os
import sys
from itertools import groupby
from typing import Any

from .held_out import ENOUGH_TOKENS
from .layouts import IGNORED, require_options_applied
from .records import format_names
from .windows import Windows

SHOWN = 160  # characters at each end of a long stretch
MOST_STRETCHES = 8


def escape_control_characters(text: str) -> str:
    """On one line, and with nothing that a terminal would act on."""
    return "".join(c if c.isprintable() else c.encode("unicode_escape").decode() for c in text)


def format_scored_spans(window: dict[str, Any], tokenizer: Any) -> str:
    stretches = []
    for is_scored, run in groupby(zip(window["input_ids"], window["labels"], strict=True), lambda t: t[1] != IGNORED):
        text = tokenizer.decode([int(token) for token, _ in run])
        text = text if len(text) <= 2 * SHOWN else f"{text[:SHOWN]} … {text[-SHOWN:]}"
        stretches.append(f"⟦{text}⟧" if is_scored else text)
    return "".join(stretches[:MOST_STRETCHES]) + " …" * (len(stretches) > MOST_STRETCHES)


def describe_data(windows: Windows, tokenizer: Any) -> list[str]:
    statistics = windows.statistics
    layouts = ", ".join(
        f"{count:,} {name}(s)" if name in ("text file", "token shard") else f"{count:,} row(s) of {name}"
        for name, count in statistics.layouts.items()
    )
    lines = [f"Read {format_names(statistics.sources)}: {layouts}.", *statistics.skipped]
    lines += [note.format(f"{count:,}") for note, count in (+statistics.notes).items()]
    if statistics.unused_columns:
        lines.append(f"Columns not used: {', '.join(sorted(statistics.unused_columns))}.")
    return [*lines, f"One row, with its scored part in ⟦ ⟧: {format_scored_spans(windows[0], tokenizer)}"]


def format_token_counts(title: str, windows: Windows) -> str:
    tokens = windows.index["length"].sum(dtype="i8")
    return f"{title}: {len(windows):,} window(s) of {tokens:,} tokens, {windows.scored:,} of them scored."


def format_token_count_warning(windows: Windows) -> list[str]:
    few = f"Only {windows.scored} tokens make up the score, too few for it to mean much. Add data."
    return [few] * (windows.scored < ENOUGH_TOKENS)


def log_scoring_data(windows: Windows, tokenizer: Any, data: Any, chat_template: Any) -> None:
    """Check that the options about `data` applied, and print what will be scored."""
    require_options_applied([data], [windows.statistics])
    if chat_template is not None and "chat_template" not in windows.statistics.used_options:
        log_on_main_process("--chat-template has no effect, since the data has no chats.")
    log_on_main_process(
        *describe_data(windows, tokenizer),
        format_token_counts("Scoring", windows),
        *format_token_count_warning(windows),
    )


def log_on_main_process(*lines: str) -> None:
    if lines and os.environ.get("RANK", "0") == "0":
        print(*map(escape_control_characters, lines), sep="\n", file=sys.stderr, flush=True)
