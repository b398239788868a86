"""Under VLLM_BATCH_INVARIANT=1, a token's result has the same bits in every batch, in training and in inference."""

import pytest
import torch

from mhc_transformers.kernels import Norm, Parameters, invariance, wrap_streams
from mhc_transformers.kernels.ops import import_launchers
from mhc_transformers.kernels.spec import PAPER, SINGLE_PASS

DEVICE = "cuda" if torch.cuda.is_available() else "cpu"


def run_connections(x, parameters, backend):
    """Only exact operations stand in for the sublayers."""
    streams, norm = wrap_streams(x, backend, "birkhoff"), Norm(None, 1e-6, 0.0, x.dtype)
    for _ in range(2):
        hidden_states, streams = streams.read(parameters, norm if backend == "triton" else None)
        streams = streams + hidden_states.roll(1, -1)
    return streams.collapse()


@pytest.mark.parametrize(
    "backend, variant, token_count", [("torch", PAPER, 1100), ("torch", SINGLE_PASS, 70), ("triton", PAPER, 70)]
)
def test_a_token_has_the_same_bits_in_every_batch(monkeypatch, backend, variant, token_count):
    torch.manual_seed(0)
    x, weight = torch.randn(token_count, 4, 256, device=DEVICE), torch.randn(24, 1024, device=DEVICE) / 32
    parameters = Parameters(weight.requires_grad_(), *torch.randn(27).to(x).split([24, 3]), "birkhoff", 3, variant)

    # The interpreter's `tl.dot` is NumPy's, whose result for a row depends on its position. `make ptx` runs PTX.
    index = 0 if backend == "triton" and import_launchers().INTERPRETED else 37

    def compute_results():
        trained = run_connections(x, parameters, backend)
        with torch.no_grad():
            served = [
                run_connections(x[start:end], parameters, backend)[index - start]
                for start, end in ((index, index + 1), (max(0, index - 14), 39), (0, 38))
            ]
        gradient = torch.autograd.grad(trained.sum(), weight)[0] if backend == "torch" else None
        return trained[index].detach(), served, gradient

    usual = compute_results()
    assert not all(torch.equal(usual[0], served) for served in usual[1])
    monkeypatch.setenv("VLLM_BATCH_INVARIANT", "1")
    monkeypatch.setattr(invariance, "read_environment_flag", invariance.read_environment_flag.__wrapped__)
    invariant = compute_results()
    assert all(torch.equal(invariant[0], served) for served in invariant[1])
    torch.testing.assert_close(invariant, usual, atol=2e-3, rtol=1e-4)
