"""`Connection`: what a kind of connection implements, and what it inherits."""

from collections.abc import Callable
from dataclasses import dataclass, fields
from typing import Any, ClassVar, Literal, NamedTuple, Self

import torch
from torch import Tensor, nn

from ..kernels.gradients import disable_autocast
from ..kernels.state import ResidualState
from .config import DEFAULT_KIND, ConnectionConfig
from .metrics import compute_stream_metrics
from .states import InterceptedState, ReferenceState, StateLayout

OptimizerGroup = Literal["weight", "projection", "bias", "scale"]
Norm = Callable[[Tensor], Tensor] | None


@dataclass(frozen=True)
class ParameterSpec:
    """One float32 parameter of a connection.

    Attributes:
        shape: The parameter's shape.
        create_value: Returns the initial value, on the CPU. Each call must return the same.
        optimizer_group: Which of `MHCTrainer`'s rates applies. `"weight"` is for a matrix whose output is multiplied by
            about 0.01, and `"projection"` for a tensor that is used as it is. `"bias"` is for logits, and `"scale"`
            for small factors. Only matrices of the first two groups have weight decay.
    """

    shape: tuple[int, ...]
    create_value: Callable[[], Tensor]
    optimizer_group: OptimizerGroup


class Position(NamedTuple):
    """A connection's position in its stack of layers.

    Attributes:
        role: `"sublayer"`; or `"input"` or `"output"` for the connection before or after all layers.
        sublayer_index: The number of the stack's sublayers before this connection.
        sublayer_count: The number of sublayers in the stack.
    """

    role: Literal["sublayer", "input", "output"] = "sublayer"
    sublayer_index: int = 0
    sublayer_count: int = 1


class StreamState(NamedTuple):
    """The default state of a kind.

    Attributes:
        streams: Shape `[..., row_count, hidden_size]`.
        pending: What `read_input` leaves for `write_output`, such as the write gates.
    """

    streams: Tensor
    pending: Any = None


def create_normal_values(shape: tuple[int, int], seed: int) -> Tensor:
    """Return a matrix that keeps the variance of its input. The global random state is not used."""
    return torch.randn(shape, generator=torch.Generator().manual_seed(seed), dtype=torch.float32) * shape[1] ** -0.5


def create_narrow_dtype_error(dtype: torch.dtype) -> TypeError:
    return TypeError(
        f"A connection's parameters were cast to {dtype}. They must stay float32: in 16 bits the read stops summing to "
        "1, and small updates are lost. Under FSDP2 on this PyTorch, shard each connection on its own. With "
        "DeepSpeed, use ZeRO-1, ZeRO-2, or ZeRO-3 without parameter offload. Its other modes and FSDP1 cast every "
        "parameter, so they need float32 weights."
    )


def create_setting_property(name: str) -> property:
    return property(lambda self: getattr(self.settings, name), lambda self, value: setattr(self.settings, name, value))


class Connection(nn.Module):
    """The base class of a kind of connection, which replaces `x = x + sublayer(norm(x))` with a read and a write.

    A kind implements `describe_parameters`, `read_input` and `write_output`. Parameters may be used only in instance
    methods, which run inside `forward`, where FSDP, PEFT and offloading supply them. The class methods have none.

    Args:
        hidden_size: The width of one stream.
        index: The number of sublayers before this one.
        config: The settings, which are shared and not copied.
        device: Where the parameters are created.
        position: By default that of a sublayer in a stack that ends with it.
        settings: The `hc_*` values, if `config` is None.

    Attributes:
        config_class: The dataclass of the kind's settings.
        is_identity_at_init: Whether new connections give the plain residual, bit for bit in bfloat16. `convert`
            verifies that. A kind that doesn't can only be pretrained.
        has_learned_input: Whether each stack has a connection with the role `"input"`, for `read_embeddings`.
        has_learned_output: Whether each stack has a connection with the role `"output"`, whose read is the stack's
            output. `collapse_state` then serves only `output_hidden_states`.
        replaces_norm: Whether `read_input` takes the sublayer's RMSNorm as a third argument, and applies that norm.
            The argument is None in a stack with other norms, and the layer then applies its norms as usual.
        has_tensor_state: Whether a written state is a `NamedTuple` of tensors, each of the streams' dtype. Checkpointed
            and sharded layers then pass those tensors on, where `pack_state` would copy them.
        has_static_shapes: Whether no tensor's shape depends on the data. If one does, `pretrain` doesn't compile.
        unsupported_reasons: For an optional method, why the kind can't have it.
        token_label: The name of a metric whose values are integers from 0 to 16. `inspect` reports each value's
            share of the tokens, and colours a sample text by the values.
        maximized_metrics: The metrics whose worst token `inspect` reports, in place of their mean.
    """

    config_class: ClassVar[type[ConnectionConfig]] = ConnectionConfig
    is_identity_at_init: ClassVar[bool] = True
    has_learned_input: ClassVar[bool] = False
    has_learned_output: ClassVar[bool] = False
    replaces_norm: ClassVar[bool] = False
    has_tensor_state: ClassVar[bool] = False
    has_static_shapes: ClassVar[bool] = True
    unsupported_reasons: ClassVar[dict[str, str]] = {}
    token_label: ClassVar[str | None] = None
    maximized_metrics: ClassVar[tuple[str, ...]] = ()
    kind_name: ClassVar[str] = DEFAULT_KIND
    settings: Any

    def __init_subclass__(cls, **kwargs: Any) -> None:
        super().__init_subclass__(**kwargs)
        for field in fields(cls.config_class):
            setattr(cls, field.name, create_setting_property(field.name))

    def __init__(
        self,
        hidden_size: int,
        index: int,
        config: Any = None,
        *,
        device: Any = None,
        position: Position | None = None,
        **settings: Any,
    ) -> None:
        super().__init__()
        if config is not None and (settings or not isinstance(config, self.config_class)):
            raise ValueError(f"Pass either a {self.config_class.__name__}, or hc_* settings by name, not {config!r}.")
        self.hidden_size, self.index, self.settings = hidden_size, index, config or self.create_config(**settings)
        self.position = position or Position("sublayer", index, index + 1)
        self.settings.is_frozen = True
        for name, spec in self.describe_parameters().items():
            self.register_parameter(name, nn.Parameter(torch.empty(spec.shape, dtype=torch.float32, device=device)))
        self.reset_parameters()

    # Required methods

    def describe_parameters(self) -> dict[str, ParameterSpec]:
        """Return each parameter's specification, by name, from `self.settings`, `self.hidden_size` and `self.index`."""
        raise self.create_missing_method_error("describe_parameters", "Creating a connection")

    def read_input(self, state: Any, config: Any) -> tuple[Tensor, Any]:
        """Return the sublayer's input, of shape `[..., hidden_size]`, and the state that `write_output` gets.

        Autocast is off, and the input is cast to the streams' dtype afterwards.
        """
        raise self.create_missing_method_error("read_input", "The forward pass")

    @classmethod
    def write_output(cls, state: Any, output: Tensor, config: Any) -> Any:
        """Return the state after the sublayer's `output`, of shape `[..., hidden_size]`. The streams keep their dtype.

        In a layer with parallel branches, this method is called again on its own result, once for each further branch.
        """
        raise cls.create_missing_method_error("write_output", "The forward pass")

    # The state. These defaults are for a `StreamState` of `hc_mult` streams that start equal, and end in their mean.

    @classmethod
    def count_state_rows(cls, config: Any) -> int:
        """Return the size of the packed state's second-to-last axis."""
        return config.hc_mult

    @classmethod
    def create_state(cls, hidden_states: Tensor, config: Any) -> Any:
        """Return the first state, from embeddings of shape `[..., hidden_size]`."""
        *lead, hidden_size = hidden_states.shape
        return StreamState(hidden_states.unsqueeze(-2).expand(*lead, cls.count_state_rows(config), hidden_size))

    @classmethod
    def collapse_state(cls, state: Any, config: Any) -> Tensor:
        """Return the hidden states, of shape `[..., hidden_size]`. This method inverts `create_state`."""
        return state.streams.mean(-2)

    @classmethod
    def pack_state(cls, state: Any, config: Any) -> Tensor:
        """Return a written state as one tensor of shape `[..., row_count, hidden_size]`, for hooks and pipelines."""
        return state.streams

    @classmethod
    def unpack_state(cls, packed_state: Tensor, config: Any) -> Any:
        """Restore the state from the tensor that `pack_state` returned."""
        return StreamState(packed_state)

    @classmethod
    def count_residual_rows(cls, config: Any) -> int:
        """Return how many leading rows of the packed state get what a model adds to its residual between layers."""
        return cls.count_state_rows(config)

    # Optional methods

    def read_embeddings(self, hidden_states: Tensor, config: Any) -> tuple[Tensor, Tensor | None]:
        """Compute features of the embeddings, which `create_state` then gets as its third argument.

        A kind with `has_learned_input` needs this method.

        Returns:
            The features, and None or a loss for each token, of shape `[...]`, whose mean joins the training loss.
        """
        raise self.create_missing_method_error("read_embeddings", "has_learned_input")

    def compute_metrics(self, state: Any, config: Any, earlier: dict[str, Tensor] | None) -> dict[str, Tensor]:
        """Return measurements for `inspect` and `MHCCallback`. The first axis of each is the token.

        Args:
            state: The state before this connection's read, in float32, with one leading axis of tokens.
            earlier: What the connection before this one returned for the same tokens, if there is one.
        """
        return compute_stream_metrics(self.pack_state(state, config))

    @classmethod
    def compute_write_gate(cls, state: Any, config: Any) -> Tensor:
        """Return the mean factor on the output, of shape `[...]`, from `read_input`'s state. `export` needs it."""
        raise cls.create_missing_method_error("compute_write_gate", "Exporting")

    def prune_parameters(self, basis: Any, metrics: dict[str, Tensor], config: Any) -> dict[str, Tensor]:
        """Return the parameters for fewer streams. `prune` needs it, and a setting `hc_mult`.

        Args:
            basis: The new streams are `basis.down @ streams`, and stand for the old ones as `basis.up @ new_streams`.
            metrics: The means of this connection's metrics on the calibration data, in float64.
        """
        raise self.create_missing_method_error("prune_parameters", "Pruning")

    @classmethod
    def initialize_for_pretraining(cls, connections: list[Any], config: Any) -> str | None:
        """Edit the initial values of a model that `pretrain` builds. Returns a description, or None for no edit."""
        return None

    # Inherited behaviour

    @classmethod
    def create_config(cls, **values: Any) -> ConnectionConfig:
        for name in values:
            cls.config_class.get_field(name)
        return cls.config_class(**{"hc_kind": cls.kind_name} | values)

    @classmethod
    def has_method(cls, name: str) -> bool:
        return next(base for base in cls.__mro__ if name in vars(base)) is not Connection

    @classmethod
    def create_missing_method_error(cls, name: str, operation: str) -> NotImplementedError:
        reason = f": {cls.unsupported_reasons[name]}" if name in cls.unsupported_reasons else ""
        return NotImplementedError(
            f"{operation} needs {name}(), which the kind {cls.kind_name!r} ({cls.__name__}) doesn't implement{reason}."
        )

    @classmethod
    def require_method(cls, name: str, operation: str) -> None:
        if not cls.has_method(name):
            raise cls.create_missing_method_error(name, operation)

    @classmethod
    def open_state(cls, packed_state: Tensor, config: Any, is_precise: bool = False) -> ResidualState:
        """Wrap a packed state for the model's layers. A kind with kernels overrides this method and `read_state`.

        Args:
            is_precise: Whether the source has a float32 residual in a 16-bit model.
        """
        if config.hc_backend == "triton":
            raise RuntimeError(
                f'hc_backend="triton" can\'t run: the kind {config.hc_kind!r} has no kernels. Use "auto".'
            )
        layout = StateLayout(cls, config, packed_state.shape, packed_state.dtype, packed_state.device)
        return ReferenceState(layout, cls.unpack_state(packed_state, config))

    @classmethod
    def open_embeddings(cls, hidden_states: Tensor, config: Any, is_precise: bool, *features: Tensor) -> ResidualState:
        """Return the first state for the model's layers. The arguments are those of `create_state` and `open_state`."""
        packed_state = cls.pack_state(cls.create_state(hidden_states, config, *features), config)
        return cls.open_state(packed_state, config, is_precise)

    def create_initial_values(self, *names: str) -> dict[str, Tensor]:
        """Return the initial values of the parameters `names`, by default of all."""
        with torch.device("cpu"):
            specs = self.describe_parameters()
            return {name: specs[name].create_value().float() for name in names or specs}

    @property
    def _keep_in_fp32_modules_strict(self) -> list[str]:
        """DeepSpeed's `zero.Init` reads this after `__init__`, and then keeps the partitions float32."""
        return ["*"] if any(hasattr(parameter, "ds_shape") for parameter in self.parameters()) else []

    def is_on_meta_device(self) -> bool:
        return any(parameter.is_meta for parameter in self.parameters())

    @torch.no_grad()
    def reset_parameters(self) -> None:
        if not self.is_on_meta_device():
            for name, value in self.create_initial_values().items():
                getattr(self, name).copy_(value)

    def forward(
        self, state: Any, norm: Norm = None, config: Any = None, input_dtype: torch.dtype | None = None
    ) -> tuple[Tensor, Any]:
        """Return the sublayer's input after `norm`, and the open state, to which the caller adds the sublayer's output.

        Args:
            state: What the last addition returned, or a packed state. With the role `"input"`, the embeddings; the
                result is then that of `read_embeddings`.
            config: A model passes its own settings, since adapters and edited stacks hold copies of its connections.
            input_dtype: The dtype of the sublayer's input, if `hc_stream_dtype` gives the streams their own.
        """
        config = config or self.settings
        if type(state) is InterceptedState:
            if (result := state.run_callback(self, norm, config, input_dtype)) is not None:
                return result
            state = state.state
        for parameter in self._parameters.values():
            if parameter is not None and parameter.dtype.itemsize < 4:
                raise create_narrow_dtype_error(parameter.dtype)
        if self.position.role == "input":
            with disable_autocast(state):
                return self.read_embeddings(state, config)
        state = self.open_state(state, config) if isinstance(state, Tensor) else state
        return self.read_state(state, norm, config, input_dtype)

    def read_state(self, state: Any, norm: Norm, config: Any, input_dtype: torch.dtype | None) -> tuple[Tensor, Any]:
        """Do the work of `forward`, on a state from `open_state`."""
        return state.read(self, norm, input_dtype)

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> Self:
        """`model.to(torch.bfloat16)` leaves the connections float32."""

        def apply_without_narrowing(tensor: Tensor) -> Tensor:
            moved = fn(tensor)
            return tensor.to(moved.device) if moved.dtype.itemsize < tensor.dtype.itemsize else moved

        return super()._apply(apply_without_narrowing, recurse)

    def __setattr__(self, name: str, value: Any) -> None:
        """FSDP2 would gather the parameters in the model's 16-bit dtype. Its last step is to swap a module's class."""
        super().__setattr__(name, value)
        if name == "__class__" and hasattr(self, "_get_fsdp_state"):
            remove_mixed_precision_policy(self)

    def extra_repr(self) -> str:
        values = (f"{name}={value!r}" for name, value in self.settings.get_saved_values().items())
        return ", ".join([str(self.hidden_size), f"index={self.index}", *values])


def remove_mixed_precision_policy(module: Any) -> None:
    """Undo the policy that `fully_shard` has just given `module`. Accelerate has no way to exempt a module."""
    from torch.distributed.fsdp import MixedPrecisionPolicy

    state = module._get_fsdp_state()
    state._mp_policy = MixedPrecisionPolicy()
    if (group := state._fsdp_param_group) is not None:
        for owner in (group, *group.fsdp_params):  # from torch 2.15, each parameter has a policy
            owner.mp_policy = state._mp_policy
