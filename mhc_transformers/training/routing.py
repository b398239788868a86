"""What a mixture of experts needs to train from scratch, and Transformers leaves to the checkpoint or the trainer."""

from contextlib import ExitStack
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from transformers import TrainerCallback

from ..modeling.tracing import use_eval_mode

BALANCING_COEFFICIENTS = ("router_aux_loss_coef", "aux_loss_coef", "aux_loss_coefficient", "moe_loss_weight")
SELECTION_BIASES = ("e_score_correction_bias", "expert_bias")
BIAS_UPDATE_RATE = 1e-3  # γ of DeepSeek-V3 and V4


def get_balancing_coefficient(config: Any) -> float:
    text_config = config.get_text_config()
    return next((getattr(text_config, name) or 0 for name in BALANCING_COEFFICIENTS if hasattr(text_config, name)), 0)


@torch.no_grad()
def fill_hash_tables(model: nn.Module, seed: int) -> None:
    """Give each token distinct experts in each hash-routed layer, and each expert an equal share of the vocabulary."""
    generator = torch.Generator().manual_seed(seed)
    for router in (module for module in model.modules() if "tid2eid" in module._buffers):
        table, expert_count = router.get_buffer("tid2eid"), len(router.get_parameter("weight"))
        token_count, top_k = table.shape
        round_count = -(-token_count // (expert_count // top_k))  # each round deals out a permutation of the experts
        permutations = torch.rand(round_count, expert_count, generator=generator).argsort()
        rows = permutations[:, : expert_count // top_k * top_k].reshape(-1, top_k)[:token_count]
        table.copy_(rows[torch.randperm(token_count, generator=generator)])


def find_selection_biases(model: nn.Module) -> dict[nn.Module, tuple[nn.Module, str]]:
    """Return, by each layer's experts, the module and the name of the bias that its router adds to choose them."""
    biases = {}
    for block in (module for module in model.modules() if "experts" in module._modules):
        for module in block.modules():
            for name in SELECTION_BIASES:
                if isinstance(getattr(module, name, None), Tensor):
                    biases[block.get_submodule("experts")] = module, name
    return biases


def count_routes(loads: Tensor, experts: nn.Module, args: tuple) -> None:
    if experts.training:
        indices = next(arg for arg in args if not arg.is_floating_point()).flatten().to(loads.device)
        loads.index_add_(0, indices, torch.ones_like(indices, dtype=loads.dtype))


class BiasUpdateCallback(TrainerCallback):
    """DeepSeek's balancing without a loss: each step lowers the overloaded experts' bias, and raises the others'.

    The loads are summed over the step's micro-batches and processes.
    """

    def __init__(self, model: nn.Module) -> None:
        self.biases, self.hooks = find_selection_biases(model), ExitStack()
        self.loads: list[Tensor] = []

    def close(self) -> None:
        self.hooks.close()

    def on_train_begin(self, args: Any, state: Any, control: Any, **_: Any) -> None:
        for experts, (module, name) in self.biases.items():
            self.loads.append(torch.zeros(getattr(module, name).numel(), dtype=torch.int64, device=args.device))
            self.hooks.enter_context(experts.register_forward_pre_hook(partial(count_routes, self.loads[-1])))

    @torch.no_grad()
    def on_optimizer_step(self, args: Any, state: Any, control: Any, **_: Any) -> None:
        totals = torch.cat(self.loads)
        if args.world_size > 1:
            torch.distributed.all_reduce(totals)
        for (module, name), loads in zip(self.biases.values(), totals.split([*map(len, self.loads)]), strict=True):
            bias = getattr(module, name)
            step = BIAS_UPDATE_RATE * (loads.sum() - len(loads) * loads).sign().view(bias.shape)
            if hasattr(bias, "device_mesh"):  # FSDP shards it in the families where it is a parameter
                step = torch.distributed.tensor.distribute_tensor(step, bias.device_mesh, bias.placements)
            bias += step
        torch._foreach_zero_(self.loads)


@torch.no_grad()
def returns_balancing_loss(model: Any) -> bool:
    """Some families have the config's fields for it, and compute none."""
    with use_eval_mode(model):
        input_ids = torch.zeros(1, 2, dtype=torch.int64, device=model.device)
        return torch.is_tensor(model(input_ids=input_ids, use_cache=False, output_router_logits=True).get("aux_loss"))


def choose_balancing(model: Any) -> tuple[str | None, str]:
    """Return "bias", "loss" or None for the family's way to balance its experts, and a line that says so."""
    if find_selection_biases(model):
        return "bias", f"The experts' load is balanced by their selection bias, which moves {BIAS_UPDATE_RATE} a step."
    coefficient = get_balancing_coefficient(model.config)
    blocks = (module for module in model.modules() if {"experts", "router"} & module._modules.keys())
    if all(any("tid2eid" in part._buffers for part in block.children()) for block in blocks):
        return None, ""
    if coefficient and returns_balancing_loss(model):
        return "loss", f"The experts' load is balanced by the auxiliary loss, with the config's weight {coefficient}."
    return None, "The experts' load is not balanced: this model has neither a selection bias nor an auxiliary loss."
