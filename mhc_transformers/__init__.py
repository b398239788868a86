"""Manifold-constrained hyper-connections for Hugging Face Transformers. Importing this registers the Auto classes."""

import importlib
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from .configuration import MHCConfig as MHCConfig
    from .connections import Connection as Connection
    from .connections import ConnectionConfig as ConnectionConfig
    from .connections import ParameterSpec as ParameterSpec
    from .connections import Position as Position
    from .connections import StreamState as StreamState
    from .connections import define_setting as define_setting
    from .connections import register_connection as register_connection
    from .connections.mhc import HyperConnection as HyperConnection
    from .connections.mhc import collapse_streams as collapse_streams
    from .connections.mhc import expand_streams as expand_streams
    from .conversion import convert as convert
    from .conversion import convert_checkpoint as convert_checkpoint
    from .data.layouts import Data as Data
    from .diagnostics.callback import MHCCallback as MHCCallback
    from .diagnostics.inspection import inspect_model as inspect_model
    from .distributed.pipeline import pipeline_stages as pipeline_stages
    from .distributed.sequence_parallel import apply_sequence_parallel as apply_sequence_parallel
    from .integrations import install_patches as install_patches
    from .modeling.native_kernels import apply_kernels as apply_kernels
    from .modeling_mhc import MHCForCausalLM as MHCForCausalLM
    from .modeling_mhc import MHCForImageClassification as MHCForImageClassification
    from .modeling_mhc import MHCForImageTextToText as MHCForImageTextToText
    from .modeling_mhc import MHCForMultimodalLM as MHCForMultimodalLM
    from .modeling_mhc import MHCForQuestionAnswering as MHCForQuestionAnswering
    from .modeling_mhc import MHCForSequenceClassification as MHCForSequenceClassification
    from .modeling_mhc import MHCForTokenClassification as MHCForTokenClassification
    from .modeling_mhc import MHCForZeroShotImageClassification as MHCForZeroShotImageClassification
    from .modeling_mhc import MHCModel as MHCModel
    from .serving.exporting import export as export
    from .serving.merging import merge as merge
    from .serving.pruning import prune as prune
    from .study.command import run_study as run_study
    from .training.evaluation import evaluate_model as evaluate_model
    from .training.finetune import finetune as finetune
    from .training.lora import add_lora as add_lora
    from .training.optimizers import parameter_groups as parameter_groups
    from .training.pretrain import pretrain as pretrain
    from .training.trainer import MHCTrainer as MHCTrainer

_HOMES = {
    "MHCConfig": "configuration",
    "MHCModel": "modeling_mhc",
    "MHCForCausalLM": "modeling_mhc",
    "MHCForSequenceClassification": "modeling_mhc",
    "MHCForTokenClassification": "modeling_mhc",
    "MHCForQuestionAnswering": "modeling_mhc",
    "MHCForImageTextToText": "modeling_mhc",
    "MHCForMultimodalLM": "modeling_mhc",
    "MHCForImageClassification": "modeling_mhc",
    "MHCForZeroShotImageClassification": "modeling_mhc",
    "Connection": "connections",
    "ConnectionConfig": "connections",
    "ParameterSpec": "connections",
    "Position": "connections",
    "StreamState": "connections",
    "define_setting": "connections",
    "register_connection": "connections",
    "install_patches": "integrations",
    "HyperConnection": "connections.mhc",
    "expand_streams": "connections.mhc",
    "collapse_streams": "connections.mhc",
    "apply_kernels": "modeling.native_kernels",
    "convert": "conversion",
    "convert_checkpoint": "conversion",
    "Data": "data.layouts",
    "MHCTrainer": "training.trainer",
    "parameter_groups": "training.optimizers",
    "add_lora": "training.lora",
    "finetune": "training.finetune",
    "pretrain": "training.pretrain",
    "run_study": "study.command",
    "pipeline_stages": "distributed.pipeline",
    "apply_sequence_parallel": "distributed.sequence_parallel",
    "evaluate_model": "training.evaluation",
    "merge": "serving.merging",
    "prune": "serving.pruning",
    "export": "serving.exporting",
    "inspect_model": "diagnostics.inspection",
    "MHCCallback": "diagnostics.callback",
}
__all__ = list(_HOMES)


def __getattr__(name: str) -> Any:
    """Each job's libraries (Trainer, PEFT, datasets) load when it is first used."""
    if name not in _HOMES:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(importlib.import_module(f".{_HOMES[name]}", __name__), name)


importlib.import_module(".modeling_mhc", __name__)
