"""Both backends against the float64 oracle, in values and in every gradient. Runs on a GPU when there is one."""

import random

import pytest
import torch
from oracle import BACKENDS, DEVICE, Stack, assert_matches_oracle, error, gradients, random_connection
from transformers import DeepseekV4Config
from transformers.models.deepseek_v4.modeling_deepseek_v4 import DeepseekV4HyperConnection

from mhc_transformers import collapse_streams

pytestmark = [pytest.mark.parametrize("backend", BACKENDS), pytest.mark.usefixtures("poisoned")]


def streams(*shape, dtype=torch.float32):
    return torch.randn(*shape, device=DEVICE).to(dtype)


@pytest.mark.parametrize("mixing", ["birkhoff", "sinkhorn", "identity"])
@pytest.mark.parametrize("depth", [1, 4])
def test_mixing(backend, mixing, depth):
    assert_matches_oracle(Stack(40, depth, hc_mixing=mixing, hc_backend=backend), streams(2, 5, 4, 40))


@pytest.mark.parametrize(
    "dtype, y_dtype",
    [(torch.bfloat16, None), (torch.float16, None), (torch.float32, torch.bfloat16), (torch.float32, torch.float16)]
    + [(torch.bfloat16, torch.float32)],
)
def test_dtypes(backend, dtype, y_dtype):
    stack = Stack(64, dtype=dtype, y_dtype=y_dtype, hc_backend=backend)
    assert_matches_oracle(stack, streams(13, 4, 64, dtype=dtype))


@pytest.mark.parametrize(
    "depth, options",
    [(1, {}), (4, {}), (2, {"hc_mixing": "sinkhorn", "norm": None}), (3, {"hc_mixing": "identity", "norm": "gemma"})]
    + [(2, {"hc_mult": 3, "hc_sinkhorn_iters": 3}), (3, {"dtype": torch.bfloat16}), (2, {"y_dtype": torch.bfloat16})],
)
def test_single_pass(backend, depth, options):
    stack = Stack(200, depth, hc_single_pass=True, hc_backend=backend, **options)
    assert_matches_oracle(stack, streams(19, options.get("hc_mult", 4), 200, dtype=options.get("dtype", torch.float32)))


def test_single_pass_streams_carried_as_a_tensor(backend):
    stack = Stack(16, 3, hc_single_pass=True, hc_backend=backend)
    stack.connections[1].register_forward_pre_hook(lambda _, args: (args[0].carried(), *args[1:]))
    assert_matches_oracle(stack, streams(3, 4, 16))


@pytest.mark.parametrize("norm", ["gemma", "layer", None])
def test_norms(backend, norm):
    assert_matches_oracle(Stack(24, norm=norm, hc_backend=backend), streams(7, 4, 24))


@pytest.mark.parametrize("n", [2, 3, 5, 6, 7, 8])
def test_stream_counts(backend, n):
    assert_matches_oracle(Stack(20, hc_mult=n, hc_sinkhorn_iters=5, hc_backend=backend), streams(3, n, 20))


@pytest.mark.parametrize("seed", range(3))
def test_ragged_sizes(backend, seed):
    draw = random.Random(seed)
    tokens, channels, iters = draw.randint(1, 40), draw.randint(3, 300), draw.choice([1, 2, 7])
    stack = Stack(channels, hc_sinkhorn_iters=iters, hc_backend=backend)
    assert_matches_oracle(stack, streams(tokens, 4, channels))


def test_hidden_size_that_splits_a_threads_channels(backend):
    """Compiled for it, several threads hold copies of one sum, which differ in their last bits."""
    assert_matches_oracle(Stack(3, 1, hc_mult=3, hc_backend=backend), streams(100, 3, 3))


@pytest.mark.parametrize("tokens", [1, 127, 300])
def test_token_counts_on_either_side_of_a_tile(backend, tokens):
    assert_matches_oracle(Stack(16, 2, hc_backend=backend), streams(tokens, 4, 16))


@pytest.mark.parametrize("mixing", ["birkhoff", "identity"])
def test_pytorch_backend_past_its_numpy_path(backend, mixing, monkeypatch):
    monkeypatch.setattr("mhc_transformers.kernels.gradients.NUMPY_LIMIT", 0)
    assert_matches_oracle(Stack(16, 2, hc_mixing=mixing, hc_backend=backend), streams(5, 4, 16))


def test_no_tokens(backend):
    stack, x = Stack(16, hc_backend=backend), streams(0, 4, 16).requires_grad_()
    stack(x).sum().backward()
    assert x.grad.shape == x.shape
    assert all(p.grad.eq(0).all() for p in stack.parameters())


@pytest.mark.parametrize("mixing", ["birkhoff", "sinkhorn"])
def test_large_logits(backend, mixing):
    stack = Stack(32, 2, spread=12, hc_mixing=mixing, hc_backend=backend)
    assert_matches_oracle(stack, streams(9, 4, 32), tolerance=3e-4)


@pytest.mark.parametrize(
    "view",
    [
        lambda: streams(2, 6, 4, 48)[:, ::2, :, 3:27],
        lambda: streams(3, 2, 24, 4).permute(1, 0, 3, 2),
        lambda: streams(4, 2, 3, 24).permute(1, 2, 0, 3),
        lambda: streams(2, 3, 1, 24).expand(2, 3, 4, 24),
    ],
    ids=["sliced", "channels-strided", "streams-first", "broadcast"],
)
def test_views(backend, view):
    assert_matches_oracle(Stack(24, hc_backend=backend), view(), dout=view())


def test_collapse(backend):
    stack, x = Stack(24, 1, hc_backend=backend), streams(3, 4, 24)

    def run(x, collapse):
        h, opened = stack.connections[0](x, stack.norms[0])
        return collapse(opened + h)

    found = gradients(lambda x: run(x, collapse_streams), stack, x, x[:, 0])
    torch.testing.assert_close(found, gradients(lambda x: run(x, lambda s: s.tensor().mean(-2)), stack, x, x[:, 0]))


def test_all_zero_token(backend):
    x = streams(3, 4, 16)
    x[1] = 0
    assert_matches_oracle(Stack(16, 2, hc_backend=backend), x)


def test_autocast_leaves_the_connection_in_float32(backend):
    stack, x = Stack(32, hc_backend=backend), streams(5, 4, 32)
    with torch.autocast(DEVICE, torch.bfloat16):
        assert_matches_oracle(stack, x)


def test_no_grad_path_is_the_training_path(backend, monkeypatch):
    """Above the token limit of the decoding kernel, which sums in another order."""
    monkeypatch.setattr("mhc_transformers.kernels.decoding.MAX_DECODE_TOKENS", 5)
    stack, x = Stack(48, 4, dtype=torch.bfloat16, hc_backend=backend), streams(6, 4, 48, dtype=torch.bfloat16)
    with torch.no_grad():
        plain = stack(x)
    with torch.inference_mode():
        inferred = stack(x)
    assert torch.equal(stack(x), plain) and torch.equal(plain, inferred)


def test_streams_used_twice(backend):
    """Branching must not expose either backend's private gradient convention."""
    stack = Stack(16, 2, norm=None, hc_backend=backend)

    def branching(x):
        h, opened = stack.connections[0](x)
        y = h.roll(1, -1).sin()
        left, right = opened + y, y + opened
        outputs = []
        for branch in (left, left, right):
            h, branch = stack.connections[1](branch)
            outputs.append((branch + h.roll(1, -1).sin()).tensor())
        return sum(outputs) / 3 + left.tensor() - right.tensor()

    assert_matches_oracle(stack, streams(3, 4, 16), run=branching)


def test_gradient_of_the_caller_is_left_alone(backend):
    for mixing in ("identity", "birkhoff"):
        x, dout = streams(3, 4, 16).requires_grad_(), streams(3, 4, 16)
        kept = dout.clone()
        Stack(16, 1, hc_mixing=mixing, hc_backend=backend)(x).backward(dout)
        assert torch.equal(dout, kept)


@pytest.mark.parametrize("mixing", ["identity", "birkhoff"])
def test_no_backward_writes_into_a_gradient_that_it_was_handed(backend, mixing):
    """Pipeline schedules that split the backward keep each node's gradients, and hand them over a second time."""
    out, handed = Stack(16, 2, hc_mixing=mixing, hc_backend=backend)(streams(3, 4, 16).requires_grad_()), []
    nodes = [out.grad_fn]
    for node in nodes:
        node.register_prehook(lambda grads: handed.extend((g, g.clone()) for g in grads if g is not None))
        nodes.extend(dict.fromkeys(child for child, _ in node.next_functions if child and child not in nodes))
    torch.autograd.grad(out, [node.variable for node in nodes if hasattr(node, "variable")], torch.randn_like(out))
    assert len(handed) > 10 and all(torch.equal(*pair) for pair in handed)


def test_tensors_off_the_sixteen_byte_grid(backend):
    """Flat buffers, such as FSDP's, give views at any offset. An aligned build must not be reused for them."""
    stack, x = Stack(32, 1, hc_backend=backend), streams(3, 4, 32)
    assert_matches_oracle(stack, x)
    for t in (x, *stack.parameters()):
        t.data = torch.cat([t.new_zeros(1), t.detach().flatten()])[1:].view_as(t)
    assert_matches_oracle(stack, x)


def test_sinkhorn_matches_deepseek_v4(backend):
    hc, x, y = random_connection(32, hc_mixing="sinkhorn", hc_backend=backend), streams(2, 3, 4, 32), streams(2, 3, 32)
    theirs = DeepseekV4HyperConnection(DeepseekV4Config(hidden_size=32, hc_mult=4, rms_norm_eps=1e-6)).to(DEVICE)
    theirs.load_state_dict({"fn": hc.weight, "base": hc.bias, "scale": hc.scale})
    post, comb, collapsed = theirs(x)
    h, opened = hc(x)
    assert error(h, collapsed.double()) < 2e-5
    assert error((opened + y).tensor(), (post[..., None] * y[..., None, :] + comb.mT @ x).double()) < 2e-5


def applied_res(hc):
    """The matrix that a write really applies, read off one-hot streams."""
    x = torch.eye(hc.hc_mult, device=DEVICE)[None].requires_grad_()
    h, opened = hc(x)
    res = (opened + torch.zeros_like(h)).tensor()
    grads = torch.autograd.grad((res.square().sum(), h.sum()), [x, *hc.parameters()])
    assert all(g.isfinite().all() for g in grads)
    return res[0].detach()


@pytest.mark.parametrize("n", [3, 4])
@pytest.mark.parametrize("spread", [1, 30, 1e4, 1e30, 3.4e38])
def test_birkhoff_is_doubly_stochastic_for_any_finite_logits(backend, n, spread):
    hc = random_connection(n, hc_mult=n, hc_backend=backend)
    signs = torch.ones(n, n)
    signs[:, 0] = -1  # a whole row of res far below the rest
    for logits in (torch.rand(n, n) * 2 - 1, signs, signs.T):
        hc.bias.data[2 * n :] = logits.flatten() * spread
        res = applied_res(hc)
        assert res.min() > -2e-7
        assert (res.sum(0) - 1).abs().max() < 1e-6 and (res.sum(1) - 1).abs().max() < 1e-6


def test_stored_logit_is_the_flow_from_its_row_to_its_column(backend):
    hc = random_connection(4, hc_backend=backend)
    cycle = torch.eye(4).roll(1, 1)  # [j, j + 1]: stream j flows to stream j + 1
    hc.bias.data[8:] = 40 * cycle.flatten()
    torch.testing.assert_close(applied_res(hc).cpu(), cycle.T)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
@pytest.mark.parametrize("n", [3, 4])
def test_new_connection_is_the_plain_residual_bit_for_bit(backend, dtype, n):
    hc = random_connection(64, hc_mult=n, hc_backend=backend)
    hc.reset_parameters()
    x, y = 50 * streams(9, 64, dtype=dtype), streams(9, 64, dtype=dtype)
    h, opened = hc(x[:, None].expand(9, n, 64))
    assert torch.equal(h, x)
    assert torch.equal((opened + y).tensor(), (x + y)[:, None].expand(9, n, 64))
