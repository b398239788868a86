"""What "auto" and "triton" do with kernels that don't build, or don't agree with the reference."""

import pytest
import torch
from oracle import DEVICE, Stack, assert_matches_oracle, needs_triton

from mhc_transformers.kernels import backends, decoding, ops, self_check

pytestmark = needs_triton


@pytest.fixture(autouse=True)
def as_on_a_gpu(monkeypatch, caplog):
    monkeypatch.setattr(backends, "GPUS", {DEVICE})
    monkeypatch.setattr(self_check, "is_compiled", lambda: True)
    monkeypatch.setattr(self_check, "verdicts", {})
    monkeypatch.setattr(decoding, "eager_states", {})
    monkeypatch.setattr(self_check, "_reported", set())


def complaints(caplog):
    return [message for message in caplog.messages if "runs PyTorch" in message]


def stack(depth=3, **settings):
    return Stack(16, depth, hc_sinkhorn_iters=2, **settings)


def streams(dtype=torch.float32):
    return torch.randn(5, 4, 16, device=DEVICE, dtype=dtype)


def sabotage(monkeypatch, name, fault, pending=None):
    """After the launcher `name` has run with `pending` writes, or with any, `fault` gets its arguments and result."""
    original = getattr(ops.import_launchers(), name)

    def launcher(spec, x, writes, *rest):
        result = original(spec, x, writes, *rest)
        if pending in (None, len(writes) // 2):
            fault(rest, result)
        return result

    monkeypatch.setattr(ops.import_launchers(), name, launcher)


def no_compiler(*_):
    raise RuntimeError("Failed to find C compiler")


FAULTS = {
    "no build": ("read", no_compiler, "Failed to find C compiler"),
    "wrong read": ("read", lambda rest, _: rest[-1][0].mul_(1.1), "the read is off"),
    "wrong coefficients": ("read", lambda rest, _: rest[-1][1].mul_(1.1), "the next streams is off"),
    "NaN gradient": ("read_backward", lambda _, grads: grads["weight"].fill_(torch.nan), "gradient of weight"),
}


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_sound_kernels_are_checked_once_and_used(caplog, launches, dtype):
    model, x = stack(dtype=dtype), streams(dtype)
    states = torch.get_rng_state(), torch.get_device_module(DEVICE).get_rng_state() if DEVICE != "cpu" else None
    with torch.autocast(DEVICE, torch.bfloat16):
        model(x)
    assert torch.equal(torch.get_rng_state(), states[0])
    assert DEVICE == "cpu" or torch.equal(torch.cuda.get_rng_state(), states[1])
    assert launches == ["project", "read"] * 3 + ["project"] and not complaints(caplog)
    assert list(self_check.verdicts.values()) == [None] * 4
    model(x[:2])
    assert len(self_check.verdicts) == 4


@pytest.mark.parametrize("fault", FAULTS)
def test_auto_falls_back_and_says_why_once(monkeypatch, caplog, fault):
    *damage, cause = FAULTS[fault]
    sabotage(monkeypatch, *damage)
    for _ in range(2):
        assert_matches_oracle(stack(), streams())
    (message,) = complaints(caplog)
    assert cause in message
    with pytest.raises(RuntimeError, match=cause):
        stack(hc_backend="triton")(streams())


@pytest.mark.parametrize("name, pending", [("read_backward", 1), ("read_backward", 2), ("streams_backward", 1)])
@pytest.mark.parametrize("mixing", ["birkhoff", "identity"])
def test_pytorch_takes_over_in_the_middle_of_a_stack(monkeypatch, caplog, launches, name, pending, mixing):
    sabotage(monkeypatch, name, no_compiler, pending)
    assert_matches_oracle(stack(1 if name == "streams_backward" else 4, hc_mixing=mixing), streams())
    assert "read_backward" in launches and len(complaints(caplog)) == 1


def test_running_out_of_memory_is_no_verdict(monkeypatch):
    def full(*_):
        raise torch.OutOfMemoryError

    sabotage(monkeypatch, "read", full)
    with pytest.raises(torch.OutOfMemoryError):
        stack()(streams())
    assert not self_check.verdicts


@pytest.mark.parametrize("pending", [None, 1], ids=["sound", "broken"])
def test_the_first_call_may_be_compiled(monkeypatch, caplog, pending):
    if pending:
        sabotage(monkeypatch, "read", no_compiler, pending)
    torch.compiler.reset()
    model = stack(2)
    assert_matches_oracle(model, streams(), run=torch.compile(model, fullgraph=True, backend="aot_eager"))
    assert self_check.verdicts and len(complaints(caplog)) == bool(pending)


@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode])
def test_the_first_call_may_be_for_inference(launches, mode):
    model = stack(1)
    with mode():
        model(streams())
    assert launches == ["decode", "project"]


@pytest.mark.gpu
def test_the_first_call_may_be_captured(caplog):
    model, x, graph = stack(), streams(), torch.cuda.CUDAGraph()
    with torch.no_grad():
        stack(hc_backend="torch")(x)  # cuBLAS can't start during a capture
        with torch.cuda.graph(graph):
            captured = model(x)
        graph.replay()
        torch.testing.assert_close(captured, model(x), atol=1e-4, rtol=1e-4)
    assert "CUDA graph" in complaints(caplog)[0]


def test_unaligned_tensors_run_the_builds_that_were_checked(monkeypatch):
    from mhc_transformers.kernels.fused import builds

    monkeypatch.setattr(builds, "builds", {})
    model, x = stack(hc_backend="triton"), streams().requires_grad_()

    def compute_outputs():
        with torch.no_grad():
            decoded = model(x)
        return [decoded, *torch.autograd.grad(model(x).square().sum(), [x, *model.parameters()], allow_unused=True)]

    expected, checked_keys = compute_outputs(), set(builds.builds)
    for parameter in (x, *model.parameters()):
        parameter.data = torch.cat([parameter.new_zeros(1), parameter.data.flatten()])[1:].view_as(parameter)
    torch.testing.assert_close(compute_outputs(), expected, atol=0, rtol=0)
    assert set(builds.builds) == checked_keys


def test_on_rocm_a_build_is_not_reused_past_2_gib(monkeypatch):
    from mhc_transformers.kernels.fused.builds import signature

    small, large = (torch.empty(size, dtype=torch.uint8, device="meta")[:8] for size in (2**31 - 1, 2**31))
    assert (signature((small,)) == signature((large,))) == (not torch.version.hip)
    monkeypatch.setattr(torch.version, "hip", "7.0")
    assert signature((small,)) != signature((large,))
