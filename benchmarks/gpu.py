"""Everything that needs a GPU, in stages of under nine minutes each, the most telling first.

    python -m benchmarks.gpu [STAGE ...] [--toy]

A stage fails if a test is skipped, a peer or a tool is missing, or its time runs out. Most of that time goes to
compiling, so a stage that is run again gets further. `make peers` installs the peers.
`--toy` runs the same steps at tiny sizes, under the interpreter if there is no GPU.
"""

import argparse
import os
import signal
import subprocess
import sys
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import torch

from .connection import GPU_SHAPES

SECONDS = 8.5 * 60
GIB_PER_PROCESS = 6  # the most that a worker of the tests takes
INSTALLED = Path(".peers").resolve()
Command = list[object]
Step = list[Command]  # they compile side by side, and `timing.reserve_device` has them time one by one


def processes() -> int:
    memory = torch.cuda.get_device_properties(0).total_memory >> 30 if torch.cuda.is_available() else 24
    return max(1, min(len(os.sched_getaffinity(0)), memory // GIB_PER_PROCESS))


def pytest(*arguments: object) -> Command:
    return [sys.executable, "-m", "pytest", "-q", "--no-skips", *arguments]


def benchmark(name: str, *arguments: object) -> Command:
    return [sys.executable, "-m", f"benchmarks.{name}", *arguments]


def stages(toy: list[str]) -> dict[str, list[Step]]:
    kernels = [f"tests/kernels/test_{name}.py" for name in ("values", "operators", "self_check", "decoding", "gated")]
    names = ("backends", "fast_path", "compile", "native", "single_pass", "stream_dtype")
    models = [f"tests/models/test_{name}.py" for name in names] + ["tests/training/test_fast_pretraining.py"]
    models += ["tests/conversion/test_shapes.py::test_checkpointed_triton_gradients_are_pytorchs"]
    selection = ["-m", "not large and not slow", *(["-k", "dtypes or hub or track"] if toy else [])]
    tests = [[pytest(*kernels, *models, *selection, "-n", processes(), "--dist", "worksteal")]]
    if toy:
        return {"tests": tests} | {
            name: [[benchmark(name, *toy)]] for name in ("connection", "training_step", "models")
        }
    selected = "triton and (dtypes or ragged or either_side) or one_launch or and_repeat"
    sanitized = pytest(kernels[0], *kernels[3:], "-k", selected)
    sanitizer = ["env", "PYTORCH_NO_CUDA_MEMORY_CACHING=1", "compute-sanitizer", "--error-exitcode=1"]
    ours_only = ["--kernel-name", "regex=^(project|read|decode|.*_backward|partial_sums|gated_.*)_kernel"]
    return {
        "tests": [*tests, [pytest(kernels[1], "-m", "large")]],
        "connection": [[benchmark("connection", "--shape", *shape) for shape in GPU_SHAPES]],
        "gated": [[benchmark("gated", "--hidden", hidden_size) for hidden_size in (2048, 4096)]],
        "kinds": [[benchmark("kinds")]],
        "step": [[benchmark("training_step", "--shape", shape) for shape in ("8B", "1B", "124M")]],
        "decoding": [[benchmark("decoding", "--peer", peer) for peer in ("vLLM", "DeepGEMM")]],
        "pretraining": [[benchmark("pretraining", "--arm", arm) for arm in ("plain", "mhc")]],
        "models": [[benchmark("models")]],
        "smollm2": [[pytest("tests/models/test_smollm2.py"), benchmark("backends")]],
        "sanitizer": [[[*sanitizer, *ours_only, "--tool", tool, *sanitized] for tool in ("memcheck", "racecheck")]],
        "ragged": [[benchmark("connection", "--shape", 4099, hidden) for hidden in (896, 2560, 5120)]],
    }


def run(command: Command, deadline: float, alone: bool) -> bool:
    """A command that runs beside others prints when it has finished."""
    words, output = list(map(str, command)), None if alone else subprocess.PIPE
    with subprocess.Popen(words, stdout=output, stderr=subprocess.STDOUT, text=True, start_new_session=True) as process:
        try:
            print(process.communicate(timeout=deadline - time.monotonic())[0] or "", end="", flush=True)
        except subprocess.TimeoutExpired:
            print(f"Out of time: {' '.join(words)}", flush=True)
        finally:
            if process.poll() is None:
                os.killpg(process.pid, signal.SIGKILL)
    return process.returncode == 0


def passes(steps: list[Step], seconds: float) -> bool:
    deadline, results = time.monotonic() + seconds, []
    with ThreadPoolExecutor(processes()) as pool:
        for step in steps:
            results += pool.map(run, step, [deadline] * len(step), [len(step) == 1] * len(step))
    return all(results)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("stage", nargs="*", help=", ".join(stages([])))
    parser.add_argument("--toy", action="store_true")
    args = parser.parse_args()
    known = stages(["--toy"] * args.toy)
    if unknown := set(args.stage) - set(known):
        parser.error(f"there is no stage {min(unknown)}")
    if not torch.cuda.is_available():
        if not args.toy:
            sys.exit("There is no GPU here. `make gpu-toy` runs the same steps under Triton's interpreter.")
        os.environ["TRITON_INTERPRET"] = "1"
    os.environ["PYTHONPATH"] = os.pathsep.join(filter(None, [os.getenv("PYTHONPATH"), str(INSTALLED / "site")]))
    with tempfile.NamedTemporaryFile() as lock_file:
        os.environ["BENCHMARK_LOCK"] = lock_file.name
        results = {name: passes(known[name], SECONDS) for name in args.stage or known}
    print("\n" + "\n".join(f"{name}: {'passed' if passed else 'FAILED'}" for name, passed in results.items()))
    sys.exit(not all(results.values()))


if __name__ == "__main__":
    main()
