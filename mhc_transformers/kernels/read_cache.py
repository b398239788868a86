"""The per-token outputs of a checkpointed layer's reads, so that its second pass needs no projection."""

from collections.abc import Callable

from torch import Tensor


class ReadCache:
    """Holds coefs and proj for each read of one layer call.

    Attributes:
        take_stored_streams: Returns the streams that a read of this layer stored. While it is None, a read that stores
            streams is computed again in full.
    """

    def __init__(self) -> None:
        self.outputs: list[list[Tensor]] = []
        self.read_index = 0
        self.take_stored_streams: Callable[[], Tensor] | None = None

    def start_pass(self) -> None:
        self.read_index = 0

    def get_next_outputs(self, stores: bool) -> list[Tensor] | None:
        """Return the `outputs` for `ops.repeat_read`, or None if the next read must be computed in full."""
        if self.read_index == len(self.outputs):
            return None
        if not stores:
            return self.outputs[self.read_index]
        if self.take_stored_streams is None:
            return None
        return [*self.outputs[self.read_index], self.take_stored_streams()]

    def record_outputs(self, coefs: Tensor, proj: Tensor) -> None:
        if self.read_index == len(self.outputs):
            self.outputs.append([coefs.detach(), proj.detach()])
        self.read_index += 1
