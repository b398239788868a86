"""The host's time for one decoding step, beside the source model's, measured without a GPU.

    python -m benchmarks.host

The kernels are compiled for an H100 and checked once under ptxrun; after that the launcher does nothing. The model is
so narrow that its operators cost only their dispatch. The source pays for CPU operators in place of launches, so the
ratio is a proxy: `python -m benchmarks.models` measures `generate` on a GPU.
"""

import argparse
from collections.abc import Callable
from unittest import mock

import torch

from tools import ptxrun
from tools.ptxrun.driver import Launcher
from tools.ptxrun.mhc import admit_cpu_tensors

from .models import create_models, llama_config
from .timing import describe_hardware, header, race, row


def create_steps(dtype: torch.dtype) -> dict[str, Callable[[], object]]:
    """Return a one-token forward pass for each model, after a first call that builds and checks the kernels."""
    models = create_models(llama_config("toy", num_hidden_layers=24), dtype, "auto")
    input_ids = torch.zeros(1, 1, dtype=torch.long)
    steps = {name: lambda model=model: model(input_ids) for name, model in models.items() if model.eval()}
    for step in steps.values():
        step()
    return steps


@torch.no_grad()
def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--dtype", default="bfloat16")
    dtype = getattr(torch, parser.parse_args().dtype)
    torch.set_num_threads(1)
    ptxrun.install("sm_90")
    admit_cpu_tensors()
    steps = create_steps(dtype)
    with mock.patch.object(Launcher, "__call__", lambda *_: None):
        times = race(steps, rounds=101, burst=0.01)
    print(describe_hardware())
    header("Model", "ms", "Against the source")
    for name, seconds in times.items():
        row([name, seconds * 1e3, seconds / times["source"]])


if __name__ == "__main__":
    main()
