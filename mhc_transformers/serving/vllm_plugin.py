"""vLLM's entry point. It is given the source's own config, with the connections' settings beside it."""

import copy
from typing import Any

from ..configuration import MHCConfig
from ..integrations.patching import wrap_function
from ..modeling_mhc import get_native_class

DENSE, MOE = "MHCForCausalLM", "MHCMoEForCausalLM"
EXPERT_COUNTS = ("num_experts", "num_local_experts", "n_routed_experts", "moe_num_experts")


def as_source(config: Any) -> Any:
    source = copy.deepcopy(config.source_config)
    kind = next(iter(config.architectures or ()), DENSE)
    if kind != DENSE or source.sub_configs:
        raise ValueError(
            f"vLLM serves a converted model only if it is a text model that generates, and this is an {kind}. "
            "Use `mhc export`, or `transformers serve`."
        )
    source.dtype, source.name_or_path = config.dtype, config.name_or_path
    source.architectures = [MOE if any(getattr(source, name, 0) for name in EXPERT_COUNTS) else DENSE]
    source.mhc = {
        "architecture": get_native_class(source, "ForCausalLM").__name__,
        "settings": config.settings.get_saved_values(),
        "plan": config.plans[0]._asdict(),
    }
    return source


def parse_config(original: Any, *args: Any, **kwargs: Any) -> tuple[dict, Any]:
    fields, config = original(*args, **kwargs)
    return fields, as_source(config) if isinstance(config, MHCConfig) else config


def get_backend_class(original: Any, model_config: Any) -> str:
    """Also under `--model-impl transformers`, vLLM must not take the source's class."""
    name = original(model_config)
    if not hasattr(model_config.hf_config, "mhc"):
        return name
    if not name.endswith("ForCausalLM"):
        raise ValueError("vLLM serves a converted model for generation only. Use `mhc export` for pooling.")
    return MOE if "MoE" in name else DENSE


def register() -> None:
    from vllm import ModelRegistry
    from vllm.config import ModelConfig
    from vllm.transformers_utils.config import HFConfigParser

    if DENSE not in ModelRegistry.get_supported_archs():  # each process may call this more than once
        for name in (DENSE, MOE):
            ModelRegistry.register_model(name, f"{__package__}.vllm_models:{name}")
        wrap_function(HFConfigParser, "parse", parse_config)
        wrap_function(ModelConfig, "_get_transformers_backend_cls", get_backend_class)
