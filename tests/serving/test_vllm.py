"""A real vLLM server, through the OpenAI client, against Transformers. `make test-vllm` runs these."""

from unittest.mock import Mock

import pytest
import torch
from datasets import Dataset
from helpers import ROOT, disturb, install_example_package, make_tokenizer, mhc, source
from safetensors.torch import load_file, save_file
from transformers import AutoModelForCausalLM, AutoModelForSequenceClassification, AutoTokenizer

from mhc_transformers import add_lora, convert
from mhc_transformers.kernels import Parameters, invariance, wrap_streams
from mhc_transformers.kernels.spec import Variant
from tools.servers import post, vllm_server

pytestmark = pytest.mark.vllm
WIDE = {"hidden_size": 64, "head_dim": 32, "intermediate_size": 128, "num_hidden_layers": 4, "sliding_window": 64}
EAGER, PROMPTS = "--enforce-eager", [list(range(5, 16)), [40, 41, 42]]
ON_KERNELS = "--hf-overrides", '{"hc_backend": "triton"}'


def saved(directory, family="llama", fields=(), **settings):
    disturb(convert(source(family, **WIDE | dict(fields)), **settings)).save_pretrained(directory)
    make_tokenizer().save_pretrained(directory)
    return directory


def assert_same_log_probabilities(address, directory, tolerance):
    from openai import OpenAI

    extra = {"return_tokens_as_token_ids": True, "ignore_eos": True}
    request = {"prompt": PROMPTS, "max_tokens": 4, "temperature": 0, "logprobs": 0, "echo": True, "extra_body": extra}
    choices = (
        OpenAI(base_url=f"{address}/v1", api_key="none").completions.create(model=str(directory), **request).choices
    )
    model = AutoModelForCausalLM.from_pretrained(directory, dtype=torch.float32, attn_implementation="eager")
    for choice, prompt in zip(choices, PROMPTS, strict=True):
        ids = torch.tensor([int(token.removeprefix("token_id:")) for token in choice.logprobs.tokens])
        expected = model(ids[None]).logits[0, :-1].float().log_softmax(-1).gather(1, ids[1:, None])[:, 0]
        assert len(ids) == len(prompt) + 4
        torch.testing.assert_close(torch.tensor(choice.logprobs.token_logprobs[1:]), expected, atol=tolerance, rtol=0)


@pytest.mark.parametrize(
    "family, settings, options",
    [
        ("llama", {}, [EAGER]),
        ("granite", {}, [EAGER, "--tensor-parallel-size", 2]),
        ("granite", {}, [EAGER, "--pipeline-parallel-size", 2]),
        (
            "qwen3",
            {"hc_single_pass": True},
            [EAGER, "--pipeline-parallel-size", 2, "--hf-overrides", '{"hc_backend": "triton"}'],
        ),
        ("gemma2", {}, [EAGER, "--model-impl", "transformers", "--hf-overrides", '{"hc_backend": "triton"}']),
        ("olmo2", {"hc_sinkhorn_iters": 2}, []),
        ("mixtral", {}, [EAGER]),
        ("qwen3", {"hc_kind": "gated"}, [EAGER, "--pipeline-parallel-size", 2, *ON_KERNELS]),
        ("llama", {"hc_kind": "attention", "hc_block_count": 3}, [EAGER, "--pipeline-parallel-size", 2]),
        ("llama", {"hc_kind": "adaptive", "hc_sinkhorn_iters": 2}, [EAGER, "--pipeline-parallel-size", 2]),
    ],
    ids=[
        "plain",
        "tensor-parallel",
        "pipeline",
        "single-pass",
        "kernels",
        "compiled",
        "moe",
        "gated",
        "attention",
        "adaptive",
    ],
)
def test_log_probabilities(tmp_path, family, settings, options):
    with vllm_server(
        saved(tmp_path, family, **settings), "--dtype", "float32", *options, VLLM_SERVER_DEV_MODE="1"
    ) as address:
        assert_same_log_probabilities(address, tmp_path, 2e-4)
        if family == "gemma2" and not torch.cuda.is_available():
            assert post(f"{address}/collective_rpc", method="first_layer")["results"] == [["triton", 1.0]]


def test_a_kind_from_another_package_is_found_through_its_entry_point(tmp_path):
    import diffusion_connection  # noqa: F401

    site, directory = install_example_package(tmp_path), saved(tmp_path / "model", hc_kind="diffusion")
    options = "--dtype", "float32", EAGER, "--pipeline-parallel-size", 2
    with vllm_server(directory, *options, PYTHONPATH=f"{ROOT}:{site}") as address:
        assert_same_log_probabilities(address, directory, 2e-4)


def test_in_bfloat16_the_connections_stay_float32(tmp_path):
    """One that was cast would raise."""
    with vllm_server(saved(tmp_path), "--dtype", "bfloat16", EAGER) as address:
        assert_same_log_probabilities(address, tmp_path, 0.1)


@pytest.mark.parametrize("kind", ["mhc", "gated", "attention", "adaptive"])
def test_a_fine_tuned_smollm2_answers_a_chat(tmp_path, capsys, kind):
    from openai import OpenAI

    converted, adapter, data = tmp_path / "converted", tmp_path / "adapter", ROOT / "examples/data/chats.jsonl"
    mhc(capsys, "convert", "HuggingFaceTB/SmolLM2-135M-Instruct", converted, "--hc-kind", kind)
    scores = mhc(capsys, "finetune", converted, "--data", data, "--output", adapter, "--max-steps=4", "--json")
    assert scores["after"]["loss"] < scores["before"]["loss"]
    assert mhc(capsys, "inspect", adapter, "--data", data, "--json")["status"] == "healthy"
    mhc(capsys, "merge", adapter, directory := tmp_path / "merged")
    chat = [{"role": "user", "content": "What is the capital of France?"}]
    with vllm_server(directory, EAGER, "--max-model-len", 256, "--dtype", "float32") as address:
        client = OpenAI(base_url=f"{address}/v1", api_key="none")
        (choice,) = client.chat.completions.create(
            model=str(directory), messages=chat, temperature=0, max_tokens=40
        ).choices
        assert_same_log_probabilities(address, directory, 2e-3)
    tokenizer = AutoTokenizer.from_pretrained(directory)
    prompt = tokenizer.apply_chat_template(chat, add_generation_prompt=True, return_tensors="pt")
    reply = AutoModelForCausalLM.from_pretrained(directory, dtype=torch.float32).generate(
        **prompt, max_new_tokens=40, do_sample=False
    )
    assert choice.message.content == tokenizer.decode(reply[0, prompt.input_ids.shape[1] :], skip_special_tokens=True)
    assert "Paris" in choice.message.content and choice.finish_reason == "stop"


def test_a_checkpoint_without_its_connections_is_not_served(tmp_path):
    weights = saved(tmp_path) / "model.safetensors"
    save_file({name: t for name, t in load_file(weights).items() if "1.ffn_hc" not in name}, weights)
    with pytest.raises(RuntimeError, match="lacks 3 of its connections"), vllm_server(tmp_path, EAGER):
        pass


@pytest.mark.skipif(torch.cuda.is_available(), reason="the CPU's worker has the method")
def test_a_running_server_takes_a_part_of_the_weights(tmp_path):
    weights = saved(tmp_path, hc_kind="gated") / "model.safetensors"
    with vllm_server(tmp_path, "--dtype", "float32", EAGER, VLLM_SERVER_DEV_MODE="1") as address:
        save_file({name: t * (0.5 if "_hc." in name else 1) for name, t in load_file(weights).items()}, weights)
        post(f"{address}/collective_rpc", method="load_connections", args=[str(weights)])
        assert_same_log_probabilities(address, tmp_path, 2e-4)


@pytest.mark.skipif(torch.cuda.is_available(), reason="the CPU's worker has the method")
@pytest.mark.parametrize("kind, is_adapted", [("mhc", False), ("gated", True)])
def test_grpo_trains_against_a_server(tmp_path, monkeypatch, kind, is_adapted):
    """A file stands in for NCCL. After each update, the rollouts must have the trainer's own probabilities."""
    from trl import GRPOConfig, GRPOTrainer
    from trl.generation.vllm_client import VLLMClient
    from trl.generation.vllm_generation import VLLMGeneration

    directory, update = saved(tmp_path / "model", hc_kind=kind), str(tmp_path / "update.safetensors")

    def send_weights():
        save_file({name: t.clone() for name, t in trainer.vllm_generation._iter_named_params()}, update)
        post(f"{address}/collective_rpc", method="receive_weights", args=[update])

    def count_capitals(completions, **_):
        return [sum(map(str.isupper, text)) for text in completions]

    monkeypatch.setattr(VLLMClient, "_check_weight_transfer", lambda *_: None)
    monkeypatch.setattr(VLLMGeneration, "_init_weight_transfer_engine", lambda _: Mock(send_weights=send_weights))
    environment = {"VLLM_SERVER_DEV_MODE": "1", "VLLM_BATCH_INVARIANT": str(int(kind == "mhc"))}
    monkeypatch.setattr(invariance, "read_environment_flag", lambda: kind == "mhc")
    options = "--dtype", "float32", EAGER, "--logprobs-mode", "processed_logprobs"
    with vllm_server(directory, *options, **environment) as address:
        fields = {"max_steps": 3, "learning_rate": 1e-2, "num_generations": 4, "per_device_train_batch_size": 4}
        fields |= {"use_vllm": True, "vllm_mode": "server", "vllm_server_base_url": address, "max_completion_length": 6}
        args = GRPOConfig(tmp_path / "run", **fields, use_cpu=True, bf16=False, logging_steps=1, save_strategy="no")
        model, prompts = AutoModelForCausalLM.from_pretrained(directory), Dataset.from_dict({"prompt": ["ab", "cde"]})
        trainer = GRPOTrainer(
            add_lora(model) if is_adapted else model, count_capitals, args, prompts, processing_class=make_tokenizer()
        )
        trainer.train()
    gaps = [entry["sampling/sampling_logp_difference/max"] for entry in trainer.state.log_history if "loss" in entry]
    sent, initial = load_file(update), load_file(directory / "model.safetensors")
    assert len(gaps) == 3 and max(gaps) < 2e-4 and sent.keys() == initial.keys()
    assert max((sent[name] - initial[name]).abs().max() for name in sent if "_hc." in name) > 5e-3


def test_a_kind_that_is_not_batch_invariant_is_refused(tmp_path):
    saved(tmp_path, hc_kind="gated")
    with pytest.raises(RuntimeError, match="not batch invariant"), vllm_server(tmp_path, VLLM_BATCH_INVARIANT="1"):
        pass


def test_a_classifier_is_refused(tmp_path):
    convert(source(auto=AutoModelForSequenceClassification)).save_pretrained(tmp_path)
    with pytest.raises(RuntimeError, match="MHCForSequenceClassification"), vllm_server(tmp_path):
        pass


@pytest.mark.parametrize("backend", ["torch", "triton"])
def test_single_pass_is_vllms_reference_for_deepseek_v41(backend):
    from vllm.model_executor.kernels.mhc.torch import mhc_post_torch, mhc_pre_delayed_torch

    variant = Variant(single_pass=True, norm_eps=1e-5, eps=1e-6).encoded()
    x, pre = torch.randn(7, 4, 48, device="cuda" if torch.cuda.is_available() else "cpu"), None
    streams = wrap_streams(x, backend, "sinkhorn")
    for _ in range(3):
        weight, bias, scale = (torch.randn(shape).to(x) for shape in ((24, 192), 24, 3))
        post, comb, expected, pre = mhc_pre_delayed_torch(x, weight / 14, scale, bias, 1e-5, 1e-6, 1e-6, 2.0, 20, pre)
        h, streams = streams.read(Parameters(weight / 14, bias, scale, "sinkhorn", 20, variant))
        x, streams = mhc_post_torch(expected.sin(), x, post, comb), streams + h.sin()
        torch.testing.assert_close((h, streams.tensor()), (expected, x))
    torch.testing.assert_close(streams.collapse(), (pre[..., None] * x).sum(1))
