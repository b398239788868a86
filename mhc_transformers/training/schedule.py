"""Pretraining's schedule: warm up, hold, cool down.

Until the cool-down it doesn't depend on the budget, so a longer run can start from a shorter one's checkpoint there,
and a budget of time can fix its steps when it gets there.
"""

import itertools
import math
import time
from collections.abc import Callable
from contextlib import ExitStack
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy
import torch
from accelerate.utils import broadcast_object_list
from transformers import TrainerCallback

from ..diagnostics.ablation import use_one_stream
from ..integrations.transformers import assume_unpacked_rows
from ..modeling.native import iterate_connection_parameters
from .checked import CheckedTrainer
from .deferred import DeferredWeights
from .evaluation import Scorer

COOLDOWN = 0.2  # of the steps
CURVE_POINTS = 10
COMPILING_STEPS = 2  # the first compiles, and the second records CUDA graphs
UNKNOWN_STEPS = 10**9  # of a budget of time, before its cool-down


def get_cooldown_start(steps: int) -> int:
    return steps - max(1, round(COOLDOWN * steps))


def get_steps_for_cooldown(cooldown_start: int) -> int:
    candidates = itertools.count(max(cooldown_start + 1, int(cooldown_start / (1 - COOLDOWN)) - 1))
    return next(steps for steps in candidates if get_cooldown_start(steps) == cooldown_start)


@dataclass
class Schedule:
    steps: int
    warmup: int
    connect_at: int = 0  # the steps before it run on the plain residual
    max_seconds: float | None = None

    def factor(self, step: int, first: int = 0) -> float:
        cooling = (self.steps - step) / (self.steps - get_cooldown_start(self.steps))
        return max(0, min(1, (step - first + 1) / max(1, self.warmup)) * min(1, cooling))


def can_shard_meta_weights(plugin: Any) -> bool:
    """With either option, FSDP2 expects the weights in main memory."""
    return not plugin.cpu_ram_efficient_loading and type(plugin.cpu_offload).__name__ != "CPUOffloadPolicy"


class ScheduledTrainer(CheckedTrainer):
    schedule: Schedule
    has_fast_defaults: bool
    has_balancing_loss: bool
    flops_per_token: float
    lr_scheduler: Any
    progress: "ProgressCallback"

    def __init__(self, *args: Any, deferred: DeferredWeights | None = None, **kwargs: Any) -> None:
        self.deferred = deferred
        super().__init__(*args, **kwargs)

    def create_accelerator_and_postprocess(self) -> None:
        """Compute the deferred weights now, unless FSDP2 will shard them further and can do so on the meta device."""
        super().create_accelerator_and_postprocess()
        plugin = self.accelerator.state.fsdp_plugin if self.accelerator.is_fsdp2 else None
        if self.deferred and not (plugin and can_shard_meta_weights(plugin)):
            self.deferred.materialize_matrices()

    def create_optimizer(self, model: Any = None) -> Any:
        """Find each group's first step now, since DeepSpeed replaces the groups' parameters."""
        optimizer = super().create_optimizer(model)
        ours = {parameter for _, parameter, _ in iterate_connection_parameters(self.model)}
        self.first_steps = [self.schedule.connect_at * (group["params"][0] in ours) for group in optimizer.param_groups]
        return optimizer

    def create_scheduler(self, num_training_steps: int, optimizer: Any = None) -> Any:
        """Trainer calls this method between sharding the model and loading a checkpoint."""
        if self.deferred:
            self.deferred.materialize_matrices()
        factors: Any = [partial(self.schedule.factor, first=first) for first in self.first_steps]
        self.lr_scheduler = torch.optim.lr_scheduler.LambdaLR(optimizer or self.optimizer, factors)
        return self.lr_scheduler

    def training_step(self, model: Any, inputs: dict[str, Any], *args: Any, **kwargs: Any) -> torch.Tensor:
        """Sequences are full, so a compiled step needs no mask. Code that doesn't compile runs eagerly."""
        if self.has_balancing_loss:
            inputs = inputs | {"output_router_logits": True}
        if not self.has_fast_defaults:
            return super().training_step(model, inputs, *args, **kwargs)
        inputs = {name: value for name, value in inputs.items() if name != "attention_mask"}
        torch.compiler.cudagraph_mark_step_begin()
        with assume_unpacked_rows(), torch._dynamo.config.patch(suppress_errors=True):
            return super().training_step(model, inputs, *args, **kwargs)

    def _maybe_log_save_evaluate(self, loss: Any, gradient_norm: Any, *args: Any, **kwargs: Any) -> None:
        self.progress.record_gradient_norm(self.state, self.control, gradient_norm)
        super()._maybe_log_save_evaluate(loss, gradient_norm, *args, **kwargs)

    def prediction_step(self, *args: Any, **kwargs: Any) -> Any:
        """Held-out batches vary in length, and are too few to repay a compilation."""
        with torch.compiler.set_stance("force_eager"):
            return super().prediction_step(*args, **kwargs)

    def floating_point_ops(self, inputs: Any) -> int:
        """Trainer would count the parameters again at every step."""
        return int(self.flops_per_token * inputs["input_ids"].numel())


def read_clock(device: torch.device) -> float:
    """Return the time in seconds, once `device` has finished its work."""
    if device.type != "cpu":
        torch.accelerator.synchronize(device)
    return time.perf_counter()


class ProgressCallback(TrainerCallback):
    """Keeps the learning curve in Trainer's log, which checkpoints hold.

    Its seconds leave out evaluation, saving and the steps that compile. It waits for the device only before those.

    Args:
        on_steps_fixed: Called with the total steps, once a budget of time has reached its cool-down.
    """

    def __init__(self, schedule: Schedule, scorer: Scorer, on_steps_fixed: Callable[[int], None]) -> None:
        self.on_steps_fixed, self.curve_point = on_steps_fixed, 0
        self.gradient_norms: list[Any] = []
        self.last_norm_step = 0
        self.schedule, self.scorer, self.seconds = schedule, scorer, 0.0
        self.start_time: float | None = None
        self.first_timed_step, self.earlier_seconds = 0, 0.0
        self.plain = ExitStack()

    def close(self) -> None:
        self.plain.close()

    def get_steps_per_second(self) -> float | None:
        """Return the rate of the steps that this process has timed, or None if there were none."""
        step_count = self.schedule.steps - self.first_timed_step
        return step_count / (self.seconds - self.earlier_seconds) if step_count > 0 else None

    def on_train_begin(self, args: Any, state: Any, control: Any, model: Any = None, **_: Any) -> None:
        self.seconds = max((entry.get("seconds", 0.0) for entry in state.log_history), default=0.0)
        self.first_timed_step = state.global_step + COMPILING_STEPS * bool(
            args.torch_compile or args.device.type != "cpu"
        )
        self.earlier_seconds, self.last_norm_step = self.seconds, state.global_step
        self.curve_point = self.count_curve_points(args, self.seconds)
        if state.global_step < self.schedule.connect_at:
            self.plain.enter_context(torch.compiler.set_stance("force_eager"))  # compiled code would keep the hooks
            self.plain.enter_context(use_one_stream(model, gated=False))

    def on_step_begin(self, args: Any, state: Any, control: Any, **_: Any) -> None:
        if self.start_time is None and state.global_step >= self.first_timed_step:
            self.start_time = read_clock(args.device)

    def count_curve_points(self, args: Any, seconds: float) -> int:
        """Return the number of evaluations that are due after `seconds` of a budget of time."""
        share = args.eval_steps if 0 < (args.eval_steps or 0) < 1 else 1 / CURVE_POINTS
        return int(seconds / (share * (self.schedule.max_seconds or math.inf)))

    def check_time_budget(self, args: Any, state: Any) -> bool:
        """Fix the steps if the cool-down is due, and return whether an evaluation is, by the first process's clock."""
        step, earlier_point = state.global_step, self.curve_point
        if self.start_time is None or step % max(1, step // 500):
            return False
        (seconds,) = broadcast_object_list([self.seconds + time.perf_counter() - self.start_time])
        if seconds >= (1 - COOLDOWN) * (self.schedule.max_seconds or math.inf):
            state.max_steps = self.schedule.steps = get_steps_for_cooldown(step)
            self.on_steps_fixed(self.schedule.steps)
        self.curve_point = self.count_curve_points(args, seconds)
        return self.curve_point > earlier_point

    def record_gradient_norm(self, state: Any, control: Any, norm: Any) -> None:
        """Norms stay on the device until the host waits for it anyway."""
        if norm is not None and state.global_step > self.last_norm_step:
            self.last_norm_step = state.global_step
            self.gradient_norms.append(norm.full_tensor() if hasattr(norm, "full_tensor") else norm)
        if self.gradient_norms and (control.should_evaluate or control.should_save or control.should_training_stop):
            state.log_history.append({"step": state.global_step, "gradient_norms": [*map(float, self.gradient_norms)]})
            self.gradient_norms = []

    def on_step_end(self, args: Any, state: Any, control: Any, **_: Any) -> None:
        is_timed = self.schedule.steps == UNKNOWN_STEPS
        is_due = is_timed and self.check_time_budget(args, state)
        step, steps = state.global_step, self.schedule.steps
        if step >= self.schedule.connect_at:
            self.plain.close()
        interval = args.eval_steps or -(-steps // CURVE_POINTS)
        interval = math.ceil(interval * steps) if interval < 1 else interval  # a ratio, as in TrainingArguments
        has_step_interval = not is_timed or (args.eval_steps or 0) >= 1
        control.should_evaluate = step < steps and (step % interval == 0 if has_step_interval else is_due)
        control.should_save = step < steps and (control.should_save or step == get_cooldown_start(steps))
        if self.start_time is not None and (control.should_evaluate or control.should_save or step >= steps):
            self.seconds, self.start_time = self.seconds + read_clock(args.device) - self.start_time, None
        if control.should_save:
            state.log_history.append({"step": step, "seconds": self.seconds})

    def on_epoch_end(self, args: Any, state: Any, control: Any, **_: Any) -> None:
        control.should_save = False

    def on_evaluate(self, args: Any, state: Any, control: Any, **_: Any) -> None:
        sizes = self.scorer.windows.index["scored"]
        sums = numpy.bincount(numpy.repeat(numpy.arange(len(sizes)), sizes), self.scorer.losses, len(sizes))
        state.log_history.append({"step": state.global_step, "seconds": self.seconds, "window_losses": sums.tolist()})
