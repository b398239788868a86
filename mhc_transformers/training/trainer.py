"""`MHCTrainer`."""

from typing import Any

import torch

from ..integrations import install_patches
from ..integrations.transformers import read_only_checkpoint_version
from ..modeling.token_losses import take_penalty
from .optimizers import MuonWithAdamW, Rates, split_parameter_groups
from .tensor_parallel import TensorParallelTrainer


class MHCTrainer(TensorParallelTrainer):
    """`Trainer` with optimiser groups for the connections. On a plain model it trains as `Trainer` does.

    It also mixes into other trainers: `class MHCSFTTrainer(MHCTrainer, SFTTrainer): ...`. With a `tp_size` in
    `args.parallelism_config`, it calls `apply_sequence_parallel`.

    Args:
        hc_learning_rate: For the connections' `bias`. Its default follows from the backbone's learning rate.
        hc_weight_learning_rate: For their `weight`. Its default follows from the backbone's rate and the width.
        hc_scale_learning_rate: For their `scale`. Its default follows from the rate of `bias`.
        muon: Train matrices with Muon and the rest with AdamW, as DeepSeek-V4 does, in place of `args.optim`.
    """

    optimizer: Any

    def __init__(
        self,
        *args: Any,
        hc_learning_rate: float | None = None,
        hc_weight_learning_rate: float | None = None,
        hc_scale_learning_rate: float | None = None,
        muon: bool = False,
        **kwargs: Any,
    ) -> None:
        self.hc_rates, self.muon = Rates(hc_learning_rate, hc_weight_learning_rate, hc_scale_learning_rate), muon
        install_patches()
        super().__init__(*args, **kwargs)
        if self.optimizer is not None and (muon or self.hc_rates != Rates()):
            raise ValueError(
                "An optimiser was passed in, so muon and the hc_* rates can't apply. See parameter_groups()."
            )

    def compute_loss(
        self, model: Any, inputs: dict, return_outputs: bool = False, num_items_in_batch: Any = None
    ) -> Any:
        """Add the connections' penalty if the model has not, because it computed no loss of its own."""
        batch = dict(inputs)  # Trainer removes the labels
        result = super().compute_loss(model, inputs, return_outputs, num_items_in_batch)
        if getattr(getattr(self.model, "config", None), "model_type", None) != "mhc":
            return result
        penalty = take_penalty(self.model, batch.get("labels"), batch.get("attention_mask"), num_items_in_batch)
        if penalty is None:
            return result
        if num_items_in_batch is not None and self.args.average_tokens_across_devices:
            penalty = penalty * (self.accelerator.num_processes // self.get_tp_size())
        return (result[0] + penalty, *result[1:]) if return_outputs else result + penalty

    def _load_from_checkpoint(self, *args: Any, **kwargs: Any) -> None:
        with read_only_checkpoint_version():
            super()._load_from_checkpoint(*args, **kwargs)

    def _load_optimizer_and_scheduler(self, *args: Any, **kwargs: Any) -> None:
        """Muon takes the groups of a saved state, which may be fewer than the scheduler was created for."""
        super()._load_optimizer_and_scheduler(*args, **kwargs)
        if self.muon:
            del getattr(self.lr_scheduler, "lr_lambdas", [])[len(self.optimizer.param_groups) :]

    def create_optimizer(self, model: torch.nn.Module | None = None) -> Any:
        if self.optimizer is not None:
            return self.optimizer
        optimizer = super().create_optimizer(model)
        model = self.model if model is None else model
        optimizer.param_groups[:] = split_parameter_groups(optimizer.param_groups, model, self.hc_rates)
        if self.muon:
            betas = (self.args.adam_beta1, self.args.adam_beta2)
            self.optimizer = MuonWithAdamW(optimizer.param_groups, model, betas=betas, eps=self.args.adam_epsilon)
        return self.optimizer
