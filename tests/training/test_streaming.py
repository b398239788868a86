"""`pretrain` on a corpus that is tokenized block by block."""

import itertools
import json
from datetime import datetime

import datasets
import numpy
import pytest
from helpers import make_tokenizer, torchrun
from test_pretrain import STEP, assert_same_weights, config_directory

from mhc_transformers import Data, pretrain
from mhc_transformers.checkpoints.loading import open_checkpoint
from mhc_transformers.data import blocks, sources
from mhc_transformers.training import runs
from mhc_transformers.training.corpus import read_corpus

OPTIONS = {"max_length": 32, "per_device_train_batch_size": 4, "warmup_steps": 3, "plain": True, "save_steps": 7}


def create_text(index):
    return f"<{index}>" + "".join(numpy.random.default_rng(index).choice(list("abcdefgh"), 60))


@pytest.fixture(autouse=True)
def small_blocks(monkeypatch):
    monkeypatch.setattr(blocks, "BLOCK_CHARACTERS", 900)
    monkeypatch.setattr(blocks, "GROUP_SIZE", 2)
    for module in (blocks, sources):
        monkeypatch.setattr(module, "MAX_STORED_BYTES", 2000)


@pytest.fixture(scope="module")
def config(tmp_path_factory):
    return config_directory(tmp_path_factory.mktemp("config"), attention_dropout=0.1)


@pytest.fixture
def shard_directory(tmp_path):
    (directory := tmp_path / "data").mkdir()
    for shard in range(5):
        rows = (json.dumps({"text": create_text(index)}) for index in range(12 * shard, 12 * shard + 12))
        (directory / f"{shard}.jsonl").write_text("\n".join(rows))
    return directory


def interrupt_after_saves(monkeypatch, count, *arguments, **options):
    mark, saves = runs.CheckpointManifestCallback.on_save, itertools.count(1)

    def save_then_stop(*args, **kwargs):
        mark(*args, **kwargs)
        if next(saves) == count:
            raise KeyboardInterrupt

    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(runs.CheckpointManifestCallback, "on_save", save_then_stop)
        pretrain(*arguments, **options)


def open_corpus(config, data, streaming=None):
    return read_corpus(open_checkpoint(config), data, None, 32, datetime.now(), 2, streaming)


def test_a_pass_has_all_but_the_held_out_rows_and_the_next_pass_has_another_order(config, shard_directory):
    corpus, tokenizer = open_corpus(config, shard_directory), make_tokenizer()
    sequences = corpus.create_sequences(tokenizer, 32, 4, 2)
    texts = [tokenizer.decode(sequences[index]["input_ids"]) for index in range(300)]
    pass_size = next(state[0] for state in sequences.states[1:] if state[1:3] == [0, 0])
    first, second = texts[:pass_size], texts[pass_size : 2 * pass_size]
    assert sorted(first) == sorted(second) and first != second and len({*first}) == pass_size
    held_out = "".join(tokenizer.decode(window["input_ids"]) for window in corpus.held_out)
    for text in map(create_text, range(60)):
        is_trained = any(text[start : start + 10] in sequence for sequence in first for start in (5, 20))
        assert is_trained != (text[5:15] in held_out), text


def test_held_out_rows_are_dropped_from_later_blocks(config):
    corpus = open_corpus(config, (create_text(index % 20) for index in itertools.count()))
    sequences, decode = corpus.create_sequences(make_tokenizer(), 32, 4, 2), make_tokenizer().decode
    trained = "".join(decode(sequences[index]["input_ids"]) for index in range(150))
    held_out = [decode(window["input_ids"])[8:20] for window in corpus.held_out if len(window["input_ids"]) == 32]
    assert held_out and not any(text in trained for text in held_out)


@pytest.mark.parametrize("layout", ["jsonl", "bin", "parquet"])
def test_resuming_and_extending_give_the_same_weights(tmp_path, config, shard_directory, monkeypatch, layout):
    """Over the end of a block, of a group of files and of a pass."""
    data = shard_directory
    if layout == "bin":
        (data := tmp_path / "tokens").mkdir()
        for shard in range(10):
            numpy.random.default_rng(shard).integers(4, 12, 400).astype("<u2").tofile(data / f"{shard}.bin")
    elif layout == "parquet":
        for path in shard_directory.iterdir():
            datasets.Dataset.from_json(str(path), cache_dir=tmp_path).to_parquet(tmp_path / f"{path.stem}.parquet")
        data = datasets.Dataset.from_parquet(str(tmp_path / "*.parquet"), streaming=True, cache_dir=tmp_path)
    pretrain(config, data, tmp_path / "whole", 45 * STEP, **OPTIONS)
    for count in (2, 1):
        interrupt_after_saves(monkeypatch, count, config, data, tmp_path / "parts", 30 * STEP, **OPTIONS)
    for steps in (30, 45):
        pretrain(config, data, tmp_path / "parts", steps * STEP, **OPTIONS)
    assert json.loads((tmp_path / "parts/mhc_run.json").read_text())["settings"]["streaming"]
    assert_same_weights(tmp_path / "whole", tmp_path / "parts")


def test_an_endless_source_is_read_only_as_far_as_training_gets(tmp_path, config):
    indices = itertools.count()
    assert pretrain(config, map(create_text, indices), tmp_path, 20 * STEP, **OPTIONS)["curve"][-1]["tokens"] == 2560
    assert 40 < next(indices) < 80


def test_resuming_notices_changed_data(tmp_path, config, shard_directory, monkeypatch):
    arguments = config, shard_directory, tmp_path / "out", 27 * STEP
    interrupt_after_saves(monkeypatch, 4, *arguments, **OPTIONS | {"save_steps": 6})  # at step 22, in the last group
    *_, last = (shard_directory / f"{index}.jsonl" for index in numpy.random.RandomState(0).permutation(5))
    original = last.read_text()
    last.write_text(original.replace("a", "b"))
    with pytest.raises(ValueError, match="data has changed"):
        pretrain(*arguments, **OPTIONS)
    last.write_text(original)
    assert pretrain(*arguments, **OPTIONS)["curve"][-1]["tokens"] == 27 * STEP


def test_seeking_opens_no_earlier_group(shard_directory):

    expected = blocks.BlockReader(Data(shard_directory), False)
    while expected.position.group < 1:
        expected.read_block()
    (shard_directory / f"{numpy.random.RandomState(0).permutation(5)[0]}.jsonl").write_text("{")
    reader = blocks.BlockReader(Data(shard_directory), False)
    reader.seek_position(expected.position)
    assert reader.read_block() == expected.read_block() != []


def test_only_large_or_unsized_data_streams_by_default(config, shard_directory, monkeypatch):
    rows = list(map(create_text, range(60)))
    assert open_corpus(config, shard_directory).reader and open_corpus(config, rows, True).reader
    assert not open_corpus(config, shard_directory, False).reader and not open_corpus(config, rows).reader
    assert open_corpus(config, iter(rows[:12])).get_digests() == open_corpus(config, rows[:12]).get_digests()
    for name in ("load_dataset", "load_dataset_builder"):
        function = getattr(datasets, name)
        options = {"cache_dir": str(shard_directory.parent / "cache")}
        monkeypatch.setattr(datasets, name, lambda *_, f=function, o=options, **kw: f(str(shard_directory), **kw | o))
    assert open_corpus(config, "someone/corpus").reader.table_count == 5
    assert not open_corpus(config, Data("someone/corpus", split="train[:20]")).reader
    assert open_corpus(config, datasets.Dataset.from_dict({"text": rows})).reader.table_count == 60


def test_a_run_that_began_on_stored_tokens_resumes_on_them(tmp_path, config, shard_directory, monkeypatch):
    arguments = config, shard_directory, tmp_path / "out", 10 * STEP
    interrupt_after_saves(monkeypatch, 1, *arguments, streaming=False, **OPTIONS)
    with pytest.raises(FileExistsError, match="another data, streaming"):
        pretrain(*arguments, streaming=True, **OPTIONS)
    assert pretrain(*arguments, **OPTIONS)["curve"][-1]["tokens"] == 10 * STEP


@pytest.mark.parametrize(
    "options, cause",
    [
        ({"dataloader_num_workers": 1}, "dataloader_num_workers doesn't apply"),
        ({"compare": True, "plain": False}, "reads the data twice"),
        ({}, "needs a second pass"),
    ],
)
def test_what_a_stream_cannot_do_is_refused(tmp_path, config, options, cause):
    with pytest.raises(ValueError, match=cause):
        pretrain(config, map(create_text, range(30)), tmp_path, 40 * STEP, **OPTIONS | options)


@pytest.mark.slow
def test_two_processes_agree_on_a_budget_of_time_and_get_the_batches_of_one(tmp_path, shard_directory):
    config = config_directory(tmp_path / "config")
    options = OPTIONS | {"per_device_train_batch_size": 2, "streaming": True}
    (script := tmp_path / "job.py").write_text(
        "import sys\nfrom mhc_transformers import pretrain\nfrom mhc_transformers.data import blocks\n"
        "blocks.BLOCK_CHARACTERS, blocks.GROUP_SIZE = 900, 2\n"
        "for seconds in (0.2, 0.5):\n"
        f"    pretrain(*sys.argv[1:], max_seconds=seconds, **{options})"
    )
    torchrun(2, script, config, shard_directory, tmp_path / "two")
    found = json.loads((tmp_path / "two/mhc_run.json").read_text())["results"]
    expected = pretrain(config, shard_directory, tmp_path / "one", found["curve"][-1]["tokens"], **OPTIONS)
    assert found["after"]["loss"] == pytest.approx(expected["after"]["loss"], abs=1e-4)
