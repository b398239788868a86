import pytest
import torch
from helpers import connections, logits, losses, make_trainer, source, trained
from oracle import DEVICE, needs_triton
from transformers import AutoModelForCausalLM

from benchmarks.tiny import tiny_config
from mhc_transformers import MHCConfig, MHCForCausalLM, MHCTrainer, add_lora, convert, parameter_groups


@pytest.mark.parametrize("mixing", ["birkhoff", "sinkhorn", "identity", "unconstrained"])
def test_plain_trainer_learns(tmp_path, mixing):
    model = MHCForCausalLM(
        MHCConfig(text_config=tiny_config("llama", vocab_size=99, num_hidden_layers=2), hc_mixing=mixing)
    )
    # Adam first moves all four write gates alike. After 20 steps the streams differ by 4e-4 to 2e-3, depending on the
    # seed and on TEXT, which changes with Python's version. After 60 they differ by 2.5e-3 or more.
    trainer = make_trainer(model, tmp_path, max_steps=60, gradient_accumulation_steps=2, gradient_checkpointing=True)
    before = trainer.evaluate()["eval_loss"]
    trainer.train()
    assert trainer.evaluate()["eval_loss"] < before - 0.5

    middle = connections(model)[2]  # the first has equal streams to mix, and the last is followed by their mean
    first = middle.create_initial_values()
    parts = [slice(0, 4), slice(4, 8), slice(8, None)][: 2 if mixing == "identity" else 3]
    for index, part in enumerate(parts):
        assert middle.scale[index] != first["scale"][index]
        assert all(not torch.equal(getattr(middle, name)[part], first[name][part]) for name in ("weight", "bias"))
    streams = []
    model.model.layers[0].register_forward_hook(lambda module, args, out: streams.append(out))
    logits(model)
    assert streams[0].std(-2).mean() > 1e-3 * streams[0].std()


def test_accumulation_equals_a_larger_batch(tmp_path):
    trainers = [
        make_trainer(trained(), tmp_path, per_device_train_batch_size=8 // steps, gradient_accumulation_steps=steps)
        for steps in (1, 4)
    ]
    for trainer in trainers:
        trainer.train()
    assert losses(trainers[1]) == pytest.approx(losses(trainers[0]), rel=1e-4)


@pytest.mark.parametrize(
    "family, kind",
    [
        ("llama", {}),
        ("mixtral", {}),
        ("llama", {"cls": MHCTrainer}),
        ("llama", {"cls": MHCTrainer, "options": {"muon": True}}),
    ],
)
def test_resume_gives_the_same_result(tmp_path, family, kind):
    whole, resumed = trained(family), trained(family)
    make_trainer(whole, tmp_path, save_strategy="steps", save_steps=2, **kind).train()
    make_trainer(resumed, tmp_path, **kind).train(str(tmp_path / "checkpoint-2"))
    assert torch.equal(logits(resumed), logits(whole))
    assert torch.equal(logits(AutoModelForCausalLM.from_pretrained(tmp_path / "checkpoint-4")), logits(whole))


def test_mixed_precision(tmp_path):
    wide, mixed = (make_trainer(trained(), tmp_path, bf16=flag) for flag in (False, True))
    wide.train()
    mixed.train()
    assert losses(mixed) == pytest.approx(losses(wide), rel=1e-2)


def settings(groups, parameter):
    (group,) = [group for group in groups if any(p is parameter for p in group["params"])]
    return group


@pytest.mark.parametrize(
    "hidden, rate, given, expected",  # of weight, bias and scale
    [
        (64, 3e-3, {}, (9e-3, 3e-2, 3e-4)),
        (576, 3e-4, {}, (1e-4, 3e-3, 3e-5)),
        (64, 1e-2, {}, (9e-3, 3e-2, 3e-4)),
        (64, 1e-4, {"hc_learning_rate": 0.02, "hc_weight_learning_rate": 0.005}, (0.005, 0.02, 2e-4)),
        (64, 1e-4, {"hc_scale_learning_rate": 0.0}, (3e-4, 1e-3, 0)),
    ],
)
def test_connections_get_their_own_groups(tmp_path, hidden, rate, given, expected):
    model = trained(hidden_size=hidden)
    layer = model.model.layers[1]
    trainer = make_trainer(model, tmp_path, MHCTrainer, given, learning_rate=rate, weight_decay=0.1)
    for groups in (trainer.create_optimizer().param_groups, parameter_groups(model, rate, 0.1, **given)):
        found = [settings(groups, p) for p in (layer.mlp.up_proj.weight, *layer.ffn_hc.parameters())]
        assert [group["lr"] for group in found] == pytest.approx([rate, *expected])
        assert [group["weight_decay"] for group in found] == [0.1, 0.1, 0, 0]
        assert sum(len(group["params"]) for group in groups) == len(list(model.parameters()))


@pytest.mark.parametrize("rate, expected", [(1.5e-4, (5e-5, 1.5e-3, 1.5e-5)), (2e-3, (1e-4, 3e-3, 3e-5))])
def test_connections_do_not_follow_an_adapter_to_its_high_rates(tmp_path, rate, expected):
    model = add_lora(trained(hidden_size=576))
    connection = next(c for c in connections(model) if c.weight.requires_grad)
    trainer = make_trainer(model, tmp_path, MHCTrainer, learning_rate=rate)
    for groups in (trainer.create_optimizer().param_groups, parameter_groups(model, rate)):
        assert [settings(groups, p)["lr"] for p in connection.parameters()] == pytest.approx(expected)


def test_connections_that_train_alone_keep_a_fast_dynamic_path(tmp_path):
    model = trained(hidden_size=576).requires_grad_(False)
    connection = connections(model)[0].requires_grad_(True)
    trainer = make_trainer(model, tmp_path, MHCTrainer, learning_rate=1e-3)
    for groups in (trainer.create_optimizer().param_groups, parameter_groups(model, 1e-3)):
        assert [settings(groups, p)["lr"] for p in connection.parameters()] == pytest.approx([1e-3, 1e-2, 1e-2])


def test_default_rates_do_not_blow_scale_up(tmp_path):
    model = convert(source())
    make_trainer(model, tmp_path, MHCTrainer, max_steps=10).train()
    scales = torch.cat([connection.scale for connection in connections(model)])
    assert 0 < (scales / 0.01 - 1).abs().max() < 0.5


def test_optimiser_states_of_the_first_release_load(tmp_path):
    """A saved state names its parameters by group and position alone."""
    model = trained()

    def layout(groups):
        names = {p: name for name, p in model.named_parameters()}
        return [[names[p] for p in group["params"]] for group in groups[2:]]

    def named(*kinds):
        return [f"model.layers.{i}.{part}_hc.{kind}" for i in (0, 1) for part in ("attn", "ffn") for kind in kinds]

    groups = make_trainer(model, tmp_path, MHCTrainer).create_optimizer().param_groups
    assert layout(groups) == [named("weight"), named("scale"), named("bias")]
    groups = parameter_groups(model, 1e-3, hc_learning_rate=0.01, hc_scale_learning_rate=0.01)
    assert layout(groups) == [named("weight"), named("bias", "scale")]


def test_muon_takes_the_matrices(tmp_path):
    model = trained()
    layer, trainer = model.model.layers[1], make_trainer(model, tmp_path, MHCTrainer, {"muon": True}, max_steps=10)
    groups = trainer.create_optimizer().param_groups
    assert all(settings(groups, p)["muon"] for p in (layer.mlp.up_proj.weight, layer.attn_hc.weight))
    others = (
        layer.attn_hc.bias,
        layer.attn_hc.scale,
        layer.input_layernorm.weight,
        model.lm_head.weight,
        model.model.embed_tokens.weight,
    )
    assert not any(settings(groups, p)["muon"] for p in others)
    before = trainer.evaluate()["eval_loss"]
    trainer.train()
    assert trainer.evaluate()["eval_loss"] < before - 0.2


def test_plain_model_trains_as_under_trainer(tmp_path):
    ours, stock = make_trainer(source(), tmp_path, MHCTrainer), make_trainer(source(), tmp_path)
    ours.train()
    stock.train()
    assert losses(ours) == losses(stock)


@pytest.mark.parametrize("name", ["hc_learning_rate", "hc_weight_learning_rate", "hc_scale_learning_rate"])
def test_bad_rate_is_refused(tmp_path, name):
    with pytest.raises(ValueError, match="learning rates"):
        make_trainer(trained(), tmp_path, MHCTrainer, {name: -1.0})
    with pytest.raises(ValueError, match="learning rates"):
        parameter_groups(trained(), 1e-3, **{name: float("nan")})


@needs_triton
@pytest.mark.skipif(DEVICE != "cpu", reason="uses the interpreter")
@pytest.mark.parametrize("bf16", [False, True])
def test_triton_tracks_pytorch(tmp_path, bf16):
    options = {"max_steps": 3, "per_device_train_batch_size": 1, "bf16": bf16}
    trainers = [
        make_trainer(convert(source(), hc_backend=b), tmp_path, MHCTrainer, **options) for b in ("triton", "torch")
    ]
    for trainer in trainers:
        trainer.train()
    assert losses(trainers[0]) == pytest.approx(losses(trainers[1]), rel=5e-3 if bf16 else 1e-4)
