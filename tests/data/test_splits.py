"""Which files are read for a split, and which training windows hold held-out content."""

import gzip
import itertools
import json
import random
from pathlib import Path

import datasets
import numpy
import pytest
from helpers import TEXT, make_tokenizer, say, scored

from mhc_transformers import Data
from mhc_transformers.data import overlap
from mhc_transformers.data.concatenated import ConcatenatedDataset, lacks_end_tokens
from mhc_transformers.data.held_out import drop_overlap
from mhc_transformers.data.sources import Files
from mhc_transformers.data.splits import TRAINING
from mhc_transformers.data.summary import describe_data
from mhc_transformers.data.windows import read_windows

LAYOUTS = (
    *("{}.txt", "{}.jsonl", "{}.md", "wiki.{}.raw", "corpus.{}", "{}.en", "{}set.txt", "{}Data.jsonl", "{}_2024.txt"),
    *("{}/a.md", "{}/a.py", "en/{}/a.txt", "{}/test_notes.txt", "data/{}-00000-of-00001.jsonl"),
    *("training_data_{}.txt", "train_test_split/{}.txt", "{}.jsonl.gz"),
)


def write_files(directory, *names):
    """Each file's text is its own name, after one unscored character."""
    for name in names:
        content = json.dumps({"text": f"-{name}"}) if ".json" in name else f"-{name}"
        (directory / name).parent.mkdir(parents=True, exist_ok=True)
        (directory / name).write_bytes(gzip.compress(content.encode()) if name.endswith(".gz") else content.encode())
    return directory


def read_names(data, **options):
    return [text.removesuffix("</s>") for text in scored(data, **options)]


@pytest.mark.parametrize("layout", LAYOUTS)
@pytest.mark.parametrize("held_out", ["test", "valid", "Dev"])
def test_every_way_to_name_the_files_keeps_the_splits_apart(tmp_path, layout, held_out):
    names = [layout.format(split) for split in ("train", held_out)]
    directory = write_files(tmp_path / "test_corpus", *names)
    listed = Files(directory / name for name in names)
    for source in (directory, f"{directory}/**/*", listed):
        assert read_names(source, splits=TRAINING) == names[:1]
        assert read_names(Data(source, split=held_out.lower())) == names[1:]
        assert sorted(read_names(Data(source, split="all"))) == sorted(names)
        with pytest.raises(ValueError, match="no split 'extra'"):
            read_names(Data(source, split="extra"))
    assert read_names(directory) == names[1:] and read_names(listed) == names
    printed = "\n".join(describe_data(read_windows(directory, make_tokenizer(), 64, splits=TRAINING), make_tokenizer()))
    assert f"split train: {Path(names[0]).name}" in printed and f"{held_out.lower()}: {directory / names[1]}" in printed


@pytest.mark.parametrize(
    "names, training_names",
    [
        (["a.txt", "test/b.txt"], ["a.txt"]),
        (["data.jsonl", "test.jsonl"], ["data.jsonl"]),
        (["all.jsonl", "test.jsonl", "train.jsonl"], ["train.jsonl"]),
        (["README.md", "gsm8k_test.jsonl", "alpaca_train.jsonl"], ["alpaca_train.jsonl"]),
        (["LICENSE", "notice-2020.jsonl", "readme.jsonl"], ["notice-2020.jsonl", "readme.jsonl"]),
        (["emma.txt", "the-great-train-robbery.txt"], None),
        (["evaluation.md", "intro.md", "training.md"], None),
        (["eval.py", "model.py", "test_model.py", "train.py"], None),
        (["contest.txt", "latest.txt", "trains.txt"], None),
    ],
)
def test_files_without_a_split_are_trained_on_unless_another_is_named_train(tmp_path, names, training_names):
    assert read_names(write_files(tmp_path, *names), splits=TRAINING) == (training_names or names)


@pytest.mark.parametrize(
    "names, cause",
    [
        (["emma.txt", "the-turing-test.txt"], "turing-test.txt is ambiguous.*--split all"),
        (["chats.jsonl", "unit_test_generation.jsonl"], "generation.jsonl is ambiguous"),
        (["train_and_test.txt", "valid.txt"], "'test' or 'train' may be its split"),
        (["test.jsonl", "validation.jsonl"], "no split 'train'. Choose one of test, validation, all"),
        (["a.jsonl", "a.jsonl.gz"], "a.jsonl.gz lies beside a.jsonl"),
    ],
)
def test_a_directory_that_can_be_read_in_two_ways_is_refused(tmp_path, names, cause):
    with pytest.raises(ValueError, match=cause):
        read_names(write_files(tmp_path, *names), splits=TRAINING)


def test_a_split_is_never_ignored(tmp_path):
    write_files(
        tmp_path, "a.txt", "b/valid.txt", "c/train_sft-00000-of-00001.jsonl", "c/train_gen-00000-of-00001.jsonl"
    )
    table = datasets.Dataset.from_dict({"text": ["-a.txt"]})
    for source in (tmp_path / "a.txt", f"{tmp_path}/*.txt", table, [{"text": "-a.txt"}]):
        assert read_names(Data(source, split="train")) == ["a.txt"]
        with pytest.raises(ValueError, match="no split 'test'"):
            read_names(Data(source, split="test"))
    assert read_names(Data(tmp_path / "b", split="validation")) == read_names(tmp_path / "b/valid.txt", splits=TRAINING)
    assert read_names(Data(tmp_path / "c", split="train_sft")) == ["c/train_sft-00000-of-00001.jsonl"]
    assert len(read_names(Data(datasets.DatasetDict(train=table, test=table), split="all"))) == 2


def test_no_file_is_read_twice_and_no_output_is_read(tmp_path):
    write_files(tmp_path, "v1/a.txt", "test/b.txt", "run/mhc_run.json", "run/x/c.txt", "pair/plain/mhc_run.json")
    for name, target in {"latest": "v1", "v1/loop": ".", "v1/up": "..", "v1/b.txt": "../test/b.txt"}.items():
        (tmp_path / name).symlink_to(target)
    for source in (tmp_path, f"{tmp_path}/*/*.txt", Files([tmp_path / "v1/a.txt", tmp_path])):
        assert read_names(source, splits=TRAINING) == ["v1/a.txt"]


def find_overlapping_texts(train, held_out, length=64):
    train, held_out = (read_windows(data, make_tokenizer(), length) for data in (train, held_out))
    mask = overlap.find_overlap(train, held_out, length, [0, 1, 2])
    return [make_tokenizer().decode(train[index]["input_ids"]) for index in numpy.flatnonzero(mask)]


@pytest.mark.parametrize("seed", range(8))
def test_held_out_text_is_found_at_any_alignment(monkeypatch, seed):
    draw = random.Random(seed)
    monkeypatch.setattr(overlap, "CHUNK", draw.choice([300, 1 << 18]))
    before, after, other = ("".join(draw.choices("abcdefgh ", k=draw.randint(300, 900))) for _ in range(3))
    held_out = "".join(draw.choices("ABCDEFGH", k=draw.choice([12, 30, 49, 50, 200])))
    length = draw.randint(8, 128)
    texts = find_overlapping_texts([other, before + held_out + after], ["unrelated text, " * 9, held_out], length)
    assert all(text != text.lower() for text in texts)
    assert "".join(filter(str.isupper, texts[0] + "".join(text[1:] for text in texts[1:]))) == held_out


def test_a_shared_prompt_or_template_is_no_overlap():
    def create_chat(question, *more):
        return [say("system", TEXT[:90]), say("user", question), say("assistant", "Yes"), *more]

    longer = create_chat("Third?", say("user", "Sure?"), say("assistant", "No"))
    (found,) = find_overlapping_texts([create_chat("First?"), longer], [create_chat("Third?")], 256)
    assert "Sure?" in found
    assert not find_overlapping_texts([f"{TEXT[:90]} {index}." for index in range(11)], [TEXT[:90] + " Held out."], 256)


def test_if_all_the_training_text_is_held_out_a_share_is_held_out_instead():
    train, held_out = (read_windows([text], make_tokenizer(), 64) for text in (TEXT[3:3000], TEXT[:3000]))
    train, held_out = drop_overlap(train, held_out, 64, [2])
    assert len(train) > len(held_out) > 0 and "a share was held out" in str(train.statistics.notes)


def test_rows_of_token_ids_get_an_end_token_only_if_none_has_one():
    rows = [list(range(10, 10 + size)) for size in (3, 20, 8, 9)]
    windows = read_windows([{"input_ids": row} for row in rows], make_tokenizer(), 8)
    found = numpy.concatenate([sequence["input_ids"] for sequence in ConcatenatedDataset(windows, 8, 1, separator=2)])
    assert lacks_end_tokens(windows, 2) and found.tolist() == [*itertools.chain(*(row + [2] for row in rows))][:40]
    assert not lacks_end_tokens(windows, 29) and not lacks_end_tokens(read_windows(["ab"], make_tokenizer(), 8), 1)


def test_whitespace_after_an_end_token_adds_no_second_one():
    assert scored(["-a</s>\n", "-b</s> \n\n", "-c</s>d"]) == ["a</s>", "b</s>", "c</s>d</s>"]


def test_null_cells_are_reported():
    rows = [{"prompt": None, "completion": "ab"}, {"messages": [say("user", None), say("assistant", "b")]}]
    printed = "\n".join(describe_data(read_windows(rows, make_tokenizer(), 64), make_tokenizer()))
    assert (
        "1 row(s) that have a null or empty prompt" in printed and "1 chat(s) that have a null or empty user" in printed
    )
