"""Pipeline and tensor parallelism."""

import pytest
import torch
from helpers import IDS, ROOT, disturb, make_tokenizer, source, torchrun, trained

from mhc_transformers import add_lora, convert, pipeline_stages


def chained(stages, **inputs):
    x = IDS
    for stage in stages:
        x = stage(x, **inputs)
        assert not x._is_view()
    return x


@pytest.mark.parametrize(
    "family, count, settings",
    [("llama", count, {}) for count in (1, 3, 4)]
    + [("llama", 2, {"hc_single_pass": True})]
    + [
        (family, 2, {})
        for family in [
            "gemma2",
            "granite",
            "cohere",
            "mixtral",
            "qwen3_next",
            "gpt2",
            "opt",
            "bloom",
            "falcon",
            "mamba",
        ]
    ],
)
def test_chained_stages_are_the_model(family, count, settings):
    model = disturb(convert(source(family, num_hidden_layers=4), **settings))
    stages, mask = pipeline_stages(model, count), (IDS % 9 != 3).long()
    found, expected = chained(stages, attention_mask=mask), model(IDS, attention_mask=mask, use_cache=False).logits
    torch.testing.assert_close(found, expected)
    grads = [torch.autograd.grad(out.square().sum(), list(model.parameters())) for out in (found, expected)]
    torch.testing.assert_close(*grads, atol=1e-3, rtol=1e-4)
    owned = [(name, p) for stage in stages for name, p in stage.named_parameters(remove_duplicate=False)]
    assert dict(owned).keys() == dict(model.named_parameters(remove_duplicate=False)).keys() and len(
        dict(owned)
    ) == len(owned)
    assert all(p is model.get_parameter(name) for name, p in owned)


def test_what_cannot_be_split_is_refused():
    shared = {
        "num_hidden_layers": 4,
        "num_kv_shared_layers": 2,
        "layer_types": ["sliding_attention", "full_attention"] * 2,
    }
    for model, count, cause in [
        (source(), 2, "takes a converted"),
        (add_lora(trained()), 2, "takes a converted"),
        (trained(), 3, "from 1 to the model's 2 layers"),
        (trained("mixtral", output_router_logits=True), 2, "balancing loss"),
        (trained("gemma4_text", **shared), 2, "Can't split 'gemma4_text'"),
    ]:
        with pytest.raises(ValueError, match=cause):
            pipeline_stages(model, count)


def saved(directory, **fields):
    trained(num_hidden_layers=4, **fields).save_pretrained(directory)
    make_tokenizer().save_pretrained(directory)
    return directory


@pytest.mark.slow
@pytest.mark.parametrize(
    "processes, tied, options",
    [
        (2, False, "--hc-backend torch"),
        (2, True, "--schedule DualPipeV --hc-backend triton --checkpointing"),
        (4, True, "--checkpointing"),
        (4, True, "--shards 2 --hc-backend triton"),
        (4, True, "--shards 2 --schedule DualPipeV --checkpointing"),
    ],
)
def test_the_example_matches_one_process(tmp_path, processes, tied, options):
    model, job = saved(tmp_path / "model", tie_word_embeddings=tied), ROOT / "tests/training/pipeline_job.py"
    torchrun(processes, job, model, tmp_path / "out", "--microbatches", 4, *options.split())
    assert (tmp_path / "out" / "model.safetensors.index.json").is_file()


@pytest.mark.slow
def test_tensor_parallelism(tmp_path):
    assert torchrun(2, ROOT / "tests/training/tensor_parallel_job.py", saved(tmp_path)).returncode == 0


def test_a_stage_has_only_buffers_that_a_schedule_can_restore():
    model = trained("gpt2", num_hidden_layers=4)
    stages = [stage.double() for stage in pipeline_stages(model, 2)]
    for buffer in (buffer for stage in stages for buffer in stage.buffers()):
        buffer.copy_(buffer.clone())
    torch.testing.assert_close(chained(stages), model(IDS, use_cache=False).logits)
    assert stages[1].transformer.wpe.weight.untyped_storage().nbytes() == 8


def test_the_models_mode_reaches_its_stages():
    model = trained("gpt2")
    stages = pipeline_stages(model, 2)
    for set_mode, is_training in ((model.train, True), (model.eval, False)):
        assert set_mode() is model and model.transformer.drop.training == is_training
        assert {module.training for stage in stages for module in stage.modules()} == {is_training}


def test_transformers_own_pipeline_is_refused_by_name():
    pipeline_parallel = pytest.importorskip("transformers.distributed.pipeline_parallel")
    model = trained()
    model.model.layers[1] = pipeline_parallel.PipelineIdentityLayer()
    with pytest.raises(ValueError, match="pp_size.*pipeline_stages"):
        model(IDS)
