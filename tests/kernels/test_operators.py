"""The Triton path as PyTorch operators, and what only a GPU can show."""

import pytest
import torch
from oracle import BACKENDS, DEVICE, Stack, assert_matches_oracle, error, gradients, needs_triton, random_connection

from mhc_transformers.kernels import backends, ops
from mhc_transformers.kernels.spec import PAPER


def randn(*shape, dtype=torch.bfloat16):
    return torch.randn(*shape, device=DEVICE, dtype=dtype)


@needs_triton
@pytest.mark.parametrize("pending", [0, 2])
def test_triton_custom_ops(pending):
    x, parameters = randn(3, 4, 64), [*(p.detach() for p in random_connection(64).parameters()), randn(64)]
    writes = [t for _ in range(pending) for t in (randn(3, 64), torch.rand(3, 16, device=DEVICE))]
    settings = ("birkhoff", 20, PAPER, 1e-6, 0.0)
    _, coefs, *kept = ops.read(x, writes, *parameters, *settings, x.dtype)
    grads = [randn(4, 3, 64).transpose(0, 1), randn(64, 3).T, randn(16, 3, dtype=coefs.dtype).T]
    calls = {
        "read": (x, writes, *parameters, *settings, x.dtype),
        "read_backward": (x, writes, *parameters, [coefs, *kept], grads, *settings),
    }
    calls["decode"] = (torch.zeros(256, dtype=torch.int32, device=DEVICE), *calls["read"])
    if pending:
        calls |= {
            "store": (x, writes, "birkhoff", PAPER, False),
            "store_backward": (x, writes, grads[0], "birkhoff", PAPER, False),
        }
    for name, args in calls.items():
        report = torch.library.opcheck(
            getattr(torch.ops.mhc, name), args, test_utils=("test_schema", "test_faketensor")
        )
        assert set(report.values()) == {"SUCCESS"}


@pytest.mark.slow
@pytest.mark.parametrize("backend", BACKENDS)
def test_compiled_with_large_logits(backend):
    stack = Stack(32, 3, spread=12, hc_sinkhorn_iters=3 if backend == "torch" else 20, hc_backend=backend)
    run = torch.compile(stack, fullgraph=True, dynamic=True)
    for tokens in (9, 5):
        assert_matches_oracle(stack, randn(tokens, 4, 32, dtype=torch.float32), tolerance=3e-4, run=run)


@pytest.mark.parametrize("backend", BACKENDS)
def test_runs_repeat_bit_for_bit(backend):
    tokens, channels = (19, 64) if DEVICE == "cpu" else (4099, 2048)
    stack, x, dout = (
        Stack(channels, dtype=torch.bfloat16, hc_backend=backend),
        randn(tokens, 4, channels),
        randn(tokens, 4, channels),
    )
    torch.testing.assert_close(gradients(stack, stack, x, dout), gradients(stack, stack, x, dout), atol=0, rtol=0)


@pytest.mark.gpu
@pytest.mark.parametrize("channels, single_pass", [(2048, False), (4096, True)])
def test_a_thousand_runs_repeat_bit_for_bit(channels, single_pass):
    """A race in a pipelined loop would show only now and then."""
    stack = Stack(channels, dtype=torch.bfloat16, hc_backend="triton", hc_single_pass=single_pass)
    x, dout, mismatch_count = randn(4099, 4, channels), randn(4099, 4, channels), 0
    expected = gradients(stack, stack, x, dout)
    for _ in range(1000):
        mismatch_count += sum((t != expected[name]).sum() for name, t in gradients(stack, stack, x, dout).items())
    assert mismatch_count == 0


@needs_triton
def test_the_triton_backend_runs_the_kernels_and_the_norm(monkeypatch, launches):
    stack = Stack(64, dtype=torch.bfloat16, hc_backend="triton")
    monkeypatch.setattr(type(stack.norms[0]), "__call__", None)
    with torch.no_grad():
        stack(randn(1, 4, 64))
    assert launches == ["decode"] * 3 + ["project"]
    launches.clear()
    stack(randn(1, 4, 64))
    assert launches == ["project", "read"] * 3 + ["project"]


@pytest.mark.parametrize(
    "settings, cause", [({"hc_mult": 9}, "at most 8"), ({"hc_mixing": "unconstrained"}, "no kernels")]
)
@needs_triton
def test_what_the_kernels_leave_to_pytorch(settings, cause):
    x = randn(3, settings.get("hc_mult", 4), 16, dtype=torch.float32)
    assert_matches_oracle(Stack(16, 2, **settings), x)
    with pytest.raises(RuntimeError, match=cause):
        Stack(16, hc_backend="triton", **settings)(x)


def test_without_triton_asking_for_it_raises(monkeypatch):
    monkeypatch.setattr(backends, "HAS_TRITON", False)
    with pytest.raises(RuntimeError, match="not installed"):
        Stack(16, hc_backend="triton")(randn(3, 4, 16))


@pytest.mark.gpu
@pytest.mark.parametrize("channels", [2048, 7168])
def test_triton_at_real_sizes(channels):
    assert_matches_oracle(Stack(channels, dtype=torch.bfloat16, hc_backend="triton"), randn(1031, 4, channels))


@pytest.mark.gpu
def test_triton_in_a_cuda_graph():
    stack, x, dout = Stack(64, dtype=torch.bfloat16, hc_backend="triton"), randn(13, 4, 64), randn(13, 4, 64)
    side, graph = torch.cuda.Stream(), torch.cuda.CUDAGraph()
    side.wait_stream(torch.cuda.current_stream())
    with torch.cuda.stream(side):
        gradients(stack, stack, x, dout)
    with torch.cuda.graph(graph, stream=side):
        captured = gradients(stack, stack, x, dout)
    x.normal_()
    graph.replay()
    torch.testing.assert_close(captured, gradients(stack, stack, x, dout), atol=0, rtol=0)


@pytest.mark.gpu
@pytest.mark.large
def test_triton_past_two_to_the_31_elements():
    stack, tokens = Stack(2048, 1, dtype=torch.bfloat16, hc_backend="triton"), 2**31 // 8192 + 64
    x = randn(tokens, 4, 2048)
    whole, tail = gradients(stack, stack, x, x), gradients(stack, stack, x[-32:], x[-32:])
    assert all(error(whole[name][-32:], tail[name].double()) < 1e-2 for name in ("out", "x"))
