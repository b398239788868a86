"""One arm of `pretrain`: building its model from the config, training it and publishing it."""

import copy
import dataclasses
import functools
import math
from contextlib import closing, nullcontext
from pathlib import Path
from typing import Any, NamedTuple

import torch
from accelerate.utils import parse_flag_from_env
from transformers import AutoModelForCausalLM, PrinterCallback, TrainingArguments, set_seed
from transformers import ProgressCallback as ProgressBarCallback

from ..checkpoints import auxiliary_files
from ..checkpoints.cards import write_pretraining_card
from ..checkpoints.config_file import write_config
from ..checkpoints.dtypes import set_dtype
from ..checkpoints.loading import Checkpoint
from ..checkpoints.source import create_conversion_config, explain_load_errors
from ..checkpoints.tokenizer_files import update_tokenizer_files
from ..checkpoints.weights import download_auxiliary_files
from ..conversion.in_memory import convert_in_place
from ..data.batches import collate_examples
from ..data.concatenated import ConcatenatedDataset
from ..data.streaming import StreamedDataset
from ..data.summary import log_on_main_process
from ..data.windows import Windows
from ..modeling.native import has_native_mhc
from ..modeling.native_kernels import apply_kernels
from ..modeling.tracing import compute_tower_output
from ..modeling.zero3 import suspend_zero3
from .corpus import StreamStateCallback
from .deferred import DeferredWeights
from .evaluation import Scorer
from .extension import ExtendableRun
from .gradient_norms import summarize_gradient_norms
from .initialization import initialize_connections, scale_embeddings
from .jobs import Scores, open_run, publish_run, train_and_score
from .micro_batch import fit_micro_batch
from .routing import BiasUpdateCallback, choose_balancing, fill_hash_tables
from .schedule import UNKNOWN_STEPS, ProgressCallback, Schedule, ScheduledTrainer
from .tensor_parallel import get_tp_size
from .throughput import count_flops_per_token, format_throughput, measure_throughput


def drop_training_logits(model: Any) -> None:
    """Have `model` return only its losses in training, so that the compiler fuses the head's cross-entropy.

    Logits that are returned would be copied to float32, and get a gradient of zeros of the same size.
    """
    forward = model.forward

    @functools.wraps(forward)
    def compute_losses(*args: Any, **kwargs: Any) -> Any:
        outputs = forward(*args, **kwargs)
        if not model.training or outputs.loss is None:
            return outputs
        return {"loss": outputs.loss, "aux_loss": getattr(outputs, "aux_loss", None)}

    model.forward = compute_losses


def is_sharded(args: TrainingArguments) -> bool:
    return bool(args.fsdp) or parse_flag_from_env("ACCELERATE_USE_FSDP") or get_tp_size(args) > 1


def require_runnable(model: Any, name: str) -> None:
    """Sizes that don't fit together, such as heads that don't divide the width, show only in a forward pass."""
    try:
        with torch.random.fork_rng([]):
            compute_tower_output(model, "text")
    except (RuntimeError, IndexError) as error:
        raise ValueError(f"The config of {name} gives a model that can't run. Check its sizes: {error}") from error


class Job(NamedTuple):
    """What both arms of a comparison have in common."""

    checkpoint: Checkpoint
    source: Any  # the plain config
    train: ConcatenatedDataset | StreamedDataset
    held_out: Windows
    data_name: str
    schedule: Schedule
    tokens_per_step: int
    embedding_std: float | None
    attn_implementation: str | None
    given_arguments: frozenset[str]  # the names of the user's own `TrainingArguments`
    has_fast_defaults: bool

    @suspend_zero3()
    def build_model(self, seed: int, settings: dict[str, Any] | None, deferred: DeferredWeights | None = None) -> Any:
        """A seed gives the same weights with connections and without. DeepSpeed partitions them later."""
        set_seed(seed)
        options = {"attn_implementation": self.attn_implementation} if self.attn_implementation else {}
        with explain_load_errors(self.checkpoint.base), deferred.defer_new_matrices() if deferred else nullcontext():
            model = AutoModelForCausalLM.from_config(copy.deepcopy(self.source), dtype=torch.float32, **options)
        require_runnable(model, self.checkpoint.name)
        scale_embeddings(model, self.embedding_std)
        fill_hash_tables(model, seed)
        if has_native_mhc(self.source):
            return apply_kernels(model, (settings or {}).get("hc_backend", "auto"))
        if settings is not None:
            convert_in_place(
                model, *create_conversion_config(model.config, type(model).__name__, False, None, settings)
            )
            description = None if self.schedule.connect_at else initialize_connections(model)
            log_on_main_process(f"The connections are initialized {description or 'as by convert'}.")
        return model

    def apply_fast_defaults(self, model: Any, args: TrainingArguments) -> None:
        """Fit the batches to the GPU, and replay a small step of one process from CUDA graphs."""
        given = self.given_arguments
        if not (is_sharded(args) or args.deepspeed or args.auto_find_batch_size):
            fitting_count = fit_micro_batch(model, args, self.train.length, "per_device_train_batch_size" not in given)
            size, pass_count = args.per_device_train_batch_size, args.gradient_accumulation_steps
            log_on_main_process(f"Each step is {pass_count} micro-batch(es) of {size} sequence(s) for each process.")
            if "per_device_eval_batch_size" not in given:
                args.per_device_eval_batch_size = min(args.per_device_eval_batch_size, fitting_count)
            # The graphs keep their memory, beside which an eager pass must still fit.
            is_small = pass_count == args.world_size == 1 and 2 * size <= fitting_count
            if args.torch_compile and is_small and "torch_compile_mode" not in given:
                args.torch_compile_mode = "reduce-overhead"
        drop_training_logits(model)
        torch.cuda.reset_peak_memory_stats(args.device)

    def fit(self, run: ExtendableRun, args: TrainingArguments, settings: Any, optimizer: dict) -> Scores:
        deferred = DeferredWeights() if is_sharded(args) else None
        with deferred or nullcontext():
            model = self.build_model(args.seed, settings, deferred)
            balancing, message = choose_balancing(model) if run.version > 1 else (None, "")
        if deferred:
            deferred.move_to_meta(model)
        config, scorer = copy.deepcopy(model.config), Scorer(self.held_out)
        schedule = dataclasses.replace(self.schedule, connect_at=self.schedule.connect_at if settings else 0)
        log_on_main_process(*filter(None, [message]))
        length = self.train.length
        flops_per_token, parameter_count = count_flops_per_token(model, length), model.num_parameters()
        if self.has_fast_defaults:
            self.apply_fast_defaults(model, args)

        def record_steps(steps: int) -> None:
            run.steps = steps
            if args.process_index == 0:
                run.update_record()
            log_on_main_process(f"The cool-down begins, and the run will have {steps:,} steps.")

        with (
            open_run(run, args, model) as resume,
            closing(ProgressCallback(schedule, scorer, record_steps)) as progress,
            closing(BiasUpdateCallback(model)) as bias_update,
        ):
            options: Any = scorer.options() | optimizer | {"defaults_version": run.version, "deferred": deferred}
            trainer = ScheduledTrainer(model, args, train_dataset=self.train, data_collator=collate_examples, **options)
            trainer.schedule, trainer.has_fast_defaults = schedule, self.has_fast_defaults
            trainer.has_balancing_loss, trainer.flops_per_token = balancing == "loss", flops_per_token
            trainer.progress = progress
            trainer.add_callback(progress)
            if schedule.steps == UNKNOWN_STEPS and trainer.pop_callback(ProgressBarCallback):
                trainer.add_callback(PrinterCallback)  # a bar needs a total
            if isinstance(self.train, StreamedDataset):
                trainer.add_callback(StreamStateCallback(self.train, self.tokens_per_step // length))
            if balancing == "bias":
                trainer.add_callback(bias_update)
            results = train_and_score(trainer, self.checkpoint.tokenizer, run, resume)[0]
            norms = [norm for entry in trainer.state.log_history for norm in entry.get("gradient_norms", ())]
            results |= {"learning_rate": args.learning_rate, "parameter_count": parameter_count}
            results |= {"flops_per_token": flops_per_token, "gradient_norms": summarize_gradient_norms(norms)}
            if steps_per_second := progress.get_steps_per_second():
                results["throughput"] = measure_throughput(
                    steps_per_second * self.tokens_per_step, flops_per_token, args
                )
                log_on_main_process(f"Training ran at {format_throughput(results['throughput'])}.")
            results["curve"] = [
                {"tokens": entry["step"] * self.tokens_per_step, "seconds": entry["seconds"]}
                | {
                    "loss": math.fsum(entry["window_losses"]) / self.held_out.scored,
                    "window_losses": entry["window_losses"],
                }
                for entry in trainer.state.log_history
                if "window_losses" in entry
            ]

            def complete(directory: Path) -> None:
                source = download_auxiliary_files(self.checkpoint.base)
                config.architectures = model.config.architectures
                set_dtype(config, torch.float32)
                write_config(directory, config, source)
                patterns = (*auxiliary_files.TOKENIZER_FILES, *auxiliary_files.TOKENIZER_EXTRAS)
                auxiliary_files.copy_auxiliary_files(source, directory, patterns)
                update_tokenizer_files(directory, self.checkpoint.tokenizer)
                auxiliary_files.write_generation_config(directory, self.checkpoint.generation)
                write_pretraining_card(
                    directory, self.checkpoint.base, self.data_name, config.model_type == "mhc", results
                )

            publish_run(trainer, run, torch.float32, complete, results=results)
        return results
