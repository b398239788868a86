"""Attention residuals against the paper's equations, and their memory."""

import pytest
import torch
from helpers import disturb, source
from torch.testing import assert_close

from benchmarks.traffic import TOKENS, Allocations
from mhc_transformers import Position, convert
from mhc_transformers.connections import create_connection, create_settings


@pytest.mark.parametrize("sublayer_count, block_count, block_size", [(7, 3, 3), (4, 8, 1), (4, 1, 4)])
def test_each_read_is_the_papers_mixture_times_the_source_count(sublayer_count, block_count, block_size):
    settings = create_settings(hc_kind="attention", hc_block_count=block_count)
    embedding, *outputs = torch.randn(sublayer_count + 2, 5, 16, dtype=torch.float64)
    state = None
    for index, output in enumerate(outputs):
        position = Position("sublayer" if index < sublayer_count else "output", index, sublayer_count)
        connection = disturb(create_connection(16, index, settings, None, position)).double()
        state = state or connection.create_state(embedding, settings)
        blocks = [sum(outputs[start : min(index, start + block_size)]) for start in range(0, index, block_size)]
        sources = torch.stack([embedding, *blocks])
        shares = (torch.nn.functional.rms_norm(sources, [16], eps=1e-6) @ connection.query).softmax(0)
        found, state = connection.read_input(state, settings)
        assert_close(found, len(sources) * (shares[..., None] * sources).sum(0))
        state = connection.write_output(state, output, settings)


@pytest.mark.parametrize("has_checkpointing", [False, True])
def test_a_further_layer_keeps_no_copy_of_the_blocks(has_checkpointing):
    def count_saved_vectors(layer_count, **settings):
        model = source(num_hidden_layers=layer_count, dtype=torch.bfloat16, hidden_size=256)
        model = (convert(model, **settings) if settings else model).train()
        if has_checkpointing:
            model.gradient_checkpointing_enable()
        with Allocations() as allocations:
            output = model(torch.ones(1, TOKENS, dtype=torch.long), use_cache=False)
        assert output.logits.requires_grad
        return allocations.alive() / (2 * 256 * TOKENS)

    added = [count_saved_vectors(n, hc_kind="attention", hc_block_count=4) - count_saved_vectors(n) for n in (4, 8)]
    assert (added[1] - added[0]) / 4 < (1.1 if has_checkpointing else 3)  # the partial sums, and per-token weights
