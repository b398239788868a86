"""Tokens per second, model FLOP utilisation and peak memory of a pretraining run."""

from typing import Any

import torch

# Dense bfloat16 TFLOP/s from the vendors' data sheets, by the first key that is part of the device's name.
PEAK_TFLOPS = {
    "H100 PCIe": 756,
    "H100 NVL": 835,
    "H200 NVL": 835,
    "H100": 989,
    "H200": 989,
    "A100": 312,
    "GB200": 2500,
    "B200": 2250,
    "MI300X": 1307,
}


def count_flops_per_token(model: Any, sequence_length: int) -> float:
    """Count a token's forward and backward FLOPs as the PaLM paper does, which ignores attention's causal mask.

    That is 6 for each parameter that multiplies the token, and 12 × attention width × `sequence_length` for each layer.
    """
    config, head = model.config.get_text_config(), model.get_output_embeddings()
    tables = {module.weight for module in model.modules() if isinstance(module, torch.nn.Embedding)} - {head.weight}
    active_expert_count, parameter_count = getattr(config, "num_experts_per_tok", 0), 0
    for name, parameter in model.named_parameters():
        if parameter.ndim == 3 and "experts" in name and active_expert_count:
            parameter_count += parameter[0].numel() * active_expert_count
        elif parameter not in tables:
            parameter_count += parameter.numel()
    is_heterogeneous = getattr(config, "is_heterogeneous", False)
    layers = [
        config.per_layer_config[index] if is_heterogeneous else config for index in range(config.num_hidden_layers)
    ]
    return 6 * parameter_count + 12 * sum(map(get_attention_width, layers)) * sequence_length


def get_attention_width(config: Any) -> int:
    head_count, head_size = getattr(config, "num_attention_heads", 0), getattr(config, "head_dim", None)
    return head_count * head_size if head_size else config.hidden_size * bool(head_count)


def get_peak_flops(device_name: str) -> float | None:
    return next((tflops * 1e12 for name, tflops in PEAK_TFLOPS.items() if name in device_name), None)


def measure_throughput(tokens_per_second: float, flops_per_token: float, args: Any) -> dict[str, float]:
    """Return the figures that apply to `args.device`. Utilisation needs 16-bit autocast and a GPU in PEAK_TFLOPS."""
    figures = {"tokens_per_second": tokens_per_second}
    if args.device.type == "cuda":
        figures["peak_memory_gib"] = torch.cuda.max_memory_allocated(args.device) / 2**30
        if (args.bf16 or args.fp16) and (peak := get_peak_flops(torch.cuda.get_device_name(args.device))):
            figures["flop_utilisation"] = tokens_per_second * flops_per_token / (peak * args.world_size * args.n_gpu)
    return figures


def format_throughput(figures: dict[str, float]) -> str:
    templates = {
        "tokens_per_second": "{:,.0f} tokens per second",
        "flop_utilisation": "{:.1%} model FLOP utilisation",
        "peak_memory_gib": "peak memory {:.1f} GiB",
    }
    return ", ".join(template.format(figures[name]) for name, template in templates.items() if name in figures)
