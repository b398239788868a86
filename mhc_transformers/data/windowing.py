"""Records as windows of token ids. A token that is fed and not scored is stored as `~id`, which is negative."""

from collections.abc import Iterable, Iterator
from itertools import chain
from typing import NamedTuple

from .encoder import Encoder
from .records import DataError, LoadStatistics, Pair, Passage, Record, ShardChunk, Tokens, create_row_error
from .rendering import Turns

Window = list[int]
MAX_TRAILING_TOKENS = 8  # of whitespace after an end token


def mask_token_ids(ids: Iterable[int]) -> Window:
    return [~token if token >= 0 else token for token in ids]


def split_overlapping(ids: Window, length: int) -> list[Window]:
    """By one token, so that each is predicted exactly once."""
    return [ids[start : start + length] for start in range(0, len(ids) - 1, length - 1)]


class Part(NamedTuple):
    """Of a chat: an answer, or what comes before one."""

    text: str
    ids: Window


def concatenate_ids(parts: list[Part]) -> Window:
    return list(chain.from_iterable(part.ids for part in parts))


class WindowBuilder:
    """Splits records into windows of at most `length` tokens.

    Args:
        trims_after_end: Drop whitespace after a text's own end token, which otherwise gets a second end token.
    """

    def __init__(self, encode: Encoder, length: int, statistics: LoadStatistics, trims_after_end: bool) -> None:
        self.encode, self.length, self.notes, self.trims_after_end = encode, length, statistics.notes, trims_after_end
        self.has_end_tokens = False
        self.rest: Window = []  # of the file being read

    def build_rows(self, records: Iterable[tuple[str, Record | Turns]]) -> Iterator[list[Window]]:
        """Yield each row's windows. Every window of a text file or a shard counts as a row."""
        for location, record in records:
            if isinstance(record, Passage | ShardChunk):
                yield from ([window] for window in self.split_passage(record))
                continue
            try:
                windows = self.split_record(record)
            except DataError as error:
                raise create_row_error(location, error) from None
            if windows:
                yield windows
            else:
                self.notes["Dropped {} row(s) that had no token to predict."] += 1

    def add_start_tokens(self, ids: Window) -> Window:
        head = self.encode.head
        return ids if ids[: len(head)] == head else mask_token_ids(head) + ids

    def add_end_token(self, ids: Window) -> Window:
        self.has_end_tokens = True
        last = ids[-MAX_TRAILING_TOKENS:][::-1]
        if self.trims_after_end and self.encode.tail and self.encode.tail[0] in last[1:]:
            end = len(ids) - last.index(self.encode.tail[0])
            ids = ids if self.encode.tokenizer.decode(ids[end:]).strip() else ids[:end]
        return ids if ids[-1:] == self.encode.tail else ids + self.encode.tail

    def split_passage(self, passage: Passage | ShardChunk) -> list[Window]:
        if isinstance(passage, ShardChunk):  # it has its own special tokens
            ids = ([] if passage.first else self.rest) + passage.ids.tolist()
        else:
            ids = self.encode("" if passage.first else " ", passage.text)
            ids = self.add_start_tokens(ids) if passage.first else self.rest + ids
            ids = self.add_end_token(ids) if passage.last else ids
        windows = split_overlapping(ids, self.length)
        self.rest = [] if passage.last else windows.pop() if windows else ids
        return windows

    def split_record(self, record: Record | Turns) -> list[Window]:
        if isinstance(record, Turns):
            return list(self.split_chat(record))
        if isinstance(record, Pair):
            prompt, answer = (
                mask_token_ids(self.add_start_tokens(self.encode("", record.prompt))),
                self.add_end_token(self.encode(*record)),
            )
            return list(self.split_answer(prompt, answer))
        if isinstance(record, Tokens):
            ids = [token if scored else ~token for token, scored in zip(*record, strict=True)]
            first = record.scored.index(True)
            return [window for window in self.split_answer(ids[:first], ids[first:]) if max(window[1:]) >= 0]
        return list(self.split_answer([], self.add_end_token(self.add_start_tokens(self.encode("", str(record))))))

    def split_answer(self, prompt: Window, answer: Window) -> Iterator[Window]:
        """Where they don't fit together, each window has the prompt, a little of the answer so far, and more of it."""
        length = self.length
        if len(prompt) + len(answer) <= length:
            yield from [prompt + answer] * (len(prompt) + len(answer) > 1)
            return
        if not prompt:
            self.notes[f"Split {{}} text(s) into windows of {length} tokens."] += 1
            yield from split_overlapping(answer, length)
            return
        if len(prompt) >= length:
            self.notes["Cut the start off {} prompt(s) that fill a window. Raise --max-length to keep it."] += 1
            prompt = prompt[-max(length - len(answer), length // 2) :]
        done = length - len(prompt)
        self.notes["Split {} answer(s) over windows that repeat the prompt."] += done < len(answer)
        yield prompt + answer[:done]
        prompt = prompt[len(prompt) - min(len(prompt), (length - 1) // 2) :]
        while done < len(answer):
            context = prompt + mask_token_ids(answer[max(0, done - max(1, (length - len(prompt)) // 4)) : done])
            yield context + answer[done : (done := done + length - len(context))]

    def split_chat(self, turns: Turns) -> Iterator[Window]:
        """Answers share a window while each prompt goes on from the answer before it, and they fit."""
        window: list[Part] = []
        text, start = "", 0
        for index in turns.chat.answers:
            prompt, reply = turns.render_turn(start, index)
            earlier = window if window and prompt.startswith(text) else []
            before = text if earlier else ""
            asked = [*earlier, Part(prompt[len(before) :], mask_token_ids(self.encode(before, prompt[len(before) :])))]
            answer = Part(reply, self.encode(prompt, reply))
            while sum(len(part.ids) for part in (*asked, answer)) > self.length:
                earlier, later = [], turns.find_later_start(start, index)
                if later is None:
                    asked = [Part(part.text, mask_token_ids(part.ids)) for part in asked]
                    break
                self.notes["Left older turns out of the prompts of {} long chat(s)."] += not start
                prompt, reply = turns.render_turn(start := later, index)
                asked, answer = self.shorten_prompt(prompt, asked), Part(reply, self.encode(prompt, reply))
            if window and not earlier:
                yield concatenate_ids(window)
            window, text = [*asked, answer], prompt + reply
            if sum(len(part.ids) for part in window) > self.length:
                yield from self.split_answer(concatenate_ids(asked), answer.ids)
                window = []
        if window:
            yield concatenate_ids(window)

    def shorten_prompt(self, prompt: str, longer: list[Part]) -> list[Part]:
        """The parts of `prompt`, which ends as a `longer` one does. Those that they share are not encoded again."""
        shared, end = [], len(prompt)
        for text, ids in reversed(longer[1:]):
            if not prompt.endswith(text, 1, end):
                break
            shared.append(Part(text, mask_token_ids(ids)))
            end -= len(text)
        return [Part(prompt[:end], mask_token_ids(self.encode("", prompt[:end]))), *reversed(shared)]
