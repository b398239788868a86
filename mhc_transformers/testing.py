"""The conformance suite for a kind of connection. Importing it needs pytest."""

import copy
import string
from pathlib import Path
from typing import Any, ClassVar

import pytest
import torch
from peft import PeftModel
from tokenizers import Tokenizer, decoders, models
from torch import Tensor
from torch.testing import assert_close
from transformers import AutoConfig, AutoModelForCausalLM, PreTrainedTokenizerFast

from .connections import Connection, create_connection, create_settings
from .conversion import convert_checkpoint
from .conversion.in_memory import convert_loaded
from .diagnostics.inspection import inspect_model
from .distributed.pipeline import pipeline_stages
from .serving.exporting import export
from .serving.merging import merge
from .serving.pruning import prune
from .training.lora import add_lora
from .training.optimizers import parameter_groups
from .training.pretrain import pretrain

HIDDEN_SIZE = 32
INPUT_IDS = torch.arange(3, 21).view(2, 9)
TEXTS = ["the streams part as the model trains", "a connection reads and writes them"]


def create_tokenizer() -> Any:
    vocabulary = {token: index for index, token in enumerate(["<pad>", "<s>", "</s>", *string.ascii_lowercase, " "])}
    tokenizer = Tokenizer(models.BPE(vocabulary, []))
    tokenizer.decoder = decoders.Fuse()
    return PreTrainedTokenizerFast(tokenizer_object=tokenizer, eos_token="</s>")


def create_source(model_type: str = "llama", dtype: torch.dtype = torch.float32) -> Any:
    sizes = {"hidden_size": HIDDEN_SIZE, "intermediate_size": 48, "num_hidden_layers": 2, "num_attention_heads": 2}
    config = AutoConfig.for_model(model_type, vocab_size=30, eos_token_id=2, initializer_range=0.1, **sizes)
    torch.manual_seed(0)
    return AutoModelForCausalLM.from_config(config, dtype=dtype).eval()


def get_connection_parameters(model: Any) -> dict[str, Tensor]:
    modules = [(path, module) for path, module in model.named_modules() if isinstance(module, Connection)]
    return {f"{path}.{name}": p for path, module in modules for name, p in module.named_parameters()}


def perturb_connections(model: Any) -> Any:
    for parameter in get_connection_parameters(model).values():
        parameter.data += 0.3 * torch.randn_like(parameter) * parameter.requires_grad
    return model


@torch.no_grad()
def compute_logits(model: Any) -> Tensor:
    return model.eval()(INPUT_IDS, use_cache=False).logits


def compute_gradients(model: Any) -> dict[str, Tensor]:
    model.train().zero_grad()
    torch.manual_seed(0)  # a kind may sample
    model(INPUT_IDS, labels=INPUT_IDS, use_cache=False).loss.backward()
    return {name: p.grad for name, p in model.named_parameters() if p.grad is not None}


def save_model(model: Any, directory: Path) -> Path:
    for part in (model, create_tokenizer()):
        part.save_pretrained(directory)
    return directory


class ConnectionConformance:
    """The tests that every kind of connection must pass, on a CPU. Pytest collects them from a subclass:

        class TestDiffusion(ConnectionConformance):
            settings = {"hc_kind": "diffusion"}

    Attributes:
        settings: The `hc_*` values to test.
    """

    settings: ClassVar[dict[str, Any]]

    @pytest.fixture
    def connection(self) -> Connection:
        torch.manual_seed(0)
        return create_connection(HIDDEN_SIZE, 1, create_settings(**self.settings))

    @pytest.fixture
    def model(self) -> Any:
        """A small Llama whose connections have left their initial values."""
        return perturb_connections(convert_loaded(create_source(), None, dict(self.settings), {}))

    def test_initial_values_are_repeatable_and_have_their_shapes(self, connection: Connection) -> None:
        values = connection.create_initial_values()
        assert_close(values, dict(connection.state_dict()), atol=0, rtol=0)
        assert {name: tuple(value.shape) for name, value in values.items()} == {
            name: tuple(spec.shape) for name, spec in connection.describe_parameters().items()
        }

    def test_collapsing_a_new_state_gives_the_embeddings(self, connection: Connection) -> None:
        hidden_states, config = torch.randn(2, 5, HIDDEN_SIZE), connection.settings
        assert_close(connection.collapse_state(connection.create_state(hidden_states, config), config), hidden_states)

    def test_forward_and_packing_agree_with_the_methods(self, connection: Connection) -> None:
        """So a kind's kernels compute its reference, and its packed state loses nothing."""
        config, outputs = perturb_connections(connection).settings, torch.randn(3, 2, 5, HIDDEN_SIZE)
        state = connection.create_state(outputs[0], config)
        packed = connection.pack_state(state, config)
        fused: Any = packed
        for output in outputs:
            expected, opened = connection.read_input(state, config)
            (found, fused), (unpacked, reopened) = connection(fused), connection(packed)
            assert_close([found, unpacked], [expected] * 2, atol=1e-4, rtol=1e-4)
            state, fused, packed = (
                connection.write_output(opened, output, config),
                fused + output,
                (reopened + output).carried(),
            )
        assert packed.shape == (2, 5, connection.count_state_rows(config), HIDDEN_SIZE)
        assert_close(fused.collapse(), connection.collapse_state(state, config), atol=1e-4, rtol=1e-4)

    @pytest.mark.parametrize("model_type", ["llama", "gpt_neox"])
    def test_a_conversion_is_exact_in_bfloat16(self, tmp_path: Path, connection: Connection, model_type: str) -> None:
        """GPT-NeoX has parallel branches. A kind that isn't the identity at first must be refused."""
        source = save_model(create_source(model_type, torch.bfloat16), tmp_path / "source")
        if not connection.is_identity_at_init:
            with pytest.raises(ValueError, match="mhc pretrain"):
                convert_checkpoint(source, tmp_path / "converted", **self.settings)
            return
        convert_checkpoint(source, tmp_path / "converted", **self.settings)
        loaded = map(AutoModelForCausalLM.from_pretrained, (source, tmp_path / "converted"))
        assert_close(*map(compute_logits, loaded), atol=0, rtol=0)

    def test_training_moves_the_parameters_and_separates_the_streams(self) -> None:
        model = convert_loaded(create_source(), None, dict(self.settings), {})
        initial = copy.deepcopy(get_connection_parameters(model))
        optimizer = torch.optim.AdamW(parameter_groups(model, 1e-2))
        for _ in range(4):
            compute_gradients(model)
            optimizer.step()
        moved = {name for name, p in get_connection_parameters(model).items() if not torch.equal(p, initial[name])}
        assert moved >= {name for name in initial if ".layers.0.ffn_hc." in name}
        assert "streams_identical" not in [f.code for f in inspect_model(model, TEXTS, create_tokenizer()).findings]

    def test_saving_and_loading_keep_the_class_and_the_logits(self, tmp_path: Path, model: Any) -> None:
        loaded = AutoModelForCausalLM.from_pretrained(save_model(model, tmp_path))
        assert type(loaded.model.layers[0].attn_hc) is type(model.model.layers[0].attn_hc)
        assert_close(compute_logits(loaded), compute_logits(model), atol=0, rtol=0)
        narrow = AutoModelForCausalLM.from_pretrained(tmp_path, dtype=torch.bfloat16)
        assert_close(get_connection_parameters(narrow), get_connection_parameters(model), atol=0, rtol=0)
        assert compute_logits(narrow).isfinite().all()

    def test_tokens_are_independent_so_that_the_cache_is_valid(self, model: Any) -> None:
        options = {"max_new_tokens": 3, "do_sample": False, "output_logits": True, "return_dict_in_generate": True}
        cached, uncached = (model.generate(INPUT_IDS, use_cache=flag, **options).logits for flag in (True, False))
        assert_close(cached, uncached, atol=1e-4, rtol=1e-4)

    def test_recording_hidden_states_changes_nothing(self, model: Any) -> None:
        outputs = model(INPUT_IDS, output_hidden_states=True)
        assert {state.shape for state in outputs.hidden_states} == {(*INPUT_IDS.shape, HIDDEN_SIZE)}
        assert_close(outputs.logits, compute_logits(model), atol=1e-5, rtol=1e-5)

    def test_checkpointing_gives_the_same_gradients(self, model: Any) -> None:
        expected = compute_gradients(model)
        model.gradient_checkpointing_enable()
        assert_close(compute_gradients(model), expected, atol=1e-5, rtol=1e-4)

    def test_the_compiler_traces_one_graph(self, model: Any) -> None:
        torch.compiler.reset()
        compiled = torch.compile(model, fullgraph=True, backend="eager")
        assert_close(compute_logits(compiled), compute_logits(model), atol=1e-4, rtol=1e-4)

    def test_pipeline_stages_give_the_logits(self, model: Any) -> None:
        first, last = pipeline_stages(model, 2)
        assert_close(last(first(INPUT_IDS)), compute_logits(model), atol=1e-5, rtol=1e-5)

    def test_an_adapter_holds_the_connections_and_merges(self, tmp_path: Path, model: Any) -> None:
        base = save_model(model, tmp_path / "base")
        adapted = perturb_connections(add_lora(AutoModelForCausalLM.from_pretrained(base), init_lora_weights=False))
        adapted.save_pretrained(tmp_path / "adapter")
        merge(tmp_path / "adapter", tmp_path / "merged")
        loaded = PeftModel.from_pretrained(AutoModelForCausalLM.from_pretrained(base), tmp_path / "adapter")
        for other in (loaded, AutoModelForCausalLM.from_pretrained(tmp_path / "merged")):
            assert_close(compute_logits(other), compute_logits(adapted), atol=1e-4, rtol=1e-4)

    def test_pretraining_lowers_the_loss_and_can_be_inspected(self, tmp_path: Path) -> None:
        options: dict[str, Any] = {
            "max_length": 8,
            "per_device_train_batch_size": 2,
            "warmup_steps": 1,
            "eval_steps": 99,
        }
        source, output = save_model(create_source(), tmp_path / "source"), tmp_path / "output"
        results = pretrain(source, TEXTS[:1], output, 96, eval_data=TEXTS[1:], **options | self.settings)
        report = inspect_model(output, TEXTS[1:], max_length=8)
        report.write_html(tmp_path / "report.html")
        assert report.to_dict()["loss"] == pytest.approx(results["after"]["loss"], abs=1e-4)
        assert results["after"]["loss"] < results["before"]["loss"] and report.trained

    @pytest.mark.parametrize("method", ["compute_write_gate", "prune_parameters"])
    def test_an_optional_method_works_or_is_named(self, tmp_path: Path, model: Any, method: str) -> None:
        def write_output_model() -> dict:
            paths = save_model(model, tmp_path / "model"), tmp_path / "output"
            if method == "prune_parameters":
                return prune(*paths, 2, TEXTS, max_loss_increase=9)
            return export(*paths, TEXTS, max_loss_increase=9)

        if model.model.layers[0].attn_hc.has_method(method):
            assert write_output_model()["loss_after"] > 0
            assert compute_logits(AutoModelForCausalLM.from_pretrained(tmp_path / "output")).isfinite().all()
        else:
            with pytest.raises(NotImplementedError, match=f"{method}.*{model.config.hc_kind}"):
                write_output_model()
