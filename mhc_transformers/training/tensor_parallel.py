"""Trainer under tensor parallelism: sharding the model, and the evaluation and checkpoints that Trainer lacks there."""

from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

import torch
from accelerate import ParallelismConfig
from accelerate.utils import fsdp_utils, parse_flag_from_env, recursively_apply
from transformers import PreTrainedModel, Trainer, TrainingArguments
from transformers.trainer import SCHEDULER_NAME

from ..distributed.state import gather_state_dict
from ..integrations.patching import set_temporarily
from ..modeling.plan import find_parallel_state

OPTIMIZER_DIRECTORY = "optimizer_shards"


def get_parallelism_config(args: TrainingArguments) -> Any:
    """Return the given config, or else that of `accelerate launch`, or None."""
    is_launched = parse_flag_from_env("ACCELERATE_USE_PARALLELISM_CONFIG")
    return args.parallelism_config or (ParallelismConfig() if is_launched else None)


def get_tp_size(args: TrainingArguments) -> int:
    return getattr(get_parallelism_config(args), "tp_size", 1)


def describe_processes(args: TrainingArguments) -> dict[str, int]:
    """Return the settings of a run that decide each process's batches."""
    return {"world_size": args.world_size} | ({"tp_size": size} if (size := get_tp_size(args)) > 1 else {})


def require_supported(trainer: Trainer) -> None:
    config, args = trainer.accelerator.parallelism_config, trainer.args
    if config.dp_replicate_size * config.dp_shard_size > 1 and not trainer.accelerator.is_fsdp2:
        raise ValueError("Beside tensor parallelism, only FSDP2 averages the gradients of other batches. Enable it.")
    conflicts = {
        "DeepSpeed": trainer.is_deepspeed_enabled,
        "context parallelism": config.cp_size > 1,
        "use_liger_kernel": args.use_liger_kernel,
        "load_best_model_at_end": args.load_best_model_at_end,
    }
    if name := next((name for name, is_set in conflicts.items() if is_set), None):
        raise ValueError(f"Tensor parallelism can't be combined with {name}. Leave one of them out.")


class TensorParallelTrainer(Trainer):
    """Applies sequence parallelism if `parallelism_config` has a `tp_size`, and Transformers has not sharded the model.

    Attributes:
        tp_size: The ranks that share a batch, if this class handles them, and otherwise 1.
    """

    tp_size = 1
    optimizer: Any
    lr_scheduler: Any

    @property
    def has_only_tensor_parallelism(self) -> bool:
        """Beside FSDP2, Accelerate saves and loads the shards."""
        return self.tp_size > 1 and not self.is_fsdp_enabled

    def create_accelerator_and_postprocess(self) -> None:
        """Shard the model here, before Trainer would move all of it to each device."""
        model: Any = next((m for m in self.model.modules() if isinstance(m, PreTrainedModel)), None)
        if state := find_parallel_state(self.model):
            model._tp_size = None  # Trainer would look for a DistributedConfig
        super().create_accelerator_and_postprocess()
        tp_size = getattr(self.accelerator.parallelism_config, "tp_size", 1)
        if state and state.group.size() != tp_size:
            raise ValueError(f"This model is sharded over {state.group.size()} ranks, and tp_size is {tp_size}.")
        if tp_size == 1 or getattr(model, "_tp_size", None):
            return
        require_supported(self)
        if not state:
            from ..distributed.sequence_parallel import apply_sequence_parallel

            apply_sequence_parallel(self.model, self.accelerator.torch_device_mesh)
        self.tp_size = model._tp_size = tp_size

    def gather_without_repeats(self, data: Any) -> Any:
        """The ranks of a group are adjacent, and have the same rows."""
        gather, count = self.accelerator.gather, self.accelerator.num_processes

        def gather_first_ranks(tensors: Any) -> Any:
            return recursively_apply(lambda t: torch.cat(t.chunk(count)[:: self.tp_size]), gather(tensors))

        with set_temporarily(self.accelerator, "gather", gather_first_ranks):
            return self.accelerator.gather_for_metrics(data)

    def evaluation_loop(self, *args: Any, **kwargs: Any) -> Any:
        if self.tp_size > 1:
            self.gather_function = self.gather_without_repeats
        return super().evaluation_loop(*args, **kwargs)

    def save_model(self, *args: Any, **kwargs: Any) -> None:
        if not self.has_only_tensor_parallelism:
            return super().save_model(*args, **kwargs)
        with set_temporarily(self, "_save", partial(self._save, state_dict=gather_state_dict(self.model))):
            return super().save_model(*args, **kwargs)

    def _save_optimizer_and_scheduler(self, output_dir: str) -> None:
        if not self.has_only_tensor_parallelism:
            return super()._save_optimizer_and_scheduler(output_dir)
        from torch.distributed.checkpoint import save
        from torch.distributed.checkpoint.state_dict import get_optimizer_state_dict

        state = get_optimizer_state_dict(self.model, self.optimizer.optimizer)
        save(state, checkpoint_id=Path(output_dir, OPTIMIZER_DIRECTORY))
        if self.args.should_save:
            torch.save(self.lr_scheduler.state_dict(), Path(output_dir, SCHEDULER_NAME))

    def _load_optimizer_and_scheduler(self, checkpoint: str | None) -> None:
        """A parameter that has had no gradient has no saved state, which PyTorch's sharded loading would refuse."""
        if not checkpoint:
            return super()._load_optimizer_and_scheduler(checkpoint)
        directory = Path(checkpoint, OPTIMIZER_DIRECTORY)
        if not (self.accelerator.is_fsdp2 or directory.is_dir()):
            return super()._load_optimizer_and_scheduler(checkpoint)
        from torch.distributed.checkpoint import DefaultLoadPlanner, load
        from torch.distributed.checkpoint.state_dict import get_optimizer_state_dict, set_optimizer_state_dict

        state: Any = get_optimizer_state_dict(self.model, self.optimizer.optimizer)
        for entry in state["state"].values():  # PyTorch has created them by taking a step
            if torch.is_tensor(entry.get("step")):
                entry["step"].zero_()
        if self.accelerator.is_fsdp2:
            create_options = fsdp_utils._prepare_sd_options
            with set_temporarily(fsdp_utils, "_prepare_sd_options", lambda p: replace(create_options(p), strict=False)):
                return super()._load_optimizer_and_scheduler(checkpoint)
        load(state, checkpoint_id=directory, planner=DefaultLoadPlanner(allow_partial_load=True))
        set_optimizer_state_dict(self.model, self.optimizer.optimizer, state)
        self.lr_scheduler.load_state_dict(torch.load(Path(checkpoint, SCHEDULER_NAME), weights_only=True))
