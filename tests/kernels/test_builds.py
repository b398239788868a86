"""Choosing a build by what fits, on compiled kernels. Each test takes its own process, without the interpreter."""

import pytest
from helpers import ROOT, python
from oracle import needs_triton

pytestmark = [needs_triton, pytest.mark.slow]
START = """
import oracle, torch
from tools import ptxrun
from tools.ptxrun import mhc
gpu = ptxrun.install("sm_89")
mhc.admit_cpu_tensors()
def check(backend):
    stack = oracle.Stack(64, 1, dtype=torch.bfloat16, hc_sinkhorn_iters=2, hc_backend=backend)
    oracle.assert_matches_oracle(stack, torch.randn(19, 4, 64).bfloat16())
"""


def run(code, **environment):
    places = {"PYTHONPATH": f"{ROOT}:{ROOT / 'tests'}", "CUDA_VISIBLE_DEVICES": ""}
    return python("-c", START + code, TRITON_INTERPRET=None, check=False, **places, **environment)


def test_only_a_first_compile_says_so(tmp_path):
    first, second = (run("check('triton')", TRITON_CACHE_DIR=str(tmp_path)) for _ in range(2))
    assert (first.returncode, first.stderr.count("Compiling the connections'")) == (0, 1), first.stderr
    assert (second.returncode, second.stderr.count("Compiling the connections'")) == (0, 0)


def test_less_shared_memory_gets_a_smaller_tile():
    limit = "gpu.device = gpu.device._replace(shared=20 << 10)"
    done = run(f"{limit}; check('triton'); print(max(launch.shared for launch in gpu.launches))")
    assert done.returncode == 0 and 0 < int(done.stdout) <= 20 << 10, done.stderr


@pytest.mark.parametrize(
    "fault, cause",
    [
        ("gpu.device = gpu.device._replace(shared=64)", "No tile of project_kernel fits"),
        ("gpu.rewrite = lambda ptx: ptx.replace('ex2.approx', 'neg')", "disagree with the PyTorch reference"),
    ],
)
def test_auto_survives_what_triton_raises_for(fault, cause):
    done = run(f"{fault}; check('auto'); print('survived'); check('triton')")
    assert done.stdout == "survived\n" and done.stderr.count("mHC runs PyTorch") == 1, done.stderr
    assert cause in done.stderr.splitlines()[-1]
