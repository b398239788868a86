"""The commands' trainer: `MHCTrainer`, mended where it would go on with a wrong result."""

import math
from pathlib import Path
from typing import Any

import torch
import transformers.trainer
from transformers.trainer_pt_utils import LabelSmoother

from ..checkpoints.adapter_loading import WRAPPERS
from ..checkpoints.output_directory import STAGE, remove_path, wrap_write_errors
from ..data.layouts import IGNORED
from ..integrations.patching import set_temporarily
from ..modeling.zero3 import get_full_shape
from .gradient_check import MissingGradientCallback
from .routing import get_balancing_coefficient
from .trainer import MHCTrainer

MAX_UNCHECKED_LOSSES = 100
UPLOAD = "upload"  # in the run's STAGE


def require_finite(loss: float, when: str) -> None:
    if not math.isfinite(loss):
        raise FloatingPointError(
            f"The loss is {loss} {when}, so the run stopped. With a lower learning rate, it starts afresh."
        )


def find_undecayed_names(model: Any) -> set[str]:
    """Return the vectors, and the decay rates of state-space layers. Trainer goes by names, and misses some."""
    return {
        name
        for name, parameter in model.named_parameters()
        if len(get_full_shape(parameter)) < 2 or name.endswith(".A_log")
    }


class CheckedTrainer(MHCTrainer):
    """
    Args:
        defaults_version: That of the run, whose optimizer state must fit the groups.
    """

    def __init__(self, *args: Any, defaults_version: int, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        self.unchecked_losses: list[tuple[int, torch.Tensor]] = []
        self.args.logging_nan_inf_filter = False  # it waits for the device at every step
        self.undecayed_names = find_undecayed_names(self.model) if defaults_version > 1 else set()
        # The decoder of an encoder-decoder family expects labels that are shifted already.
        needs_own_loss = self.args.label_smoothing_factor or hasattr(
            self.model.config.get_text_config(), "decoder_layers"
        )
        self.smooth_labels = LabelSmoother(self.args.label_smoothing_factor) if needs_own_loss else None
        self.label_smoother = None
        self.model_accepts_loss_kwargs = True  # `compute_loss` does, for any model
        self.add_callback(MissingGradientCallback())

    def get_decay_parameter_names(self, model: Any) -> list[str]:
        names = super().get_decay_parameter_names(model)
        return [name for name in names if WRAPPERS.sub("", name) not in self.undecayed_names]

    def training_step(self, *args: Any, **kwargs: Any) -> torch.Tensor:
        loss = super().training_step(*args, **kwargs)
        self.unchecked_losses.append((self.state.global_step + 1, loss.clone()))
        return loss

    def _maybe_log_save_evaluate(self, *args: Any, **kwargs: Any) -> None:
        """Trainer would go on after a non-finite loss. Reading one waits for the device, so they are read in groups."""
        control, losses = self.control, self.unchecked_losses
        is_due = control.should_log or control.should_save or control.should_evaluate or control.should_training_stop
        if losses and (is_due or losses[-1][1].is_cpu or len(losses) >= MAX_UNCHECKED_LOSSES):
            self.unchecked_losses = []
            for (step, _), loss in zip(losses, torch.stack([loss for _, loss in losses]).tolist(), strict=True):
                require_finite(loss, f"at step {step}")
        super()._maybe_log_save_evaluate(*args, **kwargs)

    def compute_mean_loss(self, model: Any, inputs: dict[str, Any]) -> tuple[torch.Tensor, Any]:
        """Return the mean over a micro-batch's tokens, with any balancing loss, and the model's outputs."""
        if self.smooth_labels is None:
            outputs = model(**inputs)
            return outputs["loss"], outputs
        outputs = model(**{name: value for name, value in inputs.items() if name != "labels"})
        loss, balancing = self.smooth_labels(outputs, inputs["labels"], shift_labels=True), outputs.get("aux_loss")
        if torch.is_tensor(balancing):
            loss = loss + get_balancing_coefficient(self.model.config) * balancing.mean()
        return loss, outputs

    def compute_loss(
        self, model: Any, inputs: dict, return_outputs: bool = False, num_items_in_batch: Any = None
    ) -> Any:
        """Weight each micro-batch's mean by its share of the step's tokens, so that the step equals one batch.

        Transformers leaves that to each family. Some ignore `num_items_in_batch`, and none scales its balancing loss.
        """

        def compute_weighted_loss(num_items_in_batch: Any = None, **inputs: Any) -> Any:
            loss, outputs = self.compute_mean_loss(model, inputs)
            if model.training and num_items_in_batch is not None:
                shards = (inputs["labels"] != IGNORED).chunk(loss.numel())  # DataParallel has a mean for each device
                counts = torch.stack([shard.sum() for shard in shards]).view(loss.shape)
                loss = torch.where(counts > 0, loss * (counts / num_items_in_batch.flatten()[0].clamp(min=1)), 0)
            return {"loss": loss.clone()} | {name: value for name, value in outputs.items() if name != "loss"}

        count = num_items_in_batch if model.training else None
        return super().compute_loss(compute_weighted_loss, inputs, return_outputs, count)

    def create_scheduler(self, num_training_steps: int, *args: Any, **kwargs: Any) -> Any:
        """A warm-up's first step has a rate of 0. Trainer rounds a share up, which wastes a short run."""
        if self.args.warmup_steps < 1:
            self.args.warmup_steps = int(self.args.warmup_steps * num_training_steps)
        return super().create_scheduler(num_training_steps, *args, **kwargs)

    def get_batch_samples(self, *args: Any, **kwargs: Any) -> tuple[list, Any]:
        """Resumed from the last step's checkpoint, Trainer would take one step more."""
        finished = self.state.global_step >= self.state.max_steps
        return ([], None) if finished else super().get_batch_samples(*args, **kwargs)

    def evaluate(self, *args: Any, **kwargs: Any) -> Any:
        """Score every window, and leave the random state alone, so that evaluating more often changes no weight."""
        device = self.args.device
        devices = [] if device.type == "cpu" else [device]
        with (
            torch.random.fork_rng(devices, device_type=device.type if devices else "cuda"),
            set_temporarily(self.args, "dataloader_drop_last", False),
        ):
            return super().evaluate(*args, **kwargs)

    def _get_eval_sampler(self, eval_dataset: Any) -> Any:
        """In order, so that each loss can be traced to its row."""
        return torch.utils.data.SequentialSampler(eval_dataset)

    def _save_checkpoint(self, *args: Any, **kwargs: Any) -> None:
        """Keep a plain MoE model's experts under the names that resuming looks for, as a converted model does."""
        with (
            set_temporarily(self.model, "_weight_conversions", []),
            wrap_write_errors(f"{self.args.output_dir}/checkpoint-{self.state.global_step}"),
        ):
            super()._save_checkpoint(*args, **kwargs)

    def _push_from_checkpoint(self, checkpoint_directory: str) -> None:
        """Trainer would copy the checkpoint's weights into the output directory, over those of a finished run."""
        directory = Path(self.args.output_dir, STAGE, UPLOAD)
        directory.mkdir(parents=True, exist_ok=True)
        with set_temporarily(self.args, "output_dir", str(directory)):
            super()._push_from_checkpoint(checkpoint_directory)

    def finish_checkpoint_uploads(self) -> None:
        if self.args.push_to_hub and self.is_world_process_zero():
            self._finish_current_push()
            remove_path(Path(self.args.output_dir, STAGE, UPLOAD))

    def upload_output(self) -> None:
        """Upload the finished directory as it is. `push_to_hub` would save the model again, with Trainer's card."""
        if self.args.push_to_hub and self.is_world_process_zero():
            try:
                transformers.trainer.hf_api().upload_folder(
                    repo_id=self.hub_model_id,
                    folder_path=self.args.output_dir,
                    commit_message="End of training",
                    token=self.args.hub_token,
                    revision=self.args.hub_revision,
                    ignore_patterns=[".*", "checkpoint-*"],
                )
            except OSError as error:
                raise OSError(
                    f"The model is saved in {self.args.output_dir}, but its upload failed: {error}. Upload it with "
                    "`hf upload`."
                ) from error
