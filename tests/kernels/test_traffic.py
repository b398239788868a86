"""Counts of bytes and launches, which don't depend on the machine."""

import pytest
import torch
from oracle import DEVICE

pytest.importorskip("triton")
if DEVICE != "cpu":
    pytest.skip("counts under the interpreter", allow_module_level=True)

from benchmarks import gated, native, traffic  # noqa: E402
from benchmarks.models import llama_config  # noqa: E402


@pytest.mark.slow
@pytest.mark.parametrize(
    "hidden_size, options, least, most",
    [
        (1024, {"arrange": traffic.without_norms}, 34, 36),
        (1024, {"dtype": torch.float32, "is_autocast": True, "hc_stream_dtype": "bfloat16"}, 34, 38),
        (1024, {"dtype": torch.float32}, 62, 66),
        (2048, {"hc_single_pass": True}, 28, 30),
        (1024, {"family": "deepseek_v4"}, 34, 40),
        (512, {"arrange": traffic.checkpointed}, 44, 48),
    ],
)
def test_bytes_moved_through_sixteen_layers(hidden_size, options, least, most):
    assert least <= traffic.model_traffic(hidden_size, 16, **options)[1] <= most


def test_saved_activations():
    config = llama_config("toy", hidden_size=512, intermediate_size=1792, num_attention_heads=4, num_key_value_heads=1)
    assert traffic.saved_per_layer(config, True) <= 1.04 * traffic.saved_per_layer(config, False)
    projections = 2 * 32 * 4 / (2 * 512)  # a checkpointed layer keeps two rows of 32 float32 values for each token
    assert traffic.saved_per_layer(config, True, checkpointing=True) < 2.7 + projections


def test_the_gated_kinds_saved_activations():
    config = llama_config("toy", hidden_size=1024, intermediate_size=3584, num_attention_heads=4, num_key_value_heads=1)
    assert traffic.saved_per_layer(config, True, hc_kind="gated") <= 1.05 * traffic.saved_per_layer(config, False)


@pytest.mark.slow
def test_the_gated_read_moves_at_most_half_the_bytes_of_the_compiled_module():
    ours = gated.count_traffic(gated.count_eager_bytes, gated.OurStack, 2048)
    assert 49.5 < ours <= gated.count_traffic(gated.count_compiled_bytes, gated.TransformersStack, 2048) / 2


def test_a_native_model_saves_under_a_third():
    assert native.saved_per_sublayer("deepseek_v4", 256) < native.saved_per_sublayer("deepseek_v4", 256, stock=True) / 3


@pytest.mark.parametrize("single_pass", [False, True])
def test_launches_when_decoding(single_pass):
    assert traffic.decoding_launches(3, hc_single_pass=single_pass) == 6 + 1  # the last applies the final write
