"""Naming the trainable parameters that get no gradient, such as a sparse attention's indexer."""

import re
from typing import Any

from transformers import TrainerCallback

from ..data.records import format_names
from ..data.summary import log_on_main_process
from ..modeling.native import iterate_connection_parameters
from .tensor_parallel import get_tp_size

# Behind a weight that starts at zero, as LoRA's does, the gradient is zero until the warm-up has moved that weight.
CHECKED_STEPS = 3
MAX_NAMES = 12


def describe_parameters(parameters: dict[str, Any]) -> str:
    owners = (re.sub(r"(?<=indexer)\..*|\.(lora_.*|weight|bias)$", "", name) for name in parameters)
    patterns = dict.fromkeys(re.sub(r"\.\d+\b", ".*", owner) for owner in owners)
    count = sum(parameter.numel() for parameter in parameters.values())
    return f"{count:,} parameters get no gradient, so they are not trained: {format_names([*patterns], MAX_NAMES)}."


class MissingGradientCallback(TrainerCallback):
    """Prints the parameters whose gradient was absent or zero in each of the first steps."""

    def __init__(self) -> None:
        self.step_count, self.pending = 0, dict[str, Any]()

    def on_pre_optimizer_step(self, args: Any, state: Any, control: Any, model: Any = None, **_: Any) -> None:
        is_sharded = args.deepspeed or args.fsdp or get_tp_size(args) > 1  # a process has a part of each gradient
        if self.step_count == 0 and not is_sharded:
            connections = {parameter for _, parameter, _ in iterate_connection_parameters(model)}  # they may join later
            self.pending = {name: p for name, p in model.named_parameters() if p.requires_grad and p not in connections}
        self.step_count += 1
        self.pending = {name: p for name, p in self.pending.items() if p.grad is None or not p.grad.any()}
        if self.step_count == CHECKED_STEPS or state.global_step + 1 == state.max_steps:
            unused = {name: p for name, p in self.pending.items() if self.step_count == CHECKED_STEPS or p.grad is None}
            self.pending = {}
            if unused:
                log_on_main_process(describe_parameters(unused))
