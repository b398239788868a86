"""PyTorch 2.11 to 2.16."""

import atexit
import os
import time
from pathlib import Path


def has_gloo_threads() -> bool:
    """Only Linux shows the threads' names. Elsewhere there may be some."""
    try:
        return any("gloo" in (task / "comm").read_text() for task in Path("/proc/self/task").iterdir())
    except OSError:
        return True


def delay_exit_for_gloo() -> None:
    """Gloo's threads free a collective's tensors after it has returned, and abort the process if Python is exiting.

    `destroy_process_group` doesn't stop them while a model holds the group, and nothing waits for them. So a process
    that a launcher started pauses before it exits, if it has such threads.
    """
    if os.environ.get("WORLD_SIZE", "1") != "1":
        atexit.register(lambda: time.sleep(0.5) if has_gloo_threads() else None)
