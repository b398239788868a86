import pytest
import torch
from helpers import IDS, make_tokenizer, source, trained
from transformers import AutoModel, pipeline

from mhc_transformers import convert

GREEDY = {"max_new_tokens": 6, "min_new_tokens": 6, "do_sample": False}


@pytest.fixture(scope="module")
def model():
    return trained(num_hidden_layers=3)


@pytest.mark.parametrize("options", [{}, {"num_beams": 3}, {"cache_implementation": "static"}])
def test_cache_changes_nothing(model, options):
    uncached = model.generate(IDS, use_cache=False, num_beams=options.get("num_beams", 1), **GREEDY)
    assert torch.equal(model.generate(IDS, **GREEDY, **options), uncached)


def test_left_padding(model):
    mask = torch.ones_like(IDS)
    mask[0, :4] = 0
    padded = model.generate(IDS * mask, attention_mask=mask, **GREEDY)
    assert torch.equal(padded[0, 4:], model.generate(IDS[:1, 4:], **GREEDY)[0])


def test_assisted_generation(model):
    options = {"max_new_tokens": 6, "do_sample": False}
    expected = model.generate(IDS[:1], **options)
    assert torch.equal(model.generate(IDS[:1], assistant_model=source(), **options), expected)
    assert torch.equal(model.generate(IDS[:1], assistant_early_exit=1, **options), expected)
    plain = source()
    assert torch.equal(plain.generate(IDS[:1], assistant_model=model, **options), plain.generate(IDS[:1], **options))


def test_pipeline(source_directory, converted_directory):
    found, expected = (
        pipeline("text-generation", str(f), device="cpu")("def ", **GREEDY)
        for f in (converted_directory, source_directory)
    )
    assert found == expected
    assert (
        pipeline("text-generation", convert(source_directory), tokenizer=make_tokenizer(), device="cpu")(
            "def ", **GREEDY
        )
        == expected
    )


def test_phi3_resets_its_cache_for_long_rope():
    rope = {"rope_type": "longrope", "short_factor": [1.0] * 8, "long_factor": [4.0] * 8, "rope_theta": 100.0}
    plain = source("phi3", original_max_position_embeddings=11, rope_parameters=rope, sliding_window=None)
    options = GREEDY | {"output_logits": True, "return_dict_in_generate": True}
    torch.testing.assert_close(convert(plain).generate(IDS, **options).logits, plain.generate(IDS, **options).logits)


def test_a_layer_that_is_built_from_a_converted_ones_class_is_plain():
    """That is how Transformers builds the block for `use_mtp=True`."""
    model = trained()
    layer = type(model.model.layers[-1])(model.config.source_config, 0)
    assert type(layer) is type(source().model.layers[0]) and not hasattr(layer, "attn_hc")


@pytest.mark.parametrize("family", ["gpt_neox", "gpt2", "mixtral"])
def test_a_loaded_base_model_converts_with_its_hidden_states(family):
    plain = source(family, auto=AutoModel)
    found, expected = (model(IDS, output_hidden_states=True).hidden_states for model in (convert(plain), plain))
    torch.testing.assert_close(found, expected)
