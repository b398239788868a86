"""The settings of the kind "mhc"."""

import logging
from dataclasses import dataclass
from functools import cache

from ...kernels.spec import MAX_SINKHORN_ITERS, MAX_STREAMS, MIXINGS, PAPER, SINGLE_PASS
from ..config import DEFAULT_KIND, ConnectionConfig, define_setting

DEFAULT_ITERS = 20
warn_once = cache(logging.getLogger("mhc_transformers").warning)


@dataclass(kw_only=True)
class HyperConnectionConfig(ConnectionConfig):
    hc_mult: int = define_setting(4, "the number of streams", bounds=(2, MAX_STREAMS))
    hc_sinkhorn_iters: int = define_setting(
        DEFAULT_ITERS,
        "the rounds of Sinkhorn, for birkhoff and sinkhorn mixing",
        bounds=(1, MAX_SINKHORN_ITERS),
        is_mutable=True,
    )
    hc_mixing: str = define_setting("birkhoff", "the constraint on the mixing matrix", choices=MIXINGS)
    hc_single_pass: bool = define_setting(False, "read with the previous pre, as DeepSeek-V4.1 does", format_version=3)

    def __post_init__(self) -> None:
        if self.hc_mixing in ("identity", "unconstrained") and self.hc_sinkhorn_iters not in (1, DEFAULT_ITERS):
            warn_once(f"hc_sinkhorn_iters (--hc-sinkhorn-iters) has no effect with hc_mixing={self.hc_mixing!r}.")

    @property
    def variant(self) -> str:
        return SINGLE_PASS if self.hc_single_pass else PAPER

    def get_signature(self) -> str:
        """Saved adapters have this form."""
        prefix = "" if self.hc_kind == DEFAULT_KIND else f"{super().get_signature()}-"
        return (
            f"{prefix}{self.hc_mult}-{self.hc_mixing}-{self.hc_sinkhorn_iters}" + "-single_pass" * self.hc_single_pass
        )
