"""`run_study`."""

import json
import math
import os
import tempfile
from collections.abc import Sequence
from contextlib import ExitStack
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch
import xxhash
from filelock import FileLock
from transformers import AutoModelForCausalLM

from ..checkpoints.cards import get_public_name
from ..checkpoints.loading import Checkpoint, open_checkpoint, resolve_max_length
from ..checkpoints.output_directory import list_entries, write_atomically
from ..checkpoints.source import explain_load_errors
from ..data.summary import log_on_main_process
from ..training.arguments import create_training_arguments, format_option, get_machine_defaults, require_valid_fields
from ..training.extension import hash_config_file
from ..training.initialization import EMBEDDING_STD, measure_embedding_std, scale_embeddings
from ..training.pretrain import (
    DEFAULTS,
    compute_default_learning_rate,
    require_own_schedule,
    resolve_source_and_settings,
)
from ..training.recording import select_identity
from .analysis import analyze_study
from .arms import parse_arms
from .journal import JOURNAL, Journal
from .page import render_page
from .plan import Model, Plan
from .progress import RunSeconds, format_duration, measure_progress, measure_run_seconds
from .stored_corpus import CORPUS, DRAFT, METADATA, load_corpus, store_corpus
from .tables import format_markdown
from .training import Setup, estimate_run_seconds
from .workers import call_in_workers, create_environments, list_gpus, run_worker

SETUP_LOCK = ".setup.lock"
REFUSED_FIELDS = {
    "push_to_hub": "a study keeps no model. Train the best arm with `mhc pretrain`",
    "data_seed": "each seed sets the order of its own batches",
    **dict.fromkeys(("fsdp", "deepspeed", "parallelism_config"), "each run takes one device"),
}


def require_study_options(numbers: dict[str, Any], arguments: dict[str, Any], muon: bool) -> None:
    for name, value in numbers.items():
        if value is not None and not 0 < value < math.inf:
            raise ValueError(f"{name} ({format_option(name)}) must be above 0, not {value}.")
    for name in arguments:
        if cause := REFUSED_FIELDS.get(name, "write it in an arm, as in mhc:hc_mult=2" * name.startswith("hc_")):
            raise ValueError(f"{format_option(name)} doesn't apply to a study: {cause}.")
    require_valid_fields(arguments, muon)
    require_own_schedule(arguments)
    if int(os.environ.get("WORLD_SIZE", "1")) > 1:
        raise ValueError("A study needs no launcher, since each run takes one device. Start it once on each machine.")


def hash_tokenizer(checkpoint: Checkpoint) -> str:
    tokenizer = checkpoint.tokenizer
    facts = [sorted(tokenizer.get_vocab().items()), tokenizer.eos_token_id, tokenizer.chat_template]
    return xxhash.xxh3_64_hexdigest(json.dumps(facts).encode())


def find_default_embedding_std(checkpoint: Checkpoint, source: Any) -> float:
    if not getattr(source, "tie_word_embeddings", False):
        return EMBEDDING_STD
    with torch.random.fork_rng([]), explain_load_errors(checkpoint.base):
        torch.default_generator.manual_seed(0)
        model = AutoModelForCausalLM.from_config(source, dtype=torch.float32)
    scale_embeddings(model, None)
    return float(f"{measure_embedding_std(model):.2g}")


def create_models(
    checkpoints: list[Checkpoint], tokens_per_step: int, learning_rate: float | None, embedding_std: float | None
) -> list[Model]:
    models: list[Model] = []
    for checkpoint in checkpoints:
        if hash_tokenizer(checkpoint) != hash_tokenizer(checkpoints[0]):
            raise ValueError(
                f"{checkpoints[0].name} and {checkpoint.name} have different tokenizers, so their losses can't be "
                "compared."
            )
        source = resolve_source_and_settings(checkpoint, {}, has_baseline=True)[0]
        name, config_hash = get_public_name(checkpoint.base), hash_config_file(checkpoint.base)
        if any(model.config_hash == config_hash for model in models):
            raise ValueError(f"The config of {checkpoint.name} is given twice.")
        name += f" ({len(models) + 1})" * any(model.name == name for model in models)
        rate = learning_rate or compute_default_learning_rate(source.hidden_size, tokens_per_step)
        std = embedding_std or find_default_embedding_std(checkpoint, source)
        models.append(Model(name, checkpoint.base, config_hash, rate, std))
    return models


def require_same_study(directory: Path, settings: dict[str, Any]) -> None:
    if (directory / JOURNAL).is_file():
        saved = Journal(directory).get_settings() or settings
        if changed := sorted(key for key in saved | settings if saved.get(key) != settings.get(key)):
            raise FileExistsError(
                f"{directory} holds a study with another {', '.join(changed)}. Repeat its command to resume it, or "
                "name a new directory; nothing was changed."
            )
    elif directory.exists() and not (
        directory.is_dir()
        and (list_entries(directory) <= {SETUP_LOCK, DRAFT} or (directory / CORPUS / METADATA).is_file())
    ):
        raise FileExistsError(
            f"{directory} holds something other than a study. Name a new directory; nothing was changed."
        )


def estimate_study(
    setup: Setup, plan: Plan, results: dict[str, Any], environments: list[dict[str, str]]
) -> tuple[RunSeconds, dict[str, Any]]:
    """Time each arm that has unfinished runs and no finished one, and print the estimate."""
    known = measure_run_seconds(plan, results)
    untimed = {
        (model.name, arm.name): (model.config, arm.options)
        for model in plan.models
        for arm in plan.arms
        if (model.name, arm.name) not in known and plan.count_runs(model, results)[arm.name][1]
    }
    if untimed:
        log_on_main_process("Timing a few steps of each arm.")
        times = call_in_workers(environments[:1], estimate_run_seconds, setup, list(untimed.values()))
        known |= dict(zip(untimed, times, strict=True))
    finished_count, open_count, seconds = measure_progress(plan, results, known)
    estimate: dict[str, Any] = {"run_count": finished_count + open_count, "finished_run_count": finished_count}
    estimate |= {"estimated_seconds": seconds / len(environments), "workers": len(environments)}
    return known, estimate


def format_estimate(estimate: dict[str, Any]) -> str:
    return (
        f"About {estimate['run_count']} runs, of which {estimate['finished_run_count']} have finished. The estimated "
        f"time is {format_duration(estimate['estimated_seconds'])} with {estimate['workers']} worker(s), and more if "
        "the search extends its grid."
    )


def run_study(
    config: str | os.PathLike | Sequence[str | os.PathLike],
    data: Any,
    output: str | os.PathLike,
    max_tokens: int,
    *,
    arms: Sequence[str] = ("plain", "mhc"),
    seeds: int = 3,
    max_trials: int = 16,
    workers: int | None = None,
    dry_run: bool = False,
    learning_rate: float | None = None,
    embedding_std: float | None = None,
    eval_data: Any = None,
    max_length: int | None = None,
    streaming: bool | None = None,
    muon: bool = False,
    chat_template: Any = None,
    attn_implementation: str | None = None,
    hc_backend: str = "auto",
    **arguments: Any,
) -> dict[str, Any]:
    """Tune each arm alike, and compare it with the first at equal tokens, equal time and equal parameters.

    Repeating the call resumes the study, and reuses the finished runs for more arms, seeds or configs.

    Args:
        config: A directory or a Hub id with a config and a tokenizer, or a list of several sizes.
        data: A `Data`, or its `source`.
        output: The directory for `study.json`, `study.html`, `study.md`, the tokens and the unfinished runs.
        max_tokens: The training budget of each run.
        arms: Each is `"plain"`, a kind, or a kind with settings, such as `"mhc:hc_mult=2,hc_mixing=identity"`.
        seeds: The number of paired seeds for the verdict.
        max_trials: The most tuning runs for each arm.
        workers: The number of runs at a time on this machine. By default one for each GPU, or one on a CPU.
        dry_run: Only estimate the number of runs and their time. Nothing is written to `output`.
        learning_rate: The centre of the search. By default `pretrain`'s.
        embedding_std: The centre of the search. By default `pretrain`'s.
        eval_data: As for `pretrain`.
        max_length: As for `pretrain`.
        streaming: Tokenize only as much of `data` as the runs need. By default as for `pretrain`.
        muon: As for `pretrain`.
        chat_template: As for `pretrain`.
        attn_implementation: As for `pretrain`.
        hc_backend: As for `convert`.
        arguments: Fields of `TrainingArguments`, for every run.

    Returns:
        The content of `study.json`. With `dry_run`, the `run_count` and the `estimated_seconds`.
    """
    numbers = {"max_tokens": max_tokens, "seeds": seeds, "max_trials": max_trials}
    require_study_options(numbers | {"learning_rate": learning_rate, "embedding_std": embedding_std}, arguments, muon)
    parsed_arms, output = parse_arms(arms), Path(output)
    environments = create_environments(workers, list_gpus(bool(arguments.get("use_cpu"))))
    names = config if isinstance(config, list | tuple) else [config]
    if not names or not all(isinstance(name, str | os.PathLike) for name in names):
        raise ValueError("config must be a directory or a Hub id, or a list of them. Save a config with its tokenizer.")
    checkpoints = [open_checkpoint(name, chat_template=chat_template) for name in names]
    length = min(resolve_max_length(checkpoint.config, max_length) for checkpoint in checkpoints)
    args = create_training_arguments(output, DEFAULTS, arguments)
    batch, first_seed = args.per_device_train_batch_size * args.gradient_accumulation_steps, arguments.pop("seed", 0)
    plan = Plan(
        create_models(checkpoints, batch * length, learning_rate, embedding_std), parsed_arms, seeds, max_trials
    )
    shared = {"muon": muon, "attn_implementation": attn_implementation}
    setup = Setup(output, max_tokens, length, batch, first_seed, hc_backend, arguments | shared)
    if setup.step_count <= args.warmup_steps:
        log_on_main_process(
            f"Each run's {setup.step_count} step(s) end during the warm-up. Lower --warmup-steps, or raise "
            "--max-tokens."
        )
    settings = select_identity(arguments, DEFAULTS) | shared | {"seed": first_seed, "hc_backend": hc_backend}
    settings |= {"max_tokens": max_tokens, "max_length": length, "tokenizer": hash_tokenizer(checkpoints[0])}
    settings |= {"bf16": (get_machine_defaults(arguments) | arguments)["bf16"]}
    settings = json.loads(json.dumps(settings, default=str))
    require_same_study(output, settings)

    with ExitStack() as stack:
        results = Journal(output).read_results() if (output / JOURNAL).is_file() else {}
        if dry_run and not (output / CORPUS).is_dir():
            setup = replace(setup, directory=Path(stack.enter_context(tempfile.TemporaryDirectory())))
        setup.directory.mkdir(parents=True, exist_ok=True)
        with FileLock(setup.directory / SETUP_LOCK):
            require_same_study(setup.directory, settings)
            smallest = min(checkpoints, key=lambda checkpoint: checkpoint.vocabulary)
            store_corpus(setup.directory, smallest, data, eval_data, length, max_tokens, streaming)
            if not (journal := Journal(setup.directory)).get_settings():
                journal.set_settings(settings)
        run_seconds, estimate = estimate_study(setup, plan, results, environments)
    if dry_run:
        return estimate
    log_on_main_process(format_estimate(estimate))
    if estimate["finished_run_count"] < estimate["run_count"]:
        call_in_workers(environments, run_worker, setup, plan, run_seconds, len(environments))
    corpus = load_corpus(output)
    study = analyze_study(plan, journal.read_results())
    study |= {"data": corpus.name, "corpus_tokens": corpus.train.scored, "max_tokens": max_tokens, "seeds": seeds}
    write_atomically(output / "study.json", json.dumps(study, indent=1, allow_nan=False).encode())
    write_atomically(output / "study.md", f"{format_markdown(study)}\n".encode())
    write_atomically(output / "study.html", render_page(study).encode())
    return study
