"""Time and peak memory of `mhc convert`, beside copying the same files. Needs twice the largest size free on disk.

python -m benchmarks.conversion [--gigabytes 2 20]
"""

import argparse
import os
import shutil
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import torch
from transformers import AutoModelForCausalLM

from mhc_transformers.checkpoints.tensors import LazyTensor, get_tensor_bytes, write_safetensors

from .models import llama_config
from .timing import describe_hardware, header, row

LAYER_BYTES, TABLE_BYTES = 436e6, 1.05e9  # of the 8B shape, in bfloat16


def write_source(directory: Path, gigabytes: float) -> int:
    """One file at Llama-3.1-8B's width, as deep as the size allows. Returns its size."""
    layers = max(1, round((gigabytes * 1e9 - TABLE_BYTES) / LAYER_BYTES))
    config = llama_config("Llama-3.1-8B", num_hidden_layers=layers, tie_word_embeddings=True, dtype="bfloat16")
    with torch.device("meta"):
        model = AutoModelForCausalLM.from_config(config)
    noise = get_tensor_bytes(torch.randn(1 << 22).bfloat16())

    def stored(meta: torch.Tensor) -> LazyTensor:
        return LazyTensor(meta, lambda: (noise[: meta.nbytes - start] for start in range(0, meta.nbytes, len(noise))))

    config.save_pretrained(directory)
    write_safetensors(directory / "model.safetensors", {name: stored(p) for name, p in model.named_parameters()}, int)
    return (directory / "model.safetensors").stat().st_size


def evict(path: Path) -> None:
    """Drop a file from the page cache, or whichever command ran first would read it from memory."""
    os.sync()
    with path.open("rb") as file:
        os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)


def measured(*command: object) -> tuple[float, float]:
    """Seconds until the output is on disk, and peak resident GiB."""
    os.sync()
    start = time.perf_counter()
    process = subprocess.Popen(list(map(str, command)), stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL)
    _, status, usage = os.wait4(process.pid, 0)
    if status:
        raise subprocess.CalledProcessError(status, process.args)
    os.sync()
    return time.perf_counter() - start, usage.ru_maxrss / 2**20


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--gigabytes", nargs="+", type=float, default=[2, 20])
    print(describe_hardware())
    header("Checkpoint, GB", "cp, s", "mhc convert, s", "Peak memory, GiB")
    for gigabytes in parser.parse_args().gigabytes:
        with tempfile.TemporaryDirectory() as name:
            source, output = Path(name, "source"), Path(name, "output")
            size = write_source(source, gigabytes)
            evict(source / "model.safetensors")
            copying, _ = measured("cp", "-r", "--reflink=never", source, output)
            shutil.rmtree(output)
            evict(source / "model.safetensors")
            row([size / 1e9, copying, *measured(sys.executable, "-m", "mhc_transformers", "convert", source, output)])


if __name__ == "__main__":
    main()
