"""Times work that a device does in the background."""

import time
from collections.abc import Callable

import torch


def now() -> float:
    """Once the device has done all that it was given."""
    if torch.cuda.is_available():
        torch.cuda.synchronize()
    return time.perf_counter()


def seconds_of(work: Callable[[], object], repeats: int = 1) -> float:
    started = now()
    for _ in range(repeats):
        work()
    return (now() - started) / repeats
