"""The stage that applies the chat template: each chat becomes its prompts and answers, as text."""

from collections.abc import Iterable, Iterator
from typing import NamedTuple

from .records import Chat, DataError, LoadStatistics, Record, create_row_error
from .templates import Template


class Turns(NamedTuple):
    """A chat's prompts and answers, each rendered once."""

    chat: Chat
    template: Template
    rendered: dict[tuple[int, int], tuple[str, str]]

    def render_turn(self, start: int, answer: int) -> tuple[str, str]:
        """Return the prompt and the answer at index `answer`, with the history from `start` on.

        The system prompt stays, and so does the latest question.
        """
        if (start, answer) not in self.rendered:
            messages = self.chat.messages
            kept = [index for index in range(min(start, 2)) if messages[index]["role"] in ("system", "developer")]
            if start and messages[start]["role"] != "user":
                kept += [index for index in range(start) if messages[index]["role"] == "user"][-1:]
            kept += range(start, answer)
            checked = max((index for index in self.chat.answers if index < answer), default=-1)
            new = [messages[index] for index in kept if index > checked]
            context = [messages[index] for index in (*kept, answer)]
            self.rendered[start, answer] = self.template.render_turn(context, self.chat.options, new)
        return self.rendered[start, answer]

    def find_later_start(self, start: int, answer: int) -> int | None:
        """Return the index that omits the older half of the exchanges, or else of the latest tool calls."""
        roles = [message["role"] for message in self.chat.messages[: answer + 1]]
        first = next((index for index in range(start, answer) if roles[index] not in ("system", "developer")), answer)
        questions = [index for index in range(first + 1, answer) if roles[index] == "user"]
        calls = [index for index in range(first + 1, answer) if roles[index - 1 : index + 1] == ["tool", "assistant"]]
        starts = questions or calls
        return starts[(len(starts) - 1) // 2] if starts else None


def render_records(
    records: Iterable[tuple[str, Record]], template: Template | None, statistics: LoadStatistics
) -> Iterator[tuple[str, Record | Turns]]:
    """Yield each record with its location, and each chat as `Turns`, which renders a turn when it is first needed."""
    for location, record in records:
        if not isinstance(record, Chat):
            yield location, record
            continue
        try:
            if template is None:
                raise DataError("is a chat, and this model has no chat template. Name one with --chat-template")
            messages, options = template.escape_control_tokens([record.messages, record.options])
            statistics.notes["Kept control tokens as text in {} chat(s)."] += messages != record.messages
        except (DataError, RecursionError) as error:
            raise create_row_error(location, error) from None
        statistics.used_options.add("chat_template")
        yield location, Turns(Chat(messages, record.answers, options), template, {})
