"""The adaptive kind: its router, its penalty, and each count against mHC with that many streams."""

import copy
import json

import pytest
import torch
from helpers import IDS, TEXT, disturb, logits, make_tokenizer, make_trainer, mhc, source
from torch.testing import assert_close
from transformers import Trainer

from benchmarks.kinds import count_adaptive_traffic
from mhc_transformers import MHCTrainer, add_lora, convert, inspect_model, pretrain
from mhc_transformers.connections import create_settings

COUNTS = (1, 2, 4, 8)


def create_model(**settings):
    model = disturb(convert(source(), hc_kind="adaptive", hc_sinkhorn_iters=2, **settings))
    model.model.input_hc.logit_bias.data.zero_()
    return model


def get_counts(model, ids=IDS):
    routing, _ = model.model.input_hc(model.model.embed_tokens(ids))
    return torch.tensor(model.config.hc_stream_counts)[routing.argmax(-1)]


def compute_gradients(model):
    torch.manual_seed(0)
    model.train().zero_grad()
    model(IDS, labels=IDS, use_cache=False).loss.backward()
    return {name: p.grad for name, p in model.named_parameters()}


@pytest.mark.parametrize(
    "settings, expected",
    [({}, COUNTS), ({"hc_mult": 6}, (1, 2, 4, 6)), ({"hc_stream_counts": [3, 2]}, (2, 3))],
)
def test_the_counts(settings, expected):
    assert create_settings(hc_kind="adaptive", **settings).hc_stream_counts == expected


@pytest.mark.parametrize("counts", [[0, 2], [2, 2], [2, 9], [2.0], "2", 2, [True]])
def test_invalid_counts_are_refused(counts):
    with pytest.raises(ValueError, match="hc_stream_counts must be"):
        create_settings(hc_kind="adaptive", hc_stream_counts=counts)


def test_more_counts_than_channels_are_refused():
    with pytest.raises(ValueError, match="more than hidden_size=8"):
        convert(source(hidden_size=8), hc_kind="adaptive", hc_mult=9, hc_stream_counts=list(range(1, 10)))


def test_each_token_is_computed_as_mhc_with_its_count():
    """Sequences of one token, so that no token sees another."""
    model, ids = create_model().eval(), torch.arange(3, 99)[:, None]
    counts, found = get_counts(model, ids)[:, 0], model(ids).logits
    assert set(counts.tolist()) == {*COUNTS}
    for count in COUNTS[1:]:
        fixed = convert(source(), hc_mult=count, hc_sinkhorn_iters=2)
        values = {name.removesuffix(f"_{count}"): t for name, t in model.state_dict().items()}
        assert not fixed.load_state_dict(values, strict=False).missing_keys
        assert_close(found[counts == count], fixed(ids[counts == count]).logits, atol=1e-5, rtol=1e-5)


def test_evaluation_is_causal_and_deterministic_and_training_samples():
    model = create_model()
    changed = torch.cat([IDS[:, :5], IDS[:, 5:] + 40], 1)
    assert torch.equal(logits(model), logits(model))
    assert_close(model(changed).logits[:, :5], logits(model)[:, :5], atol=1e-5, rtol=0)
    assert not torch.equal(get_counts(model.train()), get_counts(model))


def test_training_samples_each_count_with_its_probability():
    model, probabilities = convert(source(), hc_kind="adaptive").train(), torch.tensor([0.1, 0.2, 0.3, 0.4])
    model.model.input_hc.logit_bias.data = probabilities.log()
    counts = get_counts(model, torch.ones(100, 100, dtype=torch.long))
    assert_close(torch.stack([(counts == k).float().mean() for k in COUNTS]), probabilities, atol=0.02, rtol=0)


def test_the_task_loss_reaches_the_router_and_an_unused_count_gets_zeros():
    model = create_model(hc_stream_penalty=0)
    model.model.input_hc.logit_bias.data[3] = -99
    gradients = compute_gradients(model)
    assert gradients["model.input_hc.logit_weight"].any() and gradients["model.layers.1.ffn_hc.weight_4"].any()
    assert not gradients["model.layers.1.ffn_hc.weight_8"].any()


def test_the_kernels_and_the_compiler_give_the_same_gradients(launches):
    model = create_model(hc_mult=4)
    expected = compute_gradients(model)
    compiled = compute_gradients(torch.compile(model, backend="eager", fullgraph=True))
    assert_close([*compiled.values()], [*expected.values()], atol=1e-5, rtol=1e-3)
    model.config.hc_backend = "triton"
    model.gradient_checkpointing_enable()
    assert_close(compute_gradients(model), expected, atol=1e-4, rtol=1e-3)
    found = logits(model)
    model.config.hc_backend = "torch"
    assert_close(found, logits(model), atol=1e-4, rtol=0)
    assert {"streams_backward", "decode"} <= {*launches}


@pytest.mark.parametrize(
    "trainer_class, fields",
    [
        (Trainer, {}),
        (Trainer, {"gradient_accumulation_steps": 2, "gradient_checkpointing": True}),
        (MHCTrainer, {"gradient_accumulation_steps": 2, "label_smoothing_factor": 0.1}),
    ],
)
def test_the_penalty_is_in_the_training_loss_once_and_not_in_the_evaluation_loss(tmp_path, trainer_class, fields):
    """With even probabilities, the mean count is 15 / 4."""
    losses = []
    for penalty in (0, 2):
        model = convert(source(), hc_kind="adaptive", hc_stream_penalty=penalty)
        model.model.input_hc.logit_bias.data.zero_()
        trainer = make_trainer(model, tmp_path, trainer_class, max_steps=1, **fields)
        losses.append((trainer.evaluate()["eval_loss"], trainer.train().training_loss))
    assert losses[1][0] == losses[0][0] and losses[1][1] - losses[0][1] == pytest.approx(2 * 15 / 4, abs=1e-4)
    assert model.model.input_hc.logit_bias[0] > 0 > model.model.input_hc.logit_bias[3]


def test_an_adapted_model_has_the_penalty_and_a_model_can_be_copied_after_a_pass_without_labels():
    model = add_lora(convert(source(), hc_kind="adaptive", hc_stream_penalty=0)).train()
    plain_loss = model(IDS, labels=IDS).loss
    model.config.hc_stream_penalty = 1
    model(IDS)
    assert copy.deepcopy(model)(IDS, labels=IDS).loss - plain_loss > 1


def test_padding_has_no_penalty():
    model, labels = create_model(hc_stream_penalty=1).train(), IDS.masked_fill(torch.arange(9) > 5, -100)
    model.model.layers = model.model.layers[:1]
    for parameter in model.lm_head.parameters():
        parameter.data.zero_()
    padded = IDS.masked_fill(labels < 0, 77)
    assert_close(model(padded, labels=labels).loss, model(IDS, labels=labels, return_dict=False)[0])


def test_inspection_gives_the_shares_and_colours_the_text(tmp_path):
    model, tokenizer, text = create_model().eval(), make_tokenizer(), "<b>a & b</b> " + TEXT[:50]
    report = inspect_model(model, [text, "short"], tokenizer)
    rows = [get_counts(model, torch.tensor([[*tokenizer(row).input_ids, 2]]))[0] for row in (text, "short")]
    counts, found = torch.cat(rows).float(), report.to_dict()
    assert found["mean_stream_count"] == pytest.approx(counts.mean().item())
    assert found["stream_count_shares"] == pytest.approx({str(k): (counts == k).float().mean().item() for k in COUNTS})
    assert report.sample == list(zip([*text, "</s>"], rows[0].tolist(), strict=True))
    report.write_html(tmp_path / "report.html")
    assert f'title="{rows[0][0]}">&lt;</span>' in (tmp_path / "report.html").read_text()


def test_the_counts_are_an_option_and_a_run_extends(tmp_path, capsys, source_directory):
    convert_command = ("convert", source_directory, tmp_path / "model", "--hc-kind=adaptive", "--hc-stream-counts")
    assert "takes integers" in mhc(capsys, *convert_command, "two", status=2)
    mhc(capsys, *convert_command, "1,2", "4")
    assert json.loads((tmp_path / "model/config.json").read_text())["hc_stream_counts"] == [1, 2, 4]
    options = {"max_length": 8, "per_device_train_batch_size": 2, "warmup_steps": 1, "eval_data": ["held out"]}
    results = [
        pretrain(tmp_path / "model", [TEXT[:400]], tmp_path / name, token_count, **options)["after"]
        for name, token_count in (("extended", 80), ("extended", 160), ("whole", 160))
    ]
    assert results[1] == results[2] != results[0]


@pytest.mark.slow
def test_the_bytes_follow_the_counts():
    assert count_adaptive_traffic(1024, 16, [2]) <= 25
