"""Adds the per-token losses of a kind's input connection, such as the adaptive kind's penalty, to the training loss."""

from typing import Any

import torch
from torch import Tensor, nn

from .stack import HyperConnectedBackbone

IGNORED_LABEL = -100


def take_penalty(
    model: Any, labels: Tensor | None, attention_mask: Any, num_items_in_batch: Any = None
) -> Tensor | None:
    """Return the mean of the last training pass's token losses, once. Returns None if there are none.

    Args:
        labels: If there is one for each token, the mean is over the scored tokens, as the loss is.
        attention_mask: Otherwise the mean is over the tokens that this mask keeps.
        num_items_in_batch: The scored tokens of all micro-batches of the step, if the loss is divided by that number.
    """
    total, is_scored = None, None if labels is None else labels != IGNORED_LABEL
    if is_scored is not None and is_scored.ndim == 2 and model.can_generate():  # a position predicts the next label
        is_scored = nn.functional.pad(is_scored[:, 1:], (0, 1))
    for module in model.modules():
        if not isinstance(module, HyperConnectedBackbone) or (losses := module.hc_stack.token_losses) is None:
            continue
        module.hc_stack.token_losses = None
        masks: list[Any] = [
            mask for mask in (is_scored, attention_mask) if getattr(mask, "shape", None) == losses.shape
        ]
        mask = masks[0].to(losses) if masks else torch.ones_like(losses)
        penalty = (losses * mask).sum() / mask.sum().clamp_min(1)
        if num_items_in_batch is not None and is_scored is not None:
            penalty = penalty * (is_scored.sum() / num_items_in_batch).to(penalty).sum()
        total = penalty if total is None else total + penalty.to(total)
    return total


def add_token_losses(model: nn.Module, args: tuple, kwargs: dict[str, Any], output: Any) -> Any:
    """Add the penalty to the loss in `output`, if there is a loss. This function is a forward hook."""
    loss = output[0] if model.training else None  # a loss comes first, also in a tuple
    if not isinstance(loss, Tensor) or loss.ndim:
        return output
    penalty = take_penalty(model, *map(kwargs.get, ("labels", "attention_mask", "num_items_in_batch")))
    if penalty is None:
        return output
    if isinstance(output, tuple):
        return loss + penalty.to(loss.device), *output[1:]
    output["loss"] = loss + penalty.to(loss.device)
    return output
