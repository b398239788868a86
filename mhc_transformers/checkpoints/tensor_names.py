"""Which of a checkpoint's tensors each of a model's tensors is loaded from."""

from collections import defaultdict
from collections.abc import Iterable
from typing import Any

from torch import Tensor
from transformers.core_model_loading import (
    WeightConverter,
    WeightRenaming,
    dot_natural_key,
    rename_source_key,
    revert_weight_conversion,
)


class TensorNames:
    """Follows the renamings with which `model` was loaded. Reversing them would give other names in some families.

    Here a name is the model's, and a key is the checkpoint's.

    Attributes:
        keys: By name, the tensors that it is loaded from.
        converted: The names that are not copies of one tensor, such as stacked experts.
        fused: For a name that is a part of one tensor, as `q_proj` may be, the names of all the parts.
    """

    def __init__(self, model: Any, keys: Iterable[str]) -> None:
        transforms = getattr(model, "_weight_conversions", None) or ()
        renamings, converters = (
            [t for t in transforms if isinstance(t, cls)] for cls in (WeightRenaming, WeightConverter)
        )
        targets = {pattern: t.target_patterns for t in converters for pattern in t.source_patterns}
        tensors = model.state_dict()
        self.model, self.shapes = model, {name: getattr(tensor, "shape", None) for name, tensor in tensors.items()}
        self.keys: dict[str, list[str]] = defaultdict(list)
        self.converted, self.fused = set[str](), dict[str, list[str]]()
        for key in sorted(keys, key=dot_natural_key):
            name, pattern = rename_source_key(key, renamings, converters, model.base_model_prefix, tensors)
            if name not in tensors:
                name, pattern = rename_source_key(key, [], [], model.base_model_prefix, tensors)
            names = [name] if pattern is None else [name.replace(targets[pattern][0], t) for t in targets[pattern]]
            for name in (name for name in names if name in tensors):
                self.keys[name].append(key)
                self.converted |= set() if pattern is None else {name}
                self.fused |= {name: names} if len(names) > 1 else {}

    def get_copied_key(self, name: str) -> str | None:
        """Return None unless the checkpoint has the tensor `name` as it is."""
        return None if name in self.converted else next(iter(self.keys[name]), None)

    def split_tensor(self, name: str, value: Tensor) -> dict[str, Tensor]:
        """Return `value` as the checkpoint keeps the tensor `name`. The other parts of a fused tensor are zeros."""
        if name not in self.converted:
            return dict.fromkeys(self.keys[name], value)
        parts = {other: value.new_zeros(self.shapes[other] or ()) for other in self.fused.get(name, ())} | {name: value}
        reverted = revert_weight_conversion(self.model, parts)
        ordered = [reverted[key] for key in sorted(reverted, key=dot_natural_key)]
        return dict(zip(self.keys[name], ordered, strict=True))
