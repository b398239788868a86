"""Pre-tokenized shards: `.npy` arrays, and the `.bin` files of nanoGPT, llm.c and Megatron."""

import zipfile
from collections.abc import Iterator
from pathlib import Path

import numpy

from .records import DataError, ShardChunk

SHARDS = (".bin", ".npy")
CHUNK_TOKENS = 1 << 14
HEADER_BYTES = 1024  # llm.c's: int32 values, of which the first three are a magic number, a version and the token count
HEADER_DTYPES = {20240520: "<u2", 20240801: "<u4"}
INDEX_MAGIC, INDEX_DTYPE_OFFSET = b"MMIDIDX\0\0", 17  # Megatron's .idx file
INDEX_DTYPES = {1: "u1", 2: "i1", 3: "<i2", 4: "<i4", 5: "<i8", 8: "<u2"}
SAMPLE_BYTES = 1 << 20
MAX_UPPER_HALF = 7  # of a 32-bit token id, for a vocabulary of up to 524,288 tokens


def infer_dtype(sample: numpy.ndarray) -> str:
    """Return the dtype of a file without a header, from a `sample` of its bytes: wide ids have small upper halves."""
    halves = sample[: len(sample) // 2 * 2].view("<u2")
    lower, upper = halves[::2].max(initial=0), halves[1::2].max(initial=0)
    if len(halves) % 2 or (upper and not upper <= MAX_UPPER_HALF < lower):
        return "<u2"
    return "<u4" if len(halves) % 4 or halves[2::4].any() else "<i8"


def map_bin_file(path: Path) -> numpy.ndarray:
    content, index_path = numpy.memmap(path, "u1", "r"), path.with_suffix(".idx")
    header = content[:12].view("<i4").tolist() if len(content) >= HEADER_BYTES else [0]
    if dtype := HEADER_DTYPES.get(header[0]):
        content = content[HEADER_BYTES:]
        if len(content) != header[2] * numpy.dtype(dtype).itemsize:
            raise DataError(f"its header announces {header[2]:,} tokens, but {len(content):,} bytes follow")
    elif index_path.is_file():
        index = numpy.fromfile(index_path, "u1", INDEX_DTYPE_OFFSET + 1).tobytes()
        if not index.startswith(INDEX_MAGIC) or not (dtype := INDEX_DTYPES.get(index[-1])):
            raise DataError(f"{index_path.name} is not a Megatron index of integers")
    elif content[:4].tobytes() == b"PK\3\4" and zipfile.is_zipfile(path):
        raise DataError("it is a ZIP archive, such as PyTorch's weights, and not token ids")
    else:
        dtype = infer_dtype(content[:SAMPLE_BYTES])
    if len(content) % numpy.dtype(dtype).itemsize:
        raise DataError(f"its {len(content):,} bytes are no whole number of {numpy.dtype(dtype).name} token ids")
    return content.view(dtype)


def map_npy_file(path: Path) -> numpy.ndarray:
    try:
        tokens = numpy.lib.format.open_memmap(path, "r")
    except ValueError as error:
        raise DataError(f"it is not a whole .npy file of integers ({error})") from None
    if tokens.dtype.kind not in "iu" or tokens.ndim not in (1, 2):
        raise DataError(f"it holds {tokens.dtype} of shape {tokens.shape}, not integers in one or two dimensions")
    return tokens.reshape(-1)


def read_shard_chunks(path: Path) -> Iterator[tuple[str, ShardChunk]]:
    """Yield the token ids of `path` as one document. The rows of a matrix lie end to end."""
    if not path.stat().st_size:
        raise DataError("it is empty")
    tokens = map_npy_file(path) if path.suffix.lower() == ".npy" else map_bin_file(path)
    for start in range(0, len(tokens), CHUNK_TOKENS):
        ids = numpy.array(tokens[start : start + CHUNK_TOKENS], numpy.int64)
        if ids.min() < 0 or ids.max() >= 2**31:
            raise DataError(f"it holds {ids.min() if ids.min() < 0 else ids.max()}, which is no token id")
        yield f"token {start}", ShardChunk(ids, start == 0, start + CHUNK_TOKENS >= len(tokens))
