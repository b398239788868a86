"""`convert_checkpoint`: a checkpoint to a converted directory, without ever holding the model in memory."""

import os
from pathlib import Path
from typing import Any

from transformers import AutoTokenizer, PreTrainedModel
from transformers.utils import GENERATION_CONFIG_NAME

from ..checkpoints import auxiliary_files
from ..checkpoints.cards import write_conversion_card
from ..checkpoints.contents import load_names
from ..checkpoints.output_directory import check_directory_empty, stage_directory
from ..checkpoints.source import (
    create_conversion_config,
    explain_load_errors,
    get_architecture,
    get_conversion_renamings,
    is_multimodal,
    read_config,
    rename_key,
    require_complete,
    require_identity_kind,
)
from ..checkpoints.tensors import LazyTensor, get_tensor_bytes, open_weights
from ..checkpoints.tokenizer_files import update_tokenizer_files, use_processor_template
from ..checkpoints.weights import get_local_directory, list_weight_files, write_weights
from ..configuration import MHCConfig
from ..connections import Connection


def convert_checkpoint(
    source: str | os.PathLike,
    output: str | os.PathLike,
    *,
    text_only: bool = False,
    stacks: str | None = None,
    revision: str | None = None,
    **settings: Any,
) -> None:
    """Write a converted copy of a checkpoint, without loading the model. Tensors are copied byte for byte.

    Args:
        source: A Hub id or a directory.
        output: A new or empty directory.
        text_only: Convert the text decoder of a multimodal checkpoint, and leave the rest out.
        stacks: The layers that get connections: "text", "vision" or "all".
        revision: The branch, tag or commit of a Hub id.
        settings: The `hc_*` fields of `MHCConfig`.
    """
    output = Path(output)
    if output.resolve() == Path(source).resolve():
        raise FileExistsError(f"The output directory is the source, {source}. Name a new one; nothing was changed.")
    check_directory_empty(output)
    if unknown := [name for name in settings if not name.startswith("hc_")]:
        raise ValueError(f"{unknown[0]} is not an hc_* setting. To apply options of from_pretrained, use convert().")
    require_identity_kind(settings)
    if revision and Path(source).is_dir():
        raise ValueError(f"--revision applies to a Hub id, and {source} is a local directory.")
    original = read_config(source, revision=revision)
    with explain_load_errors(source):
        model_class, config = create_conversion_config(
            original, get_architecture(original), text_only, stacks, settings
        )

    directory = get_local_directory(str(source), revision)
    mapping = get_conversion_renamings(config)
    shards = [
        {rename_key(name, mapping): t for name, t in open_weights(path).items()}
        for path in list_weight_files(directory)
    ]
    skeleton, unused = load_skeleton(source, model_class, config, shards)
    if is_multimodal(original) and not is_multimodal(config):
        shards = [{name: t for name, t in shard.items() if is_text(name, unused)} for shard in shards]
    shards = [shard for shard in shards if shard]
    shards[-1] |= create_connection_tensors(skeleton)

    with stage_directory(output) as stage:
        config.architectures = [model_class.__name__]
        config.save_pretrained(stage)
        write_auxiliary_files(directory, stage, skeleton, original)
        write_conversion_card(stage, str(source), directory, config, model_class.hc_head)
        write_weights(stage, shards)


def write_auxiliary_files(source: Path, directory: Path, skeleton: PreTrainedModel, original: Any) -> None:
    """Copy them, and change those that would load as something else now that the model type is "mhc"."""
    is_whole = is_multimodal(skeleton.config) == is_multimodal(original)
    auxiliary_files.copy_auxiliary_files(
        source, directory, excluded=() if is_whole else auxiliary_files.PROCESSOR_FILES
    )
    copied_names = [path.name for path in auxiliary_files.find_auxiliary_files(directory) if path.parent == directory]
    if any(any(source.glob(pattern)) for pattern in auxiliary_files.TOKENIZER_FILES):
        with explain_load_errors(source):
            tokenizer = AutoTokenizer.from_pretrained(source, trust_remote_code=False)
        use_processor_template(tokenizer, str(source))
        update_tokenizer_files(directory, tokenizer)
    auxiliary_files.name_processor_classes(source, directory, original.model_type)
    if skeleton.can_generate() and not (source / GENERATION_CONFIG_NAME).is_file():
        skeleton.generation_config.from_model_config(original).save_pretrained(directory)
    auxiliary_files.save_originals(source, directory, copied_names)


def load_skeleton(
    source: object, model_class: Any, config: MHCConfig, shards: list[dict[str, LazyTensor]]
) -> tuple[PreTrainedModel, set[str]]:
    """Load the tensors' names and shapes into a model on the meta device. Returns it, and the names it did not use."""
    tensors = {name: stored for shard in shards for name, stored in shard.items()}
    plain = MHCConfig.from_dict({k: v for k, v in config.to_dict().items() if k != "quantization_config"})
    nested = vars(plain.get_text_config()).pop("quantization_config", None)
    model, report = load_names(source, model_class, plain, tensors)
    missing, mismatched = report["missing_keys"], report["mismatched_keys"]
    if nested or hasattr(config, "quantization_config"):  # packed tensors have other shapes, and longer names
        missing, mismatched = (
            {key for key in missing if not any(name.startswith(key.removesuffix("weight")) for name in tensors)},
            set(),
        )
    require_complete(source, missing, mismatched, converting=True)
    return model, set(report["unexpected_keys"])


def is_text(name: str, unused: set[str]) -> bool:
    return name.startswith(("model.layers.", "lm_head.")) or (name.startswith("model.") and name not in unused)


def create_connection_tensors(skeleton: PreTrainedModel) -> dict[str, LazyTensor]:
    def stored(connection: Connection, name: str) -> LazyTensor:
        return LazyTensor(
            getattr(connection, name), lambda: iter([get_tensor_bytes(connection.create_initial_values(name)[name])])
        )

    return {
        f"{path}.{name}": stored(module, name)
        for path, module in skeleton.named_modules()
        if isinstance(module, Connection)
        for name, _ in module.named_parameters()
    }
