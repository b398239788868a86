"""A tiny random model of any family in the installed Transformers."""

import contextlib
import inspect
import itertools
import re
from typing import Any

import torch
from transformers import (
    CONFIG_MAPPING,
    AutoModelForCausalLM,
    AutoModelForImageTextToText,
    PreTrainedConfig,
    PreTrainedModel,
)

from mhc_transformers.modeling.native import iterate_connection_parameters

LAYERS = 4
SIZES = {
    "hidden_size n_embd d_model embed_dim word_embed_proj_dim embedding_size lru_width": 32,
    "vocab_size vocab_size_per_layer_input": 96,
    "num_hidden_layers num_layers n_layer n_layers decoder_layers encoder_layers": LAYERS,
    "num_attention_heads n_head n_heads num_heads decoder_attention_heads encoder_attention_heads": 2,
    "num_key_value_heads linear_num_key_heads linear_num_value_heads linear_num_heads index_n_heads": 2,
    "swa_num_attention_heads swa_num_key_value_heads": 2,
    "head_dim v_head_dim kv_channels swa_head_dim swa_v_head_dim global_head_dim index_head_dim": 16,
    "linear_key_head_dim linear_value_head_dim linear_head_dim kv_lora_rank q_lora_rank": 16,
    "mamba_d_head mamba_head_dim": 16,
    "qk_rope_head_dim qk_nope_head_dim rotary_dim mamba_d_state mamba_chunk_size hidden_size_per_layer_input": 8,
    "intermediate_size moe_intermediate_size shared_expert_intermediate_size shared_intermediate_size": 48,
    "ffn_dim ffn_hidden_size expert_ffn_hidden_size intermediate_size_mlp dense_intermediate_size": 48,
    "decoder_ffn_dim encoder_ffn_dim moe_shared_expert_intermediate_size": 48,
    "num_experts num_local_experts n_routed_experts moe_num_experts mamba_n_heads mamba_num_heads": 4,
    "num_experts_per_tok moe_k moe_topk": 2,
    "n_group topk_group first_k_dense_replace mamba_n_groups": 1,
    "mamba_d_ssm": 64,
    "max_position_embeddings": 64,
    "sliding_window": 4,
    "num_kv_shared_layers pad_token_id": 0,
    "bos_token_id": 1,
    "eos_token_id": 2,
}
SMALL = {name: value for names, value in SIZES.items() for name in names.split()}
VISION = {
    "image_size": 16, "patch_size": 4, "depth": 2, "out_hidden_size": 32, "vision_output_dim": 32, "projection_dim": 32,
    "projector_input_dim": 32, "projector_output_dim": 32, "num_position_embeddings": 16, "position_embedding_size": 16,
    "deepstack_visual_indexes": [0, 1], "fullatt_block_indexes": [1], "pooling_kernel_size": 2,
    "mm_tokens_per_image": 4, "image_token_id": 90, "image_token_index": 90, "vision_start_token_id": 91,
}  # fmt: skip
QWEN4 = {
    "hc_lowrank": 6, "num_hidden_layers": 3, "layer_types": ["linear_attention"] * 3,
    "rope_parameters": {"rope_type": "default", "rope_theta": 1e4, "mrope_section": [1, 1, 0]},
}  # fmt: skip
QWEN4_NGRAMS = {"ple_layer_ids": [2], "ple_embed_dim": 32, "heads_per_ngram": 2, "ngram_vocab_size_base": 50}
SPECIAL: dict[str, dict[str, Any]] = {
    "bamba": {"attn_layer_indices": [1, 3]},
    "jamba": {"attn_layer_period": 2, "attn_layer_offset": 1, "use_mamba_kernels": False},
    "granitemoehybrid": {"layer_types": ["mamba", "attention"] * 2},
    "granite": {"residual_multiplier": 0.3, "embedding_multiplier": 5.0, "logits_scaling": 4.0},
    "lfm2_moe": {"layer_types": ["conv", "full_attention"] * 2},
    "kimi_linear": {"layer_types": ["linear_attention", "full_attention"] * 2},
    "bailing_hybrid": {"layer_types": ["linear_attention", "full_attention"] * 2},
    "mimo_v2_flash": {"num_attention_heads": 4},
    "dots1": {"n_shared_experts": 1},
    "mamba2": {"num_heads": 4, "n_groups": 1, "chunk_size": 8, "state_size": 8},
    "nemotron_h": {"layers_block_type": ["mamba", "attention", "moe", "mlp"], "n_groups": 1, "chunk_size": 8},
    "gpt_neo": {"attention_types": [[["global", "local"], 2]]},
    "codegen": {"n_head": 4},
    "deepseek_v4": {"o_lora_rank": 16, "o_groups": 2},
    "glm5_next_text": {"qk_rope_head_dim": 0, "num_hidden_layers": 2},
    "hy_v4_vl_text": {"rope_parameters": {"rope_type": "default", "rope_theta": 1e4, "mrope_section": [2, 1, 1]}},
    "qwen4_text": QWEN4,
    "qwen4_moe_text": QWEN4 | QWEN4_NGRAMS,
    "qwen4_exp_text": QWEN4 | QWEN4_NGRAMS,
    "llama4_vision_model": {"intermediate_size": 128},
}


def small_fields(config_class: type[PreTrainedConfig]) -> dict[str, Any]:
    names = set(inspect.signature(config_class.__init__).parameters) | set(config_class.__dataclass_fields__)
    fields = {name: value for name, value in (SMALL | VISION).items() if name in names}
    if "qk_rope_head_dim" in fields and "head_dim" in fields:
        fields["head_dim"] = fields["qk_rope_head_dim"]
    if "text_config" in config_class.sub_configs:
        default = config_class()
        parts = {name: getattr(default, name) for name in config_class.sub_configs}
        if "vision_config" in parts and parts["vision_config"] is None:  # optional, as Gemma 4's is
            parts["vision_config"] = config_class(vision_config={}).vision_config
        fields |= {name: small_part(part) for name, part in parts.items() if part is not None}
    return fields | SPECIAL.get(config_class.model_type, {})


def small_part(default: PreTrainedConfig) -> dict[str, Any]:
    fields = small_fields(type(default)) | ({"model_type": default.model_type} if default.model_type else {})
    if re.match("qwen.*(vl|3_5).*_text|glm4v.*_text", default.model_type):  # three shares of the rotary pairs
        rope = {"rope_type": "default", "rope_theta": 1e4, "partial_rotary_factor": 1.0, "mrope_section": [4, 2, 2]}
        fields["rope_parameters"] = rope
    if default.model_type == "glm5_next_text":  # one layer of each kind
        fields["layer_types"] = list(dict.fromkeys(default.layer_types))
    return fields


def tiny_config(model_type: str, **fields: Any) -> PreTrainedConfig:
    config_class = CONFIG_MAPPING[model_type]
    return config_class(**small_fields(config_class) | fields)


def tiny_model(
    model_type: str = "llama", dtype: torch.dtype = torch.float32, auto: Any = AutoModelForCausalLM, **fields: Any
) -> PreTrainedModel:
    """Every weight is disturbed, so that no norm is the identity and no sublayer is silent."""
    torch.manual_seed(0)
    config = tiny_config(model_type, **fields)
    with torch.device("meta"):
        if auto.from_config(config).num_parameters() > 3e7:
            raise MemoryError("its config does not shrink")
    model = auto.from_config(config, dtype=dtype).eval()
    with torch.no_grad():
        for parameter in model.parameters():
            parameter.add_(0.1 * torch.randn_like(parameter))
    return model


class Hollow(torch.nn.Module):
    """In place of a sublayer that returns `outputs` values."""

    def __init__(self, outputs: int) -> None:
        super().__init__()
        self.outputs = outputs

    def forward(self, hidden_states: torch.Tensor, **_: Any) -> Any:
        return self.returned(hidden_states.roll(1, -1).sin())

    def returned(self, y: torch.Tensor) -> Any:
        return (y, *[None] * (self.outputs - 1)) if self.outputs > 1 else y


def replace_sublayers(backbone: Any, make: Any) -> None:
    """`make` takes the number of values that the family's layer expects back."""
    for layer in backbone.layers:
        outputs = 2 if backbone.config.get_text_config().model_type in ("llama", "deepseek_v4") else 3
        layer.self_attn, layer.mlp = (
            make(1 if getattr(layer, "block_type", "") == "linear_attention" else outputs),
            make(1),
        )


def tiny_native(
    family: str, dtype: torch.dtype = torch.float32, spread: float = 1, hollow: bool = False, **fields: Any
) -> Any:
    """A model with mHC of its own, whose streams differ and whose logits have this `spread`."""
    config_class = CONFIG_MAPPING[family]
    fields = {"num_hidden_layers": 2} | fields
    if "text_config" in config_class.sub_configs:
        fields = {"text_config": small_fields(config_class)["text_config"] | fields}
    model = tiny_model(
        family, dtype, AutoModelForImageTextToText if "text_config" in fields else AutoModelForCausalLM, **fields
    )
    for kind, parameter, width in iterate_connection_parameters(model):
        parameter.data.normal_(std={"weight": width**-0.5, "bias": spread, "scale": 1.0}[kind])
    if hollow:
        replace_sublayers(model.get_decoder(), Hollow)
    return model


def image_inputs(model: PreTrainedModel) -> dict[str, torch.Tensor] | None:
    """A prompt with one random image, in the first of the usual layouts that a vision-language model accepts."""
    vision, generator = model.config.vision_config, torch.Generator().manual_seed(0)
    image = torch.randn(1, 3, 16, 16, generator=generator).to(model.dtype)
    patches = image.view(16, 48)
    layouts = [
        {
            "pixel_values": patches.repeat(1, getattr(vision, "temporal_patch_size", 1)),
            "image_grid_thw": torch.tensor([[1, 4, 4]]),
        },
        {"pixel_values": patches[None], "image_position_ids": torch.cartesian_prod(*[torch.arange(4)] * 2)[None]},
        {"pixel_values": image, "image_sizes": torch.tensor([[16, 16]])},
        {"pixel_values": image},
        {"pixel_values": image[None]},
    ]
    accepted = inspect.signature(model.forward).parameters
    for layout, count in itertools.product(layouts, (4, 16, 1, 17)):
        ids = torch.tensor([[5, 91, *[90] * count, 6, 7]])
        inputs = (
            layout
            | {"input_ids": ids}
            | ({"mm_token_type_ids": (ids == 90).long()} if "mm_token_type_ids" in accepted else {})
        )
        if layout.keys() <= accepted.keys():
            with contextlib.suppress(Exception), torch.no_grad():
                model(**inputs)
                return inputs
    return None
