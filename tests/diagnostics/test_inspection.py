import html.parser
import json
from pathlib import Path

import pytest
import torch
from helpers import TEXT, connections, logits, losses, make_tokenizer, make_trainer, mhc, source, trained
from oracle import DEVICE, coefficients, needs_triton
from transformers import AutoModelForCausalLM

from mhc_transformers import MHCCallback, MHCTrainer, add_lora, convert, inspect_model
from mhc_transformers.diagnostics.page import share_plot
from mhc_transformers.diagnostics.report import Report

TEXTS = [TEXT[:40], TEXT[40:47], TEXT[50:75]]


def inspect(model, texts=TEXTS, **options):
    return inspect_model(model, texts, make_tokenizer(), **options)


def test_new_conversion_is_untrained_not_broken():
    report = inspect(convert(source(dtype=torch.bfloat16)))
    assert (report.healthy, report.status, report.tokens) == (True, "untrained", 75)
    assert f"{report.summary['forward_gain']:.4f} {report.summary['backward_gain']:.4f}" == "1.0000 1.0000"
    assert report.sublayers[1]["read_share"] == pytest.approx([0.1, 0.7, 0.1, 0.1])
    assert (report.summary["parted"], report.summary["effective_streams"]) == (0, pytest.approx(1))


def test_trained_adapter_is_healthy(tmp_path, capsys, converted_directory, corpus):
    model = add_lora(AutoModelForCausalLM.from_pretrained(converted_directory))
    make_trainer(model, tmp_path, MHCTrainer, max_steps=30).train()
    model.save_pretrained(tmp_path)
    found = mhc(capsys, "inspect", tmp_path, "--data", corpus, "--json")
    assert (found["healthy"], found["status"], found["findings"]) == (True, "healthy", [])
    assert [found["forward_gain"], found["backward_gain"]] == pytest.approx([1, 1])


def test_gains_are_the_worst_sums_of_the_product():
    model = trained()
    for connection in connections(model):
        vars(connection.settings)["hc_mixing"] = "unconstrained"  # on weights that were made for another
    inputs = []
    for connection in connections(model):
        connection.register_forward_pre_hook(lambda module, args: inputs.append(args[0].carried()))
    report = inspect(model, TEXTS[:1])
    product = torch.eye(4)
    for connection, x, found in zip(connections(model), inputs[:4], report.sublayers, strict=True):
        product = coefficients(x, connection)[2] @ product
        assert found["forward_gain"] == pytest.approx(product.abs().sum(-1).max().item(), rel=1e-4)
        assert found["backward_gain"] == pytest.approx(product.abs().sum(-2).max().item(), rel=1e-4)
    assert report.summary["forward_gain"] == found["forward_gain"] > 100


def test_padding_is_left_out():
    model = trained()
    assert inspect(model, batch_size=3).summary == pytest.approx(
        inspect(model, batch_size=1).summary, rel=1e-4, abs=1e-7
    )


@needs_triton
@pytest.mark.skipif(DEVICE != "cpu", reason="uses the interpreter")
def test_backends_agree():
    found, expected = (inspect(trained(hc_backend=backend), TEXTS[1:]).summary for backend in ("triton", "torch"))
    assert found == pytest.approx(expected, rel=1e-4, abs=1e-7)


def identical(hc):
    hc.weight[4:8], hc.bias[4:8] = 0, 0


def merged(hc):
    hc.weight[8:], hc.bias[8:] = 0, 0


def unused(hc):
    hc.weight[2], hc.bias[2] = 0, -6


def saturated(hc):
    hc.weight[4:8], hc.bias[4:8] = 0, torch.tensor([9.0, 5.0, 6.0, 7.0])


def unconverged(hc):
    vars(hc.settings).update(hc_mixing="sinkhorn", hc_sinkhorn_iters=1)
    hc.bias[8:] *= 3 * torch.rand(16)


def rounded(hc):
    for parameter in hc.parameters():
        parameter.copy_(parameter.bfloat16())


FAULTS = {
    "streams_identical": identical,
    "streams_merged": merged,
    "stream_unused": unused,
    "dynamic_path_dead": lambda hc: hc.scale.zero_(),
    "gates_saturated": saturated,
    "gain_above_one": unconverged,
    "cast_to_16_bits": rounded,
    "non_finite": lambda hc: hc.weight[0, 0].fill_(torch.nan if hc.index == 2 else 0),
}


@torch.no_grad()
def with_fault(code):
    model = trained()
    for connection in connections(model):
        connection.scale.fill_(0.2)
        FAULTS[code](connection)
    return model


@pytest.mark.parametrize("code", FAULTS)
def test_each_planted_fault_is_found(tmp_path, code):
    report = inspect(with_fault(code))
    assert [finding.code for finding in report.findings] == [code] and not report.healthy
    assert report.findings[0].remedy in str(report)
    json.dumps(report.to_dict(), allow_nan=False)
    if code in ("non_finite", "gain_above_one"):
        report.write_html(tmp_path / "report.html")


def test_exit_status_and_the_page(tmp_path, capsys, source_directory, corpus):
    directory = tmp_path / "<img src=x onerror=alert(1)>"
    with_fault("dynamic_path_dead").save_pretrained(directory)
    make_tokenizer().save_pretrained(directory)
    command = ("inspect", directory, "--data", corpus, "--html")
    for _ in range(2):  # a report may replace a report
        assert "dynamic path is dead" in mhc(capsys, *command, tmp_path / "report.html", status=1)
    assert "not an earlier report" in mhc(capsys, *command, corpus, status=2)
    assert "no hyper-connections" in mhc(capsys, "inspect", source_directory, "--data", corpus, status=2)

    links, texts, parser = [], [], html.parser.HTMLParser()
    parser.handle_starttag = lambda tag, attributes: links.extend(
        value for name, value in attributes if name in ("src", "href")
    )
    parser.handle_data = texts.append
    parser.feed((tmp_path / "report.html").read_text())
    assert len(links) == 4 and all(link.startswith("data:image/png") for link in links)
    assert directory.name in "".join(texts)


@pytest.mark.parametrize("checkpointing", [False, True])
def test_callback_logs_and_changes_nothing(tmp_path, checkpointing):
    events = pytest.importorskip("tensorboard.backend.event_processing.event_accumulator")
    options = {"gradient_checkpointing": checkpointing, "gradient_accumulation_steps": 2}
    plain = make_trainer(trained(attention_dropout=0.1), tmp_path, **options)
    watched = make_trainer(trained(attention_dropout=0.1), tmp_path, report_to="tensorboard", **options)
    callback = MHCCallback(watched, every=2)
    watched.add_callback(callback)
    for trainer in (plain, watched):
        torch.manual_seed(0)
        trainer.train()
    assert losses(watched) == losses(plain) and torch.equal(logits(watched.model), logits(plain.model))
    assert isinstance(callback.report, Report) and callback.report.tokens == 2 * 4 * 24
    assert not any(module._forward_pre_hooks for module in watched.model.modules())
    log = events.EventAccumulator(str(next(tmp_path.rglob("events.out*")))).Reload()
    assert [event.step for event in log.Scalars("train/mhc/forward_gain")] == [2, 4]
    assert all(log.Scalars(f"train/mhc/grad_norm/{kind}")[0].value > 0 for kind in ("weight", "bias", "scale"))


def test_a_failed_write_keeps_the_earlier_report(tmp_path, monkeypatch):
    report = inspect_model(trained("mamba", num_hidden_layers=3), ["Some text."], make_tokenizer())
    assert share_plot(report).axes[0].get_xlim() == (0, 3)  # one sublayer in each layer
    report.write_html(path := tmp_path / "report.html")
    earlier, write_bytes = path.read_bytes(), Path.write_bytes

    def write_half(draft, content):
        write_bytes(draft, content[:99])
        raise OSError("File too large")

    monkeypatch.setattr(Path, "write_bytes", write_half)
    with pytest.raises(OSError, match="Can't write .*report.html"):
        report.write_html(path)
    assert path.read_bytes() == earlier and list(tmp_path.iterdir()) == [path]
