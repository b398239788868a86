"""Token ids for a text that may continue another, in the tokenizer's fast batches."""

from collections.abc import Iterable
from typing import Any

from .files import BLOCK, split_into_blocks

BATCH = 1 << 18  # characters
BREAK = "\ufdd0"  # no token spans it. Unicode reserves it for a program's own use.
Segment = tuple[str, str]  # the text so far, and the text to encode


class Encoder:
    def __init__(self, tokenizer: Any) -> None:
        self.tokenizer = tokenizer
        self.added: tuple[str, ...] = tuple(token for token in tokenizer.get_added_vocab() if token.strip())
        self.last_characters = {token[-1] for token in self.added}
        self.cache: dict[str, list[int]] = {}
        whole = tokenizer("a").input_ids  # this also turns off any truncation and padding that were saved with it
        (bare,) = self.encode(["a"])
        self.head = whole[: next(at for at in range(len(whole) + 1) if whole[at : at + len(bare)] == bare)]
        self.tail = [] if tokenizer.eos_token_id is None else [tokenizer.eos_token_id]
        # SentencePiece puts a blank before a text. After a line break it doesn't.
        self.anchor = "" if tokenizer.decode(bare * 2) == "aa" else "\n"

    def encode(self, texts: list[str]) -> list[list[int]]:
        if self.tokenizer.is_fast:  # the wrapper would work out offsets and masks too, which takes as long again
            return [
                found.ids
                for found in self.tokenizer.backend_tokenizer.encode_batch_fast(texts, add_special_tokens=False)
            ]
        return self.tokenizer(texts, add_special_tokens=False, verbose=False).input_ids

    def split_segments(self, before: str, text: str) -> list[Segment]:
        """Each with a short substitute for the text before it, whose ids are dropped again."""
        context = self.anchor if before else ""
        if before[-1:] in self.last_characters:
            context = next((token for token in self.added if before.endswith(token)), context)
        if len(text) <= 2 * BLOCK and BREAK not in text:
            return [(context, text)]
        first, *others = (block for part in text.split(BREAK) for block in split_into_blocks([part]))
        return [(context, first), *((self.anchor, block) for block in others)]

    def encode_ahead(self, segments: Iterable[Segment]) -> dict[str, list[int]]:
        """Return what `cache` must hold for these segments. Another thread may call this."""
        pieces = (piece for segment in segments for piece in self.split_segments(*segment))
        batches: list[list[str]] = []
        size = BATCH
        for text in dict.fromkeys(key for context, piece in pieces for key in (context, context + piece)):
            if size >= BATCH:
                batches.append([])
                size = 0
            batches[-1].append(text)
            size += len(text)
        return {text: ids for batch in batches for text, ids in zip(batch, self.encode(batch), strict=True)}

    def __call__(self, before: str, text: str) -> list[int]:
        ids: list[int] = []
        for context, piece in self.split_segments(before, text):
            for key in (context, context + piece):
                if key not in self.cache:
                    (self.cache[key],) = self.encode([key])
            found, dropped = self.cache[context + piece], self.cache[context]
            ids += found[len(dropped) :] if found[: len(dropped)] == dropped else self.encode([piece])[0]
        return ids
