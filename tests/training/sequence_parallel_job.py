"""Run by torchrun: `apply_sequence_parallel` against one process, for the named cases or for every family."""

import copy
import sys

import pytest
import torch
from helpers import disturb, make_tokenizer
from torch import distributed
from torch.distributed.fsdp import fully_shard
from transformers import AutoModelForCausalLM
from transformers.models.auto.modeling_auto import MODEL_FOR_CAUSAL_LM_MAPPING_NAMES

from benchmarks.tiny import CONFIG_MAPPING, tiny_model, tiny_native
from mhc_transformers import add_lora, apply_kernels, apply_sequence_parallel, convert, inspect_model
from mhc_transformers.diagnostics.measurements import MetricRecorder
from mhc_transformers.modeling.token_losses import take_penalty
from tools.interpreter import speed_up_interpreter

speed_up_interpreter()
distributed.init_process_group("gloo")
MESH = distributed.init_device_mesh("cpu", (distributed.get_world_size() // 2, 2), mesh_dim_names=("dp", "tp"))
IDS = torch.arange(15).view(3, 5) * 7 % 89  # 15 tokens, with the padding token, on both halves of the vocabulary
MASK = (torch.arange(5) < torch.tensor([[5], [3], [4]])).long()


def create_model(family="llama", fields=(), **settings):
    return disturb(convert(tiny_model(family, **{"num_hidden_layers": 2} | dict(fields)), **settings))


def create_adapted_model(model, **options):
    model = add_lora(model, **options)
    for name, parameter in model.named_parameters():
        if "lora_B" in name:
            parameter.data.normal_(std=0.1)
    return model


def compute_outputs(model, index, **options):
    """Two passes of different shapes precede one backward."""
    ids = (IDS + index) % 89
    first = model(ids, attention_mask=MASK, labels=ids.masked_fill(MASK == 0, -100), use_cache=False, **options)
    second = model(ids[:1, :2], labels=ids[:1, :2], use_cache=False)
    return first.loss + second.loss, [first.logits * MASK[..., None], *(first.hidden_states or ())]


def compare_with_one_process(whole, is_checkpointed=False, is_training=True, **options):
    split = apply_sequence_parallel(copy.deepcopy(whole.train(is_training)), MESH)
    if is_checkpointed:
        split.gradient_checkpointing_enable()
    if MESH["dp"].size() > 1:
        for module in (*split.get_decoder().layers, split):
            fully_shard(module, mesh=MESH["dp"])
    found = compute_outputs(split, MESH["dp"].get_local_rank(), **options)
    expected = [compute_outputs(whole, index, **options) for index in range(MESH["dp"].size())]
    torch.testing.assert_close(found, expected[MESH["dp"].get_local_rank()], atol=1e-4, rtol=1e-4)
    found[0].backward()
    torch.stack([loss for loss, _ in expected]).mean().backward()
    for (name, ours), theirs in zip(split.named_parameters(), whole.parameters(), strict=True):
        assert (ours.grad is None) == (theirs.grad is None), name
        if theirs.grad is not None:
            gap = (ours.grad.full_tensor() - theirs.grad).abs().max()
            distributed.all_reduce(gap, distributed.ReduceOp.MAX)
            assert gap <= 1e-6 + 3e-4 * theirs.grad.abs().max(), (name, gap, theirs.grad.abs().max())
    return split


def check_llama():
    whole = create_model(fields={"tie_word_embeddings": True, "mlp_bias": True})
    split = compare_with_one_process(whole, output_hidden_states=True)
    assert split.lm_head.weight is split.model.embed_tokens.weight
    for path in ("lm_head", "model.layers.0.mlp.up_proj", "model.layers.1.self_attn.o_proj"):
        assert (
            split.get_submodule(path).weight.to_local().numel() * MESH.size()
            == whole.get_submodule(path).weight.numel()
        )
    split.save_pretrained("saved")
    torch.testing.assert_close(AutoModelForCausalLM.from_pretrained("saved").state_dict(), whole.state_dict())
    if MESH["dp"].size() == 1:
        generated = [model.eval().generate(IDS[:1] + 1, max_new_tokens=3) for model in (split, whole)]
        assert torch.equal(*generated)


def check_experts():
    split = compare_with_one_process(create_model("qwen2_moe"), True, output_router_logits=True)
    assert split.model.layers[0].mlp.experts.num_experts == 2


def check_idle_experts():
    whole = create_model("deepseek_v3", {"experts_implementation": "eager"})
    whole.model.layers[1].mlp.gate.e_score_correction_bias[:2] = 9
    compare_with_one_process(whole)


def check_diagnostics():
    """Each token counts once, also in a training pass."""
    whole = create_model(fields={"vocab_size": 100})
    split = apply_sequence_parallel(copy.deepcopy(whole), MESH)
    rows = ["abcdefg", "hij", "klmno"]
    found, expected = (inspect_model(model, rows, make_tokenizer(), batch_size=2) for model in (split, whole))
    assert found.summary == pytest.approx(expected.summary, rel=1e-3, abs=1e-6) and found.tokens == expected.tokens
    for model in (split, whole):
        (recorder := MetricRecorder(model.train())).attach()
        model(IDS, attention_mask=MASK)
        assert recorder.collect()[0]["tokens"] == MASK.sum() * (1 if model is split else MESH.size())


def check_penalty():
    """The adaptive kind samples in training, so only the penalty's mean over all tokens can be compared."""
    whole = create_model(hc_kind="adaptive").train()
    split = apply_sequence_parallel(copy.deepcopy(whole), MESH)
    for model in (split, whole):
        model(IDS)
        take_penalty(model, IDS, MASK).backward()
    torch.testing.assert_close(split.model.input_hc.logit_bias.grad.full_tensor(), whole.model.input_hc.logit_bias.grad)


def check_autocast():
    whole = create_model(hc_stream_dtype="bfloat16").train()
    split = apply_sequence_parallel(copy.deepcopy(whole), MESH)
    with torch.autocast("cpu", torch.bfloat16):
        found, expected = (compute_outputs(model, 0)[0] for model in (split, whole))
    (found + expected).backward()
    grads = [model.model.layers[1].ffn_hc.weight.grad.flatten() for model in (split, whole)]
    assert abs(found - expected) < 0.05 and torch.cosine_similarity(grads[0].full_tensor(), grads[1], 0) > 0.99


CASES = {
    "diagnostics": check_diagnostics,
    "penalty": check_penalty,
    "autocast": check_autocast,
    "llama": check_llama,
    "experts": check_experts,
    "idle-experts": check_idle_experts,
    "kernels": lambda: compare_with_one_process(create_model(hc_backend="triton"), True),
    "plain": lambda: compare_with_one_process(tiny_model("qwen3", vocab_size=95), True, output_hidden_states=True),
    "lora": lambda: compare_with_one_process(create_adapted_model(create_model(fields={"mlp_bias": True})), True),
    "lora-tokens": lambda: compare_with_one_process(
        create_adapted_model(create_model(fields={"tie_word_embeddings": True}), trainable_token_indices=[7, 14])
    ),
    "lora-experts": lambda: compare_with_one_process(
        create_adapted_model(apply_kernels(tiny_native("deepseek_v4")), target_parameters=["experts.down_proj"]), True
    ),
    "single-pass": lambda: compare_with_one_process(create_model("olmo2", hc_single_pass=True), True),
    "gated": lambda: compare_with_one_process(create_model("gemma2", hc_kind="gated"), True),
    "attention": lambda: compare_with_one_process(create_model("granite_swa", hc_kind="attention"), True),
    "adaptive": lambda: compare_with_one_process(create_model(hc_kind="adaptive"), is_training=False),
    "xielu": lambda: compare_with_one_process(create_model("apertus")),  # its plan omits the activation's parameters
    "native": lambda: compare_with_one_process(apply_kernels(tiny_native("deepseek_v4")), True),
}


def check_every_family():
    """Prints the families that are refused. No other may differ."""
    failures, count = [], 0
    for family in sys.argv[2:] or MODEL_FOR_CAUSAL_LM_MAPPING_NAMES:
        try:
            assert CONFIG_MAPPING[family].base_model_tp_plan
            whole = disturb(convert(tiny_model(family)))
        except Exception:  # it has no plan, no tiny source or no conversion
            continue
        try:
            compare_with_one_process(whole, is_training=False)
            count += 1
        except Exception as error:
            failures += [family] * ("Can't apply" not in str(error))
            if distributed.get_rank() == 0:
                print(family, repr(error)[:300], flush=True)
    assert count and not failures, failures
    print(count, "families match one process")


if sys.argv[1:2] == ["families"]:
    check_every_family()
else:
    for case in sys.argv[1:] or CASES:
        print(case, flush=True)
        CASES[case]()
distributed.destroy_process_group()
