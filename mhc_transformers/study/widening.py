"""A config that is widened to a given number of parameters."""

import bisect
import math
from collections.abc import Callable
from typing import Any

import torch
from transformers import AutoModelForCausalLM

from ..training.pretraining_job import require_runnable

MLP_FIELDS = ("intermediate_size", "moe_intermediate_size", "n_inner", "ffn_dim", "ffn_hidden_size", "decoder_ffn_dim")
WIDTH_FIELDS = ("word_embed_proj_dim",)  # that follow the hidden size while they equal it
MAX_WIDENING = 16
ALIGNMENT, MIN_ALIGNED_WIDTH = 8, 256
EXPERT_FIELDS = ("num_experts_per_tok", "num_experts", "num_local_experts")


def get_alignment(config: Any) -> int:
    """Experts' products need aligned sizes, and others run faster with them. A narrow model needs finer steps."""
    has_experts = any(getattr(config, name, None) for name in EXPERT_FIELDS)
    return ALIGNMENT if has_experts or config.hidden_size >= MIN_ALIGNED_WIDTH else 1


def count_parameters(config: Any) -> int:
    with torch.device("meta"):
        return AutoModelForCausalLM.from_config(config).num_parameters()


def resize_config(config: Any, hidden_size: int, mlp_factor: float) -> Any:
    """Return a copy of `config` with `hidden_size`, and MLPs that are `mlp_factor` times as wide."""
    fields, alignment = config.to_dict(), get_alignment(config)
    if fields.get("n_inner", 0) is None:  # GPT-2's default
        fields["n_inner"] = 4 * config.hidden_size
    sizes = {name: fields[name] for name in MLP_FIELDS if isinstance(fields.get(name), int)}
    fields |= {name: size + round(size * (mlp_factor - 1) / alignment) * alignment for name, size in sizes.items()}
    fields |= {name: hidden_size for name in WIDTH_FIELDS if fields.get(name) == config.hidden_size}
    return type(config).from_dict(fields | {config.attribute_map.get("hidden_size", "hidden_size"): hidden_size})


def find_last_index(indices: range, create_config: Callable[[int], Any], parameter_count: int) -> int:
    """Return the last of `indices` whose config has at most `parameter_count` parameters."""
    end = bisect.bisect_right(indices, parameter_count, key=lambda index: count_parameters(create_config(index)))
    return indices[max(0, end - 1)]


def widen_config(config: Any, parameter_count: int) -> Any:
    """Return `config` with about `parameter_count` parameters, and the same depth and number of heads.

    The hidden size and the MLPs grow in proportion, as far as the heads divide the hidden size. The MLPs take the rest.
    They take all of it if the family's other sizes don't follow the hidden size.
    """
    width, step = (
        config.hidden_size,
        math.lcm(2 * (getattr(config, "num_attention_heads", None) or 4), get_alignment(config)),
    )
    try:
        hidden_sizes = range(width, MAX_WIDENING * width, step)
        hidden_size = find_last_index(
            hidden_sizes, lambda size: resize_config(config, size, size / width), parameter_count
        )
        require_runnable(AutoModelForCausalLM.from_config(resize_config(config, hidden_size, 1)), "the wider model")
    except Exception:  # each family checks its sizes in its own way
        hidden_size = width
    resolution = 8 * width
    factors = range(8 * hidden_size, MAX_WIDENING * resolution)
    factor = find_last_index(
        factors, lambda index: resize_config(config, hidden_size, index / resolution), parameter_count
    )
    return resize_config(config, hidden_size, factor / resolution)
