"""Whether a model keeps packed rows apart."""

import re
from typing import Any

import numpy
import torch

from ..data.batches import collate_examples, concatenate_examples
from ..modeling.tracing import use_eval_mode

FIRST_ROW = 3  # tokens, so that the second row is aligned with no window
WINDOW_FIELDS = re.compile("compress|pool|block_size|kernel")


def uses_flash_attention(model: Any) -> bool:
    return "flash" in str(model.config._attn_implementation)


def find_longest_window(fields: dict[str, Any]) -> int:
    """Return the most tokens that a config's layers pool, compress or select as one."""
    sizes = [1]
    for name, value in fields.items():
        if WINDOW_FIELDS.search(name):
            values = value.values() if isinstance(value, dict) else value if isinstance(value, list) else [value]
            sizes += [size for size in values if isinstance(size, int)]
    return max(sizes)


def require_isolated_rows(model: Any, length: int) -> None:
    """The second of two packed rows must have no gradient in the first.

    Recurrent layers, convolutions and compressed attention fail this. The last shows only once the second row spans a
    compression window, so it spans two, within the `length` of a packed sequence.
    """
    window = find_longest_window(model.config.get_text_config().to_dict())
    sizes = (FIRST_ROW, max(4, min(length - FIRST_ROW, 2 * window + 1)))
    rows = [numpy.arange(size) % (model.get_input_embeddings().weight.shape[0] // 2) + 3 for size in sizes]
    batch = collate_examples(
        [concatenate_examples([{"input_ids": ids, "position_ids": numpy.arange(len(ids))} for ids in rows])]
    )
    inputs = {key: value.to(model.device) if torch.is_tensor(value) else value for key, value in batch.items()}
    embedded = []

    def watch(module: Any, args: Any, output: torch.Tensor) -> torch.Tensor:
        embedded.append(output.detach().requires_grad_())
        return embedded[-1].clone()

    attention = model.config._attn_implementation
    model.set_attn_implementation("eager" if uses_flash_attention(model) else attention)  # it may still be on a CPU
    with use_eval_mode(model), torch.enable_grad(), model.get_input_embeddings().register_forward_hook(watch):
        (gradient,) = torch.autograd.grad(model(**inputs).logits[0, FIRST_ROW:].float().square().sum(), embedded[0])
    model.set_attn_implementation(attention)
    if (gradient[0, :FIRST_ROW].abs() > 0).any():
        family = model.config.get_text_config().model_type
        raise ValueError(f"In {family!r}, one packed row would see the row before it. Train without --packing.")
