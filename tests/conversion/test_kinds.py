"""A conversion is the same kind of model as its source: a head, an encoder or a whole vision-language model."""

import json

import datasets
import pytest
import torch
import transformers
from helpers import IDS, TEXT, connections, disturb, losses, make_tokenizer, mhc
from oracle import needs_triton
from PIL import Image
from transformers import AutoModel, AutoModelForImageTextToText, AutoProcessor

from benchmarks.families import outcome
from benchmarks.tiny import image_inputs, tiny_model
from mhc_transformers import add_lora, convert, convert_checkpoint

IMAGE = {"pixel_values": torch.randn(2, 3, 16, 16, generator=torch.Generator().manual_seed(0)).bfloat16()}
LABELS = {"id2label": {0: "no", 1: "maybe", 2: "yes"}}


def conversions(directory, plain, auto, **options):
    """By each route, and after a second save."""
    plain.save_pretrained(directory / "source")
    convert_checkpoint(directory / "source", directory / "streamed", **options)
    convert(directory / "source", **options).save_pretrained(directory / "saved")
    loaded = [auto.from_pretrained(directory / name, output_loading_info=True) for name in ("streamed", "saved")]
    assert not any(report["missing_keys"] or report["unexpected_keys"] for _, report in loaded)
    return [convert(plain, **options), *(model for model, _ in loaded)]


@pytest.mark.parametrize(
    "family, head, fields",
    [
        ("llama", "", {}),
        ("gpt2", "", {}),
        ("llama", "ForSequenceClassification", LABELS),
        ("llama", "ForSequenceClassification", {"num_labels": 1, "tie_word_embeddings": True}),
        ("gpt2", "ForSequenceClassification", LABELS),
        ("modernbert-decoder", "ForSequenceClassification", LABELS),
        ("qwen3", "ForTokenClassification", LABELS),
        ("mistral", "ForQuestionAnswering", {}),
        ("vit", "ForImageClassification", LABELS),
        ("dinov2", "", {}),
        ("clip_vision_model", "", {}),
        ("siglip_vision_model", "", {}),
    ],
)
def test_heads_and_encoders(tmp_path, family, head, fields):
    auto = getattr(transformers, f"AutoModel{head}")
    tiny_model(family, torch.bfloat16, auto, **fields).save_pretrained(tmp_path / "plain")
    plain = auto.from_pretrained(tmp_path / "plain")
    inputs = {"input_ids": IDS} if hasattr(plain.config, "vocab_size") else IMAGE
    expected = plain(**inputs, output_hidden_states=True)
    for model in conversions(tmp_path, plain, auto):
        found = model(**inputs, output_hidden_states=True)
        assert connections(model) and model.config.id2label == plain.config.id2label
        torch.testing.assert_close(
            (found[0], found.hidden_states), (expected[0], expected.hidden_states), atol=0, rtol=0
        )


@pytest.mark.parametrize("stacks, count", [(None, 8), ("vision", 8), ("all", 16)])
@pytest.mark.parametrize("family", ["llava", "gemma3", "clip", "siglip"])
def test_stacks(tmp_path, family, stacks, count):
    auto = AutoModel if family in ("clip", "siglip") else AutoModelForImageTextToText
    tiny_model(family, torch.bfloat16, auto).save_pretrained(tmp_path / "plain")
    plain = auto.from_pretrained(tmp_path / "plain")
    inputs = IMAGE | {"input_ids": IDS} if auto is AutoModel else image_inputs(plain)
    for model in conversions(tmp_path, plain, auto, stacks=stacks):
        assert len(connections(model)) == count and torch.equal(model(**inputs)[0], plain(**inputs)[0])
        assert any("vision" in name and "_hc" in name for name, _ in model.named_modules()) == bool(stacks)


@pytest.mark.parametrize("family", ["gemma4", "qwen2_5_vl", "qwen3_vl", "qwen3_5", "mistral3", "smolvlm", "llama4"])
def test_vision_language_models_generate_from_an_image(family):
    assert outcome(family, AutoModelForImageTextToText) == ("exact", "")


@needs_triton
def test_image_features_between_layers_on_both_backends():
    plain, grads = tiny_model("qwen3_vl", auto=AutoModelForImageTextToText), []
    inputs = image_inputs(plain)
    for backend in ("torch", "triton"):
        model = disturb(convert(plain, hc_backend=backend, hc_sinkhorn_iters=2)).train()
        model.gradient_checkpointing_enable()
        model(**inputs, labels=inputs["input_ids"]).loss.backward()
        grads.append([p.grad for p in model.parameters()])
    torch.testing.assert_close(*grads, atol=1e-4, rtol=1e-3)


@pytest.fixture(scope="module")
def llava(tmp_path_factory):
    source, converted = tmp_path_factory.mktemp("llava"), tmp_path_factory.mktemp("llava-converted")
    tokenizer = make_tokenizer()
    tokenizer.add_tokens(["<image>"], special_tokens=True)
    model = tiny_model("llava", auto=AutoModelForImageTextToText, image_token_index=99)
    model.resize_token_embeddings(100, mean_resizing=False)
    model.save_pretrained(source)
    images = transformers.CLIPImageProcessor(size={"shortest_edge": 16}, crop_size=16)
    template = "{% for m in messages %}{% for c in m.content %}{{ c.text or '<image>' }}{% endfor %}</s>{% endfor %}"
    options = {"patch_size": 4, "vision_feature_select_strategy": "default", "num_additional_image_tokens": 1}
    transformers.LlavaProcessor(images, tokenizer, chat_template=template, **options).save_pretrained(source)
    convert_checkpoint(source, converted)
    return source, converted


def test_sft_on_images(tmp_path, llava):
    trl = pytest.importorskip("trl")
    chat = [{"role": "user", "content": "Colour?"}, {"role": "assistant", "content": "Red"}]
    data = datasets.Dataset.from_list([{"messages": chat, "images": [Image.new("RGB", (20, 20), "red")]}] * 8)
    fields = {"max_steps": 3, "logging_steps": 1, "learning_rate": 1e-3, "use_cpu": True, "bf16": False}
    runs = []
    for directory in llava:
        trainer = trl.SFTTrainer(
            str(directory), trl.SFTConfig(str(tmp_path), save_strategy="no", **fields), train_dataset=data
        )
        trainer.train()
        runs.append(losses(trainer))
    assert runs[1][0] == pytest.approx(runs[0][0], rel=1e-5) and runs[1][-1] < runs[1][0]
    assert isinstance(AutoProcessor.from_pretrained(llava[1]), transformers.LlavaProcessor)


def test_the_commands_take_a_vision_language_model(tmp_path, capsys, llava):
    (tmp_path / "text.txt").write_text(TEXT[:3000])
    data = ("--data", tmp_path / "text.txt", "--max-length", 32, "--json")
    tuned = mhc(capsys, "finetune", llava[1], "--output", tmp_path / "tuned", "--max-steps", 3, *data)
    assert tuned["after"]["loss"] < tuned["before"]["loss"]
    assert len(mhc(capsys, "inspect", tmp_path / "tuned", *data)["sublayers"]) == 8


def test_inspecting_images(tmp_path, capsys, llava):
    tiny_model("vit", auto=transformers.AutoModelForImageClassification).save_pretrained(tmp_path / "source")
    transformers.ViTImageProcessor(size={"height": 16, "width": 16}).save_pretrained(tmp_path / "source")
    convert_checkpoint(tmp_path / "source", tmp_path / "vit")
    convert_checkpoint(llava[0], tmp_path / "both", stacks="all")
    (tmp_path / "images").mkdir()
    for colour in ("red", "green", "blue"):
        Image.new("RGB", (20, 20), colour).save(tmp_path / "images" / f"{colour}.png")
    for name in ("vit", "both"):
        report = mhc(capsys, "inspect", tmp_path / name, "--data", tmp_path / "images", "--json")
        assert [sublayer["tokens"] for sublayer in report["sublayers"]] == [3 * 17] * 8
    assert "in a vision stack" in mhc(capsys, "inspect", llava[1], "--data", tmp_path / "images", status=2)
    assert "takes images" in mhc(capsys, "inspect", tmp_path / "vit", "--data", tmp_path / "vit/README.md", status=2)


def test_inspecting_a_reward_model(tmp_path, capsys):
    tiny_model(auto=transformers.AutoModelForSequenceClassification, vocab_size=99).save_pretrained(tmp_path / "source")
    make_tokenizer().save_pretrained(tmp_path / "source")
    convert_checkpoint(tmp_path / "source", tmp_path / "out")
    report = mhc(capsys, "inspect", tmp_path / "out", "--data", tmp_path / "out/README.md", "--json")
    assert len(report["sublayers"]) == 8


def test_lora_trains_a_vision_encoders_head():
    model = add_lora(convert(tiny_model("vit", auto=transformers.AutoModelForImageClassification)))
    model(pixel_values=IMAGE["pixel_values"].float(), labels=torch.tensor([0, 1])).loss.backward()
    moved = " ".join(name for name, p in model.named_parameters() if p.grad is not None)
    assert "classifier" in moved and "attn_hc" in moved and "lora_B" in moved


def test_an_embedders_modules_are_kept(tmp_path):
    tiny_model("qwen3", auto=AutoModel).save_pretrained(tmp_path / "source")
    files = {"modules.json": [{"path": "1_Pooling"}], "1_Pooling/config.json": {}, "sentence_bert_config.json": {}}
    (tmp_path / "source/1_Pooling").mkdir()
    for name, content in files.items():
        (tmp_path / "source" / name).write_text(json.dumps(content))
    convert_checkpoint(tmp_path / "source", tmp_path / "out")
    assert {name: json.loads((tmp_path / "out" / name).read_text()) for name in files} == files


@pytest.mark.parametrize(
    "family, auto, options, message",
    [
        ("bert", AutoModel, {}, "post-LayerNorm"),
        ("bert", transformers.AutoModelForMaskedLM, {}, "Can't convert a BertForMaskedLM"),
        ("llama", AutoModel, {"stacks": "vision"}, "no stack of vision layers"),
        ("llama", AutoModel, {"stacks": "audio"}, "stacks must be one of"),
        ("llava", AutoModelForImageTextToText, {"text_only": True}, "Pass its directory"),
    ],
)
def test_refusals(family, auto, options, message):
    with pytest.raises(ValueError, match=message):
        convert(tiny_model(family, auto=auto), **options)


def test_a_head_that_the_family_lacks_is_named(llava):
    with pytest.raises(ValueError, match="no AutoModelForCausalLM for 'llava'. Use .*AutoModelForImageTextToText"):
        transformers.AutoModelForCausalLM.from_pretrained(llava[1])
