"""`pipeline_stages`: a converted model as stages for `torch.distributed.pipelining`.

Each stage runs the family's own `forward`, which makes the masks and the positions. Other stages' layers are absent
from it: the one before its own hands them the streams that came in, and the one after them ends the pass.
"""

import copy
import itertools
import weakref
from contextlib import ExitStack
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from ..configuration import MHCConfig
from ..kernels.isolation import run_isolated
from ..modeling.layer import AbsentLayer
from ..modeling.plan import UnsupportedModelError, get_base_model
from ..modeling.stack import pack_to_tensor
from ..modeling.tracing import (
    TOKEN_COUNT,
    ShallowProducts,
    create_meta_model,
    explain_trace_error,
    fill_dummy_tensors,
    install_trial_connections,
)


class ForwardTrace(NamedTuple):
    """What a trial run shows of a family's `forward`."""

    path: str  # of the list of layers, from the model
    before: set[str]  # the modules that run before the layers
    outputs: list[int | None]  # the length of each layer's tuple, if it returns one


class StageExit(Exception):
    """Carries the streams out of the family's `forward`."""


class Placeholder(AbsentLayer):
    outputs: int | None
    streams: Tensor | None

    def __init__(self, layer: nn.Module, outputs: int | None, is_later: bool) -> None:
        super().__init__()
        facts = {name: value for name, value in vars(layer).items() if isinstance(value, str | int)}
        vars(self).update(facts, outputs=outputs, is_later=is_later, streams=None)  # such as the kind of its attention

    def forward(self, hidden_states: Any, *_: Any, **__: Any) -> Any:
        if self.is_later:
            raise StageExit(pack_to_tensor(hidden_states))
        hidden_states = hidden_states if self.streams is None else self.streams
        return hidden_states if self.outputs is None else (hidden_states, *[None] * (self.outputs - 1))


class Stage(nn.Module):
    """Some of a model's layers. Its parameters are the model's own, under the same names.

    The first stage takes `input_ids`, and the last returns logits. Streams [batch, length, n, hidden] pass between
    them. Every stage takes the same `attention_mask` and `position_ids`. `tied` names its parameter that the stage at
    the other end has too: in separate processes, add their gradients before each step.
    """

    whole: Any  # the model, without the other stages' parameters
    entrance: Any  # the placeholder before its first layer
    hidden_size: int

    def __init__(self, model: Any, survey: ForwardTrace, own: range) -> None:
        super().__init__()
        part: Any = copy.deepcopy(model, {id(t): t for t in (*model.parameters(), *model.buffers())})
        layers = part.get_submodule(survey.path)
        self.is_first, self.is_last = own.start == 0, own.stop == len(layers)
        for index in set(range(len(layers))) - set(own):
            layers[index] = Placeholder(layers[index], survey.outputs[index], index >= own.stop)
        inside = set(layers.modules())
        for path, module in part.named_modules():
            if module not in inside and not (self.is_first if path in survey.before else self.is_last):
                replace_parameters_with_placeholders(module)
        self._modules, self._parameters, self.training = part._modules, part._parameters, part.training
        ends = [table.weight for table in (model.get_input_embeddings(), model.get_output_embeddings())]
        is_split = ends[0] is ends[1] and self.is_first != self.is_last
        self.tied = next((name for name, p in self.named_parameters() if is_split and p is ends[0]), None)
        vars(self).update(whole=part, entrance=layers[own.start - 1], hidden_size=ends[0].shape[1])

    def forward(self, x: Tensor, attention_mask: Tensor | None = None, **kwargs: Any) -> Tensor:
        inputs = {"input_ids": x}
        if not self.is_first:
            self.entrance.streams, dtype = x, self.whole.get_input_embeddings().weight.dtype
            inputs = {"inputs_embeds": x.new_zeros(*x.shape[:2], self.hidden_size, dtype=dtype)}
        self.whole.training = self.training
        try:
            out = self.whole.forward(**inputs, attention_mask=attention_mask, use_cache=False, **kwargs)[0]
        except StageExit as leaving:
            out = leaving.args[0]
        finally:
            self.entrance.streams = None
        return out.clone() if out._is_view() else out  # a schedule detaches its outputs in place


def replace_parameters_with_placeholders(module: nn.Module) -> None:
    """Replace the parameters of a module whose output is discarded with broadcast zeros, which are not saved.

    The registered buffer is a scalar, since a schedule restores buffers with `copy_`, which refuses a broadcast tensor.
    """
    shapes = {}
    for name, parameter in list(module.named_parameters(recurse=False)):
        delattr(module, name)
        shapes[name], device = parameter.shape, "cpu" if parameter.is_meta else parameter.device
        module.register_buffer(f"{name}_placeholder", torch.zeros((), dtype=parameter.dtype, device=device), False)
    if shapes:
        broadcast_placeholders(shapes, module)
        module.register_forward_pre_hook(partial(broadcast_placeholders, shapes))  # the buffers may have moved


def broadcast_placeholders(shapes: dict[str, torch.Size], module: nn.Module, *_: Any) -> None:
    vars(module).update(
        {name: module.get_buffer(f"{name}_placeholder").expand(shape) for name, shape in shapes.items()}
    )


def set_training_mode(model: Any, stages: list[weakref.ref], mode: bool = True) -> Any:
    """Stand in for `model.train`, which `eval` calls too. The stages have their own copies of its modules."""
    for stage in filter(None, (reference() for reference in stages)):
        stage.train(mode)
    return type(model).train(model, mode)


def split_into_stages(model: Any, survey: ForwardTrace, count: int) -> list[Stage]:
    bounds = [index * len(survey.outputs) // count for index in range(count + 1)]
    return [Stage(model, survey, range(*pair)) for pair in itertools.pairwise(bounds)]


@torch.no_grad()
def trace_forward(native: type, config: Any, count: int) -> ForwardTrace:
    """On stand-in weights, which also shows that the stages give the model's logits."""
    model, (plan,) = create_meta_model(native, config.source_config).eval(), config.plans
    fill_dummy_tensors(model)
    install_trial_connections(get_base_model(model), plan, config.settings)
    layers, paths = (
        get_base_model(model).get_submodule(plan.path),
        {module: path for path, module in model.named_modules()},
    )
    survey, inside = ForwardTrace(paths[layers], set(), []), set(layers.modules())

    def record_call(module: nn.Module, args: Any, output: Any) -> None:
        if module in inside:
            survey.outputs.append(len(output) if isinstance(output, tuple | list) else None)
        elif not survey.outputs:
            survey.before.add(paths[module])

    x = torch.arange(3, 3 + TOKEN_COUNT)[None]
    with ShallowProducts():
        with ExitStack() as hooks:
            for module in (*layers, *(paths.keys() - inside)):
                hooks.enter_context(module.register_forward_hook(record_call))
            expected = model(input_ids=x, use_cache=False).logits
        for stage in split_into_stages(model, survey, count):
            x = stage(x)
    if not torch.equal(x, expected):
        raise UnsupportedModelError("its layers share more than their residual, so its stages would give other logits")
    return survey


def pipeline_stages(model: Any, count: int) -> list[Stage]:
    """Split a converted causal language model into modules for `torch.distributed.pipelining`.

    Args:
        model: May be on the meta device, in whole or in part. Enable gradient checkpointing before this call.
        count: The number of stages, each of which gets about as many layers.
    """
    config = getattr(model, "config", None)
    if (
        not isinstance(config, MHCConfig)
        or vars(type(model)).get("native_class") is None
        or model.hc_head != "ForCausalLM"
    ):
        raise ValueError(f"pipeline_stages takes a converted causal language model, not a {type(model).__name__}.")
    if getattr(config, "output_router_logits", False):
        raise ValueError("Stages return no balancing loss. Set output_router_logits to False.")
    layers = len(get_base_model(model).get_submodule(model.config.plans[0].path))
    if type(count) is not int or not 1 <= count <= layers:
        raise ValueError(f"count must be an integer from 1 to the model's {layers} layers, not {count!r}.")
    try:
        with torch.random.fork_rng([]):
            survey = run_isolated(lambda: trace_forward(model.native_class, config, count))
    except Exception as error:  # whatever a family does that we did not foresee, the answer is a refusal
        raise UnsupportedModelError(
            f"Can't split {config.source_config.model_type!r}: {explain_trace_error(error)}."
        ) from error
    stages = split_into_stages(model, survey, count)
    vars(model)["train"] = partial(set_training_mode, model, [weakref.ref(stage) for stage in stages])
    return stages
