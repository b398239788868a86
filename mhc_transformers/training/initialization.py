"""Where a model from scratch starts otherwise than Transformers and `convert` would start it."""

from typing import Any

import torch

from ..connections import Connection, get_connection_class

EMBEDDING_STD = 0.1


@torch.no_grad()
def measure_embedding_std(model: Any) -> torch.Tensor:
    """Return the standard deviation of the embeddings, as the first layer gets them."""
    table = model.get_input_embeddings()
    sample = table(torch.arange(min(1024, len(table.weight))))  # Gemma's module multiplies them
    return sample.std() * getattr(model.config, "embedding_multiplier", 1)


@torch.no_grad()
def scale_embeddings(model: Any, std: float | None) -> None:
    """Transformers draws them so small that a narrow model's first sublayers drown them."""
    table = model.get_input_embeddings()
    if std is None and table.weight is model.get_output_embeddings().weight:  # they set the first logits too
        table.weight *= max(1, table.weight.shape[1] ** -0.5 / table.weight.std())
        return
    table.weight *= (std or EMBEDDING_STD) / measure_embedding_std(model)


def initialize_connections(model: Any) -> str | None:
    """Apply the kind's own initialization for pretraining, and return its description if it has one."""
    connections = [module for module in model.modules() if isinstance(module, Connection)]
    return get_connection_class(model.config.hc_kind).initialize_for_pretraining(connections, model.config.settings)
