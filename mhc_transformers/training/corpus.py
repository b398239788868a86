"""Pretraining's data: tokenized whole, or streamed."""

import copy
from collections.abc import Callable
from datetime import datetime
from typing import Any, NamedTuple

import numpy
from transformers import TrainerCallback, TrainingArguments

from ..checkpoints.cards import get_public_name
from ..checkpoints.loading import Checkpoint
from ..data.blocks import BlockReader, open_block_reader
from ..data.concatenated import ConcatenatedDataset, lacks_end_tokens
from ..data.layouts import as_data
from ..data.overlap import find_overlap
from ..data.records import LocatedRecord, TooFewTokensError
from ..data.sources import format_source_name
from ..data.streaming import StreamedDataset
from ..data.summary import log_on_main_process
from ..data.windows import Windows, read_checkpoint_windows
from .jobs import read_data


class Corpus(NamedTuple):
    """Tokenized data, which `pretrain` also takes as its `data`.

    Attributes:
        train: All training windows, or the first block's if there is a `reader`.
        read_windows: Tokenizes the records of a later block.
    """

    name: str
    train: Windows
    held_out: Windows
    reader: BlockReader | None = None
    read_windows: Callable[[list[LocatedRecord]], Windows] | None = None

    def get_digests(self) -> list[Any]:
        return [self.train.digest, self.held_out.digest, *([self.reader.table_count] if self.reader else [])]

    def create_sequences(
        self, tokenizer: Any, length: int, batch: int, version: int
    ) -> ConcatenatedDataset | StreamedDataset:
        """Return the training sequences of `length` tokens, for steps of `batch` sequences."""
        separator, special_ids, read_windows = None, tokenizer.all_special_ids, self.read_windows
        if version > 1 and lacks_end_tokens(self.train, tokenizer.eos_token_id):
            log_on_main_process("No row of token ids has the end token, so it is put between the rows.")
            separator = tokenizer.eos_token_id
        if self.reader is None or read_windows is None:
            return ConcatenatedDataset(self.train, length, batch, separator)

        def create_block_sequences(records: list[LocatedRecord]) -> ConcatenatedDataset | None:
            try:
                windows = read_windows(records)
                is_held_out = numpy.isin(windows.index["key"], self.held_out.index["key"])
                is_held_out |= find_overlap(windows, self.held_out, length, special_ids)
                return ConcatenatedDataset(windows.select(~is_held_out), length, 1, separator)
            except TooFewTokensError:
                return None

        first_sequences = ConcatenatedDataset(self.train, length, 1, separator)
        return StreamedDataset(self.reader, first_sequences, create_block_sequences)


def format_data_name(data: Any) -> str:
    return format_source_name(as_data(data).source, get_public_name)


def read_corpus(
    checkpoint: Checkpoint, data: Any, eval_data: Any, length: int, today: datetime, version: int, streaming: Any
) -> Corpus:
    """Tokenize all of `data`, or its first block. `streaming` is as for `open_block_reader`."""
    name, reader = (
        format_data_name(data),
        open_block_reader(as_data(data), bool(checkpoint.tokenizer.chat_template), streaming),
    )
    records = (reader.read_block(), reader.statistics) if reader else None
    if reader is not None and not reader.is_at_end:
        log_on_main_process(
            "The data is streamed, and shuffled within blocks; --no-streaming would shuffle all of it. These counts "
            "are those of the first block."
        )
    train, held_out = read_data(checkpoint, data, eval_data, length, today, version, records)
    if reader is None or reader.is_at_end:
        return Corpus(name, train, held_out)
    checkpoint = checkpoint._replace(tokenizer=copy.deepcopy(checkpoint.tokenizer))  # another thread uses it

    def read_windows(records: list[LocatedRecord]) -> Windows:
        return read_checkpoint_windows(checkpoint, data, length, today=today, records=(records, reader.statistics))

    return Corpus(name, train, held_out, reader, read_windows)


def require_streamable(reader: BlockReader, arguments: dict[str, Any], compare: bool) -> None:
    for name in ("dataloader_num_workers", "train_sampling_strategy"):
        if arguments.get(name):
            raise ValueError(f"{name} doesn't apply to streamed data. Leave it out, or pass --no-streaming.")
    if compare and not reader.is_repeatable:
        raise ValueError("compare reads the data twice, and an iterator can't be. Pass a datasets.IterableDataset.")


class StreamStateCallback(TrainerCallback):
    """Keeps the stream's position in Trainer's log, which checkpoints hold. It runs after `ProgressCallback`."""

    def __init__(self, dataset: StreamedDataset, sequences_per_step: int) -> None:
        self.dataset, self.sequences_per_step = dataset, sequences_per_step

    def on_train_begin(self, args: TrainingArguments, state: Any, control: Any, **_: Any) -> None:
        saved = next((entry["stream"] for entry in reversed(state.log_history) if "stream" in entry), None)
        self.dataset.restore_state(args.seed if args.data_seed is None else args.data_seed, saved)

    def on_step_end(self, args: TrainingArguments, state: Any, control: Any, **_: Any) -> None:
        if control.should_save:
            stream_state = self.dataset.get_state(state.global_step * self.sequences_per_step)
            state.log_history.append({"step": state.global_step, "stream": stream_state})
