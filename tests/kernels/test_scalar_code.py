"""The PyTorch backend's generated code for one token on a CPU."""

import copy

import pytest
import torch
from oracle import Stack, error

from mhc_transformers.kernels import gradients
from mhc_transformers.kernels.spec import MIXINGS, Variant, logit_count


@pytest.mark.parametrize("mixing", MIXINGS)
@pytest.mark.parametrize("n, variant", [(4, Variant()), (3, Variant(eps=1e-3, magnitude=1.5, post_eps=1e-2))])
@pytest.mark.parametrize("spread", [1, 30])
@torch.no_grad()
def test_one_token_gets_the_coefficients_of_the_array_code(mixing, n, variant, spread):
    size = logit_count(n, mixing)
    inputs = [torch.randn(*shape, dtype=torch.float64) for shape in ((1, n, 8), (size, n * 8), (size,), (3,))]
    inputs[2] *= spread
    found, expected = (
        read(*inputs, None, (mixing, 20, variant)) for read in (gradients.read_one_token, gradients.read)
    )
    assert found[4] is None
    torch.testing.assert_close(found[:4], expected[:4], atol=1e-12, rtol=1e-9)


@pytest.mark.parametrize("value", [-1e4, 3e38, float("inf"), float("nan")])
@pytest.mark.parametrize("index", [0, 9])
@torch.no_grad()
def test_extreme_logits_give_what_the_array_code_gives(value, index):
    inputs = [
        torch.randn(1, 4, 8),
        torch.randn(24, 32),
        torch.randn(24),
        torch.randn(3),
        None,
        ("birkhoff", 20, Variant()),
    ]
    inputs[2][index] = value
    torch.testing.assert_close(gradients.read_one_token(*inputs)[:4], gradients.read(*inputs)[:4], equal_nan=True)


@pytest.mark.parametrize("options", [{}, {"hc_single_pass": True}, {"hc_mult": 8}])
@torch.no_grad()
def test_a_stack_matches_the_oracle_on_one_token(options):
    stack, x = Stack(24, hc_backend="torch", **options).cpu(), torch.randn(1, options.get("hc_mult", 4), 24)
    assert error(stack(x), copy.deepcopy(stack).double().oracle(x.double())) < 3e-5
