"""`pretrain`: a model from a config, trained to a budget of tokens or time, alone or beside its plain baseline."""

import copy
import dataclasses
import math
import os
from pathlib import Path
from typing import Any

from ..checkpoints.loading import Checkpoint, open_checkpoint, resolve_max_length
from ..checkpoints.source import is_multimodal
from ..connections import create_settings, get_connection_class
from ..connections.config import DEFAULT_KIND
from ..data.concatenated import ConcatenatedDataset
from ..data.streaming import StreamedDataset
from ..data.summary import log_on_main_process
from ..modeling.native import has_native_mhc
from .arguments import create_training_arguments, format_option, get_machine_defaults, require_valid_fields
from .comparison import ARMS, is_written, pair_curves, require_only_comparison, write_comparison
from .corpus import Corpus, read_corpus, require_streamable
from .extension import ExtendableRun
from .jobs import Scores
from .pretraining_job import Job
from .schedule import UNKNOWN_STEPS, Schedule
from .tensor_parallel import describe_processes, get_tp_size

DEFAULTS = {
    "per_device_train_batch_size": 8,
    "per_device_eval_batch_size": 8,
    "warmup_steps": 100,
    "weight_decay": 0.1,
    "adam_beta2": 0.95,
    "logging_steps": 50,
    "save_steps": 500,
}
FIXED = (
    *("max_steps", "num_train_epochs", "lr_scheduler_type", "lr_scheduler_kwargs", "eval_strategy", "eval_delay"),
    *("save_total_limit", "save_only_model", "load_best_model_at_end", "metric_for_best_model", "greater_is_better"),
)
UNSET_OPTIONS = (("connect_after", 0), ("hc_backend", "auto"))
RATES = ("hc_learning_rate", "hc_weight_learning_rate", "hc_scale_learning_rate")


def compute_default_learning_rate(width: int, tokens_per_step: int) -> float:
    """With small batches the best rate goes as √tokens / width. Large ones get the 3e-4 that is usual at 4096."""
    narrowness = 64 / width
    return float(f"{0.004 * min(narrowness * math.sqrt(tokens_per_step / 2048), narrowness**0.6):.2g}")


def require_budget(max_tokens: int | None, max_seconds: float | None, connect_after: int, compare: bool) -> None:
    if (max_tokens is None) == (max_seconds is None):
        raise ValueError("Give one budget: either max_tokens (--max-tokens) or max_seconds (--max-seconds).")
    if max_tokens is not None and not 0 <= connect_after < max_tokens < math.inf:
        raise ValueError("max_tokens must be above 0, and connect_after below max_tokens.")
    if max_seconds is not None and not 0 < max_seconds < math.inf:
        raise ValueError(f"max_seconds must be above 0, not {max_seconds}.")
    if max_seconds and (compare or connect_after):
        raise ValueError(
            f"{'--compare' if compare else '--connect-after'} needs --max-tokens, not --max-seconds. `mhc study` "
            "compares models at equal time."
        )


def require_own_schedule(arguments: dict[str, Any]) -> None:
    if fixed := sorted(arguments.keys() & {*FIXED}):
        options = ", ".join(f"{name} ({format_option(name)})" for name in fixed)
        raise ValueError(f"pretrain has its own schedule, set by --max-tokens, and takes no {options}.")
    if arguments.get("save_strategy", "steps") not in ("steps", "no"):
        raise ValueError(f"--save-strategy must be steps or no, not {arguments['save_strategy']}.")
    if 0 < arguments.get("warmup_steps", 0) < 1:
        raise ValueError("A share of steps would tie the warm-up to the budget. Give warmup_steps as a count.")


def resolve_source_and_settings(checkpoint: Checkpoint, given: dict[str, Any], has_baseline: bool) -> tuple[Any, dict]:
    """The plain config, and the connections' settings: those `given`, else those of a converted config."""
    config = checkpoint.config
    if is_multimodal(config):
        raise ValueError(
            f"{checkpoint.name} is a multimodal config. Save its text_config into a directory, with the tokenizer."
        )
    if has_native_mhc(config) and (has_baseline or given.keys() - {"hc_backend"}):
        raise ValueError(
            f"{checkpoint.name} has mHC of its own, so it has no plain baseline, and its config has the settings."
        )
    has_same_kind = checkpoint.converted and given.get("hc_kind", config.hc_kind) == config.hc_kind
    settings = (config.settings.get_saved_values() if has_same_kind else {}) | given
    source = copy.deepcopy(config.source_config if checkpoint.converted else config)
    source.name_or_path = ""
    vars(source).pop("quantization_config", None)
    settings = dataclasses.asdict(create_settings(**settings))
    if settings["hc_stream_dtype"] == "auto" and "hc_stream_dtype" not in given:
        del settings["hc_stream_dtype"]  # `pretrain` picks it
    return source, settings


def require_connection_options_apply(options: dict[str, Any], plain: bool, compare: bool) -> None:
    if plain and compare:
        raise ValueError("--compare trains the plain baseline too, so leave --plain out.")
    given = [name for name, value in options.items() if value is not None and (name, value) not in UNSET_OPTIONS]
    if plain and given:
        raise ValueError(f"{format_option(given[0])} has no effect with --plain, which trains no connections.")


def create_schedule(
    max_tokens: int, connect_after: int, tokens_per_step: int, warmup_steps: int, version: int
) -> Schedule:
    steps = math.ceil(max_tokens / tokens_per_step)
    connect_at = min(steps - 1, round(connect_after / tokens_per_step))
    if connect_after and not connect_at and version > 1:
        raise ValueError(
            f"--connect-after {connect_after} rounds to 0 of {steps} step(s) of {tokens_per_step} tokens. Raise it, or "
            "leave it out."
        )
    return Schedule(steps, warmup_steps, connect_at)


def log_schedule(
    schedule: Schedule, sequences: ConcatenatedDataset | StreamedDataset, batch: int, learning_rate: float
) -> None:
    steps, is_timed = schedule.steps, schedule.steps == UNKNOWN_STEPS
    budget = f"{schedule.max_seconds:g} seconds in steps" if is_timed else f"{steps:,} step(s)"
    is_counted = not is_timed and isinstance(sequences, ConcatenatedDataset)
    passes = f": {steps * batch / len(sequences):.2g} pass(es) over the data" * is_counted
    log_on_main_process(
        f"{budget} of {batch} × {sequences.length} tokens{passes}, at a peak learning rate of {learning_rate:g}."
    )
    if (reached := max(map(schedule.factor, range(min(steps, schedule.warmup + 1))))) < 1:
        log_on_main_process(
            f"The run ends during its {schedule.warmup} steps of warm-up, and reaches only {reached:.0%} of that rate. "
            "Lower --warmup-steps, or raise --max-tokens."
        )


def pretrain(
    config: str | os.PathLike,
    data: Any,
    output: str | os.PathLike,
    max_tokens: int | None = None,
    *,
    max_seconds: float | None = None,
    plain: bool = False,
    compare: bool = False,
    eval_data: Any = None,
    max_length: int | None = None,
    streaming: bool | None = None,
    embedding_std: float | None = None,
    connect_after: int = 0,
    muon: bool = False,
    chat_template: Any = None,
    attn_implementation: str | None = None,
    **arguments: Any,
) -> Scores:
    """Train a model from scratch. Repeating the call resumes the run, and a larger budget extends it.

    Args:
        config: A directory or a Hub id with a config and a tokenizer.
        data: A `Data`, or its `source`.
        output: The directory for the checkpoints and the result.
        max_tokens: The training budget, which is rounded up to whole steps.
        max_seconds: A budget of training time, in place of `max_tokens`. Compilation and evaluation don't count.
        plain: Train without connections.
        compare: Train with connections and without, from the same weights on the same batches.
        eval_data: The held-out data. By default a share of `data`.
        max_length: The tokens in a window. By default 1024, or the model's limit.
        streaming: Tokenize `data` during training. By default if its size is unknown or above 2 GiB.
        chat_template: A Jinja file, or a model whose template replaces the tokenizer's.
        embedding_std: The standard deviation of the initial embeddings.
        connect_after: The number of tokens that run on the plain residual first.
        muon: As for `MHCTrainer`.
        attn_implementation: As for `from_pretrained`.
        arguments: The `hc_*` settings and learning rates, and fields of `TrainingArguments`.

    Returns:
        The held-out scores `before` and `after`, the `curve` between them, the `throughput`, the `parameter_count` and
            the `gradient_norms`. With `compare`, those results are under `plain` and `mhc`, beside their
            `comparison`.
    """
    rates = {name: arguments.pop(name, None) for name in RATES}
    given = {name: arguments.pop(name) for name in list(arguments) if name.startswith("hc_")}
    if not isinstance(config, str | os.PathLike):
        raise ValueError(
            f"config must be a directory or a Hub id, not a {type(config).__name__}. Save it with a tokenizer."
        )
    require_connection_options_apply(given | rates | {"connect_after": connect_after}, plain, compare)
    require_budget(max_tokens, max_seconds, connect_after, compare)
    require_own_schedule(arguments)
    require_valid_fields(arguments, muon)
    if compare and arguments.get("push_to_hub"):
        raise ValueError("--push-to-hub takes one model, and --compare trains two. Upload them with `hf upload`.")
    if embedding_std is not None and not 0 < embedding_std < math.inf:
        raise ValueError(f"embedding_std must be above 0, not {embedding_std}.")
    output, checkpoint = Path(output), open_checkpoint(config, chat_template=chat_template)
    source, settings = resolve_source_and_settings(checkpoint, given, plain or compare)
    directories = {arm: output / arm for arm in ARMS} if compare else {ARMS[not plain]: output}
    if compare:
        require_only_comparison(output)
    runs = {arm: ExtendableRun(directory) for arm, directory in directories.items()}

    length, first = resolve_max_length(source, max_length), next(iter(runs.values()))
    defaults: dict[str, Any] = DEFAULTS | ({"ddp_find_unused_parameters": True} if connect_after else {})
    args = create_training_arguments(output, defaults, arguments)
    batch = args.train_batch_size * args.gradient_accumulation_steps * args.world_size // get_tp_size(args)
    defaults |= {"learning_rate": compute_default_learning_rate(source.hidden_size, batch * length)}
    has_fast_defaults = first.version > 1 and args.device.type == "cuda" and args.n_gpu == 1
    if has_fast_defaults:
        is_compiled = get_connection_class(settings["hc_kind"]).has_static_shapes and get_tp_size(args) == 1
        defaults |= {"torch_compile": is_compiled, "accelerator_config": {"non_blocking": True}}
    stream_default = {"hc_stream_dtype": "bfloat16"} if first.version > 1 and args.bf16 else {}
    if max_tokens:
        schedule = create_schedule(max_tokens, connect_after, batch * length, int(args.warmup_steps), first.version)
    elif max_seconds:
        schedule = Schedule(first.resolve_time_budget(max_seconds), int(args.warmup_steps), max_seconds=max_seconds)
    corpus = data
    if not isinstance(corpus, Corpus):
        streaming = first.get_streaming() if streaming is None else streaming
        corpus = read_corpus(checkpoint, data, eval_data, length, first.started, first.version, streaming)
    if corpus.reader:
        require_streamable(corpus.reader, arguments, compare)
        defaults |= {"train_sampling_strategy": "sequential"}
    sequences, held_out = corpus.create_sequences(checkpoint.tokenizer, length, batch, first.version), corpus.held_out
    log_schedule(schedule, sequences, batch, (defaults | arguments)["learning_rate"])
    job = Job(
        *(checkpoint, source, sequences, held_out, corpus.name, schedule, batch * length, embedding_std),
        *(attn_implementation, frozenset(arguments), has_fast_defaults),
    )

    shared: dict[str, Any] = {
        "config": first.hash_config(checkpoint.base, source),
        "data": corpus.get_digests(),
    }
    shared |= {"streaming": True} if corpus.reader else {}
    shared |= {"embedding_std": embedding_std, "muon": muon, **describe_processes(args), **arguments}
    shared |= {"attn_implementation": attn_implementation} if first.version > 1 else {}
    identities: dict[str, Any] = {
        "plain": shared | {"plain": True},
        "mhc": shared | settings | rates | {"connect_after": connect_after},
    }
    may_restart = any(run.may_restart for run in runs.values())  # the arms must keep the same learning rate
    for arm, run in runs.items():
        run.steps, run.started, run.version, run.may_restart = schedule.steps, first.started, first.version, may_restart
        run.set_settings(identities[arm], get_machine_defaults(arguments) | defaults | {"hc_kind": DEFAULT_KIND})
        run.ignored_settings = {*FIXED}
        run.require_same_settings()
    finished = {arm: found for arm, run in runs.items() if (found := run.get_results())}
    for arm in finished:
        runs[arm].complete_cleanup()
    if finished.keys() == runs.keys() and (not compare or is_written(output, pair_curves(finished, held_out))):
        option = "--max-tokens" if max_tokens else "--max-seconds"
        raise FileExistsError(f"{output} holds a finished run. Raise {option} to extend it, or name a new directory.")
    results = {}
    for arm, run in runs.items():
        args = create_training_arguments(run.directory, defaults | {"max_steps": schedule.steps}, arguments)
        own = (stream_default | settings, rates | {"muon": muon}) if arm == "mhc" else (None, {"muon": muon})
        results[arm] = finished.get(arm) or job.fit(run, args, *own)
    if not compare:
        return next(iter(results.values()))
    rows = pair_curves(results, held_out)
    if args.process_index == 0:
        write_comparison(output, rows)
    return results | {key: value for key, value in rows[-1].items() if "difference" in key} | {"comparison": rows}
