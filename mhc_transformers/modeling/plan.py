"""The plan of a stack of layers: where it lies in a model, and which connections its layers get."""

from typing import Any, NamedTuple

from torch import nn
from transformers import PreTrainedConfig, PreTrainedModel

SUBLAYER_NAMES = ("attn_hc", "ffn_hc", "extra_hc")  # the connections of a layer's first, second and third sublayer
INPUT_NAME, OUTPUT_NAME = "input_hc", "output_hc"  # the connections before and after a stack's layers
CONNECTION_NAMES = (*SUBLAYER_NAMES, INPUT_NAME, OUTPUT_NAME)
STACKS = ("text", "vision", "all")


class UnsupportedModelError(ValueError):
    """The model has no plain residual for hyper-connections to replace."""


class Plan(NamedTuple):
    """The defaults are the one plan of checkpoint format 1."""

    path: str = "layers"  # of the list of layers, from the base model
    sublayers: int | list[int] = 2  # in every layer, or in each
    parallel: bool = False  # several modules read one residual, so no norm is fused with a read
    float32: bool = False  # the residual is float32 in a 16-bit model
    rms_norm: bool = False  # for a kind that `replaces_norm`: each sublayer reads the residual through one RMSNorm

    def to_dict(self) -> dict[str, Any]:
        """Return the fields to save. Formats 2 and 3 have no `rms_norm`."""
        return {name: value for name, value in self._asdict().items() if name != "rms_norm" or value}

    def counts(self, layers: int) -> list[int]:
        counts = [self.sublayers] * layers if isinstance(self.sublayers, int) else self.sublayers
        if len(counts) != layers or not all(0 < count <= len(SUBLAYER_NAMES) for count in counts):
            raise ValueError(f"hc_stacks gives {self.path} the sublayers {self.sublayers}, but it has {layers} layers.")
        return counts


class Tower(NamedTuple):
    """The part of a model that takes tokens or images, and the stack inside it."""

    module: Any
    kind: str  # "text" or "vision"
    path: str


def is_connection(name: str) -> bool:
    return any(part in CONNECTION_NAMES for part in name.split("."))


def get_base_model(model: PreTrainedModel) -> Any:
    """The model under its head. A few families name it `model`, and declare another prefix."""
    if model.base_model is model and isinstance(getattr(model, "model", None), PreTrainedModel):
        return model.model
    return model.base_model


def find_parallel_state(model: nn.Module) -> Any:
    """Return what `apply_sequence_parallel` has left in `model`, or None."""
    return next(filter(None, (vars(module).get("hc_parallel_state") for module in model.modules())), None)


def list_ancestors(base: nn.Module, path: str) -> list[tuple[str, Any]]:
    """The modules that hold the one at `path`, from the innermost, each with the rest of the path."""
    parts = path.split(".")
    return [(".".join(parts[n:]), base.get_submodule(".".join(parts[:n]))) for n in reversed(range(len(parts)))]


def get_config_at(base: nn.Module, path: str) -> PreTrainedConfig:
    return next(module.config for _, module in list_ancestors(base, path) if hasattr(module, "config"))


def find_towers(model: PreTrainedModel, stacks: str | None) -> list[Tower]:
    """In a native model, the largest list of layers of each kind that `stacks` names. None is text, if there is any."""
    base, source = get_base_model(model), model.config
    configs = {
        "text": (source.get_text_config(), "vocab_size"),
        "vision": (getattr(source, "vision_config", source), "patch_size"),
    }
    lists = {path: m for path, m in base.named_modules() if isinstance(m, nn.ModuleList) and len(m)}
    found = {}
    for kind, (config, telling) in configs.items():
        paths = [path for path in lists if type(get_config_at(base, path)) is type(config) and hasattr(config, telling)]
        if paths:
            path = max(paths, key=lambda path: sum(p.numel() for p in lists[path].parameters()))
            holders = (model, *(module for _, module in reversed(list_ancestors(base, path))))
            module = next(m for m in holders if type(getattr(m, "config", None)) is type(config))
            found[kind] = Tower(module, kind, path)
    if stacks == "all" and found:
        return list(found.values())
    if (chosen := stacks or next(iter(found), "")) not in found:
        raise UnsupportedModelError(f"it has no stack of {stacks if stacks in configs else 'text or vision'} layers")
    return [found[chosen]]
