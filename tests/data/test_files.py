import bz2
import csv
import gzip
import io
import json
import lzma
import random

import datasets
import pyarrow
import pyarrow.parquet
import pytest
from compression import zstd
from helpers import TEXT, make_tokenizer, scored

from mhc_transformers import Data
from mhc_transformers.data import files
from mhc_transformers.data.splits import TRAINING
from mhc_transformers.data.windows import read_windows

TEXTS = ["one, two; three", 'say "hi"\nagain', "007", "NA"]
CSV = 'id,text\n1,"one, two; three"\n2,"say ""hi""\nagain"\n3,007\n4,NA\n'
JSONL = "".join(json.dumps({"text": text}) + "\n" for text in TEXTS)
EXPECTED = [text[1:] + "</s>" for text in TEXTS]


def saved(directory, name, content):
    (directory / name).write_bytes(content if isinstance(content, bytes) else content.encode())
    return directory / name


@pytest.mark.parametrize(
    "name, content",
    [
        ("a.csv", CSV),
        ("a.CSV", "\ufeff" + CSV.replace("\n", "\r\n")),
        ("a.csv", "\n" + CSV.replace("id,text", "ID, Text ").replace("3,007\n", ",\n\n3,007\n")),
        ("a.csv", 'sep=;\nid;text\n1;"one, two; three"\n2;"say ""hi""\nagain"\n3;007\n4;NA'),
        ("a.csv", 'text\none, two; three\n"say ""hi""\nagain"\n\n007\nNA\n'),
        ("a.tsv", 'text\tid\none, two; three\t1\n"say ""hi""\nagain"\t2\n007\t3\nNA\t4\n'),
        ("a.jsonl", "\ufeff\r\n" + JSONL.replace("\n", "\r\n\r\n").replace('"text"', '"Text"')),
        ("a.json", JSONL),
        ("a.json", json.dumps([{"text": text} for text in TEXTS])),
        ("a.json", json.dumps({"data": [{"text": text} for text in TEXTS]}, indent=2).replace("\n", "\r\n")),
        ("a.json", '{"data": [\n' + ",\n".join(JSONL.splitlines()) + "\n]}"),
        ("a.json", json.dumps({"text": "About this set", "tags": ["a"], "data": [{"text": text} for text in TEXTS]})),
        ("a.json", json.dumps({"text": "About this set", "data": TEXTS})),
        ("a.csv", "Exported today,\n" + CSV),
        ("a.csv", 'Exported today\ntext\none, two; three\n"say ""hi""\nagain"\n007\nNA\n'),
        ("a.jsonl.gz", gzip.compress(JSONL.encode(), mtime=0)),
        ("a.json.bz2", bz2.compress(JSONL.encode())),
        ("a.csv.xz", lzma.compress(CSV.encode())),
        ("a.json.zst", zstd.compress(json.dumps(TEXTS).encode())),
        ("a[1].jsonl", JSONL),
        ("a.json", json.dumps(TEXTS)),
    ],
)
def test_files_as_people_save_them(tmp_path, name, content):
    assert scored(saved(tmp_path, name, content)) == EXPECTED


@pytest.mark.parametrize("seed", range(20))
def test_any_table_reads_back_as_it_was_written(tmp_path, seed):
    draw = random.Random(seed)
    bits = ['"', ",", ";", "|", "\n", " ", "\\", "text", "NaN", "007", "1.10", "{", "[", "'", "#", "a"]
    texts = ["x" + "".join(draw.choices(bits, k=draw.randint(1, 9))) for _ in range(draw.randint(1, 30))]
    rows = [{"id": number, "text": text} for number, text in enumerate(texts)]
    table, ending = io.StringIO(), draw.choice(["\n", "\r\n"])
    writer = csv.DictWriter(
        table, draw.sample(["id", "text"], 2), delimiter=draw.choice(",;|\t"), lineterminator=ending
    )
    writer.writeheader()
    writer.writerows(rows)
    contents = {
        "a.csv": table.getvalue(),
        "a.jsonl": (ending * draw.randint(1, 3)).join(map(json.dumps, rows)),
        "a.json": json.dumps(draw.choice([rows, {"rows": rows}, texts]), indent=draw.choice([None, 0, 2])),
    }
    for name, content in contents.items():
        path = saved(tmp_path, name, draw.choice(["", "\ufeff"]) + content)
        assert scored(path) == [text[1:] + "</s>" for text in texts], name


@pytest.mark.parametrize("seed", range(20))
def test_a_damaged_file_is_read_or_named(tmp_path, seed):
    draw = random.Random(seed)
    for name, content in {
        "a.csv": CSV.encode(),
        "a.json": JSONL.encode(),
        "a.jsonl.gz": gzip.compress(JSONL.encode()),
    }.items():
        at = draw.randrange(len(content))
        try:
            assert scored(saved(tmp_path, name, content[:at] + draw.randbytes(2) + content[draw.randint(at, 200) :]))
        except ValueError as error:
            assert str(error).startswith(f"Can't use {tmp_path / name}: ")


@pytest.mark.parametrize("seed", range(5))
def test_every_token_of_a_text_is_scored_once_as_written(tmp_path, monkeypatch, seed):
    draw = random.Random(seed)
    monkeypatch.setattr(files, "BLOCK", draw.randint(20, 400))
    text, length = TEXT[: draw.randint(500, 3000)] + "\n\n\n", draw.randint(2, 70)
    contents = {"a.py": text, "a.md": "\ufeff" + text.replace("\n", "\r\n"), "a.txt.gz": gzip.compress(text.encode())}
    for data in ([text], *(saved(tmp_path, *entry) for entry in contents.items())):
        assert "".join(scored(data, length)) == text[1:] + "</s>"


def test_numbers_are_read_as_typed(tmp_path):
    rows = "".join(f'{{"prompt": "=", "completion": {value}}}\n' for value in ("1.10", "true", "0", "1e3"))
    assert scored(saved(tmp_path, "a.jsonl", rows)) == ["1.10</s>", "true</s>", "0</s>", "1e3</s>"]


def test_data_as_people_keep_it(tmp_path):
    table = datasets.Dataset.from_dict({"text": TEXTS})
    table.save_to_disk(tmp_path / "disk")
    pyarrow.parquet.write_table(pyarrow.table({"body": TEXTS}), tmp_path / "a[1].parquet")
    (directory := tmp_path / "parts" / "deep").mkdir(parents=True)
    paths = [saved(directory, f"{number}.jsonl", line) for number, line in enumerate(JSONL.splitlines())]
    for name, content in {"README.md": "About", ".hidden.jsonl": JSONL, "logo.png": b"\0"}.items():
        saved(directory, name, content)
    on_disk = [
        tmp_path / "disk",
        *(tmp_path / "disk").glob("*.arrow"),
        Data(tmp_path / "a[1].parquet", text_column="body"),
    ]
    several = [directory.parent, f"{tmp_path}/**/*.jsonl", paths, list(map(str, paths))]
    in_python = [table, table.with_format("numpy"), table.to_iterable_dataset(), list(table), iter(TEXTS)]
    for data in (*on_disk, *several, *in_python):
        assert scored(data) == EXPECTED, data


def test_scoring_takes_a_held_out_split_and_training_does_not(tmp_path, monkeypatch):
    splits = {name: datasets.Dataset.from_dict({"text": [f"-{name}"]}) for name in ("train", "validation")}
    datasets.DatasetDict(splits).save_to_disk(tmp_path / "disk")
    for name, table in splits.items():
        table.to_json(tmp_path / "files" / f"{name}-0.jsonl")
    load = datasets.load_dataset
    monkeypatch.setattr(
        datasets,
        "load_dataset",
        lambda _, subset, split: load(str(tmp_path / "files"), split=split, cache_dir=str(tmp_path / "cache")),
    )
    for source in (tmp_path / "disk", tmp_path / "files", datasets.DatasetDict(splits), "someone/corpus"):
        assert scored(source) == ["validation</s>"]
        assert scored(source, splits=TRAINING) == scored(Data(source, split="train")) == ["train</s>"]
        assert "(split validation" in read_windows(source, make_tokenizer(), 64).statistics.sources[0]
        with pytest.raises(ValueError, match="split.*extra"):
            scored(Data(source, split="extra"))


@pytest.mark.parametrize(
    "data, cause",
    [
        ("absent/*.txt", "no file matches"),
        ("./absent", "no such file"),
        (["README.md", "absent.jsonl"], "absent.jsonl: there is no such file"),
        ({"text": ["a"]}, "a dict is no path"),
        ([3], "row 1 is a int"),
    ],
)
def test_what_is_no_data_is_refused(data, cause):
    with pytest.raises(ValueError, match=cause):
        scored(data)


def test_limits_are_refused(tmp_path, monkeypatch):
    with pytest.raises(ValueError, match="line 2 is longer than 16,777,216"):
        scored(saved(tmp_path, "a.jsonl", '"ab"\n' + json.dumps("a" * 2**24)))
    with pytest.raises(ValueError, match="row 1 is longer than"):
        scored(["a" * (2**24 + 1)])
    monkeypatch.setattr(files, "MAX_JSON", 9)
    with pytest.raises(ValueError, match="limit for a JSON list"):
        scored(saved(tmp_path, "a.json", json.dumps(TEXTS)))
    monkeypatch.setattr(files, "MAX_JSON", 200)
    with pytest.raises(ValueError, match="limit for a JSON list"):
        scored(saved(tmp_path, "a.json.gz", gzip.compress(json.dumps(TEXTS * 9, indent=1).encode())))


@pytest.mark.parametrize(
    "name, content, cause",
    [
        ("a.txt", " \n\n", "empty"),
        ("a.csv", "", "empty"),
        ("a.json", "", "empty"),
        ("a.csv", "text\n", "empty"),
        ("a.txt", "caf\xe9".encode("cp1252"), "not UTF-8"),
        ("a.csv", CSV.encode("utf-16"), "not UTF-8"),
        ("a.csv", "id,text\n1,a\n2,b,c\n", "line 3 has 3 fields"),
        ("a.csv", 'id,text\n1,"a\n2,b\n', "unclosed quote"),
        ("a.csv", "question;answer\na;b\n", "'question', 'answer'.*--text-column"),
        ("a.csv", "text,Text\na,b\n", "'text' and 'Text'"),
        ("a.csv", "text,prompt,completion\na,b,c\n", "more than one way"),
        ("a.jsonl", JSONL + '{"text": "cut', "line 5 is not valid JSON"),
        ("a.jsonl", JSONL + '{"body": "x"}', "line 5 has the columns 'body'"),
        ("a.jsonl", '{"text": ["a"]}', "line 1 has a list"),
        ("a.jsonl", '{"messages": [{"from": "human"}]}', "lacks a 'role'"),
        ("a.parquet", "PAR1", "not a whole Parquet"),
        ("a.csv", "```csv\ntext\na\n```\n", "columns '```csv'"),
        ("a.npz", "x", ".npz files can't"),
        ("a.xlsx", "PK", ".xlsx files can't"),
        ("a.dat", "a\0b", "NUL bytes"),
        ("a.csv", "question,type\nWhy?,math\nWhere?,text\nWho?,trivia", "'question', 'type'"),
        ("a.csv", "question\nWhy?\ntext\nWho?", "columns 'question'"),
        ("a.tsv", 'id\ttext\n1\t"Hello\n2\tworld"\n', "line 2 has a stray"),
        ("a.jsonl", '{"text": NaN}', "line 1 has NaN"),
        ("a.jsonl", '{"text": "\\ud800"}', "surrogate"),
        pytest.param("a.json", "[" * 10**5, "nested too deeply", id="deep"),
        pytest.param("a.jsonl", "9" * 5000, "thousands of digits", id="digits"),
        ("a.json", '{"train": [{"text": "a"}], "test": [{"text": "b"}]}', "under 'train' and 'test'"),
        ("a.jsonl.gz", gzip.compress(JSONL.encode(), mtime=0)[:-9], "truncated"),
    ],
)
def test_bad_file_is_named_with_its_cause(tmp_path, name, content, cause):
    with pytest.raises(ValueError, match=f"{name}: .*{cause}"):
        scored(saved(tmp_path, name, content))


def test_the_tokens_have_no_file_that_could_stay_behind(tmp_path, monkeypatch):
    monkeypatch.setattr("tempfile.tempdir", str(tmp_path))
    windows = read_windows(TEXTS, make_tokenizer(), 64)
    assert len(windows) == 4 and not list(tmp_path.iterdir())


def test_a_damaged_zstd_file_is_named(tmp_path):
    with pytest.raises(ValueError, match=r"a\.json\.zst.*damaged"):
        scored(saved(tmp_path, "a.json.zst", b"not compressed"))
