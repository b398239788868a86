"""`transformers serve`, which looks a model's class up by its name: in the library, and in its tables of kinds."""

import sys
from typing import Any

from transformers import AutoModelForCausalLM, AutoModelForImageTextToText
from transformers.models.auto import modeling_auto


def patch_library(model_manager: Any) -> None:
    kinds = {
        AutoModelForCausalLM: modeling_auto.MODEL_FOR_CAUSAL_LM_MAPPING_NAMES,
        AutoModelForImageTextToText: modeling_auto.MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING_NAMES,
    }
    for auto, names in kinds.items():
        (ours,) = (cls for config, cls in auto._model_mapping._extra_content.items() if config.model_type == "mhc")
        names["mhc"] = ours.__name__
        for library in {model_manager.transformers, sys.modules["transformers"]}:  # it replaces its own module
            setattr(library, ours.__name__, ours)
