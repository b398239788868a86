"""TRL 1.21, whose trainers add an adapter and cast its parameters by themselves."""

import copy
from functools import cache
from typing import Any

from torch import nn
from transformers import Trainer

from ..connections import Connection
from .patching import is_converted, wrap_function
from .peft import train_connections


def list_connection_parameters(model: object) -> list[tuple[tuple[int, str], nn.Parameter]]:
    """Each by its sublayer and name. An adapter's trainable copies follow their frozen originals."""
    connections = [m for m in model.modules() if isinstance(m, Connection)] if isinstance(model, nn.Module) else []
    found = [((m.index, name), p) for m in connections for name, p in m.named_parameters()]
    return sorted(found, key=lambda entry: entry[1].requires_grad)


def initialize_trainer(original: Any, trainer: Any, *args: Any, **kwargs: Any) -> None:
    """A quantized model's trainable parameters are cast to 16 bits. The connections get their values back."""
    given = list_connection_parameters(args[0] if args else kwargs.get("model"))
    wide = {key: p.data for key, p in given if p.itemsize >= 4}
    original(trainer, *args, **kwargs)
    parameters = list_connection_parameters(getattr(trainer, "model", None))
    wide = {key: p.data for key, p in parameters if p.itemsize >= 4} | wide
    for key, p in parameters:
        if p.itemsize < 4 and key in wide:
            p.data = wide[key].clone()


@cache
def patch_base_trainer() -> None:
    """Given a path, TRL loads the config inside its own `__init__`, too late to wrap that. It calls this one later."""
    wrap_function(Trainer, "__init__", initialize_trainer)


def patch_library(module: Any) -> None:
    patch_base_trainer()
    for cls in list(vars(module).values()):
        if isinstance(cls, type) and issubclass(cls, Trainer) and cls.__module__ == module.__name__:
            wrap_function(cls, "__init__", initialize_trainer)
    if original := getattr(module, "get_peft_model", None):

        def get_peft_model(model: Any, peft_config: Any, *args: Any, **kwargs: Any) -> Any:
            """`peft_config=` trains the connections too, as `add_lora` does."""
            if is_converted(model) and not peft_config.is_prompt_learning:
                peft_config = train_connections(copy.deepcopy(peft_config), model)
            return original(model, peft_config, *args, **kwargs)

        module.get_peft_model = get_peft_model
