"""`finetune`: from a model and data to a directory that is ready to load."""

import copy
import math
import os
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy
from peft import PeftModel
from transformers import set_seed

from ..checkpoints.auxiliary_files import ORIGINAL_FILES, copy_auxiliary_files, write_generation_config
from ..checkpoints.cards import get_public_name, write_finetuning_card
from ..checkpoints.config_file import write_config
from ..checkpoints.contents import CheckpointTensors
from ..checkpoints.dtypes import parse_dtype, set_dtype
from ..checkpoints.loading import Checkpoint, open_checkpoint, resolve_max_length
from ..checkpoints.tokenizer_files import update_tokenizer_files
from ..checkpoints.weights import get_local_directory, hash_tensors, wrap_model_tensors
from ..data.batches import PackedDataset, collate_examples, collate_flat
from ..data.layouts import as_data
from ..data.sources import format_source_name
from ..data.summary import log_on_main_process
from ..data.windows import Windows
from ..modeling.native import iterate_connection_parameters
from .arguments import create_training_arguments, format_option, get_machine_defaults, require_valid_fields
from .checked import CheckedTrainer
from .evaluation import Scorer
from .jobs import Scores, open_run, publish_run, read_data, train_and_score
from .lora import add_lora, widen_trained_connections
from .packing import require_isolated_rows, uses_flash_attention
from .runs import Run
from .saving import carry_over_tensors
from .stopping import AppendEosDataset, find_trainable_tokens
from .tensor_parallel import describe_processes

LEARNING_RATES = {"lora": 3e-4, "full": 2e-5, "connections": 1e-3}
DEFAULT_RANK = 8
EXPERT_PROJECTIONS = ("gate_proj", "up_proj", "down_proj", "w1", "w2", "w3")
DEFAULTS = {
    "num_train_epochs": 1,
    "per_device_train_batch_size": 4,
    "per_device_eval_batch_size": 4,
    "warmup_steps": 0.03,
    "logging_steps": 10,
    "save_steps": 100,
    "save_total_limit": 2,
}


def require_method(checkpoint: Checkpoint, method: str, quantize: str | None, lora_options: dict[str, Any]) -> None:
    if method not in LEARNING_RATES:
        raise ValueError(f"method must be one of {', '.join(LEARNING_RATES)}, not {method!r}.")
    if checkpoint.adapter or isinstance(checkpoint.model, PeftModel):
        raise ValueError(f"{checkpoint.name} is an adapter. Merge it first, with `mhc merge`.")
    if method == "connections":
        checkpoint.require_connections()
    if quantize and method != "lora":
        raise ValueError("A quantized backbone trains with the method lora only.")
    if lora_options and method != "lora":
        raise ValueError(f"LoRA's rank, alpha and targets don't apply to the method {method}.")
    for name, option in (("r", "--lora-rank"), ("lora_alpha", "--lora-alpha")):
        if not 0 < lora_options.get(name, 1) < math.inf:
            raise ValueError(f"{option} must be above 0, not {lora_options[name]}.")
    checkpoint.require_language_model()


def require_targets_found(model: Any, targets: Sequence[str] | None) -> None:
    """PEFT raises only if none of the `targets` matches. Stacked experts are targets by their projections' names."""
    names = [f".{name}." for name, _ in (*model.named_modules(), *model.named_parameters())]
    has_stacked_experts = any(
        parameter.ndim == 3 and ".experts." in name for name, parameter in model.named_parameters()
    )
    for target in () if isinstance(targets, str) else targets or ():
        is_expert = has_stacked_experts and target in EXPERT_PROJECTIONS
        if target != "all-linear" and not is_expert and not any(name.endswith(f".{target}.") for name in names):
            raise ValueError(f"--lora-targets has {target!r}, and the model has no module of that name.")


def write_model_files(
    directory: Path, checkpoint: Checkpoint, model: Any, config: Any, dtype: Any, is_cast: bool
) -> None:
    """Complete the weights and the config in `directory`.

    Args:
        config: That of `model`, before Trainer edited it.
        is_cast: Whether `dtype` differs from the source's, or was given.
    """
    source = get_local_directory(checkpoint.base) if checkpoint.base else None
    config.architectures = model.config.architectures
    set_dtype(config, dtype)
    is_quantized = checkpoint.is_quantized
    if (
        source
        and checkpoint.model is None
        and carry_over_tensors(directory, CheckpointTensors.of(source), model, not is_cast, is_quantized)
    ):
        config = copy.deepcopy(checkpoint.config)  # the model may be the source's text decoder alone
        if is_cast:
            set_dtype(config, dtype)
    write_config(directory, config, source)


def create_train_dataset(train: Windows, checkpoint: Checkpoint, method: str, length: int, packing: bool) -> Any:
    dataset: Any = train
    lengths = train.index["length"]
    if method == "lora" and checkpoint.stops and (new := sorted({*train.stops} - {*checkpoint.stops})):
        end = checkpoint.tokenizer.eos_token_id
        dataset = AppendEosDataset(train, new, end if end in checkpoint.stops else checkpoint.stops[0], length)
        lengths = numpy.minimum(lengths + 1, length)
    if packing:
        dataset = PackedDataset(dataset, lengths, length)
        log_on_main_process(f"Packed into {len(dataset):,} sequence(s) of at most {length} tokens.")
    return dataset


def finetune(
    model: Any,
    data: Any,
    output: str | os.PathLike,
    *,
    method: str = "lora",
    eval_data: Any = None,
    max_length: int | None = None,
    packing: bool = False,
    tokenizer: Any = None,
    chat_template: Any = None,
    lora_rank: int | None = None,
    lora_alpha: float | None = None,
    lora_targets: Sequence[str] | None = None,
    hc_learning_rate: float | None = None,
    hc_weight_learning_rate: float | None = None,
    hc_scale_learning_rate: float | None = None,
    muon: bool = False,
    dtype: str | None = None,
    quantize: str | None = None,
    hc_backend: str = "auto",
    attn_implementation: str | None = None,
    **arguments: Any,
) -> Scores:
    """Fine-tune a plain, converted or native model. Repeating an interrupted call resumes the run.

    Args:
        model: A directory, a Hub id, or a loaded model, which is trained in place.
        data: A `Data`, or its `source`.
        output: The directory for the checkpoints and the result.
        method: "lora", "full" or "connections".
        eval_data: The held-out data. By default a share of `data`.
        packing: Pack short rows into one sequence, without attention between them.
        tokenizer: Required for a loaded model that was never saved.
        max_length: The tokens in a window. By default 1024, or the model's limit.
        chat_template: A Jinja file, or a model whose template replaces the tokenizer's.
        lora_rank: By default 8.
        lora_alpha: By default twice the rank.
        lora_targets: The names of the adapted modules. By default every linear layer.
        hc_learning_rate: As for `MHCTrainer`.
        hc_weight_learning_rate: As for `MHCTrainer`.
        hc_scale_learning_rate: As for `MHCTrainer`.
        muon: As for `MHCTrainer`.
        dtype: The dtype in which the model is loaded and saved.
        quantize: "4bit" or "8bit", for QLoRA.
        hc_backend: "auto", "triton" or "torch".
        attn_implementation: As for `from_pretrained`.
        arguments: Fields of `TrainingArguments`.

    Returns:
        The held-out scores, under `before` and `after`.
    """
    checkpoint = open_checkpoint(model, tokenizer=tokenizer, chat_template=chat_template)
    lora: dict[str, Any] = {"r": lora_rank, "lora_alpha": lora_alpha, "target_modules": lora_targets or None}
    lora = {key: value for key, value in lora.items() if value is not None}
    require_method(checkpoint, method, quantize, lora)
    require_valid_fields(arguments, muon)
    output, rank = Path(output), lora.pop("r", DEFAULT_RANK)
    defaults: dict[str, Any] = DEFAULTS | {"learning_rate": LEARNING_RATES[method]}
    if arguments.get("eval_steps") and arguments.setdefault("eval_strategy", "steps") != "steps":
        raise ValueError("--eval-steps would have no effect: it needs --eval-strategy steps.")
    run, args = Run(output), create_training_arguments(output, defaults, arguments)
    length = resolve_max_length(checkpoint.config, max_length)
    train, held_out = read_data(checkpoint, data, eval_data, length, run.started, run.version)
    optimizer: dict[str, Any] = {
        "hc_learning_rate": hc_learning_rate,
        "hc_weight_learning_rate": hc_weight_learning_rate,
        "hc_scale_learning_rate": hc_scale_learning_rate,
        "muon": muon,
    }
    loading: dict[str, Any] = {
        "dtype": dtype,
        "quantize": quantize,
        "hc_backend": hc_backend,
        "attn_implementation": attn_implementation,
    }
    source = get_local_directory(checkpoint.base) if checkpoint.base else None
    weights = hash_tensors(
        CheckpointTensors.of(source).tensors
        if source and checkpoint.model is None
        else wrap_model_tensors(checkpoint.model)
    )
    settings = {"model": weights, "data": [train.digest, held_out.digest], "method": method, "packing": packing}
    settings |= {"lora_rank": rank, **lora, **optimizer, **loading, **arguments, **describe_processes(args)}
    run.set_settings(settings, get_machine_defaults(arguments) | defaults | {"lora_alpha": 2 * rank})
    run.ignored_settings = set() if method == "lora" else {"lora_rank"}
    run.require_same_settings()
    for name in (name for name, rate in optimizer.items() if name.startswith("hc_") and rate is not None):
        if not checkpoint.connected:  # not an error, since a baseline is the same command on the source
            log_on_main_process(f"{format_option(name)} has no effect, since {checkpoint.name} has no connections.")

    set_seed(args.seed)  # LoRA's first values
    # 16-bit weights would round small steps away; mixed precision gives the speed.
    widened: dict[str, Any] = {"dtype": dtype or "float32"} if method == "full" else {}
    network = inner = checkpoint.load(**loading | widened)
    config = copy.deepcopy(network.config)
    saved_dtype = None if method == "lora" else parse_dtype(dtype or checkpoint.config.dtype or network.dtype)
    if packing:
        require_isolated_rows(network, length)
    if method == "connections":
        network.requires_grad_(False)
        for _, parameter, _ in iterate_connection_parameters(network):
            parameter.requires_grad_(True)
        widen_trained_connections(network)
    elif method == "lora":
        tokens = find_trainable_tokens(network, checkpoint.tokenizer, train, checkpoint.stops)
        require_targets_found(network, lora_targets)
        network = add_lora(network, r=rank, trainable_token_indices=tokens, **lora)

    with open_run(run, args, inner) as resume:
        trainer = CheckedTrainer(
            network,
            args,
            train_dataset=create_train_dataset(train, checkpoint, method, length, packing),
            data_collator=collate_flat if uses_flash_attention(inner) else collate_examples,
            defaults_version=run.version,
            **Scorer(held_out).options(),
            **optimizer,
        )
        may_widen = method == "full" and dtype is None
        results, final_dtype = train_and_score(trainer, checkpoint.tokenizer, run, resume, saved_dtype, may_widen)

        def complete(directory: Path) -> None:
            stops = list(dict.fromkeys([*checkpoint.stops, *train.stops]))
            generation = checkpoint.generation | ({"eos_token_id": stops} if stops != checkpoint.stops else {})
            if method != "lora":
                write_model_files(
                    directory, checkpoint, inner, config, final_dtype, bool(dtype) or final_dtype != saved_dtype
                )
            if source:
                copy_auxiliary_files(source, directory, excluded=(ORIGINAL_FILES, "*.py") if method == "lora" else ())
            update_tokenizer_files(directory, checkpoint.tokenizer)
            write_generation_config(directory, generation)
            data_name = format_source_name(as_data(data).source, get_public_name)
            write_finetuning_card(
                directory, checkpoint.base, data_name, method, checkpoint.converted, checkpoint.head, results
            )

        base = weights if checkpoint.model is None else None
        publish_run(trainer, run, final_dtype, complete, results=results, base=base)
    return results
