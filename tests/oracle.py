"""The paper's equations in float64, written independently of the package, and a driver that compares with them."""

import copy
from importlib.util import find_spec

import pytest
import torch
from transformers.models.gemma.modeling_gemma import GemmaRMSNorm
from transformers.models.llama.modeling_llama import LlamaRMSNorm

from mhc_transformers.connections.mhc.connection import HyperConnection, collapse_streams

DEVICE = "cuda" if torch.cuda.is_available() else "cpu"
needs_triton = pytest.mark.skipif(find_spec("triton") is None, reason="Triton is not installed")
BACKENDS = ["torch", pytest.param("triton", marks=needs_triton)]
NORMS = {"llama": LlamaRMSNorm, "gemma": GemmaRMSNorm, "layer": torch.nn.LayerNorm, None: None}
TOLERANCE = {torch.float32: 3e-5, torch.float16: 4e-3, torch.bfloat16: 3e-2}


def coefficients(x, hc):
    n, flat = hc.hc_mult, x.flatten(-2)
    z = flat @ hc.weight.T / (flat.square().mean(-1, keepdim=True) + 1e-6).sqrt()
    pre = hc.scale[0] * z[..., :n] + hc.bias[:n]
    post = hc.scale[1] * z[..., n : 2 * n] + hc.bias[n : 2 * n]
    if hc.hc_mixing == "identity":
        return pre.sigmoid(), 2 * post.sigmoid(), torch.eye(n).to(x)
    res = (hc.scale[2] * z[..., 2 * n :] + hc.bias[2 * n :]).unflatten(-1, (n, n)).mT
    if hc.hc_mixing == "unconstrained":
        return pre, post, res
    for _ in range(hc.hc_sinkhorn_iters):
        res = res.log_softmax(-2).log_softmax(-1)
    res = res.exp()
    if hc.hc_mixing == "birkhoff":
        c = res.sum(-2, keepdim=True)
        k = c.amax(-1, keepdim=True)
        res = res / k + (1 - c / k) / n
    return pre.sigmoid(), 2 * post.sigmoid(), res


def normalise(u, norm):
    if norm is None or isinstance(norm, torch.nn.LayerNorm):
        return u if norm is None else norm(u)
    return u / (u.square().mean(-1, keepdim=True) + 1e-6).sqrt() * (norm.weight + isinstance(norm, GemmaRMSNorm))


def random_connection(channels, index=0, spread=1.0, **settings):
    hc = HyperConnection(channels, index, **settings)
    with torch.no_grad():
        hc.weight.normal_(std=hc.weight.shape[1] ** -0.5)
        hc.bias.normal_(std=spread)
        hc.scale.copy_(torch.tensor([0.7, -0.5, 0.9]))
    return hc.to(DEVICE)


class Stack(torch.nn.Module):
    """Sublayers with random connections around small non-linear blocks."""

    def __init__(self, channels, depth=3, norm="llama", dtype=torch.float32, y_dtype=None, **settings):
        super().__init__()
        self.connections = torch.nn.ModuleList(random_connection(channels, k, **settings) for k in range(depth))
        self.norms = torch.nn.ModuleList(NORMS[norm](channels) if norm else None for _ in range(depth))
        for weight in self.norms.parameters():
            weight.data.normal_(1, 0.3)
        self.norms.to(DEVICE, dtype)
        self.y_dtype, self.single_pass = y_dtype or dtype, settings.get("hc_single_pass", False)

    def forward(self, streams):
        for hc, norm in zip(self.connections, self.norms, strict=True):
            h, streams = hc(streams, norm)
            streams = streams + h.roll(1, -1).sin().to(self.y_dtype)
        return streams.tensor() + collapse_streams(streams)[..., None, :] if self.single_pass else streams.tensor()

    def oracle(self, x):
        """A single pass's result includes its closing read."""
        earlier = torch.eye(x.shape[-2]).to(x)[0]
        for hc, norm in zip(self.connections, self.norms, strict=True):
            pre, post, res = coefficients(x, hc)
            y = normalise(((earlier if self.single_pass else pre)[..., None] * x).sum(-2), norm).roll(1, -1).sin()
            x, earlier = res @ x + post[..., None] * y[..., None, :], pre
        return x + (earlier[..., None] * x).sum(-2, keepdim=True) if self.single_pass else x


def error(found, expected):
    return ((found.double() - expected).norm() / expected.norm().clamp_min(1e-30)).item()


def gradients(run, module, x, dout):
    x = x.detach().requires_grad_()
    out = run(x)
    names, parameters = zip(*module.named_parameters(), strict=True)
    grads = torch.autograd.grad(out, [x, *parameters], dout.to(out.dtype) if dout.dtype != out.dtype else dout)
    return dict(zip(["out", "x", *names], [out, *grads], strict=True))


def assert_matches_oracle(stack, x, dout=None, tolerance=None, run=None):
    dout = torch.randn_like(x) if dout is None else dout
    wide = copy.deepcopy(stack).double()
    expected = gradients(wide.oracle, wide, x.double(), dout)
    found = gradients(stack if run is None else run, stack, x, dout)
    assert found["out"].dtype == x.dtype
    tolerance = tolerance or max(TOLERANCE[x.dtype], TOLERANCE[stack.y_dtype])
    errors = {name: error(found[name], expected[name]) for name in expected}
    # Each of the three dscale is one sum of many terms of either sign, so it carries more rounding.
    assert all(e < tolerance * (4 if "scale" in name else 1) for name, e in errors.items()), errors
