"""The one-launch forward for few tokens without gradients, and the plans that a forward pass reuses."""

import copy

import pytest
import torch
from oracle import DEVICE, TOLERANCE, Stack, error, needs_triton

from mhc_transformers.kernels import decoding, ops
from mhc_transformers.kernels.spec import MAX_DECODE_TOKENS

pytestmark = [needs_triton, pytest.mark.usefixtures("poisoned")]


@torch.no_grad()
def assert_forward_matches_oracle(stack, x, run=None):
    expected = copy.deepcopy(stack).double().oracle(x.double())
    assert error((stack if run is None else run)(x), expected) < max(TOLERANCE[x.dtype], TOLERANCE[stack.y_dtype])


def create_streams(*shape, dtype=torch.float32):
    return torch.randn(*shape, device=DEVICE).to(dtype)


@pytest.mark.parametrize(
    "token_count, hidden_size, options",
    [
        (1, 200, {}),
        (17, 40, {"hc_sinkhorn_iters": 2}),
        (2, 200, {"hc_single_pass": True, "dtype": torch.bfloat16}),
        (2, 24, {"hc_single_pass": True, "norm": None, "hc_mixing": "sinkhorn", "hc_mult": 3}),
        (3, 24, {"hc_mixing": "identity", "norm": "gemma", "y_dtype": torch.bfloat16}),
        (1, 20, {"hc_mult": 8, "hc_sinkhorn_iters": 3, "dtype": torch.float16}),
    ],
)
def test_one_launch_matches_the_oracle(launches, token_count, hidden_size, options):
    stack = Stack(hidden_size, 5, hc_backend="triton", **options)
    x = create_streams(token_count, options.get("hc_mult", 4), hidden_size, dtype=options.get("dtype", torch.float32))
    assert_forward_matches_oracle(stack, x)
    assert launches[:5] == ["decode"] * 5 and set(launches[5:]) == {"project"}


def test_a_plan_is_reused_only_for_reads_like_its_own(monkeypatch):
    stack, plan_decode, plans = Stack(32, 9, hc_sinkhorn_iters=2, hc_backend="triton"), ops.plan_decode, []
    monkeypatch.setattr(ops, "plan_decode", lambda *args: plans.append(args) or plan_decode(*args))
    monkeypatch.setattr(decoding, "eager_states", {})
    for _ in range(2):
        assert_forward_matches_oracle(stack, create_streams(1, 4, 32))
    assert len(plans) == 3  # for 0, 1 and 2 pending writes
    stack.connections[3].hc_sinkhorn_iters = 1
    stack.norms[4], stack.norms[5] = None, torch.nn.LayerNorm(32, device=DEVICE)
    for parameter, change in [
        (stack.connections[6].weight, lambda t: t.T.contiguous().T),
        (stack.connections[7].bias, lambda t: torch.cat([t[:1], t])[1:]),
        (stack.connections[8].scale, torch.Tensor.double),
    ]:
        parameter.data = change(parameter.data)
    assert_forward_matches_oracle(stack, create_streams(1, 4, 32))


def test_more_tokens_than_the_limit_take_two_launches(launches):
    stack = Stack(16, 1, hc_sinkhorn_iters=1, hc_backend="triton")
    assert_forward_matches_oracle(stack, create_streams(MAX_DECODE_TOKENS + 1, 4, 16))
    assert launches == ["project", "read", "project"]


def test_a_compiled_graph_serves_token_counts_on_both_sides_of_the_limit(launches):
    torch.compiler.reset()
    stack = Stack(16, 1, hc_sinkhorn_iters=1, hc_backend="triton")
    compiled = torch.compile(stack, fullgraph=True, dynamic=True, backend="aot_eager")
    assert_forward_matches_oracle(stack, create_streams(MAX_DECODE_TOKENS + 1, 4, 16), compiled)
    with torch.compiler.set_stance("fail_on_recompile"):
        assert_forward_matches_oracle(stack, create_streams(3, 4, 16), compiled)
    assert launches == ["project", "read", "project", "decode", "project"]


@pytest.mark.gpu
@pytest.mark.parametrize("hidden_size, single_pass", [(4096, False), (7168, True)])
@torch.no_grad()
def test_graphs_that_replay_side_by_side_repeat_bit_for_bit(hidden_size, single_pass):
    stack = Stack(hidden_size, 8, dtype=torch.bfloat16, hc_backend="triton", hc_single_pass=single_pass)
    replays = []
    for token_count in (1, 33, MAX_DECODE_TOKENS):
        x, graph = create_streams(token_count, 4, hidden_size, dtype=torch.bfloat16), torch.cuda.CUDAGraph()
        assert_forward_matches_oracle(stack, x)
        expected, mismatch_count = stack(x), torch.zeros((), dtype=torch.long, device=DEVICE)
        with torch.cuda.graph(graph):
            mismatch_count += (stack(x) != expected).sum()
        replays.append((graph, torch.cuda.Stream(), mismatch_count, x, expected))
    torch.cuda.synchronize()
    for _ in range(1000):
        for graph, stream, *_ in replays:
            with torch.cuda.stream(stream):
                graph.replay()
    torch.cuda.synchronize()
    assert [replay[2].item() for replay in replays] == [0, 0, 0]
