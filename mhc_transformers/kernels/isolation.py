"""Running a trial computation where the caller's program can't see it."""

from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor


def run_isolated[Result](trial: Callable[[], Result]) -> Result:
    """Autocast, inference mode, checkpointing, dispatch modes and the compiler are all per thread, so take another."""
    with ThreadPoolExecutor(1) as pool:
        return pool.submit(trial).result()
