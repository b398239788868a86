"""Between the whole tensors of a checkpoint and the shards of a model."""

from typing import Any

from torch import Tensor, distributed, nn


def distribute_like(values: Tensor, parameter: Any) -> Tensor:
    """Return this rank's shard of `values`, which every rank has, if `parameter` is a DTensor."""
    if not hasattr(parameter, "device_mesh") or hasattr(values, "device_mesh"):
        return values
    from torch.distributed.tensor import distribute_tensor

    return distribute_tensor(values, parameter.device_mesh, parameter.placements, src_data_rank=None)


def distribute_loaded_tensors(model: nn.Module, state_dict: dict[str, Tensor], prefix: str, *_: Any) -> None:
    """Let `load_state_dict` take whole tensors. This function is its pre-hook."""
    for name, parameter in model.named_parameters(remove_duplicate=False):
        if prefix + name in state_dict:
            state_dict[prefix + name] = distribute_like(state_dict[prefix + name], parameter)


def save_gathered(model: Any, *args: Any, **kwargs: Any) -> None:
    """The `save_pretrained` of a sharded model. Every process calls it, unless it is given a `state_dict`."""
    if kwargs.get("state_dict") is not None:
        return type(model).save_pretrained(model, *args, **kwargs)
    state_dict = gather_state_dict(model)
    if distributed.get_rank() == 0:
        type(model).save_pretrained(model, *args, **kwargs | {"state_dict": state_dict})
    distributed.barrier()


def gather_state_dict(model: nn.Module) -> dict[str, Any]:
    """Return the whole tensors in the first process's main memory, and nothing elsewhere. Every process calls this."""
    from torch.distributed.checkpoint.state_dict import StateDictOptions, get_model_state_dict

    return get_model_state_dict(model, options=StateDictOptions(full_state_dict=True, cpu_offload=True))
