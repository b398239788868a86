"""`apply_sequence_parallel`: tensor parallelism in which each rank keeps the streams of its own tokens."""

from functools import partial
from typing import Any

from torch import Tensor
from torch.distributed import DeviceMesh
from torch.distributed.tensor import DTensor
from torch.distributed.tensor.parallel import parallelize_module
from transformers import PreTrainedModel

from ..checkpoints.source import is_multimodal
from ..modeling.native import has_gated_streams, is_native_backbone
from ..modeling.plan import UnsupportedModelError, find_towers, get_base_model, is_connection
from ..modeling.subclassing import add_mixin
from .collectives import TokenShards, gather_local, scatter_replicated
from .parallel_plan import Planner, is_tokenwise
from .state import distribute_loaded_tensors, save_gathered
from .styles import ParallelState, Style, map_first_output


class TokenShardedModule:
    """Mixed into the class of each layer, and of a native model's learned head."""

    hc_parallel_state: ParallelState
    hc_scatters_input: bool
    hc_gathers_output: bool

    def __call__(self: Any, *args: Any, **kwargs: Any) -> Any:
        """The shares go in as an argument, so that a checkpoint's second pass has those of its own batch."""
        state, call = self.hc_parallel_state, super().__call__  # type: ignore[misc]
        hidden_states, *rest = args or (kwargs.pop("hidden_states"),)
        if self.hc_scatters_input:
            state.tokens = TokenShards(state.group, tuple(hidden_states.shape[:2]))
            hidden_states = scatter_replicated(hidden_states, state.tokens)
        output = call(hidden_states, *rest, hc_tokens=state.tokens, **kwargs)
        return map_first_output(lambda y: gather_local(y, state.tokens), output) if self.hc_gathers_output else output

    def forward(self: Any, *args: Any, hc_tokens: TokenShards, **kwargs: Any) -> Any:
        self.hc_parallel_state.tokens = hc_tokens
        with self.hc_parallel_state.use_local_parameters(self.modules()):
            return super().forward(*args, **kwargs)  # type: ignore[misc]


def gather_recorded_values(backbone: Any, args: tuple, output: Any) -> Any:
    """Gather the hidden states and the losses that were recorded between the layers. This is a forward hook."""
    tokens, stack = backbone.hc_parallel_state.tokens, getattr(backbone, "hc_stack", None)
    if stack is not None and stack.token_losses is not None:
        stack.token_losses = gather_local(stack.token_losses, tokens)

    def gather_states(states: tuple) -> tuple:
        return tuple(
            gather_local(state, tokens)
            if isinstance(state, Tensor) and state.shape[:2] == tokens.local_shape and state is not output[0]
            else state
            for state in states
        )

    if isinstance(output, tuple):
        return tuple(gather_states(part) if type(part) is tuple else part for part in output)
    if output.get("hidden_states") is not None:
        output["hidden_states"] = gather_states(output["hidden_states"])
    return output


def require_shardable(model: Any) -> None:
    if is_multimodal(model.config):
        raise UnsupportedModelError("it is multimodal")
    if has_gated_streams(model.config):
        raise UnsupportedModelError("its gated streams are not implemented")
    if getattr(model, "is_quantized", False):
        raise UnsupportedModelError("it is quantized")
    if not model._tp_plan or not any(key.count(".") > 1 or "embed" in key for key in model._tp_plan):
        raise UnsupportedModelError("Transformers has no tensor-parallel plan for its layers")
    if any(isinstance(parameter, DTensor) for parameter in model.parameters()):
        raise UnsupportedModelError("it is sharded already. Load it without a DistributedConfig, and apply FSDP2 last")
    if any("forward" in vars(module) for module in get_base_model(model).modules()):
        raise UnsupportedModelError("a device map or a library has patched its modules")


def apply_sequence_parallel(model: Any, device_mesh: DeviceMesh) -> Any:
    """Apply tensor parallelism in place, with the streams sharded by token, and return the model.

    Every rank of the mesh passes the same batch, gets the whole output, and takes part in `save_pretrained`. Call it
    after `add_lora` and `apply_kernels`, and before FSDP2.

    Args:
        model: A converted, native or plain text model, which may be in main memory or on the meta device.
        device_mesh: Of one axis, or with an axis named "tp".

    Raises:
        ValueError: If the model can't be sharded, in which case it is unchanged.
    """
    inner: Any = model.get_base_model() if hasattr(model, "get_base_model") else model
    if not isinstance(inner, PreTrainedModel):
        raise ValueError(f"apply_sequence_parallel takes a loaded Transformers model, not a {type(model).__name__}.")
    if device_mesh.ndim > 1 and "tp" not in (device_mesh.mesh_dim_names or ()):
        raise ValueError(f'device_mesh needs an axis named "tp", and has {device_mesh.mesh_dim_names}.')
    state = ParallelState(device_mesh["tp"] if device_mesh.ndim > 1 else device_mesh)
    planner, backbone = Planner(inner, state), get_base_model(inner)
    paths = {module: path for path, module in inner.named_modules()}
    try:
        require_shardable(inner)
        path = ".".join(getattr(backbone, "hc_path", ())) or find_towers(inner, "text")[0].path
        layers = list(backbone.get_submodule(path))
        for layer in layers:
            planner.plan_layer(paths[layer], layer)
        planner.plan_vocabulary()
    except UnsupportedModelError as error:
        raise UnsupportedModelError(
            f"Can't apply sequence parallelism to this {inner._get_name()}: {error}. FSDP2 shards any model."
        ) from None

    heads = [backbone.hc_head] if is_native_backbone(backbone) else []
    sharded, ends = layers + heads, [child for name, child in backbone.named_children() if is_connection(name)]
    tokenwise = [child for layer in layers for name, child in layer.named_children() if is_tokenwise(name, child)]
    state.partial_modules.update(layers, *(module.modules() for module in (*tokenwise, *ends, *heads)))
    for module, name in planner.sharded_parameters:
        state.distribute_parameter(module, name, 0)
    # The kernels absorb only a norm of its family's own class. Its layer supplies its parameters.
    unstyled = {*sharded, *(module for module in tokenwise if "Norm" in type(module).__name__)}
    tables = inner.get_input_embeddings(), inner.get_output_embeddings()  # an adapter reads their children's weights
    owners = {
        path: Style(state)
        for module, path in paths.items()
        if (module._parameters or module in tables) and module not in unstyled
    }
    parallelize_module(inner, state.mesh, {**owners, **planner.styles})
    for module in paths:
        for name in module._parameters:
            state.distribute_parameter(module, name)
        for name, buffer in module.named_buffers(recurse=False):
            module._buffers[name] = buffer if buffer.is_meta else buffer.to(state.mesh.device_type)
    state.distributed.clear()
    for module in sharded:
        roles = {"hc_scatters_input": module is sharded[0], "hc_gathers_output": module is sharded[-1]}
        add_mixin(module, TokenShardedModule, hc_parallel_state=state, **roles)
    backbone.hc_parallel_state = state
    backbone.register_forward_hook(gather_recorded_values)
    inner.register_load_state_dict_pre_hook(distribute_loaded_tensors)
    model.save_pretrained = partial(save_gathered, model)
    return model
