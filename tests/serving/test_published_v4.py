"""A small checkpoint with DeepSeek-V4-Flash's tensor names, FP8 and FP4 blocks, and multi-token prediction weights."""

import json
import re

import pytest
import torch
from helpers import TEXT, assert_same_logits, make_tokenizer
from safetensors.torch import load_file, save_file
from transformers import AutoModelForCausalLM

from mhc_transformers import apply_kernels, evaluate_model, finetune, merge
from mhc_transformers.checkpoints.contents import CheckpointTensors
from mhc_transformers.checkpoints.fp8 import dequantize_checkpoint
from mhc_transformers.checkpoints.loading import open_checkpoint

CONFIG = {
    "architectures": ["DeepseekV4ForCausalLM"], "model_type": "deepseek_v4", "torch_dtype": "bfloat16",
    "vocab_size": 99, "hidden_size": 32, "num_hidden_layers": 3, "num_hash_layers": 1,
    "num_attention_heads": 2, "num_key_value_heads": 1, "head_dim": 16, "qk_rope_head_dim": 8, "q_lora_rank": 16,
    "o_groups": 2, "o_lora_rank": 16, "index_n_heads": 2, "index_head_dim": 16, "index_topk": 4, "sliding_window": 4,
    "n_routed_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 64, "num_nextn_predict_layers": 1,
    "compress_ratios": [0, 4, 128, 0], "max_position_embeddings": 64, "tie_word_embeddings": False,
    "expert_dtype": "fp4",
    "quantization_config": {
        "activation_scheme": "dynamic", "fmt": "e4m3", "quant_method": "fp8", "scale_fmt": "ue8m0",
        "weight_block_size": [16, 16],
    },
}  # fmt: skip
FLOAT32, FP8 = "hc_|attn_sink|ape|gate.bias", r"attn\.w|indexer\.wq_b|shared_experts|[eh]_proj"
E2M1 = torch.tensor([0, 0.5, 1, 1.5, 2, 3, 4, 6])


def list_connection_shapes(name, count, scale_count):
    return {f"hc_{name}_fn": (count, 128), f"hc_{name}_base": (count,), f"hc_{name}_scale": (scale_count,)}


def list_layer_shapes(ratio, is_hashed):
    matrices = {"wq_a": (16, 32), "wq_b": (32, 16), "wkv": (16, 32), "wo_a": (32, 16), "wo_b": (32, 32)}
    matrices |= {"q_norm": (16,), "kv_norm": (16,)}
    shapes = {"attn.attn_sink": (2,), "attn_norm.weight": (32,), "ffn_norm.weight": (32,), "ffn.gate.weight": (4, 32)}
    for owner in ["compressor"] * (ratio > 0) + ["indexer.compressor"] * (ratio == 4):
        size = 32 if ratio == 4 else 16
        matrices |= {f"{owner}.wkv": (size, 32), f"{owner}.wgate": (size, 32), f"{owner}.norm": (16,)}
        shapes[f"attn.{owner}.ape"] = ratio, size
    matrices |= {"indexer.wq_b": (32, 16), "indexer.weights_proj": (2, 32)} if ratio == 4 else {}
    for owner in ("shared_experts", *(f"experts.{index}" for index in range(4))):
        shapes |= {f"ffn.{owner}.w{n}.weight": (32, 64) if n == 2 else (64, 32) for n in (1, 2, 3)}
    shapes |= {"ffn.gate.tid2eid": (99, 2)} if is_hashed else {"ffn.gate.bias": (4,)}
    shapes |= list_connection_shapes("attn", 24, 3) | list_connection_shapes("ffn", 24, 3)
    return shapes | {f"attn.{name}.weight": shape for name, shape in matrices.items()}


def create_tensors(name, shape):
    """Return what the checkpoint stores for `name`, and the values that this stands for."""
    if name.endswith("tid2eid"):
        values = torch.rand(99, 4).argsort()[:, :2].contiguous()
    elif ".experts." in name:
        codes, block = torch.randint(16, shape), (1, 32)
        stored = (codes[:, ::2] + 16 * codes[:, 1::2]).to(torch.uint8).view(torch.int8)
        values = E2M1[codes % 8] * (1 - 2 * (codes // 8))
    elif re.search(FP8, name):
        stored, block = (3 * torch.randn(shape)).to(torch.float8_e4m3fn), (16, 16)
        values = stored.float()
    else:
        values = 0.2 * torch.randn(shape) + ("norm" in name)
        values = values if re.search(FLOAT32, name) else values.bfloat16()
    if ".experts." not in name and not re.search(FP8, name):
        return {name: values}, values
    scale = 2.0 ** torch.randint(-5, -3, (shape[0] // block[0], shape[1] // block[1]))
    tensors = {name: stored, name.replace(".weight", ".scale"): scale.to(torch.float8_e8m0fnu)}
    return tensors, (values * scale.repeat_interleave(block[0], 0).repeat_interleave(block[1], 1)).bfloat16()


@pytest.fixture
def published_checkpoint(tmp_path):
    """The directory, and each tensor's values."""
    torch.manual_seed(0)
    head = {"norm.weight": (32,)} | list_connection_shapes("head", 4, 1)
    shapes = {"embed.weight": (99, 32), "head.weight": (99, 32)} | head
    for index, ratio in enumerate(CONFIG["compress_ratios"][:3]):
        shapes |= {f"layers.{index}.{name}": shape for name, shape in list_layer_shapes(ratio, index == 0).items()}
    extra = {"e_proj.weight": (32, 32), "h_proj.weight": (32, 32), "enorm.weight": (32,), "hnorm.weight": (32,)}
    shapes |= {f"mtp.0.{name}": shape for name, shape in (list_layer_shapes(0, False) | head | extra).items()}
    created, directory = {name: create_tensors(name, shape) for name, shape in shapes.items()}, tmp_path / "published"
    make_tokenizer().save_pretrained(directory)
    (directory / "config.json").write_text(json.dumps(CONFIG))
    stored = {key: tensor for tensors, _ in created.values() for key, tensor in tensors.items()}
    save_file(stored, directory / "model.safetensors", {"format": "pt"})
    return directory, {name: values for name, (_, values) in created.items()}


def load_whole_model(directory):
    model, report = AutoModelForCausalLM.from_pretrained(directory, dtype=torch.float32, output_loading_info=True)
    assert not report["missing_keys"] and not report["unexpected_keys"]
    return model


def test_it_loads_trains_merges_and_reloads_with_nothing_lost(tmp_path, published_checkpoint):
    directory, values = published_checkpoint
    model = load_whole_model(directory)
    assert torch.equal(model.model.layers[1].attn_hc.scale, values["layers.1.hc_attn_scale"])
    assert_same_logits(apply_kernels(load_whole_model(directory), "triton"), model)
    options = {"max_length": 16, "eval_data": [TEXT[-60:]], "max_steps": 3, "learning_rate": 3e-3}
    scores = finetune(directory, [TEXT[:300]], adapter := tmp_path / "adapter", **options)
    merge(adapter, merged := tmp_path / "merged")
    assert_same_logits(load_whole_model(merged), open_checkpoint(adapter).load(), atol=1e-4)
    assert evaluate_model(merged, [TEXT[-60:]], max_length=16) == pytest.approx(scores["after"], rel=1e-5)
    assert scores["after"]["loss"] < scores["before"]["loss"]
    tensors, config = load_file(merged / "model.safetensors"), json.loads((merged / "config.json").read_text())
    assert tensors.keys() == values.keys() and not config.keys() & {"quantization_config", "expert_dtype"}
    assert config["compress_ratios"] == CONFIG["compress_ratios"]
    changed = {name for name in values if not torch.equal(tensors[name].double(), values[name].double())}
    assert {"layers.1.hc_attn_fn", "hc_head_base", "layers.2.attn.wq_a.weight"} <= changed
    assert not any(re.search(r"^mtp|wo_a|norm|tid2eid|^embed", name) for name in changed)


def test_a_quantized_weight_without_its_scale_is_named(published_checkpoint):
    contents = CheckpointTensors.of(published_checkpoint[0]).replace_tensors({"mtp.0.e_proj.scale": None})
    with pytest.raises(ValueError, match="mtp.0.e_proj.weight is quantized"):
        dequantize_checkpoint(open_checkpoint(published_checkpoint[0]).config, contents)
