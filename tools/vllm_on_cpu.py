"""Runs vLLM's CUDA wheel on a CPU, for tests, by supplying its compiled attention and experts in PyTorch.

Each worker imports this module, because it is named as the home of the workers' extension class.
"""

from typing import Any

import torch
from safetensors.torch import load_file
from torch import Tensor
from vllm.model_executor.model_loader.reload import finish_reload, start_reload
from vllm.v1.attention.backends import cpu_attn

from mhc_transformers.kernels.norms import get_fusable_norm


class Extension:
    def load_connections(self, path: str) -> None:
        """Load one tensor in each call, as a trainer's weight synchronization may."""
        for name, tensor in load_file(path).items():
            if "_hc." in name:
                self.get_model().load_weights([(name, tensor)])

    def receive_weights(self: Any, path: str) -> None:
        """Do what vLLM's NCCL engine does for an update, with the tensors from a file."""
        start_reload(model := self.get_model())
        for name, tensor in load_file(path).items():
            model.load_weights([(name, tensor)])
        finish_reload(model, self.model_config, self.device)

    def first_layer(self: Any) -> list:
        """Its backend, and the offset of its norm if the kernels can fuse that."""
        layer = next(module for module in self.get_model().modules() if hasattr(module, "hc_stack"))
        norm = get_fusable_norm(layer.post_attention_layernorm, layer.hc_stack.hidden_size, torch.float32)
        return [layer.hc_stack.settings.hc_backend, norm and norm.offset]


def write_cache(key: Tensor, value: Tensor, keys: Tensor, values: Tensor, slots: Tensor, *_: Any, **__: Any) -> None:
    """A cache is [blocks, heads, block size, head size]."""
    live = slots >= 0
    block, offset = slots[live] // keys.shape[2], slots[live] % keys.shape[2]
    keys[block, :, offset], values[block, :, offset] = key[live], value[live]


def attention(
    query: Tensor,
    key_cache: Tensor,
    value_cache: Tensor,
    output: Tensor,
    query_start_loc: Tensor,
    seq_lens: Tensor,
    scale: float,
    sliding_window: int,
    block_table: Tensor,
    softcap: float,
    **_: Any,
) -> None:
    starts = query_start_loc.tolist()
    for start, end, length, blocks in zip(starts, starts[1:], seq_lens.tolist(), block_table, strict=False):
        blocks, group = blocks[: -(-length // key_cache.shape[2])].long(), query.shape[1] // key_cache.shape[1]
        keys, values = (
            cache[blocks].transpose(0, 1).flatten(1, 2)[:, :length].repeat_interleave(group, 0).float()
            for cache in (key_cache, value_cache)
        )
        scores = query[start:end].transpose(0, 1).float() @ keys.mT * scale
        scores = softcap * (scores / softcap).tanh() if softcap else scores
        distance = torch.arange(length - (end - start), length)[:, None] - torch.arange(length)
        hidden = (distance < 0) | (distance >= (sliding_window if sliding_window > 0 else length))
        output[start:end] = (scores.masked_fill(hidden, -torch.inf).softmax(-1) @ values).transpose(0, 1)


def experts(out: Tensor, x: Tensor, gate_up: Tensor, down: Tensor, *rest: Any) -> None:
    """Those with SiLU and no bias."""
    *biases, weights, chosen, weighted_already, activation, _ = rest
    assert biases == [None, None] and activation == "silu" and not weighted_already
    gate, up = torch.einsum("tc,tkfc->tkf", x, gate_up[chosen.long()]).chunk(2, -1)
    out.copy_(torch.einsum("tkf,tkcf,tk->tc", torch.nn.functional.silu(gate) * up, down[chosen.long()], weights.to(x)))


torch.ops._C.prepack_moe_weight = lambda weight, output, _: output.copy_(weight)
torch.ops._C.cpu_fused_moe = experts
torch.ops._C.init_cpu_memory_env = lambda nodes: None
cpu_attn.CPUAttentionBackend.supports_batch_invariance = classmethod(lambda cls: True)  # only to start the server
cpu_attn.ops.cpu_attn_get_scheduler_metadata = lambda **_: None
cpu_attn.ops.cpu_attn_reshape_and_cache = write_cache
cpu_attn.ops.cpu_attention_with_kv_cache = attention
