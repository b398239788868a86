"""`Data`: which columns of a row are meant, and the record that they make."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace
from itertools import chain, starmap
from typing import Any, NamedTuple

from .files import Rows
from .messages import (
    MEDIA,
    normalize_key,
    parse_flag,
    parse_function,
    parse_json_cell,
    parse_message,
    parse_messages,
    parse_objects,
    parse_text,
)
from .records import (
    MAX_ROW,
    Chat,
    DataError,
    LoadStatistics,
    LocatedRecord,
    Message,
    Pair,
    Passage,
    Record,
    ShardChunk,
    Tokens,
    create_length_error,
)
from .sources import Resolver, format_source_name, is_source_list

IGNORED = -100
# Each layout's name, and the column of each of its parts.
LAYOUTS = (
    ("messages", {"messages": "messages"}),
    ("ShareGPT", {"messages": "conversations"}),
    ("messages", {"messages": "conversation"}),
    ("prompt and completion", {"prompt": "prompt", "completion": "completion"}),
    ("Alpaca", {"prompt": "instruction", "completion": "output"}),
    ("Alpaca", {"prompt": "instruction", "completion": "response"}),
    ("text", {"text": "text"}),
    ("input_ids", {"input_ids": "input_ids"}),
)
# Columns that change what a row means, by the part that they play.
ASIDES = {
    **dict.fromkeys(("system", "system_prompt", "system_message"), "system"),
    **dict.fromkeys(("tools", "functions"), "tools"),
    **dict.fromkeys(("input", "context"), "input"),
    **dict.fromkeys(("label", "kto_tag"), "label"),
    **{name: name for name in ("history", "documents", "chat_template_kwargs", "weight", *MEDIA)},
}
MASKS = ("labels", "attention_mask", "completion_mask", "assistant_masks", "loss_mask")
OF_A_CHAT = ("system", "tools", "history", "documents", "chat_template_kwargs")


class Layout(NamedTuple):
    name: str
    columns: dict[str, str]  # from each part to the row's own key
    is_named: bool = False  # by the user, who has then decided about the other columns


@contextmanager
def name_data_errors(name: str) -> Iterator[None]:
    try:
        yield
    except DataError as error:
        raise DataError(f"Can't use {name}: {error}.") from None


@dataclass(frozen=True)
class Data:
    """A data source, with the columns and the split to read. Without column names, the layout is detected.

    Attributes:
        source: A file, a directory, a glob or a Hub id, or a list of them; a `datasets.Dataset`; or a list of rows.
        text_column: The column of plain texts.
        prompt_column: The column of prompts, which are not scored.
        completion_column: The column of the prompts' completions.
        messages_column: The column of chats.
        subset: The configuration of a Hub data set.
        split: By default training reads "train", and scoring reads a held-out split. "all" reads every split.
    """

    source: Any
    text_column: str | None = None
    prompt_column: str | None = None
    completion_column: str | None = None
    messages_column: str | None = None
    subset: str | None = None
    split: str | None = None

    def list_candidate_layouts(self) -> list[Layout]:
        named = {part: getattr(self, f"{part}_column") for part in ("text", "prompt", "completion", "messages")}
        chosen = [(name, parts) for name, parts in LAYOUTS if all(p == c for p, c in parts.items())]
        chosen = [(name, parts) for name, parts in chosen if any(map(named.get, parts))]
        if len(chosen) > 1:
            raise DataError("name the columns of one kind only: text, prompt and completion, or messages")
        return [
            Layout(name, {p: named.get(p) or c for p, c in parts.items()}, bool(chosen))
            for name, parts in chosen or LAYOUTS
        ]

    def find_matching_layouts(self, names: list[str]) -> list[Layout]:
        present = set(map(normalize_key, names))
        found = [
            layout
            for layout in self.list_candidate_layouts()
            if present >= set(map(normalize_key, layout.columns.values()))
        ]
        kinds = {layout.name for layout in found}
        # Alpaca's `text` is its other columns joined, and ids without labels say no more than their text does.
        if "input_ids" in kinds and present & set(MASKS) - {"attention_mask"}:
            return found[-1:]
        found = [layout for layout in found if not (layout.name == "text" and "Alpaca" in kinds)]
        return found[:-1] if "input_ids" in kinds and len(found) > 1 else found

    def layout(self, names: list[str], statistics: LoadStatistics) -> Layout:
        found, listed = self.find_matching_layouts(names), ", ".join(map(repr, names))
        if not found:
            wanted = ", or ".join(
                " and ".join(map(repr, kind.columns.values())) for kind in self.list_candidate_layouts()
            )
            raise DataError(
                f"has the columns {listed}, and needs {wanted}. "
                "Name others with --text-column, --prompt-column and --completion-column, or --messages-column"
            )
        if len(found) > 1:
            flags = ", or ".join(" ".join(f"--{p}-column {c}" for p, c in kind.columns.items()) for kind in found)
            raise DataError(f"has the columns {listed}, which can be read in more than one way. Choose with {flags}")
        parts = {normalize_key(column): part for part, column in found[0].columns.items()}
        asides = {"input_ids": {m: m for m in MASKS}, "text": {"system": "system", "tools": "tools"}}
        parts = asides.get(found[0].name, ASIDES) | parts
        columns: dict[str, str] = {}
        for name in names:
            if (part := parts.get(normalize_key(name))) in columns:
                raise DataError(f"has the columns {columns[part]!r} and {name!r}; rename one")
            if part:
                columns[part] = name
        if found[0].is_named and normalize_key(columns.get("prompt")) != "instruction":
            columns = {p: c for p, c in columns.items() if p != "input" and (p == "text" or "text" not in columns)}
        statistics.used_options.add("columns")
        statistics.unused_columns |= {str(name) for name in names if name not in columns.values()}
        return found[0]._replace(columns=columns)

    def iterate_tables(
        self, splits: tuple[str, ...], has_template: bool, statistics: LoadStatistics, is_streamed: bool = False
    ) -> Iterator[Iterator[LocatedRecord]]:
        """Yield the records of each file or data set, which is opened when its first record is needed.

        Args:
            is_streamed: Download no Hub data set, and make each of its shards a table.
        """
        resolver = Resolver(self.subset, self.split, splits, statistics, is_streamed)
        name, layouts = format_source_name(self.source), dict[tuple, Layout]()

        def parse_rows(table_name: str, rows: Rows) -> Iterator[LocatedRecord]:
            with name_data_errors(table_name):
                for where, row in rows:
                    try:
                        record = self.record(row, layouts, has_template, statistics)
                    except (DataError, RecursionError) as error:
                        cause = error if isinstance(error, DataError) else "is nested too deeply"
                        raise DataError(f"{where} {cause}") from None
                    if record is not None:
                        yield f"{table_name}: {where}", record

        with name_data_errors(name):
            sources = resolver.select_sources(self.source) if is_source_list(self.source) else [self.source]
        for source in sources:
            with name_data_errors(format_source_name(source)):
                tables = resolver.read_tables(source, lambda names: bool(self.find_matching_layouts(names)))
            yield from starmap(parse_rows, tables)

    def records(
        self, splits: tuple[str, ...], has_template: bool, statistics: LoadStatistics
    ) -> Iterator[LocatedRecord]:
        return chain.from_iterable(self.iterate_tables(splits, has_template, statistics))

    def measure_bytes(self, splits: tuple[str, ...]) -> float:
        """Return the rough size of the data, or infinity if it is unknown. No row is read."""
        statistics = LoadStatistics()
        for _ in self.iterate_tables(splits, False, statistics, is_streamed=True):
            pass
        return statistics.byte_count

    def record(
        self, row: Any, layouts: dict[tuple, Layout], has_template: bool, statistics: LoadStatistics
    ) -> Record | None:
        if isinstance(row, ShardChunk):
            statistics.layouts["token shard"] += row.first
            return row
        if isinstance(row, Passage):
            if row.first and row.last and not row.text.strip():
                statistics.notes["Skipped {} empty file(s)."] += 1
                return None
            statistics.layouts["text file"] += row.first
            return row
        if isinstance(row, str | list):
            row = (
                {self.text_column or "text": row} if isinstance(row, str) else {self.messages_column or "messages": row}
            )
        if row is not None and not isinstance(row, dict):
            raise DataError(f"is a {type(row).__name__}, not a text, a chat or an object with named columns")
        record = None
        if row:
            if (names := tuple(row)) not in layouts:
                layouts[names] = self.layout(list(names), statistics)
            layout = layouts[names]
            cells = {part: row[column] for part, column in layout.columns.items()}
            if not is_row_enabled(cells):
                statistics.notes["Dropped {} row(s) with a false label or a weight of 0."] += 1
                return None
            record = parse_record(cells, layout, has_template, statistics)
        if record is None:
            statistics.notes["Dropped {} row(s) that were empty or had no answer to score."] += 1
        else:
            statistics.layouts[layout.name] += 1
        return record


def as_data(data: Any) -> Data:
    return data if isinstance(data, Data) else Data(data)


def require_options_applied(given: Sequence[Any], all_statistics: Sequence[LoadStatistics]) -> None:
    """Refuse a column or a subset that none of the `given` data had a use for."""
    used = {option for statistics in all_statistics for option in statistics.used_options}
    for data in map(as_data, given):
        if data.subset and "subset" not in used:
            raise DataError(
                f"--subset {data.subset} applies to a Hub data set, and {format_source_name(data.source)} is not one."
            )
        options = [f"--{name.replace('_', '-')}" for name, value in vars(data).items() if "column" in name and value]
        if options and "columns" not in used:
            raise DataError(
                f"{options[0]} applies to a table, and {format_source_name(data.source)} is text, with no columns."
            )


def materialize_iterator(data: Any) -> Data:
    """For reading more than once."""
    data = as_data(data)
    return replace(data, source=list(data.source)) if isinstance(data.source, Iterator) else data


def is_filled(value: Any) -> bool:
    return bool(value.strip()) if isinstance(value, str) else value is not None and value != [] and value != {}


def is_row_enabled(cells: dict[str, Any]) -> bool:
    label, weight = normalize_key(cells["label"]) if "label" in cells else "", cells.get("weight")
    if label in ("0", "0.0", "-1"):
        raise DataError(f"has the label {label}. If that marks a bad answer, write false; if not, rename the column")
    return label != "false" and (not is_filled(weight) or parse_flag("weight", weight))


def parse_record(
    cells: dict[str, Any], layout: Layout, has_template: bool, statistics: LoadStatistics
) -> Record | None:
    if "input_ids" in cells:
        return parse_token_ids(cells)
    filled = [part for part, value in cells.items() if is_filled(value)]
    is_instruction = normalize_key(layout.columns.get("prompt")) == "instruction"
    for part in filled:
        if part in MEDIA:
            raise DataError(f"has {layout.columns[part]!r}, and only text can be read")
        if ("text" in cells and part != "text") or (part == "input" and not is_instruction):
            raise DataError(
                f"has {layout.columns[part]!r}, for which the layout '{layout.name}' has no place. "
                "Move it into the text, or name the columns to leave it out"
            )
    if "text" in cells:
        return text if (text := parse_text(cells["text"])).strip() else None
    if "messages" in cells:
        return parse_chat([], parse_messages(cells["messages"]), cells, statistics)
    prompt, completion = cells["prompt"], cells["completion"]
    if prompt in (None, "") and is_filled(completion):
        statistics.notes["Kept {} row(s) that have a null or empty prompt."] += 1
    if "input" in filled:
        prompt = f"{parse_text(prompt)}\n\n{parse_text(cells['input'])}"
    is_alpaca = layout.name == "Alpaca"
    if not (isinstance(prompt, list) or isinstance(completion, list)):
        if not is_filled(completion):
            return None
        if not any(part in filled for part in OF_A_CHAT) and not (is_alpaca and has_template):
            return Pair(parse_text(prompt) + "\n\n" * is_alpaca, parse_text(completion))
    context, turns = (
        parse_messages(value if isinstance(value, list) else [{"role": role, "content": value}])
        for role, value in (("user", prompt), ("assistant", completion))
    )
    repeats = [message for message, _ in turns[: len(context)]] == [message for message, _ in context]
    return parse_chat([message for message, _ in context], turns[len(context) * repeats :], cells, statistics)


def parse_chat(
    context: list[Message], turns: list[tuple[Message, bool]], cells: dict[str, Any], statistics: LoadStatistics
) -> Chat | None:
    earlier = []
    for pair in parse_json_cell(cells.get("history"), list, "earlier turns") if "history" in cells else ():
        if not isinstance(pair, list) or len(pair) != 2:
            raise DataError("has a history that is not a list of [question, answer] pairs")
        earlier += [parse_message({"role": r, "content": c}) for r, c in zip(("user", "assistant"), pair, strict=True)]
    turns = [*earlier, *((message, False) for message in context), *turns]
    if is_filled(cells.get("system")):
        system = parse_message({"role": "system", "content": cells["system"]})
        if not turns or turns[0][0]["role"] != "system":
            turns.insert(0, system)
        elif turns[0][0]["content"] != system[0]["content"]:
            raise DataError("has a system column and a system message that differ")
    if any(message["role"] == "user" and not message["content"] for message, _ in turns):
        statistics.notes["Kept {} chat(s) that have a null or empty user message."] += 1
    answers = []
    for index, (message, is_scored) in enumerate(turns):
        if message["role"] == "assistant" and is_scored:
            if index and (message["content"].strip() or "tool_calls" in message):
                answers.append(index)
            else:
                statistics.notes["Left {} answer(s) unscored that were empty or came before any question."] += 1
    options = dict(parse_json_cell(cells.get("chat_template_kwargs"), dict, "chat_template_kwargs"))
    if tools := parse_objects(cells.get("tools"), "tools"):
        options["tools"] = [parse_function(tool, "a tool") for tool in tools]
    if documents := parse_objects(cells.get("documents"), "documents"):
        options["documents"] = documents
    return Chat([message for message, _ in turns], answers, options) if answers else None


def parse_token_ids(cells: dict[str, Any]) -> Tokens | None:
    given = {name: value.tolist() if hasattr(value, "tolist") else value for name, value in cells.items()}
    given = {name: parse_json_cell(value, list, name) for name, value in given.items() if value is not None}
    ids = given.pop("input_ids", [])
    if len(ids) > MAX_ROW:
        raise create_length_error()
    if not all(type(token) is int and 0 <= token < 2**31 for token in ids):
        raise DataError("has input_ids that are not all token ids")
    if uneven := [name for name, value in given.items() if len(value) != len(ids)]:
        raise DataError(f"has {uneven[0]} of another length than its input_ids")
    labels, kept = given.pop("labels", ids), given.pop("attention_mask", [1] * len(ids))
    if any(label not in (token, IGNORED) for token, label in zip(ids, labels, strict=True)):
        raise DataError(f"has labels that are neither its input_ids nor {IGNORED}. They must not be shifted")
    rows = [
        (t, label != IGNORED and all(m))
        for k, t, label, *m in zip(kept, ids, labels, *given.values(), strict=True)
        if k
    ]
    return Tokens(*map(list, zip(*rows, strict=True))) if any(scored for _, scored in rows[1:]) else None
