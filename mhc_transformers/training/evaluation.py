"""Loss and perplexity per token, with standard errors, on Trainer's evaluation loop."""

import math
import tempfile
import uuid
from datetime import datetime
from typing import Any

import datasets
import evaluate
import numpy
import torch
from transformers import EvalPrediction, Trainer, TrainingArguments

from ..checkpoints.loading import Checkpoint, open_checkpoint, require_base_used, resolve_max_length
from ..data.batches import collate_examples, compute_token_losses
from ..data.layouts import IGNORED, materialize_iterator
from ..data.summary import log_scoring_data
from ..data.windows import Windows, read_checkpoint_windows
from ..integrations import install_patches
from ..integrations.transformers import allow_quantized_evaluation
from ..modeling.tracing import use_eval_mode

SCORING = {"batch_eval_metrics": True, "label_names": ["labels"], "remove_unused_columns": False}


class Perplexity(evaluate.Metric):
    """From summed negative log-likelihoods and token counts. The Hub's metric of this name fails on Transformers 5."""

    def _info(self) -> evaluate.MetricInfo:
        features = datasets.Features({"nll": datasets.Value("float64"), "tokens": datasets.Value("int64")})
        return evaluate.MetricInfo(description="Perplexity per token", citation="", features=features)

    def _compute(self, nll: list[float], tokens: list[int]) -> dict[str, float]:
        loss = math.fsum(nll) / sum(tokens)
        return {"token_loss": loss, "perplexity": math.inf if loss > 700 else math.exp(loss), "tokens": sum(tokens)}


def compute_standard_error(values: numpy.ndarray, windows: Windows) -> float:
    """Of the mean of one value for each scored token. A row's tokens are not independent, so rows are the samples.

    Where there is one row its windows are, and where there is one window its tokens.
    """
    sizes = windows.index["scored"]
    groups = [numpy.unique(windows.index[field], return_inverse=True)[1] for field in ("row", "key")]
    samples = next((numpy.repeat(group, sizes) for group in groups if group.max()), numpy.arange(len(values)))
    deviations = numpy.bincount(samples, values - values.mean(dtype="f8"))
    count = len(deviations)
    return float(numpy.sqrt(count / max(1, count - 1) * numpy.square(deviations).sum()) / len(values))


def sort_longest_first(windows: Windows) -> Windows:
    """Batches then need little padding, and one that is too large fails at once."""
    return windows.select(numpy.argsort(-windows.index["length"], kind="stable"))


class Scorer:
    """Trainer's `compute_metrics` for a loss per token; its own `eval_loss` weighs batches. It needs SCORING."""

    def __init__(self, windows: Windows) -> None:
        self.windows, self.metric = windows, Perplexity(keep_in_memory=True, experiment_id=uuid.uuid4().hex)
        self.parts: list[numpy.ndarray] = []
        self.losses = numpy.empty(0)  # of each scored token, in the latest evaluation

    def __call__(self, prediction: EvalPrediction, compute_result: bool) -> dict[str, float] | None:
        losses = prediction.predictions.cpu()
        scored = prediction.label_ids[:, 1 : losses.shape[1] + 1].cpu() != IGNORED
        self.metric.add_batch(nll=losses.where(scored, 0).double().sum(1).tolist(), tokens=scored.sum(1).tolist())
        self.parts.append(losses[scored].numpy())
        if not compute_result:
            return None
        self.losses, self.parts = numpy.concatenate(self.parts), []
        return self.metric.compute() | {"standard_error": compute_standard_error(self.losses, self.windows)}

    def options(self) -> dict[str, Any]:
        return {
            "eval_dataset": self.windows,
            "preprocess_logits_for_metrics": compute_token_losses,
            "compute_metrics": self,
        }


def get_ignored_output_keys(model: Any) -> list[str]:
    """The outputs for Trainer to drop. A vision-language model returns a cache that its config doesn't list."""
    return [*getattr(model.config, "keys_to_ignore_at_inference", ()), "past_key_values", "cache"]


def extract_scores(metrics: dict[str, float]) -> dict[str, float]:
    others = {name: metrics[f"eval_{name}"] for name in ("perplexity", "tokens", "standard_error")}
    return {"loss": metrics["eval_token_loss"], **others}


def score_model(model: Any, windows: Windows, batch_size: int) -> tuple[dict[str, float], numpy.ndarray]:
    """The scores of a loaded model, and the loss of each token."""
    scorer = Scorer(windows)
    with tempfile.TemporaryDirectory() as unused, use_eval_mode(model):
        args = TrainingArguments(
            unused,
            per_device_eval_batch_size=batch_size,
            dataloader_pin_memory=False,
            disable_tqdm=False,
            use_cpu=not torch.accelerator.is_available(),
            report_to="none",
            **SCORING,
        )
        with allow_quantized_evaluation(model):
            trainer = Trainer(model, args, data_collator=collate_examples, **scorer.options())
            trainer.log = lambda *_, **__: None  # the caller prints the result
            return extract_scores(trainer.evaluate(ignore_keys=get_ignored_output_keys(model))), scorer.losses


def read_shared_windows(
    checkpoints: list[Checkpoint], data: Any, max_length: int | None, chat_template: Any
) -> Windows:
    """Losses per token compare only on the same tokens."""
    first, *others = checkpoints
    for other in others:
        if other.tokenizer.get_vocab() != first.tokenizer.get_vocab():
            raise ValueError(
                f"{first.name} and {other.name} have different tokenizers, so their losses per token can't be compared."
            )
    length, today = min(resolve_max_length(c.config, max_length) for c in checkpoints), datetime.now()
    data = materialize_iterator(data) if others else data
    windows = read_checkpoint_windows(first, data, length, today=today)
    for other in others:
        if read_checkpoint_windows(other, data, length, today=today).digest != windows.digest:
            raise ValueError(
                f"{first.name} and {other.name} turn this data into different tokens, so their losses can't be "
                "compared. If their chat templates differ, give both the same one with --chat-template."
            )
    log_scoring_data(windows, first.tokenizer, data, chat_template)
    return sort_longest_first(windows)


def evaluate_model(
    model: Any,
    data: Any,
    *,
    max_length: int | None = None,
    batch_size: int = 4,
    base: Any = None,
    tokenizer: Any = None,
    chat_template: Any = None,
    **load_options: Any,
) -> dict[str, Any]:
    """Score one or several language models on all of `data`.

    Args:
        model: A model or an adapter, saved or loaded; or a list of them.
        data: A `Data`, or its `source`.
        tokenizer: Required for a loaded model that was never saved.
        max_length: The tokens in a window. By default 1024, or the model's limit.
        chat_template: A Jinja file, or a model whose template replaces the tokenizer's.
        batch_size: The windows in one forward pass.
        base: The location of an adapter's base, if it has moved.
        load_options: `dtype`, `quantize`, `hc_backend` and `attn_implementation`, as for `finetune`.

    Returns:
        The first model's `loss`, `standard_error`, `perplexity` and `tokens`. `others` has the scores of each further
            model, with its `loss_difference` from the first and the `difference_standard_error`.
    """
    install_patches()
    models = list(model) if isinstance(model, list | tuple) else [model]
    checkpoints = [open_checkpoint(m, base=base, tokenizer=tokenizer, chat_template=chat_template) for m in models]
    require_base_used(base, checkpoints)
    windows, found = read_shared_windows(checkpoints, data, max_length, chat_template), []
    for checkpoint in checkpoints:
        scores, losses = score_model(checkpoint.load(**load_options), windows, batch_size)
        checkpoint.require_finite(scores["loss"])
        found.append((scores, losses))
    (first, baseline), *rest = found
    others = [
        scores
        | {
            "loss_difference": scores["loss"] - first["loss"],
            "difference_standard_error": compute_standard_error(losses - baseline, windows),
        }
        for scores, losses in rest
    ]
    if not others:
        return first
    paired = {key: value for key, value in others[0].items() if "difference" in key}
    return first | paired | {"other": rest[0][0], "others": others}
