"""Registering a kind, its settings, and the example as a package of its own."""

import json
import pickle
import sys
from dataclasses import dataclass

import pytest
import torch
from diffusion_connection import DiffusionConnection
from helpers import IDS, TEXT, install_example_package, launch, mhc, source
from peft import PeftModel
from transformers import AutoModelForCausalLM

from mhc_transformers import (
    Connection,
    ConnectionConfig,
    HyperConnection,
    MHCConfig,
    add_lora,
    convert,
    define_setting,
    install_patches,
    parameter_groups,
    register_connection,
)
from mhc_transformers.connections import registry


@pytest.fixture(autouse=True)
def restore_registry(monkeypatch):
    monkeypatch.setattr(registry, "connection_classes", dict(registry.connection_classes))


class GainConnection(HyperConnection):
    def __init__(self, *args, **kwargs):
        super().__init__(*args, **kwargs)
        self.gain = torch.nn.Parameter(torch.ones(self.hidden_size))


def test_a_class_that_lacks_part_of_the_interface_is_not_registered():
    @dataclass(kw_only=True)
    class UnprefixedConfig(ConnectionConfig):
        rate: float = define_setting(0.5, "a rate")

    class UndecoratedConfig(ConnectionConfig):
        hc_rate: float = define_setting(0.5, "a rate")

    for name, cls, cause in [
        ("new", torch.nn.Linear, "must extend Connection"),
        ("mhc", GainConnection, "HyperConnection has that name"),
        ("new", type("Empty", (Connection,), {}), "implement describe_parameters, read_input, write_output"),
        ("new", type("A", (DiffusionConnection,), {"config_class": UnprefixedConfig}), "UnprefixedConfig.rate must"),
        ("new", type("B", (DiffusionConnection,), {"config_class": UndecoratedConfig}), "hc_rate must be a field"),
    ]:
        with pytest.raises(ValueError, match=cause):
            register_connection(name)(cls)
    with pytest.raises(ValueError, match="Pass either a HyperConnectionConfig"):
        HyperConnection(8, 0, 4)


def test_a_conversion_refuses_undescribed_parameters_and_initial_values_that_change_the_outputs():
    class HalvedConnection(DiffusionConnection):
        def read_input(self, state, config):
            return super().read_input(state._replace(streams=state.streams / 2), config)

    for name, cls, cause in [("gain", GainConnection, "has the tensor gain"), ("half", HalvedConnection, "'half'")]:
        register_connection(name)(cls)
        with pytest.raises(ValueError, match=cause):
            convert(source(), hc_kind=name)


def test_a_subclass_trains_and_is_not_saved_as_its_base_class(tmp_path):
    model = convert(source())
    model.model.layers[0].ffn_hc = GainConnection(32, 1)
    assert sum(len(group["params"]) for group in parameter_groups(model, 1e-3)) == len(list(model.parameters()))
    for get_model in (lambda: model, lambda: add_lora(model)):
        with pytest.raises(ValueError, match="is a GainConnection, and would load as a HyperConnection"):
            get_model().save_pretrained(tmp_path)


def test_a_kinds_settings_are_checked_saved_and_fixed(tmp_path):
    for settings, cause in [
        ({"hc_max_rate": 2.0}, "hc_max_rate must be a number from 0 to 1, not 2.0"),
        ({"hc_max_rate": float("nan")}, "hc_max_rate must be a number"),
        ({"hc_mixing": "identity"}, "hc_mixing is not a setting.*hc_max_rate"),
        (
            {"hc_kind": "absent"},
            "'absent', and no kind of that name is registered. The kinds are .*diffusion, gated, mhc",
        ),
    ]:
        with pytest.raises(ValueError, match=cause):
            convert(source(), **{"hc_kind": "diffusion"} | settings)
    model = convert(source(), hc_kind="diffusion", hc_max_rate=1)
    for config, name, value in [
        (model.config, "hc_max_rate", 0.1),
        (MHCConfig(source().config), "hc_kind", "diffusion"),
    ]:
        with pytest.raises(ValueError, match=f"{name} can't change"):
            setattr(config, name, value)
    model.save_pretrained(tmp_path)
    saved = {name: value for name, value in json.loads((tmp_path / "config.json").read_text()).items() if "hc_" in name}
    assert saved.pop("hc_stacks") and saved == {
        "hc_kind": "diffusion",
        "hc_mult": 4,
        "hc_max_rate": 1,
        "hc_format_version": 4,
    }
    assert torch.equal(pickle.loads(pickle.dumps(model))(IDS).logits, model(IDS).logits)
    model.config.hc_backend = "triton"
    with pytest.raises(RuntimeError, match="'diffusion' has no kernels"):
        model(IDS)
    del registry.connection_classes["diffusion"]
    with pytest.raises(ValueError, match="'diffusion', and no kind of that name"):
        AutoModelForCausalLM.from_pretrained(tmp_path)


def test_an_adapter_needs_a_base_of_its_kind_and_settings(tmp_path):
    add_lora(convert(source(), hc_kind="diffusion")).save_pretrained(tmp_path)
    for settings in ({}, {"hc_kind": "diffusion", "hc_max_rate": 0.1}):
        with pytest.raises(ValueError, match="with the settings diffusion-4-0.5"):
            PeftModel.from_pretrained(convert(source(), **settings), tmp_path)


def test_the_commands_take_a_kinds_settings_as_options(tmp_path, capsys, source_directory, corpus):
    assert "--hc-max-rate" in mhc(capsys, "convert", "--hc-help", "diffusion")
    assert "no kind of that name" in mhc(capsys, "convert", "--hc-help", "absent", status=2)
    start = ("convert", "--hc-max-rate", 0.25, source_directory, converted := tmp_path / "converted")
    assert "unrecognized arguments" in mhc(capsys, *start, status=2)
    mhc(capsys, *start, "--hc-kind", "diffusion")
    reading = ("--data", corpus, "--max-length", 32)
    mhc(capsys, "pretrain", converted, *reading, "--output", tmp_path / "new", "--max-tokens", 512, "--hc-mult", 2)
    config = AutoModelForCausalLM.from_pretrained(tmp_path / "new").config
    assert (config.hc_kind, config.hc_mult, config.hc_max_rate) == ("diffusion", 2, 0.25)
    error = mhc(capsys, "prune", converted, tmp_path / "pruned", "--hc-mult", 2, *reading, status=2)
    assert "prune_parameters" in error and "Traceback" not in error


def test_patches_are_installed_once_by_one_finder():
    from transformers import conversion_mapping

    install_patches()
    patched = conversion_mapping.get_model_conversion_mapping
    install_patches()
    assert conversion_mapping.get_model_conversion_mapping is patched and hasattr(patched, "__wrapped__")
    assert sum(type(finder).__module__.startswith("mhc_") for finder in sys.meta_path) == 1


@pytest.mark.slow
def test_the_example_installs_as_a_package_and_trains_under_fsdp2(tmp_path, capsys, source_directory, corpus):
    """Nothing imports it: the processes find it through its entry point."""
    site = install_example_package(tmp_path)
    mhc(capsys, "convert", source_directory, converted := tmp_path / "converted", "--hc-kind", "diffusion")
    (held_out := tmp_path / "held.txt").write_text(TEXT[12000:13000])
    command = ("finetune", converted, "--data", corpus, "--eval-data", held_out, "--max-length=32", "--max-steps=4")
    command += ("--method=full", "--learning-rate=3e-3", "--gradient-checkpointing", "--json")
    expected = mhc(capsys, *command, "--output", tmp_path / "alone", "--per-device-train-batch-size=8")
    printed = launch("fsdp2", "-m", "mhc_transformers", *command, "--output", tmp_path / "two", path=site).stdout
    assert json.loads(printed.splitlines()[-1])["after"] == pytest.approx(expected["after"], rel=1e-3)
