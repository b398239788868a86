"""The measurements that the streams of any kind have."""

import torch
from torch import Tensor

TINY = torch.finfo(torch.float32).tiny


def compute_stream_metrics(streams: Tensor) -> dict[str, Tensor]:
    """Return `parted`, `effective_streams` and `gram` for each token of `streams`, of shape `[T, n, C]`."""
    length, gram = torch.linalg.vector_norm(streams, dim=(1, 2)), (streams @ streams.mT).double()
    deviation = torch.linalg.vector_norm(streams - streams.mean(1, keepdim=True), dim=(1, 2))
    effective_count = length.double() ** 4 / gram.square().sum((1, 2)).clamp_min(TINY)
    return {
        "parted": deviation / length.clamp_min(TINY),
        "effective_streams": effective_count.clamp(1, streams.shape[1]),
        "gram": gram / length.double().square().clamp_min(TINY)[:, None, None],
    }
