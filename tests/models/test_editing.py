"""A model that was changed after it was built either means the same in memory and on disk, or refuses the change."""

import copy
import json

import pytest
import torch
from helpers import IDS, assert_same_logits, connections, logits, source, trained
from oracle import BACKENDS, DEVICE, Stack, error, gradients
from transformers import AutoConfig, AutoModelForCausalLM

from mhc_transformers import HyperConnection, convert
from mhc_transformers.modeling.recomputation import StreamRecomputer

load = AutoModelForCausalLM.from_pretrained


def test_sinkhorn_rounds_apply_at_once_and_on_loading(tmp_path):
    model = trained()
    before = logits(model)
    model.save_pretrained(tmp_path / "twenty")
    model.config.hc_sinkhorn_iters = 1
    model.save_pretrained(tmp_path / "one")
    assert not torch.allclose(logits(model), before)
    assert_same_logits(load(tmp_path / "one"), model)
    assert_same_logits(load(tmp_path / "twenty", hc_sinkhorn_iters=1), model)


@pytest.mark.parametrize("backend", BACKENDS)
def test_one_round_is_one_round(backend):
    """The other tests' oracle reads its settings from the module."""
    connection = HyperConnection(4, 0, hc_sinkhorn_iters=1, hc_mixing="sinkhorn", hc_backend=backend, device=DEVICE)
    z = connection.bias.data[8:].normal_().view(4, 4)
    h, opened = connection(torch.eye(4, device=DEVICE)[None])
    once = z.T.softmax(0)
    torch.testing.assert_close((opened + 0 * h).tensor()[0], once / once.sum(1, keepdim=True))


@pytest.mark.parametrize("name, value", [("hc_mult", 2), ("hc_mixing", "sinkhorn")])
def test_settings_that_shape_the_parameters_are_fixed(converted_directory, name, value):
    model = trained()
    for holder in (model.config, connections(model)[0], HyperConnection(8, 0)):
        with pytest.raises(ValueError, match=f"{name} can't change"):
            setattr(holder, name, value)
    with pytest.raises(ValueError, match=f"{name} can't change"):
        load(converted_directory, **{name: value})


@pytest.mark.parametrize("order", [[0, 1, 2, 2], [2, 0, 1], [2, 2], [0, 1]])
@pytest.mark.parametrize("copies", [True, False])
def test_restacked_layers(order, copies):
    def restacked(model):
        layers = model.model.layers
        model.model.layers = torch.nn.ModuleList(copy.deepcopy(layers[i]) if copies else layers[i] for i in order)
        model.config.num_hidden_layers, model.config.use_cache = len(order), False
        return model

    model, rebuilt = restacked(trained(num_hidden_layers=3)), trained(num_hidden_layers=len(order))
    rebuilt.load_state_dict(model.state_dict())
    for _ in range(2):
        assert_same_logits(model, rebuilt)


def test_a_new_field_reaches_the_familys_code():
    plain = source()
    causal, model = logits(plain), convert(plain)
    plain.config.is_causal = model.config.is_causal = False
    assert_same_logits(model, plain)
    assert not torch.allclose(logits(model), causal)


def test_a_layer_without_connections_is_named():
    model = trained()
    model.model.layers[1] = source().model.layers[1]
    with pytest.raises(ValueError, match="LlamaDecoderLayer in this stack has no connections"):
        model(IDS)


def test_a_part_is_not_saved_without_its_connections(tmp_path):
    with pytest.raises(ValueError, match="Save the whole model"):
        trained().base_model.save_pretrained(tmp_path)
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize(
    "fields, message",
    [
        ({"hc_format_version": -1}, "format version -1"),
        ({"hc_format_version": 2}, "hc_stacks is damaged"),
        ({"hc_format_version": 2, "hc_stacks": [{"sublayers": [2]}]}, "has 2 layers"),
        ({"hc_format_version": 2, "hc_stacks": [{"path": "blocks"}]}, "no stack of layers at 'blocks'"),
    ],
)
def test_a_damaged_plan_is_named(tmp_path, converted_directory, fields, message):
    (tmp_path / "config.json").write_text(
        json.dumps(json.loads((converted_directory / "config.json").read_text()) | fields)
    )
    with pytest.raises(ValueError, match=message):
        AutoModelForCausalLM.from_config(AutoConfig.from_pretrained(tmp_path))


def test_initialising_an_empty_model():
    model = trained().to_empty(device="cpu")
    model.apply(model._init_weights)
    for connection in connections(model):
        torch.testing.assert_close(dict(connection.state_dict()), connection.create_initial_values())


@pytest.mark.parametrize("backend", BACKENDS)
def test_a_backward_with_a_graph_is_refused(backend):
    x = torch.randn(2, 4, 16, device=DEVICE, requires_grad=True)
    with pytest.raises(RuntimeError, match="create_graph"):
        torch.autograd.grad(Stack(16, 1, hc_backend=backend)(x).sum(), x, create_graph=True)


def test_torch_func():
    stack, x = Stack(16, 2), torch.randn(3, 2, 4, 16, device=DEVICE)
    expected = gradients(stack, stack, x, torch.ones_like(x))["x"]
    first = torch.func.grad(lambda x: stack(x).sum())
    assert error(torch.func.vmap(first)(x), expected.double()) < 1e-5
    wide = copy.deepcopy(stack).double()
    found, exact = (
        torch.func.grad(lambda x, f=f: torch.func.grad(lambda x: f(x).sum())(x).square().sum())(x.double())
        for f in (wide, wide.oracle)
    )
    assert error(found, exact) < 1e-6  # the norm computes in float32


def test_streams_changed_in_place_are_saved_and_not_rebuilt():
    recomputer, stored = StreamRecomputer(), torch.zeros(2, 4, 8)
    recomputer.latest = (stored, stored._version, "recipe")
    assert recomputer.pack(stored) == "recipe"
    assert torch.equal(recomputer.pack(stored.add_(1)), stored)
