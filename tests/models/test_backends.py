"""Whole models on each backend. Runs on a GPU when there is one."""

from functools import partial

import helpers
import pytest
import torch
from helpers import logits, losses, make_trainer, source, trained
from oracle import BACKENDS, DEVICE, needs_triton
from torch.utils.checkpoint import create_selective_checkpoint_contexts

from mhc_transformers import convert

IDS = helpers.IDS.to(DEVICE)


@pytest.mark.parametrize("backend", BACKENDS)
def test_hidden_states_have_one_rank(backend):
    plain = source().to(DEVICE)
    model = convert(plain, hc_backend=backend)
    expected = plain(IDS, output_hidden_states=True).hidden_states
    torch.testing.assert_close(model(IDS, output_hidden_states=True).hidden_states, expected)
    torch.testing.assert_close(model.model(IDS, output_hidden_states=True, return_dict=False)[-1], expected)
    model.config.output_hidden_states = True
    torch.testing.assert_close(model(IDS).hidden_states, expected)


@pytest.mark.parametrize("backend", BACKENDS)
def test_hooks_see_tensors_and_can_change_them(backend):
    model, seen = trained(hc_backend=backend).to(DEVICE), []
    expected, first = logits(model), model.model.layers[0]
    first.register_forward_hook(lambda module, args, out: seen.append((args[0].shape, out.shape)))
    first.input_layernorm.register_forward_hook(lambda module, args, out: seen.append(out.shape))
    torch.testing.assert_close(logits(model), expected)
    assert seen == [(2, 9, 32), ((2, 9, 32), (2, 9, 4, 32))]
    first.register_forward_hook(lambda module, args, out: out + 1)
    assert not torch.allclose(logits(model), expected)


@pytest.mark.parametrize("backend", BACKENDS)
@pytest.mark.parametrize("reentrant", [False, True])
def test_gradient_checkpointing_gives_the_same_gradients(backend, reentrant):
    plain, checkpointed = (trained(hc_backend=backend, num_hidden_layers=5).to(DEVICE).train() for _ in range(2))
    checkpointed.gradient_checkpointing_enable({"use_reentrant": reentrant})
    calls = []
    checkpointed.model.layers[0].mlp.register_forward_pre_hook(lambda *_: calls.append(1))
    for model in (plain, checkpointed):
        model(IDS[:1, :5], labels=IDS[:1, :5]).loss.backward()
    assert len(calls) == 2
    torch.testing.assert_close([p.grad for p in checkpointed.parameters()], [p.grad for p in plain.parameters()])


@pytest.mark.parametrize("backend", BACKENDS)
def test_selective_checkpointing_gives_the_same_gradients(backend):
    model, ids = trained(hc_backend=backend, num_hidden_layers=3).to(DEVICE).train(), IDS[:1, :3]
    expected = torch.autograd.grad(model(ids, labels=ids).loss, list(model.parameters()))
    context_fn = partial(create_selective_checkpoint_contexts, [torch.ops.aten.mm.default])
    model.gradient_checkpointing_enable({"use_reentrant": False, "context_fn": context_fn})
    torch.testing.assert_close(torch.autograd.grad(model(ids, labels=ids).loss, list(model.parameters())), expected)


@needs_triton
@pytest.mark.parametrize("family", ["llama", "gemma2", "olmo2", "granite", "olmo"])
def test_backends_agree_on_every_layer_shape(family):
    models = [trained(family, backend).to(DEVICE).train() for backend in ("torch", "triton")]
    for model in models:
        model(IDS, labels=IDS).loss.backward()
    torch.testing.assert_close(*([p.grad for p in model.parameters()] for model in models), atol=2e-5, rtol=1e-3)


@needs_triton
def test_checkpointing_repeats_dropout_and_survives_a_second_backward():
    grads = []
    for checkpointing in (False, True):
        model = trained("llama", "triton", num_hidden_layers=3, attention_dropout=0.3).to(DEVICE).train()
        if checkpointing:
            model.gradient_checkpointing_enable()
        torch.manual_seed(1)
        loss = model(IDS[:1, :5], labels=IDS[:1, :5]).loss
        loss.backward(retain_graph=True)
        loss.backward()
        grads.append([p.grad for p in model.parameters()])
    torch.testing.assert_close(*grads)


@needs_triton
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32], ids=["bfloat16", "autocast"])
def test_trainer_losses_track_each_other(tmp_path, dtype):
    found = []
    for backend in ("torch", "triton"):
        fields = {"bf16": dtype == torch.float32, "per_device_train_batch_size": 1, "use_cpu": DEVICE == "cpu"}
        trainer = make_trainer(trained(hc_backend=backend, dtype=dtype), tmp_path, max_steps=3, **fields)
        trainer.train()
        found.append(losses(trainer))
    assert found[1] == pytest.approx(found[0], rel=5e-3)
