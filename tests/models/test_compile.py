import pytest
import torch
from helpers import IDS, trained
from oracle import BACKENDS, DEVICE, needs_triton
from transformers import StaticCache


@pytest.mark.parametrize("backend", BACKENDS)
def test_whole_model_is_one_graph(backend):
    model, ids = trained(hc_backend=backend).to(DEVICE).train(), IDS.to(DEVICE)
    compiled = torch.compile(model, fullgraph=True, backend="aot_eager")
    found, expected = (m(ids, labels=ids, use_cache=False).loss for m in (compiled, model))
    grads = [torch.autograd.grad(loss, list(model.parameters())) for loss in (found, expected)]
    torch.testing.assert_close(*grads, atol=1e-5, rtol=1e-3)


@needs_triton
def test_layers_compiled_one_by_one():
    torch.compiler.reset()
    model, ids = trained(hc_backend="triton", num_hidden_layers=3).to(DEVICE), IDS[:1, :3].to(DEVICE)
    expected = model(ids, use_cache=False).logits
    for layer in model.model.layers:
        layer.compile(fullgraph=True, backend="eager")
    torch.testing.assert_close(model(ids, use_cache=False).logits, expected)


@pytest.mark.parametrize("backend", BACKENDS)
@torch.no_grad()
def test_decoding_on_a_static_cache_is_one_graph(backend):
    torch.compiler.reset()
    model, ids = trained(hc_backend=backend).to(DEVICE).eval(), IDS[:1, :4].to(DEVICE)
    model.config.hc_sinkhorn_iters = 2
    cache, compiled = (
        StaticCache(model.config, max_cache_len=8),
        torch.compile(model, fullgraph=True, backend="aot_eager"),
    )
    model(ids[:, :2], past_key_values=cache)
    found = [compiled(ids[:, 2:3], past_key_values=cache).logits]
    with torch.compiler.set_stance("fail_on_recompile"):
        found.append(compiled(ids[:, 3:], past_key_values=cache).logits)
    torch.testing.assert_close(torch.cat(found, 1), model(ids).logits[:, 2:], atol=1e-4, rtol=1e-4)
