"""Model servers on loopback, for tests and benchmarks."""

import json
import os
import signal
import socket
import subprocess
import sys
import tempfile
import time
import urllib.request
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

import torch

# Without the first, vLLM opens a socket to a public address to learn its own.
PRIVATE = {"VLLM_HOST_IP": "127.0.0.1", "VLLM_NO_USAGE_STATS": "1", "DO_NOT_TRACK": "1", "GLOO_SOCKET_IFNAME": "lo"}
ON_CPU = {
    "VLLM_TARGET_DEVICE": "cpu",
    "CUDA_VISIBLE_DEVICES": "",
    "TRITON_INTERPRET": "1",
    "VLLM_CPU_KVCACHE_SPACE": "1",
    "VLLM_CPU_OMP_THREADS_BIND": "nobind",
}
CPU_OPTIONS = [
    *("--worker-extension-cls", "tools.vllm_on_cpu.Extension"),
    *("--compilation-config", '{"custom_ops": ["none"]}'),
    *("--kernel-config", '{"enable_jit_warmup": false}'),
]


@contextmanager
def server(*command: object, seconds: float = 900, **environment: str) -> Iterator[str]:
    """Yields its address once it is healthy. If it exits first, raises RuntimeError with what it printed."""
    with socket.socket() as free:
        free.bind(("127.0.0.1", 0))
        port = free.getsockname()[1]
    words, address = [*map(str, command), "--host", "127.0.0.1", "--port", str(port)], f"http://127.0.0.1:{port}"
    root = os.pathsep.join(filter(None, [str(Path(__file__).parents[1]), os.getenv("PYTHONPATH")]))
    options: dict[str, Any] = {
        "env": os.environ | PRIVATE | {"PYTHONPATH": root} | environment,
        "start_new_session": True,
    }
    with tempfile.TemporaryFile("w+") as log, subprocess.Popen(words, stdout=log, stderr=log, **options) as process:
        try:
            deadline = time.monotonic() + seconds
            while not is_healthy(address):
                if process.poll() is not None or time.monotonic() > deadline:
                    raise RuntimeError("The server did not start.")
                time.sleep(0.5)
            yield address
        except Exception as error:
            log.seek(0)
            error.add_note(log.read()[-30000:])
            raise
        finally:
            with suppress(ProcessLookupError):
                os.killpg(process.pid, signal.SIGKILL)


def is_healthy(address: str) -> bool:
    with suppress(OSError), urllib.request.urlopen(f"{address}/health", timeout=5):
        return True
    return False


def post(url: str, **fields: Any) -> Any:
    request = urllib.request.Request(url, json.dumps(fields).encode(), {"Content-Type": "application/json"})
    with urllib.request.urlopen(request, timeout=300) as response:
        return json.load(response)


def vllm_server(directory: object, *options: object, **environment: str) -> Any:
    command = [Path(sys.executable).with_name("vllm"), "serve", directory, *options]
    if torch.cuda.is_available():
        return server(*command, **environment)
    return server(*command, *CPU_OPTIONS, **ON_CPU | environment)
