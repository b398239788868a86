"""Reading and writing checkpoint files a piece at a time, so that memory stays flat at any size."""

import json
import pickle
import struct
import zipfile
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path
from typing import NamedTuple

import torch
from safetensors import SafetensorError, safe_open
from torch import Tensor
from transformers.modeling_utils import str_to_torch_dtype

PIECE = 1 << 26  # bytes of a pickled tensor that are mapped at once
BUFFER = 1 << 18
DTYPES = str_to_torch_dtype | {
    "F8_E8M0": torch.float8_e8m0fnu,
    "F8_E4M3FNUZ": torch.float8_e4m3fnuz,
    "F8_E5M2FNUZ": torch.float8_e5m2fnuz,
    "C64": torch.complex64,
}
DTYPE_NAMES = {dtype: name for name, dtype in DTYPES.items()}


class LazyTensor(NamedTuple):
    """A tensor that has not been read."""

    meta: Tensor  # its shape and dtype, on the meta device
    pieces: Callable[[], Iterator[bytes | memoryview]]


def get_tensor_bytes(tensor: Tensor) -> memoryview:
    return tensor.detach().contiguous().view(-1).view(torch.uint8).numpy().data


def wrap_tensor(tensor: Tensor) -> LazyTensor:
    return LazyTensor(tensor.to("meta"), lambda: iter([get_tensor_bytes(tensor.cpu())]))


def open_weights(path: Path) -> dict[str, LazyTensor]:
    try:
        return open_safetensors(path) if path.suffix == ".safetensors" else open_pickle(path)
    except (SafetensorError, RuntimeError, pickle.UnpicklingError) as error:
        raise ValueError(f"{path} is truncated or damaged: {error}") from error


def open_safetensors(path: Path) -> dict[str, LazyTensor]:
    with safe_open(path, "numpy"), path.open("rb") as file:  # safe_open checks the header against the file
        (length,) = struct.unpack("<Q", file.read(8))
        header = json.loads(file.read(length))
    header.pop("__metadata__", None)
    return {
        name: LazyTensor(
            torch.empty(entry["shape"], dtype=DTYPES[entry["dtype"]], device="meta"),
            partial(read_range, path, *(8 + length + offset for offset in entry["data_offsets"])),
        )
        for name, entry in header.items()
    }


def read_range(path: Path, start: int, end: int) -> Iterator[memoryview]:
    """Each piece is valid until the next. One small buffer stays in the cache, and takes no new page faults."""
    buffer = memoryview(bytearray(min(BUFFER, end - start)))
    with path.open("rb") as file:
        file.seek(start)
        for position in range(start, end, BUFFER):
            yield buffer[: file.readinto(buffer[: end - position])]


def open_pickle(path: Path) -> dict[str, LazyTensor]:
    if not zipfile.is_zipfile(path):
        raise ValueError(f"{path} is truncated, or was saved before PyTorch 1.6 and must be saved again.")
    return {name: LazyTensor(t.to("meta"), partial(read_pickled, path, name)) for name, t in map_pickle(path).items()}


def map_pickle(path: Path) -> dict[str, Tensor]:
    return torch.load(path, map_location="cpu", mmap=True, weights_only=True)


def read_pickled(path: Path, name: str) -> Iterator[memoryview]:
    """The file is mapped anew for each piece, because pages that were touched count as the process's memory."""
    tensor = torch.atleast_1d(map_pickle(path)[name])
    rows = max(1, PIECE * len(tensor) // max(1, tensor.nbytes))
    for start in range(0, len(tensor), rows):
        if start:
            tensor = map_pickle(path)[name]
        yield get_tensor_bytes(tensor[start : start + rows])


def write_safetensors(path: Path, tensors: dict[str, LazyTensor], progress: Callable[[int], object]) -> None:
    """The library's writer wants all tensors in memory at once. Wide dtypes go first, which keeps each aligned."""
    ordered = sorted(tensors.items(), key=lambda item: -item[1].meta.itemsize)
    header: dict[str, dict] = {"__metadata__": {"format": "pt"}}
    end = 0
    for name, (meta, _) in ordered:
        offsets = [end, end := end + meta.nbytes]
        header[name] = {"dtype": DTYPE_NAMES[meta.dtype], "shape": list(meta.shape), "data_offsets": offsets}
    encoded = json.dumps(header).encode()
    encoded += b" " * (-len(encoded) % 8)
    with path.open("wb") as file:
        file.write(struct.pack("<Q", len(encoded)) + encoded)
        for _, stored in ordered:
            for piece in stored.pieces():
                progress(file.write(piece))


def has_same_prefix(a: LazyTensor, b: LazyTensor) -> bool:
    """Whether two tensors agree in shape, dtype and leading bytes."""
    first, second = (bytes(next(stored.pieces(), b"")[:4096]) for stored in (a, b))
    return (
        a.meta.shape == b.meta.shape and a.meta.dtype == b.meta.dtype and first[: len(second)] == second[: len(first)]
    )
