"""vLLM's own Transformers backend, whose layers get their connections once it has built and sharded them."""

from collections.abc import Iterator
from typing import Any

from torch import Tensor, nn
from vllm.model_executor.models.transformers import TransformersForCausalLM, TransformersMoEForCausalLM
from vllm.model_executor.models.transformers.layers import GemmaRMSNorm, RMSNorm
from vllm.model_executor.models.utils import make_empty_intermediate_tensors_factory

from ..connections import create_settings
from ..connections.config import STREAM_DTYPES
from ..kernels.invariance import is_batch_invariant
from ..modeling.layer import ForwardContext, Stack
from ..modeling.plan import INPUT_NAME, OUTPUT_NAME, Plan, is_connection
from ..modeling.stack import (
    create_connection_factory,
    install_end_connections,
    install_layer_connections,
    pack_to_tensor,
)


def describe_norms(layer: nn.Module) -> None:
    """Tell the kernels what vLLM's norms compute, since those can't be tried outside an engine."""
    for norm in layer.children():
        if isinstance(norm, RMSNorm | GemmaRMSNorm) and isinstance(norm.weight, nn.Parameter):
            norm.hc_offset = float(isinstance(norm, GemmaRMSNorm))


def load_parameter(parameter: nn.Parameter, tensor: Tensor) -> None:
    """While vLLM reloads a model layer by layer, each parameter has a loader that collects its tensor."""
    from vllm.model_executor.model_loader.weight_utils import default_weight_loader

    getattr(parameter, "weight_loader", default_weight_loader)(parameter, tensor)


def flatten_streams(layer: nn.Module, args: tuple, output: Any) -> Any:
    if isinstance(output, tuple):
        return flatten_streams(layer, args, output[0]), *output[1:]
    return pack_to_tensor(output).flatten(2)


def unflatten_streams(layer: Any, args: tuple) -> tuple:
    return args[0].unflatten(2, (-1, layer.hc_stack.hidden_size)), *args[1:]


class WithConnections:
    has_loaded_connections = False

    def __init__(self: Any, *, vllm_config: Any, prefix: str = "") -> None:
        config = vllm_config.model_config.hf_config
        # vLLM finds the head's scaling by running the class that the config names.
        ours, config.architectures = config.architectures, [config.mhc["architecture"]]
        try:
            super().__init__(vllm_config=vllm_config, prefix=prefix)  # type: ignore[call-arg]
        finally:
            config.architectures = ours
        settings = create_settings(**config.mhc["settings"], hc_backend=getattr(config, "hc_backend", "auto"))
        stack = Stack(Plan(**config.mhc["plan"]), settings, config.hidden_size)
        if is_batch_invariant() and not getattr(stack.kind, "has_kernels", False):
            raise ValueError(
                f"The connections of hc_kind={settings.hc_kind!r} are not batch invariant. Unset VLLM_BATCH_INVARIANT, "
                "or use `mhc export`."
            )
        hidden_dtype = None if settings.hc_stream_dtype == "auto" else vllm_config.model_config.dtype
        stack.context = ForwardContext("streams", None, hidden_dtype)
        # Online quantization leaves a layer's linear weights on the meta device until they are loaded.
        factory = create_connection_factory(settings, vllm_config.device_config.device)
        layers = self.model.get_submodule(stack.plan.path)
        for index in range(self.start_layer, self.end_layer):
            if "forward" in vars(layers[index]):
                raise ValueError(
                    f"vLLM has replaced the forward of a {type(layers[index]).__name__}, as it does to offload one, "
                    "so the connections would not run. Serve it without offloading, or use `mhc export`."
                )
            install_layer_connections(layers, index, stack, factory)
            describe_norms(layers[index])
        install_end_connections(self.model, layers, stack, factory)
        if self.pp_group.world_size > 1:
            self.pass_streams_between_stages(layers, stack)

    def pass_streams_between_stages(self: Any, layers: nn.ModuleList, stack: Stack) -> None:
        """The packed state passes as `[tokens, row_count · hidden_size]`."""
        if stack.plan.float32 or STREAM_DTYPES[stack.settings.hc_stream_dtype] not in (
            None,
            stack.context.hidden_dtype,
        ):
            raise ValueError("This model's streams don't have its dtype, so vLLM's pipeline stages can't carry them.")
        width = stack.kind.count_state_rows(stack.settings) * stack.hidden_size
        self.make_empty_intermediate_tensors = make_empty_intermediate_tensors_factory(["hidden_states"], width)
        if self._copy_intermediate_hidden_states:
            buffer = self._intermediate_hidden_states_buffer
            self._intermediate_hidden_states_buffer = buffer.new_zeros(*buffer.shape[:2], width)
        if not self.pp_group.is_first_rank:
            layers[self.start_layer].register_forward_pre_hook(unflatten_streams)
        if not self.pp_group.is_last_rank:
            layers[self.end_layer - 1].register_forward_hook(flatten_streams)

    def load_weights(self: Any, weights: Any) -> set[str]:
        """Load a checkpoint, or later any part of one, as a trainer's weight synchronization sends it.

        vLLM itself looks for missing tensors only in a model that is not quantized.
        """
        end_names: set[str] = set()

        def load_end_connections() -> Iterator[tuple[str, Tensor]]:
            """Yield the other tensors. vLLM's renamings know only the children that the family's backbone has."""
            for name, tensor in weights:
                owner, parameter_name = f".{name}".split(".")[-2:]
                if owner not in (INPUT_NAME, OUTPUT_NAME):
                    yield name, tensor
                elif hasattr(self.model, owner):  # or else another pipeline stage has it
                    load_parameter(self.model.get_parameter(f"{owner}.{parameter_name}"), tensor)
                    end_names.add(f"model.{owner}.{parameter_name}")

        loaded = super().load_weights(load_end_connections()) | end_names  # type: ignore[misc]
        missing = [name for name, _ in self.named_parameters() if is_connection(name) and name not in loaded]
        if missing and not self.has_loaded_connections:
            raise ValueError(f"The checkpoint lacks {len(missing)} of its connections' tensors, such as {missing[0]}.")
        self.has_loaded_connections = True
        return loaded

    def set_aux_hidden_state_layers(self, layers: tuple[int, ...]) -> None:
        raise ValueError("A drafter that reads hidden states between layers can't take a converted model's streams.")


class MHCForCausalLM(WithConnections, TransformersForCausalLM):
    pass


class MHCMoEForCausalLM(WithConnections, TransformersMoEForCausalLM):
    pass
