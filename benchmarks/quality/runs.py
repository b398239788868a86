"""What a training run is: every setting that decides its result."""

from dataclasses import dataclass
from pathlib import Path


@dataclass(frozen=True)
class Run:
    data: Path
    steps: int
    batch: int
    length: int
    scored: int = 0  # held-out tokens in fine-tuning, at most
    learning_rate: float = 0.0
    model: str | None = None  # a pretrained model; None is a new byte-level Llama of `layers` and `width`
    layers: int = 8
    width: int = 64
    lora_rank: int = 0  # 0 trains every weight
    dtype: str = "float32"
    mixing: str | None = None  # None is the plain residual
    settings: tuple[tuple[str, object], ...] = ()  # the `hc_*` values of another kind, in place of `mixing`
    stream_dtype: str | None = None  # `hc_stream_dtype`; None leaves it to `pretrain`
    has_published_values: bool = False  # the mHC paper's initial values, in place of `pretrain`'s
    embedding_std: float | None = None
    plain_trainer: bool = False
    seed: int = 0
    split: str = "choose"
