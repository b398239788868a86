"""`MHCCallback`: the measurements as training curves."""

import logging
from collections import defaultdict
from contextlib import ExitStack
from typing import Any

import torch
from transformers import Trainer, TrainerCallback

from ..modeling.native import iterate_connection_parameters
from .measurements import MetricRecorder
from .report import Report

DEFAULT_INTERVAL = 50
logger = logging.getLogger("mhc_transformers")


class MHCCallback(TrainerCallback):
    """Logs the streams' measurements as `mhc/*` values, to whatever `report_to` names. Ignores a plain model.

    The callback measures a step's own forward pass, and adds no work to the other steps.

    Args:
        trainer: The trainer that gets this callback: `trainer.add_callback(MHCCallback(trainer))`.
        every: The interval between measurements, in steps.

    Attributes:
        report: The latest full report.
    """

    def __init__(self, trainer: Trainer, every: int = DEFAULT_INTERVAL) -> None:
        if every < 1:
            raise ValueError(f"every must be at least 1, not {every}.")
        self.trainer, self.every = trainer, every
        self.recorder: Any = None
        self.eager_mode = ExitStack()
        self.report: Report | None = None
        self.norms: dict[str, float] = {}
        self.announced: set[str] = set()

    def on_train_begin(self, *_: Any, **__: Any) -> None:
        if self.recorder:
            self.recorder.detach()
        self.eager_mode.close()
        model = self.trainer.model  # `model_init` makes a new one for each run
        self.recorder = MetricRecorder(model) if any(iterate_connection_parameters(model)) else None

    def on_step_begin(self, args: Any, state: Any, control: Any, **_: Any) -> None:
        if self.recorder and (state.global_step + 1) % self.every == 0:
            self.recorder.attach()
            self.eager_mode.enter_context(torch.compiler.set_stance("force_eager"))  # compiled code skips new hooks

    def on_pre_optimizer_step(self, *_: Any, **__: Any) -> None:
        if self.recorder and self.recorder.handles:
            self.norms = compute_gradient_norms(self.trainer.model)

    def on_step_end(self, args: Any, state: Any, control: Any, **_: Any) -> None:
        if not (self.recorder and self.recorder.handles):
            return
        self.recorder.detach()
        self.eager_mode.close()
        if not (sublayers := self.recorder.collect()):
            return
        self.report = Report(sublayers)
        values = self.report.summary | self.norms | {"findings": len(self.report.findings)}
        for key in ("read_share", "write_share"):
            shares = self.report.column(key).mean(0) if self.report.has_metrics(key) else ()
            values |= {f"{key}/{stream}": float(share) for stream, share in enumerate(shares)}
        due = control.should_log  # logging clears it, and Trainer would skip its own line
        self.trainer.log({f"mhc/{name}": value for name, value in values.items()})
        control.should_log = due
        for finding in self.report.findings:
            if finding.code not in self.announced and state.is_world_process_zero:
                self.announced.add(finding.code)
                logger.warning("Step %d: %s %s", state.global_step, finding.message, finding.remedy)


def compute_gradient_norms(model: torch.nn.Module) -> dict[str, float]:
    """Of each kind of connection parameter, after clipping."""
    grads = defaultdict(list)
    for kind, parameter, _ in iterate_connection_parameters(model):
        if parameter.grad is not None:
            grads[kind].append(parameter.grad)
    norms = {name: torch.nn.utils.get_total_norm(found) for name, found in grads.items()}
    return {
        f"grad_norm/{name}": float(n.full_tensor() if hasattr(n, "full_tensor") else n) for name, n in norms.items()
    }
