"""Models with mHC of their own, on our connection, against Transformers' own."""

import copy
import json

import pytest
import torch
from helpers import IDS, TEXT, losses, make_tokenizer, make_trainer, mhc
from oracle import BACKENDS, DEVICE, error, needs_triton
from transformers import CONFIG_MAPPING, AutoModelForCausalLM

from benchmarks.tiny import tiny_model, tiny_native
from mhc_transformers import MHCCallback, MHCTrainer, add_lora, apply_kernels, convert, inspect_model
from mhc_transformers.modeling.native import FAMILIES, iterate_connection_parameters

PRESENT = [family for family in FAMILIES if family in CONFIG_MAPPING]
each_family = pytest.mark.parametrize("family", PRESENT)
each_backend = pytest.mark.parametrize("backend", BACKENDS)


def pair(family, backend="auto", **fields):
    stock = tiny_native(family, **fields).to(DEVICE)
    return stock, apply_kernels(copy.deepcopy(stock), backend)


def results(model):
    ids = IDS.to(DEVICE)
    out = model.train()(input_ids=ids, labels=ids, use_cache=False)
    out.loss.backward()
    return {"logits": out.logits} | {name: p.grad for name, p in model.named_parameters() if p.grad is not None}


def assert_same(found, expected):
    assert found.keys() == expected.keys()
    torch.testing.assert_close(found, expected, atol=1e-5, rtol=1e-5)


@each_backend
@pytest.mark.parametrize(
    "family, fields",
    [(family, {}) for family in PRESENT]
    + [("deepseek_v4", {"hc_eps": 0.02, "rms_norm_eps": 0.05, "hc_mult": 3, "hc_sinkhorn_iters": 2})]
    + [("deepseek_v4", {"spread": 8}), ("hy_v4", {"hc_eps": 0.02, "hc_magnitude": 1.3, "spread": 8})],
)
def test_logits_and_every_gradient(family, fields, backend):
    stock, ours = pair(family, backend, **fields)
    assert_same(results(ours), results(stock))


@each_backend
@pytest.mark.parametrize("family", ["deepseek_v4", "hy_v4"])
def test_bfloat16_is_as_close_to_float32_as_the_original(family, backend):
    """Without the sublayers, whose routing would flip at random."""
    stock, ours = pair(family, backend, dtype=torch.bfloat16, num_hidden_layers=4, hollow=True)
    ids = torch.randint(3, 90, (4, 16), device=DEVICE)
    with torch.no_grad():
        wide, theirs, found = (m.model(ids, use_cache=False)[0] for m in (copy.deepcopy(stock).float(), stock, ours))
    assert error(found, wide.double()) <= 1.02 * error(theirs, wide.double())


@needs_triton
@each_family
def test_norms_are_fused_and_writes_wait_for_the_next_read(family, launches):
    _, ours = pair(family, "triton")
    with torch.no_grad():
        ours(input_ids=IDS.to(DEVICE))
    assert launches == ["decode"] * 4 + ["project" if family == "glm5_next" else "decode"]


@each_backend
@pytest.mark.parametrize("reentrant", [False, True])
def test_checkpointing(backend, reentrant):
    stock, ours = pair("deepseek_v4", backend, num_hidden_layers=3)
    ours.gradient_checkpointing_enable({"use_reentrant": reentrant})
    assert_same(results(ours), results(stock))


@each_family
def test_generation_recorded_states_and_saves_are_unchanged(tmp_path, family):
    outputs = []
    for name, model in zip("ab", pair(family), strict=True):
        with torch.no_grad():
            states = model(input_ids=IDS.to(DEVICE), output_hidden_states=True).hidden_states
        outputs.append((states, model.generate(IDS.to(DEVICE), max_new_tokens=4, do_sample=False)))
        model.save_pretrained(tmp_path / name)
    torch.testing.assert_close(*outputs, atol=2e-5, rtol=1e-5)
    first, second = ({path.name: path.read_bytes() for path in (tmp_path / name).iterdir()} for name in "ab")
    assert first == second


def test_device_map_with_offloading(tmp_path):
    stock = tiny_native("deepseek_v4")
    stock.save_pretrained(tmp_path / "model")
    places = {
        name: "cpu" for name in ("model.embed_tokens", "model.layers.0", "model.norm", "model.rotary_emb", "lm_head")
    }
    options = {"device_map": places | {"model.layers.1": "disk", "model.hc_head": "disk"}, "offload_folder": tmp_path}
    ours, calls = apply_kernels(AutoModelForCausalLM.from_pretrained(tmp_path / "model", **options)), []
    ours.model.layers[1].attn_hc.register_forward_pre_hook(lambda _, args: calls.append(type(args[0]).__name__))
    with torch.no_grad():
        torch.testing.assert_close(ours(IDS).logits, stock(IDS).logits, atol=1e-5, rtol=1e-5)
    assert calls == ["TorchStreams"]


@each_backend
@pytest.mark.parametrize("family", ["deepseek_v4", "hy_v4"])
def test_compiles_without_a_break(family, backend):
    stock, ours = pair(family, backend, hollow=True, **{"hc_sinkhorn_iters": 2} if family == "deepseek_v4" else {})
    ours.forward = torch.compile(ours.forward, backend="aot_eager", fullgraph=True)
    assert_same(results(ours), results(stock))


@pytest.mark.parametrize("applied", ["before", "after", "never"])
def test_lora_with_the_trainer_and_the_callback(tmp_path, applied):
    stock = tiny_native("deepseek_v4", vocab_size=99)
    model = add_lora(apply_kernels(copy.deepcopy(stock)) if applied == "before" else copy.deepcopy(stock))
    trainer = make_trainer(apply_kernels(model) if applied == "after" else model, tmp_path, MHCTrainer)
    trainer.add_callback(callback := MHCCallback(trainer, every=4))
    trainer.train()
    assert losses(trainer)[-1] < losses(trainer)[0] and callback.norms.keys() >= {"grad_norm/weight", "grad_norm/bias"}
    assert [sublayer["name"] for sublayer in callback.report.sublayers] == ["0.attn", "0.ffn", "1.attn", "1.ffn"]
    rates = {p: group["initial_lr"] for group in trainer.optimizer.param_groups for p in group["params"]}
    trained = [(kind, rates[p]) for kind, p, _ in iterate_connection_parameters(model) if p.requires_grad]
    assert len(trained) == 15 and len(set(trained)) == 3
    model.save_pretrained(tmp_path)
    assert not any(
        "hc_settings" in name for name in json.loads((tmp_path / "adapter_config.json").read_text())["modules_to_save"]
    )
    reloaded = type(model).from_pretrained(stock, tmp_path)
    torch.testing.assert_close(reloaded(IDS).logits, model.eval()(IDS).logits, atol=2e-5, rtol=1e-5)


@each_family
def test_the_commands(tmp_path, capsys, family):
    stock = tiny_native(family, vocab_size=99)
    for part in (stock, make_tokenizer()):
        part.save_pretrained(model := tmp_path / "model")
    (tmp_path / "a.txt").write_text(TEXT[:400])
    data = ("--data", tmp_path / "a.txt", "--max-length", 32, "--json")
    for method in ("lora", "connections"):
        scores = mhc(capsys, "finetune", model, *data, "--method", method, "--output", tmp_path / method)
        assert scores["after"]["loss"] != scores["before"]["loss"]
        assert mhc(capsys, "eval", model, tmp_path / method, *data)["loss_difference"] < 0
    expected = inspect_model(stock, tmp_path / "a.txt", make_tokenizer(), max_length=32)
    found = mhc(capsys, "inspect", model, *data, status=int(not expected.healthy))
    assert found["parted"] == pytest.approx(expected.summary["parted"], rel=1e-4) and found["parted"] > 0.01
    assert "apply_kernels" in mhc(capsys, "convert", model, tmp_path / "out", status=2)


def test_what_it_refuses(monkeypatch):
    with pytest.raises(ValueError, match="no hyper-connections"):
        apply_kernels(tiny_model())
    with pytest.raises(ValueError, match="not a str"):
        apply_kernels("a/directory")
    assert apply_kernels(convert(tiny_model()), "torch").config.hc_backend == "torch"
    model = tiny_native("deepseek_v4")
    model.model.layers[1].forward = print
    with pytest.raises(ValueError, match="patched already"):
        apply_kernels(model)
    del model.model.layers[1].forward
    monkeypatch.setattr(torch, "sigmoid", torch.tanh)
    with pytest.raises(ValueError, match="doesn't compute the mHC"):
        apply_kernels(model)
