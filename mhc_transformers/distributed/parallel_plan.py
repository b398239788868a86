"""From a family's own tensor-parallel plan to a style for each module."""

import re
from typing import Any

from torch import nn

from ..modeling.plan import UnsupportedModelError, is_connection
from .styles import (
    ByExpert,
    ByVocabulary,
    Columnwise,
    ParallelState,
    Rowwise,
    Style,
    Sublayer,
    list_linear_parts,
)

# By Transformers' name for a style: whether the features on its sharded side are replicated outside the module.
COLUMNWISE = {"colwise": False, "unit_colwise": False, "colwise_gather_output": True, "colwise_rep": True}
ROWWISE = {"rowwise": False, "unit_rowwise": False, "rowwise_split_input": True, "rowwise_rep": True}
PARTIAL_GRADIENTS = ("replicated_with_grad_allreduce", "mla_kv_a_proj", "local_params")  # a fused sublayer needs none
HEAD_COUNTS = ("num_attention_heads", "num_key_value_heads")


def is_tokenwise(name: str, module: nn.Module) -> bool:
    """Return whether a layer's child is a connection, a norm or a function such as dropout."""
    return is_connection(name) or not module._modules and ("Norm" in type(module).__name__ or not module._parameters)


def require_divisible(size: int, rank_count: int, description: str) -> None:
    if size % rank_count:
        raise UnsupportedModelError(f"{description} is {size}, which {rank_count} ranks don't divide")


def require_plain_linear(path: str, module: Any) -> None:
    parts = list_linear_parts(module)
    known = {parameter for part in (parts[0], *parts[1], *parts[2]) for parameter in part.parameters(recurse=False)}
    if type(parts[0]) is not nn.Linear or known != {*module.parameters()} or getattr(module, "lora_variant", None):
        raise UnsupportedModelError(f"{path} is neither an nn.Linear nor one with plain LoRA")


def has_shardable_experts(path: str, module: Any, rank_count: int) -> bool:
    """LoRA on stacked experts renames them, and mixes all experts in one matrix."""
    if not path.endswith("experts") or not hasattr(module, "_is_expert_parallel") or module.num_experts % rank_count:
        return False
    return {*module.parameters()} == {p for p in module.parameters(recurse=False) if len(p) == module.num_experts}


class Planner:
    """Checks a model and collects its styles, without changing it.

    Attributes:
        styles: By the path of a module.
        sharded_parameters: The modules and names of the parameters that have a value for each head.
    """

    def __init__(self, model: Any, state: ParallelState) -> None:
        self.model, self.state, self.rank_count = model, state, state.group.size()
        self.styles: dict[str, Style] = {}
        self.sharded_parameters: list[tuple[nn.Module, str]] = []

    def get_style_name(self, path: str) -> str | None:
        return self.model._tp_plan.get(re.sub(r"\.\d+\b", ".*", path))

    def plan_layer(self, path: str, layer: nn.Module) -> None:
        for name, child in layer.named_children():
            if is_tokenwise(name, child):
                continue
            if isinstance(list_linear_parts(child)[0], nn.Linear) or name in ("router", "experts"):
                raise UnsupportedModelError(f"its layers call {name} themselves, outside attention and the MLP")
            self.plan_sublayer(f"{path}.{name}", child)

    def plan_sublayer(self, path: str, sublayer: nn.Module) -> None:
        modules = dict(sublayer.named_modules(prefix=path))
        names = {key: name for key in modules if (name := self.get_style_name(key)) and "experts" not in key.split(".")}
        # A router's balancing loss gives every rank the whole gradient, so its sublayer can't be fused.
        is_routed = any(re.search("expert|router", key) for key in modules)
        is_fused = not is_routed and sum(name in ROWWISE for name in names.values()) == 1
        self.styles[path] = Sublayer(self.state, is_fused)
        for key, name in names.items():
            if name != "replicate" and not (is_fused and name in PARTIAL_GRADIENTS):
                self.styles[key] = self.create_style(key, modules[key], name, is_fused)
        for key, module in modules.items():
            if has_shardable_experts(key, module, self.rank_count):
                self.styles[key] = ByExpert(self.state)
            for name, parameter in module.named_parameters(recurse=False):
                if parameter.ndim == 1 and self.get_style_name(f"{key}.{name}") == "colwise":
                    self.sharded_parameters.append((module, name))

    def create_style(self, path: str, module: Any, name: str, is_fused: bool) -> Style:
        config = self.model.config
        if name not in COLUMNWISE | ROWWISE:
            raise UnsupportedModelError(f"its plan gives {path} the style {name!r}, which is not implemented")
        require_plain_linear(path, module)
        if name in ROWWISE:
            require_divisible(module.in_features, self.rank_count, f"the input size of {path}")
            return Rowwise(self.state, is_fused, ROWWISE[name])
        require_divisible(module.out_features, self.rank_count, f"the output size of {path}")
        if not COLUMNWISE[name] and re.search("attn|attention", path):
            for count in HEAD_COUNTS:
                require_divisible(getattr(config, count, None) or 0, self.rank_count, count)
        return Columnwise(self.state, is_fused, COLUMNWISE[name])

    def plan_vocabulary(self) -> None:
        """Shard the embedding and the head, unless an adapter wraps one or the ranks don't divide the vocabulary."""
        embedding, head = self.model.get_input_embeddings(), self.model.get_output_embeddings()
        if not isinstance(embedding, nn.Embedding) or embedding._modules or type(head) is not nn.Linear:
            return
        if embedding.num_embeddings % self.rank_count == head.out_features % self.rank_count == 0:
            paths = {module: path for path, module in self.model.named_modules()}
            self.styles[paths[embedding]] = ByVocabulary(self.state)
            self.styles[paths[head]] = Columnwise(self.state, gathers_output=True)
