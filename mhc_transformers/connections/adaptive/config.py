"""The settings of the kind "adaptive"."""

from dataclasses import dataclass

from ...kernels.spec import MAX_SINKHORN_ITERS, MAX_STREAMS
from ..config import ConnectionConfig, define_setting
from ..mhc.config import DEFAULT_ITERS


@dataclass(kw_only=True)
class AdaptiveConfig(ConnectionConfig):
    hc_mult: int = define_setting(8, "the largest number of streams", bounds=(2, MAX_STREAMS))
    hc_stream_counts: tuple[int, ...] = define_setting((), "the counts to choose from; by default 1, 2, 4, … hc_mult")
    hc_stream_penalty: float = define_setting(
        0.0001, "the weight of the mean count in the training loss", bounds=(0, 1000), is_mutable=True
    )
    hc_sinkhorn_iters: int = define_setting(
        DEFAULT_ITERS, "the rounds of Sinkhorn", bounds=(1, MAX_SINKHORN_ITERS), is_mutable=True
    )

    def __post_init__(self) -> None:
        default = {*(2**exponent for exponent in range(self.hc_mult.bit_length())), self.hc_mult}
        self.hc_stream_counts = tuple(sorted(self.hc_stream_counts or default))
        self.check_stream_counts()

    def check_stream_counts(self) -> None:
        counts = list(self.hc_stream_counts)
        if not counts or counts != sorted(set(counts)) or not 1 <= counts[0] <= counts[-1] <= self.hc_mult:
            raise ValueError(
                f"hc_stream_counts must be distinct, ascending integers from 1 to hc_mult={self.hc_mult}, not {counts}."
            )
