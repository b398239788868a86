"""LoRA with the connections trained alongside."""

from typing import Any

from peft import LoraConfig, PeftModel, get_peft_model
from transformers import PreTrainedModel

from ..integrations.peft import list_unadaptable_modules, train_connections
from ..modeling.native import iterate_connection_parameters

TASKS = {
    "ForSequenceClassification": "SEQ_CLS",
    "ForTokenClassification": "TOKEN_CLS",
    "ForQuestionAnswering": "QUESTION_ANS",
}


def widen_trained_connections(model: Any) -> None:
    """GLM keeps a connection's weight in the model's dtype, where small updates would round away."""
    for _, parameter, _ in iterate_connection_parameters(model):
        if parameter.requires_grad and parameter.itemsize < 4:
            parameter.data = parameter.data.float()


def add_lora(model: PreTrainedModel, **options: Any) -> PeftModel:
    """Wrap `model` so that LoRA and the connections are trained, and saved together in the adapter.

    Args:
        model: A converted or native model. A plain model gets LoRA alone.
        options: The fields of `LoraConfig`. The defaults are rank 8 on every linear layer.
    """
    name = type(model).__name__
    tasks = (task for head, task in TASKS.items() if head in name)
    options.setdefault("task_type", next(tasks, "CAUSAL_LM" if model.can_generate() else None))
    if "ForImageClassification" in name:  # PEFT has no task that would train its head
        options["modules_to_save"] = [*(options.get("modules_to_save") or ()), "classifier"]
    if options.get("target_modules", ["all-linear"]) in (["all-linear"], ("all-linear",)):
        options["target_modules"] = "all-linear"
    # PEFT trains these heads whole, and "all-linear" would target them too.
    heads = ["classifier", "score", "qa_outputs"] * (options["task_type"] in ("TOKEN_CLS", "QUESTION_ANS"))
    options.setdefault("exclude_modules", [*(list_unadaptable_modules(model) or ()), *heads] or None)
    options.setdefault("lora_alpha", 2 * options.get("r", 8))
    adapted = get_peft_model(model, train_connections(LoraConfig(**options), model))
    widen_trained_connections(adapted)
    return adapted
