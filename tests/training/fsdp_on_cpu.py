"""Run a script or `-m module` under Accelerate's real FSDP2 code, which it otherwise swaps for DDP on a CPU."""

import runpy
import sys

from accelerate import Accelerator, DistributedType, PartialState
from accelerate.state import AcceleratorState

original = AcceleratorState.__init__


def initialise(self, *args, fsdp_plugin=None, **kwargs):
    original(self, *args, fsdp_plugin=fsdp_plugin, **kwargs)
    if fsdp_plugin is not None:
        self.distributed_type, self.fsdp_plugin = DistributedType.FSDP, fsdp_plugin
        PartialState._shared_state["distributed_type"] = DistributedType.FSDP
        if self._mixed_precision != "no":
            fsdp_plugin.set_mixed_precision(self._mixed_precision)


AcceleratorState.__init__ = initialise
# It refuses tensor parallelism on a CPU.
Accelerator.multi_device = property(lambda self: not self.is_fsdp2 and self.parallelism_config is not None)
as_module = sys.argv[1] == "-m"
sys.argv = sys.argv[1 + as_module :]
(runpy.run_module if as_module else runpy.run_path)(sys.argv[0], run_name="__main__")
