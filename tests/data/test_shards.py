"""Pre-tokenized files give the ids that were written, in every layout that other tools write."""

import gzip

import numpy
import pytest
import torch
from helpers import make_tokenizer

from mhc_transformers.data import shards
from mhc_transformers.data.concatenated import ConcatenatedDataset
from mhc_transformers.data.splits import TRAINING
from mhc_transformers.data.windows import read_windows

IDS = numpy.random.default_rng(0).integers(0, 99, 200)


def read_ids(source, **options):
    windows = read_windows(source, make_tokenizer(), 16, **options)
    return [token for sequence in ConcatenatedDataset(windows, 16, 1) for token in sequence["input_ids"]]


def write_with_header(path, ids, magic, dtype):
    header = numpy.zeros(256, "<i4")
    header[:3] = magic, 1, len(ids)
    path.write_bytes(header.tobytes() + ids.astype(dtype).tobytes())


@pytest.mark.parametrize("dtype", ["<u2", "<u4", "<i8"])
@pytest.mark.parametrize("vocabulary", [5, 99, 50257, 262144])
def test_a_raw_file_has_its_dtype_inferred(tmp_path, monkeypatch, dtype, vocabulary):
    monkeypatch.setattr(shards, "CHUNK_TOKENS", 23)
    ids = numpy.random.default_rng(0).integers(0, min(vocabulary, numpy.iinfo(dtype).max), 208).astype(dtype)
    ids.tofile(tmp_path / "tokens.bin")
    assert read_ids(tmp_path / "tokens.bin") == ids.tolist()


def test_headers_indices_and_arrays_name_their_dtype(tmp_path):
    write_with_header(tmp_path / "gpt2.bin", IDS, 20240520, "<u2")
    write_with_header(tmp_path / "llama.bin", IDS, 20240801, "<u4")
    IDS.astype("u1").tofile(tmp_path / "megatron.bin")
    (tmp_path / "megatron.idx").write_bytes(b"MMIDIDX\0\0" + (1).to_bytes(8, "little") + b"\1")
    numpy.save(tmp_path / "vector.npy", IDS.astype(">u2"))
    numpy.save(tmp_path / "matrix.npy", numpy.asfortranarray(IDS.reshape(10, 20)))
    for name in ("gpt2.bin", "llama.bin", "megatron.bin", "vector.npy", "matrix.npy"):
        assert read_ids(tmp_path / name) == IDS[:192].tolist(), name


def test_a_directory_of_shards_has_splits_and_stray_binaries_are_skipped(tmp_path):
    IDS.astype("<u2").tofile(tmp_path / "fineweb_train_000001.bin")
    IDS[::-1].astype("<u2").tofile(tmp_path / "fineweb_val_000000.bin")
    (tmp_path / "README.md").write_text("Tokens.")
    assert read_ids(tmp_path, splits=TRAINING) == IDS[:192].tolist()
    assert read_ids(tmp_path) == IDS[::-1][:192].tolist()
    (tmp_path / "notes.txt").write_text("a" * 40)
    assert "token shard" not in read_windows(tmp_path, make_tokenizer(), 16).statistics.layouts


def test_an_invalid_shard_is_refused_with_its_cause(tmp_path):
    write_with_header(path := tmp_path / "truncated.bin", IDS, 20240520, "<u2")
    path.write_bytes(path.read_bytes()[:-2])
    (tmp_path / "odd.bin").write_bytes(IDS.astype("<u2").tobytes()[:-1])
    (tmp_path / "empty.bin").touch()
    (tmp_path / "text.npy").write_text("no array")
    (tmp_path / "packed.bin.gz").write_bytes(gzip.compress(IDS.tobytes()))
    for suffix in ("bin", "idx"):
        IDS.tofile(tmp_path / f"indexed.{suffix}")
    torch.save(torch.ones(3), tmp_path / "weights.bin")
    for name, array in {"float": IDS / 2, "negative": IDS - 100, "large": IDS + 99}.items():
        numpy.save(tmp_path / f"{name}.npy", array)
    for name, cause in {
        "truncated.bin": "announces 200 tokens",
        "odd.bin": "no whole number of uint16",
        "empty.bin": "is empty",
        "text.npy": "not a whole .npy",
        "packed.bin.gz": "Decompress it",
        "indexed.bin": "not a Megatron index",
        "weights.bin": "ZIP archive",
        "float.npy": "holds float64",
        "negative.npy": "holds -100",
        "large.npy": "embeddings for only 99",
        "absent.bin": "no such file",
    }.items():
        with pytest.raises(ValueError, match=f"{name}.*{cause}"):
            read_ids(tmp_path / name, vocabulary=99)
