"""`merge`: an adapter and its base as one model, a tensor at a time."""

import copy
import dataclasses
import functools
import os
import statistics
from collections import Counter, defaultdict
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch
import transformers
from peft import LoraConfig, PeftConfig
from peft.tuners.tuners_utils import BaseTunerLayer
from torch import Tensor, nn
from transformers.pytorch_utils import Conv1D

from ..checkpoints.adapter_loading import apply_adapter
from ..checkpoints.contents import CheckpointTensors, cast_lazy_tensor, create_lazy_tensor, load_names, read_tensor
from ..checkpoints.dtypes import get_castable_parameters, parse_dtype, set_dtype
from ..checkpoints.fp8 import dequantize_checkpoint, has_fp8_blocks
from ..checkpoints.loading import Checkpoint, open_checkpoint
from ..checkpoints.output_directory import check_directory_empty, stage_directory
from ..checkpoints.source import get_architecture, require_complete
from ..checkpoints.tensor_names import TensorNames
from ..checkpoints.tensors import LazyTensor
from ..checkpoints.weights import get_local_directory
from ..configuration import HEADS
from ..data.summary import log_on_main_process
from ..modeling_mhc import MODELS
from .output import require_unquantized, write_model

# The fields of LoraConfig that may differ from their defaults. Others change the base, or can't be merged.
MERGEABLE_FIELDS = frozenset(
    {
        *("task_type", "peft_type", "auto_mapping", "peft_version", "base_model_name_or_path", "revision"),
        *("inference_mode", "runtime_config", "megatron_core", "qalora_group_size"),
        *("r", "lora_alpha", "lora_dropout", "rank_pattern", "alpha_pattern", "use_rslora", "use_dora"),
        *("target_modules", "target_parameters", "exclude_modules", "layers_to_transform", "layers_pattern"),
        *("fan_in_fan_out", "bias", "lora_bias", "modules_to_save", "trainable_token_indices", "ensure_weight_tying"),
        *("init_lora_weights", "eva_config", "velora_config", "monteclora_config"),
    }
)
MERGEABLE_INITIALIZATIONS = (True, False, "gaussian", "eva", "orthogonal", "mica", "nora")
MAX_ROUNDING_ERROR = 0.05  # relative to the update. At this error, rounding takes about 0.25% off the update.
MAX_OUTPUT_ERROR = 1e-3  # of a merged layer in float32, relative to the adapted layer's output
SAMPLED_TENSORS = 32


def require_mergeable(adapter: str) -> None:
    config, defaults = PeftConfig.from_pretrained(adapter), LoraConfig()
    if config.peft_type != "LORA":
        cause = config.peft_type.value
    elif config.init_lora_weights not in MERGEABLE_INITIALIZATIONS:
        cause = f"init_lora_weights={config.init_lora_weights!r}"
    else:
        names = (field.name for field in dataclasses.fields(config) if field.name not in MERGEABLE_FIELDS)
        cause = next((name for name in names if getattr(config, name) != getattr(defaults, name)), None)
    if cause:
        raise ValueError(f"{adapter} uses {cause}, which can't be merged here. Try PEFT's merge_and_unload().")


def create_skeleton(checkpoint: Checkpoint, contents: CheckpointTensors) -> Any:
    """Its parameters are never written to, so they take no memory."""
    head, config = checkpoint.choose_head(as_saved=True), copy.deepcopy(checkpoint.config)
    if checkpoint.converted:
        model_class = MODELS[head]
    else:  # a head that no Auto class has goes by its name
        model_class = HEADS.get(head, {}).get(type(config), None) or getattr(
            transformers, str(get_architecture(config))
        )
    model_class = model_class[0] if isinstance(model_class, tuple) else model_class
    if model_class.config_class is type(config.get_text_config()):
        config = config.get_text_config()
    model, report = load_names(checkpoint.base, model_class, config, contents.tensors)
    require_complete(checkpoint.base, report["missing_keys"], report["mismatched_keys"])
    if checkpoint.vocabulary != config.get_text_config().vocab_size:
        model.resize_token_embeddings(checkpoint.vocabulary, mean_resizing=False)
    model.float().to_empty(device="cpu").tie_weights()
    return model


def create_probe(layer: Any) -> Tensor | None:
    """Return random inputs for an adapted linear layer, and None for another kind."""
    if hasattr(layer, "parameter_name") or type(layer.get_base_layer()) not in (nn.Linear, Conv1D):
        return None
    if not hasattr(layer, "lora_A"):
        return None
    return torch.randn(8, layer.in_features, generator=torch.Generator().manual_seed(0))


class Merger:
    """PEFT merges each layer, on weights that are lent to it one layer at a time."""

    def __init__(self, checkpoint: Checkpoint) -> None:
        if not has_fp8_blocks(checkpoint.config):
            require_unquantized(checkpoint)
        require_mergeable(str(checkpoint.adapter))
        self.contents = CheckpointTensors.of(get_local_directory(checkpoint.base))
        if has_fp8_blocks(checkpoint.config):  # quantizing the sums again would round the updates away
            config, self.contents = dequantize_checkpoint(checkpoint.config, self.contents)
            checkpoint = checkpoint._replace(config=config)
            log_on_main_process(f"{checkpoint.base} has FP8 blocks. The merged model is not quantized.")
        self.checkpoint = checkpoint
        self.stored, self.model = self.contents.tensors, create_skeleton(checkpoint, self.contents)
        self.names = TensorNames(self.model, self.stored)
        self.shapes: dict[str, Any] = self.names.shapes
        self.paths = {module: path for path, module in self.model.named_modules()}
        tables = self.model.get_input_embeddings(), self.model.get_output_embeddings()
        is_tied = tables[1] is not None and tables[0].weight is tables[1].weight
        self.tied = [f"{self.paths[table]}.weight" for table in tables] if is_tied else []
        self.uncast_names = self.shapes.keys() - get_castable_parameters(self.model, torch.bfloat16).keys()

        given = apply_adapter(self.model, str(checkpoint.adapter)).tensors
        given = {key.replace(".base_layer.", "."): stored for key, stored in given.items()}
        self.replaced = {name: stored for name, stored in given.items() if name in self.shapes}
        self.layers: dict[str, Any] = {}
        for layer in (module for module in self.model.modules() if isinstance(module, BaseTunerLayer)):
            self.layers |= dict.fromkeys(self.get_layer_parameters(layer), layer)
        self.merged: Callable[[Any], dict[str, Tensor]] = functools.lru_cache(1)(self.merge_layer)
        self.changes, self.is_untied = self.find_changes()

    def get_layer_parameters(self, layer: Any) -> dict[str, Any]:
        base = layer.get_base_layer()
        names = [layer.parameter_name] if hasattr(layer, "parameter_name") else [*dict(base.named_parameters())]
        return {f"{self.paths[base]}.{name}": getattr(base, name) for name in names}

    def read_original(self, name: str) -> Tensor | None:
        """None where the checkpoint keeps it in another shape or in parts."""
        if name in self.replaced:
            return read_tensor(self.replaced[name])
        keys = map(self.names.get_copied_key, [name, *self.tied * (name in self.tied)])
        return next((read_tensor(self.stored[key]) for key in keys if key), None)

    @torch.no_grad()
    def merge_layer(self, layer: Any) -> dict[str, Tensor]:
        """Its parameters after the merge. Of one that has no `original`, the change alone."""
        parameters = self.get_layer_parameters(layer)
        untouched = {parameter: parameter.data for parameter in parameters.values()}  # new memory may have been used
        for name, parameter in parameters.items():
            value = self.read_original(name)
            if value is None and any(getattr(layer, "use_dora", {}).values()):
                raise ValueError(f"DoRA on {name} can't be merged here. Try PEFT's merge_and_unload().")
            parameter.data = torch.zeros_like(parameter) if value is None else value.float()
        inputs = create_probe(layer)
        expected = None if inputs is None else layer(inputs)
        layer.merge()
        layer.merged_adapters.clear()
        if expected is not None and not (
            (error := (layer.get_base_layer()(inputs) - expected).norm()) <= MAX_OUTPUT_ERROR * expected.norm()
        ):
            raise ValueError(
                f"After merging {self.checkpoint.adapter}, the output of {self.paths[layer.get_base_layer()]} would "
                f"differ from the adapter's by {error / expected.norm():.1%}. Nothing was written."
            )
        found = {name: parameter.data for name, parameter in parameters.items()}
        for parameter, data in untouched.items():
            parameter.data = data
        return found

    def get_merged_value(self, name: str) -> Any:
        return self.merged(self.layers[name])[name] if name in self.layers else self.read_original(name)

    def compute_tensor(self, key: str, names: list[str]) -> Tensor:
        """Return the checkpoint's tensor `key`, after the changes to the model's tensors `names` that it holds."""
        values = [self.names.split_tensor(name, self.get_merged_value(name))[key] for name in names]
        if names[0] in self.replaced or self.names.get_copied_key(names[0]):
            return values[0]
        return sum(values, read_tensor(self.stored[key]).float())

    def find_changes(self) -> tuple[dict[str, LazyTensor], bool]:
        """Return the checkpoint's tensors that change, in float32, and whether tied embeddings have come apart."""
        names = {*self.layers, *self.replaced}
        untied = bool(names & {*self.tied}) and not torch.equal(
            *(self.get_merged_value(name).float() for name in self.tied)
        )
        changes, names_by_key = dict[str, LazyTensor](), defaultdict(list)
        for name in sorted(names | {*self.tied} if names & {*self.tied} else names):
            if not (self.names.keys[name] or name in self.tied) or (name in self.names.fused and name in self.replaced):
                raise ValueError(f"The base has no tensor of its own for {name}, which the adapter changes.")
            for key in self.names.keys[name]:
                names_by_key[key].append(name)
            if untied and not self.names.keys[name]:
                changes[name] = create_lazy_tensor(
                    self.shapes[name], torch.float32, functools.partial(self.get_merged_value, name)
                )
        for key, parts in names_by_key.items():
            shape = self.shapes[parts[0]] if self.names.get_copied_key(parts[0]) else self.stored[key].meta.shape
            changes[key] = create_lazy_tensor(shape, torch.float32, functools.partial(self.compute_tensor, key, parts))
        return changes, untied

    @functools.cached_property
    def base_dtype(self) -> torch.dtype:
        """The dtype that the base loads in."""
        sizes = Counter[torch.dtype]()
        for meta, _ in self.stored.values():
            sizes[meta.dtype] += meta.numel() * meta.is_floating_point()
        return self.checkpoint.config.dtype or sizes.most_common(1)[0][0]

    @functools.cached_property
    def uncast_keys(self) -> set[str]:
        """The tensors whose dtype doesn't follow the model's: buffers, and what is kept in float32."""
        return {key for name in self.uncast_names for key in self.names.keys[name]}

    def measure_rounding_error(self, dtype: torch.dtype) -> float:
        """Return the mean error, relative to its update, of rounding a changed tensor to `dtype`. It takes a sample."""
        keys = [key for key in self.changes if key in self.stored and key not in self.uncast_keys]
        keys = [key for key in keys if self.stored[key].meta.shape == self.changes[key].meta.shape]
        errors = []
        for key in keys[:: 1 + 2 * (len(keys) // (2 * SAMPLED_TENSORS))] if dtype != torch.float32 else ():
            exact = read_tensor(self.changes[key])
            if update := (exact - read_tensor(self.stored[key])).norm():
                errors.append(float((exact.to(dtype) - exact).norm() / update))
        return statistics.fmean(errors or [0])

    def write_model(self, directory: Path, dtype: torch.dtype, casts_all: bool = False) -> None:
        """Write the changed tensors in `dtype`, which the model then loads in. With `casts_all`, the others too."""
        config = copy.deepcopy(self.checkpoint.config)
        config.get_text_config().vocab_size = self.checkpoint.vocabulary
        if self.is_untied:
            config.tie_word_embeddings = config.get_text_config().tie_word_embeddings = False
        if dtype != self.base_dtype:
            set_dtype(config, dtype)
        changes: dict[str, LazyTensor | None] = {}
        for key, tensor in ((self.stored if casts_all else {}) | self.changes).items():
            is_kept = key in self.uncast_keys or (dtype == self.base_dtype and not casts_all and key in self.stored)
            if tensor.meta.is_floating_point():
                changes[key] = cast_lazy_tensor(tensor, self.stored[key].meta.dtype if is_kept else dtype)
        write_model(directory, self.checkpoint, self.contents.replace_tensors(changes), config, "merged into its base")


def merge(
    adapter: str | os.PathLike,
    output: str | os.PathLike,
    *,
    base: str | os.PathLike | None = None,
    dtype: str | torch.dtype | None = None,
) -> None:
    """Write a LoRA `adapter` and its base as one model.

    Args:
        output: A new or empty directory.
        base: Where the adapter's base now lies.
        dtype: The output's. By default the base's, or float32 if that would round the adapter's updates away.
    """
    output, given_dtype = Path(output), None if dtype is None else parse_dtype(dtype)
    check_directory_empty(output)
    checkpoint = open_checkpoint(adapter, base=base)
    if not checkpoint.adapter:
        raise ValueError(
            f"{checkpoint.name} is no adapter: it has no adapter_config.json, so there is nothing to merge."
        )
    merger = Merger(checkpoint)
    dtype = given_dtype or merger.base_dtype
    if (error := merger.measure_rounding_error(dtype)) > MAX_ROUNDING_ERROR:
        name = str(dtype).removeprefix("torch.")
        cause = f"Rounding to {name} changes the adapter's updates by {error:.0%}"
        if given_dtype:
            log_on_main_process(f"{cause}. Compare the two with `mhc eval`, or leave --dtype out.")
        else:
            dtype = torch.float32
            log_on_main_process(
                f"{cause}, so the output is float32. Loading it as {name} rounds them too; so does --dtype {name}."
            )
    with stage_directory(output) as stage:
        merger.write_model(stage, dtype, casts_all=given_dtype is not None)
